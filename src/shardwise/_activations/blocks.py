"""Finds the blocks that can be recomputed."""

from collections import Counter

from torch import jit, nn

from shardwise._activations.logits.output_layer import find_output_layers
from shardwise._params.stage3.discovery import find_blocks
from shardwise._params.stage3.saved import hooks_in_force
from shardwise._torch.compiler import wrapped_by
from shardwise._torch.replay import is_checkpoint_hook

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def recomputable_blocks(model: nn.Module) -> list[nn.Module]:
    """Stage 3's blocks without lone embeddings and heads; or else any modules that repeat."""
    modules = [each for each in model.modules() if _is_composite(each) and each is not model]
    modules = _without_heads(model, modules)
    counts, units = Counter(map(type, modules)), find_blocks(model)
    lists = [each for each in model.modules() if isinstance(each, _LISTS)]
    listed = {wrapped_by(child) or child for each in lists for child in each.children()}
    repeated = [each for each in modules if counts[type(each)] > 1]
    blocks = [each for each in modules if each in units and each in listed]
    return _outermost(blocks or [each for each in repeated if each in units] or repeated)


def is_checkpointed() -> bool:
    """Whether torch's checkpoint will run the present code again."""
    pack: object = hooks_in_force()[0]
    while pack is not None and not is_checkpoint_hook(pack):
        pack = (getattr(pack, "outer", None) or [None])[0]
    return pack is not None


def _without_heads(model: nn.Module, modules: list[nn.Module]) -> list[nn.Module]:
    """One of a kind around the output layer is a head, even if it is in the list of blocks."""
    layers = {each for layer in find_output_layers(model) for each in layer.modules}
    shapes = {module: tuple(param.shape for param in module.parameters()) for module in modules}
    counts = Counter(shapes.values())
    return [
        each for each in modules if counts[shapes[each]] > 1 or layers.isdisjoint(each.modules())
    ]


def _is_composite(module: nn.Module) -> bool:
    """One of torch's single layers saves little besides its input, which would have to stay."""
    if isinstance(module, jit.ScriptModule) or wrapped_by(module) is not None:
        return False
    is_layer = type(module).__module__.startswith("torch.") and not any(module.children())
    runs = type(module).forward is not nn.Module.forward
    return runs and not is_layer and next(module.parameters(), None) is not None


def _outermost(blocks: list[nn.Module]) -> list[nn.Module]:
    inner = {each for block in blocks for each in block.modules() if each is not block}
    return [block for block in blocks if block not in inner]
