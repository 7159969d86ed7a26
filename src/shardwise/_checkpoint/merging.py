"""A PEFT model as the plain model that it stands for. PEFT merges copies, one layer at a time."""

import copy
import operator
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise._checkpoint.recipe import PEFT, is_instance
from shardwise._errors import ShardwiseError
from shardwise._params.packed import is_quantised
from shardwise._torch.checkpoint import as_if_never_compiled
from shardwise._torch.conversion import with_other_members


def _is_peft(module: object, name: str) -> bool:
    return is_instance(module, PEFT, name)


def has_adapters(model: nn.Module) -> bool:
    wraps = ("BaseTunerLayer", "AuxiliaryTrainingWrapper")
    modules = model.modules() if "peft" in sys.modules else ()
    return any(_is_peft(module, name) for module in modules for name in wraps)


def base_of(model: Any) -> Any:
    """The model that PEFT has wrapped, with the adapters still in it."""
    if _is_peft(model, "PeftModel"):
        return model.get_base_model()
    return model.model if _is_peft(model, "BaseTuner") else model


class Unadapted:
    """`model` shares the tensors of a model, and has the names that it had without adapters."""

    def __init__(self, adapted: nn.Module, merge: bool) -> None:
        self._merge = merge
        self.layers: dict[str, nn.Module] = {}  # those to merge, by the prefix of their names
        self.model = self._without_adapters(as_if_never_compiled(adapted), "", merge)

    def _without_adapters(self, module: Any, prefix: str, is_outermost: bool) -> nn.Module:
        if self._merge and _is_peft(module, "PeftModel"):
            _require_mergeable_model(module)
        if (base := base_of(module)) is not module:
            return self._without_adapters(base, prefix, is_outermost)
        if _is_peft(module, "TrainableTokensWrapper"):
            return self._without_adapters(module.token_adapter, prefix, is_outermost)
        if _is_peft(module, "ModulesToSaveWrapper"):
            active = module.active_adapters if self._merge and not module.disable_adapters else ()
            saved = [module.modules_to_save[n] for n in active if n in module.modules_to_save]
            return self._without_adapters([*saved, module.original_module][0], prefix, is_outermost)
        if _is_peft(module, "BaseTunerLayer"):
            is_merged = set(module.active_adapters) <= set(module.merged_adapters)
            if is_outermost and not (is_merged or module.disable_adapters):
                _require_mergeable(module, prefix)
                self.layers[prefix] = module
            return self._without_adapters(module.get_base_layer(), prefix, False)
        children = {
            name: self._without_adapters(child, f"{prefix}{name}.", is_outermost)
            for name, child in vars(module)["_modules"].items()
            if child is not None
        }
        return with_other_members(module, {}, children)

    def layer_around(self, name: str) -> tuple[nn.Module | None, str]:
        """The layer to merge for an entry of the state dict, and the entry's name in its base."""
        prefix = name
        while prefix:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
            if prefix in self.layers:
                return self.layers[prefix], name.removeprefix(prefix)
        return None, name


def _require_mergeable_model(model: Any) -> None:
    if model.active_peft_config.is_prompt_learning or not _is_peft(model.base_model, "BaseTuner"):
        raise _unmergeable(f"{type(model.active_peft_config).__name__} changes no weights")


def _is_quantised_lora(layer: Any) -> bool:
    is_lora = type(layer).__module__ in ("peft.tuners.lora.bnb", "peft.tuners.lora.torchao")
    return is_lora and any(map(is_quantised, layer.parameters()))


def _require_mergeable(layer: Any, prefix: str) -> None:
    if type(layer).__module__.endswith(".bnb") and not _is_quantised_lora(layer):
        raise _unmergeable(f"PEFT would quantise the merged weight of {prefix[:-1]} again")


def _unmergeable(reason: str) -> ShardwiseError:
    return ShardwiseError(f"The adapter cannot be merged: {reason}. Pass merge_adapters=False.")


def merged(layer: Any, dense: Callable[[Tensor], Tensor]) -> Callable[[str], Tensor]:
    """Merges a copy, whose parameters `dense` makes. The result gives the base's tensors."""
    twin = _copied(layer, dense)
    if _is_quantised_lora(layer):  # whose own `merge` would round the sum to the few levels again
        from peft.tuners.lora import Linear

        twin.__class__ = Linear
    try:
        if hasattr(twin, "unload_and_optionally_merge_module"):
            base = twin.unload_and_optionally_merge_module(True, False, None)
        else:
            twin.merge()
            base = twin.get_base_layer()
    except (NotImplementedError, ValueError, TypeError) as error:
        raise _unmergeable(f"PEFT says {str(error).rstrip('.')!r}") from error
    return lambda name: operator.attrgetter(name)(base).detach()


def _copied(module: nn.Module, dense: Callable[[Tensor], Tensor]) -> Any:
    params = {
        name: nn.Parameter(dense(param), requires_grad=False)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
    }
    children = {name: _copied(child, dense) for name, child in module.named_children()}
    twin = with_other_members(module, params, children)
    state = vars(twin)  # merging writes to lists and caches, and may remove hooks
    state.update({k: copy.copy(v) for k, v in state.items() if isinstance(v, list | dict | set)})
    if "quantization_backend" in state:
        state["quantization_backend"] = None
    return twin
