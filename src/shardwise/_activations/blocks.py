"""Finds the blocks that can be recomputed."""

from collections import Counter

from torch import jit, nn

from shardwise._params.stage3.discovery import find_blocks
from shardwise._torch.compiler import wrapped_by

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def recomputable_blocks(model: nn.Module) -> list[nn.Module]:
    """Stage 3's blocks without lone embeddings and heads; or else any modules that repeat."""
    modules = [each for each in model.modules() if _is_composite(each) and each is not model]
    counts, units = Counter(map(type, modules)), find_blocks(model)
    lists = [each for each in model.modules() if isinstance(each, _LISTS)]
    listed = {wrapped_by(child) or child for each in lists for child in each.children()}
    repeated = [each for each in modules if counts[type(each)] > 1]
    blocks = [each for each in modules if each in units and each in listed]
    return _outermost(blocks or [each for each in repeated if each in units] or repeated)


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
