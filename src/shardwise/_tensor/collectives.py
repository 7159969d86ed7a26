"""The four differentiable moves between whole tensors and parts. Each is another's backward.

A whole tensor is equal on all ranks of the group, and so is its gradient.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._tensor.split import Split
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import version

# Told of each collective: "forward" or "backward", and its kind. A plan's report listens.
observers: list[Callable[[str, str], None]] = []


def observe(direction: str, kind: str) -> None:
    for observer in observers:
        observer(direction, kind)


class Move(torch.autograd.Function):
    apply: ClassVar[Callable[..., Tensor]]  # torch leaves it untyped


@compiled_only_inline
class _Sum(Move):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group) -> Tensor:
        ctx.group = group
        with torch.inference_mode(False):
            total = torch.empty(term.shape, dtype=term.dtype, device=term.device)
        label = f"sum a split product {tuple(term.shape)}"
        group.all_reduce(label, total.view(-1), term.detach().contiguous().view(-1)).wait()
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Share.apply(grad, ctx.group), None


@compiled_only_inline
class _Share(Move):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None


@compiled_only_inline
class _Join(Move):
    @staticmethod
    def forward(ctx: Any, local: Tensor, split: Split) -> Tensor:
        ctx.split = split
        return split.join(local, "gather a split tensor")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Take.apply(grad, ctx.split), None


@compiled_only_inline
class _Take(Move):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, split: Split) -> Tensor:
        ctx.split = split
        return split.take(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Join.apply(grad, ctx.split), None


def tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def total(term: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' terms."""
    observe("forward", "all-reduce")
    return _Sum.apply(term, group)


def join(local: Tensor, split: Split) -> Tensor:
    observe("forward", "gather")
    return _Join.apply(local, split)


def take(whole: Tensor, split: Split) -> Tensor:
    if not tracked(whole):
        return split.take(whole)
    observe("backward", "gather")
    return _Take.apply(whole, split)


# Query, key and value read one input. Sharing it once sums their gradients in one all-reduce.
_recently_shared: deque[tuple[Tensor, int, Group, Tensor]] = deque(maxlen=4)


def share(whole: Tensor, group: Group) -> Tensor:
    """A whole tensor as an operand of each rank's own part of the work."""
    if not tracked(whole):
        return whole
    for source, seen, its_group, shared in _recently_shared:
        if source is whole and seen == version(whole) and its_group is group:
            if shared.is_set_to(whole):  # assigning `.data` leaves the version as it is
                return shared
            break
    observe("backward", "all-reduce")
    result: Tensor = _Share.apply(whole, group)
    if not isinstance(whole, nn.Parameter):  # at stage 3 its memory comes and goes
        _recently_shared.append((whole, version(whole), group, result))
    return result


def forget_shared() -> None:
    _recently_shared.clear()
