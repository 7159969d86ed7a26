"""Megatron's four differentiable mappings to and from a tensor-parallel group.

`copy_to` and `reduce_from` are each other's backward, and so are `scatter_to` and the gather.
A whole tensor is replicated: it is equal on all ranks of the group, and so is its gradient.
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

# Called for each collective, with "forward" or "backward" and its kind, to fill a plan's report.
observers: list[Callable[[str, str], None]] = []


def observe(direction: str, kind: str) -> None:
    for observer in observers:
        observer(direction, kind)


class TypedFunction(torch.autograd.Function):
    apply: ClassVar[Callable[..., Tensor]]  # torch leaves it untyped


@compiled_only_inline
class _ReduceFrom(TypedFunction):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group) -> Tensor:
        ctx.group = group
        with torch.inference_mode(False):
            result = torch.empty(term.shape, dtype=term.dtype, device=term.device)
        label = f"sum a split product {tuple(term.shape)}"
        group.all_reduce(label, result.view(-1), term.detach().contiguous().view(-1)).wait()
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _CopyTo.apply(grad, ctx.group), None


@compiled_only_inline
class _CopyTo(TypedFunction):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _ReduceFrom.apply(grad, ctx.group), None


@compiled_only_inline
class _GatherFrom(TypedFunction):
    @staticmethod
    def forward(ctx: Any, local: Tensor, split: Split) -> Tensor:
        ctx.split = split
        return split.gather(local, "gather a split tensor")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _ScatterTo.apply(grad, ctx.split), None


@compiled_only_inline
class _ScatterTo(TypedFunction):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, split: Split) -> Tensor:
        ctx.split = split
        return split.scatter(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _GatherFrom.apply(grad, ctx.split), None


def tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def reduce_from(term: Tensor, group: Group) -> Tensor:
    """All-reduce in forward, identity in backward: the output of a row-parallel layer."""
    observe("forward", "all-reduce")
    return _ReduceFrom.apply(term, group)


def gather_from(local: Tensor, split: Split) -> Tensor:
    """All-gather in forward; backward keeps this rank's indices."""
    observe("forward", "gather")
    return _GatherFrom.apply(local, split)


def scatter_to(whole: Tensor, split: Split) -> Tensor:
    """Keeps this rank's indices in forward; all-gather in backward."""
    if not tracked(whole):
        return split.scatter(whole)
    observe("backward", "gather")
    return _ScatterTo.apply(whole, split)


# Query, key and value read one input. One `copy_to` for all three saves two all-reduces.
_recent_copies: deque[tuple[Tensor, int, Group, Tensor]] = deque(maxlen=4)


def copy_to(whole: Tensor, group: Group) -> Tensor:
    """Identity in forward, all-reduce in backward: the input of a column-parallel layer."""
    if not tracked(whole):
        return whole
    for source, seen, its_group, copy in _recent_copies:
        if source is whole and seen == version(whole) and its_group is group:
            if copy.is_set_to(whole):  # assigning `.data` leaves the version as it is
                return copy
            break
    observe("backward", "all-reduce")
    result: Tensor = _CopyTo.apply(whole, group)
    if not isinstance(whole, nn.Parameter):  # at stage 3 its memory comes and goes
        _recent_copies.append((whole, version(whole), group, result))
    return result


def forget_copies() -> None:
    _recent_copies.clear()
