"""Where a whole tensor is cut along the sequence."""

from typing import Any

from torch import Tensor, nn

from shardwise._comm.world import current_mesh
from shardwise._layout.ownership import Ownership
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import local_of, wrap
from shardwise._torch.hooks import Hooks


def mark(model: nn.Module, blocks: set[nn.Module]) -> None:
    for module in blocks:
        if any(module.children()):
            _HOOKS.add_to(module)


def _cut(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not args or not isinstance(args[0], Tensor) or args[0].dim() != 3:
        return None
    group = current_mesh().context()
    split = Split(group, 1, Ownership.zigzag(args[0].shape[1], group.size))
    return wrap(local_of(args[0], split), split), *args[1:]


_HOOKS = Hooks("shardwise.context", _cut)
