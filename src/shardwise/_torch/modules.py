"""A module's tables of parameters, children and hooks."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn


def all_children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, it lists one module under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def rebuilt(
    module: nn.Module,
    params: Mapping[str, Tensor],
    children: Mapping[str, nn.Module],
    dropped_hooks: Collection[str],
) -> nn.Module:
    """A shallow copy with these parameters and children. It shares the buffers' values."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module), _buffers=dict(module._buffers))
    for table, given in ("_parameters", params), ("_modules", children):
        state[table] = {name: None for name, each in state[table].items() if each is None}
        state[table].update(given)
    for table in "_forward_pre_hooks", "_forward_hooks":
        state[table] = {key: hook for key, hook in state[table].items() if key not in dropped_hooks}
    return twin
