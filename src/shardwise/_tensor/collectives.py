"""Differentiable mappings to and from a group. A whole tensor is equal on all of its ranks.

On a tensor-parallel group they are Megatron's four, and a whole tensor's gradient is equal on all
ranks too. `copy_to` and `reduce_from` are each other's backward, as are `scatter_to` and a gather.

Note [Gradients on a context group]
There every weight meets split activations, and an all-reduce for each would cost too much. So each
mapping's backward is its plain adjoint, and the k ranks together differentiate the sum of their k
equal losses. A local tensor's gradient is then k times the true one. A whole tensor's is only a
term, whose mean over the group is the true gradient. `copy_to` does nothing, and the engine's mean
over data and context ranks is exact for every parameter, whatever it was combined with. A term can
always be replaced by that mean, which is done wherever a user gets to see it.

With both kinds of group, a tensor-parallel mapping is given a tensor that is still split along the
sequence, and applies to the local tensor of that.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._comm.mesh import ContextGroup
from shardwise._tensor.split import Split
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import share_storage, version

Mapping = Callable[[Tensor, Any], Tensor]  # takes a group or a split

# Called for each collective, with "forward" or "backward" and its kind, to fill a plan's report.
# Also with "cut" and a dimension, or with an operation such as "attention" and how it is done.
observers: list[Callable[[str, str], None]] = []


def observe(direction: str, kind: str) -> None:
    for observer in observers:
        observer(direction, kind)


class TypedFunction(torch.autograd.Function):
    apply: ClassVar[Callable[..., Tensor]]  # torch leaves it untyped


def _sum(term: Tensor, group: Group) -> Tensor:
    with torch.inference_mode(False):
        result = torch.empty(term.shape, dtype=term.dtype, device=term.device)
    label = f"sum a split product {tuple(term.shape)}"
    group.all_reduce(label, result.view(-1), term.detach().contiguous().view(-1)).wait()
    return result


def _copy(whole: Tensor, _group: Group) -> Tensor:
    return whole.view_as(whole)


def _gather(local: Tensor, split: Split) -> Tensor:
    return split.gather(local, "gather a split tensor")


def _scatter(whole: Tensor, split: Split) -> Tensor:
    local = split.scatter(whole)
    # A view of an activation would keep all of it alive.
    return local.clone() if split.in_context and share_storage(local, whole) else local


def _pad(local: Tensor, split: Split) -> Tensor:
    return split.pad(local)


def _reduce_scatter(term: Tensor, split: Split) -> Tensor:
    return split.reduce_scatter(term, "sum the gradient of a gathered tensor")


def _both_ways(*pairs: tuple[Mapping, Mapping]) -> dict[Mapping, Mapping]:
    return dict(pairs) | {second: first for first, second in pairs}


_BACKWARD = _both_ways((_sum, _copy), (_gather, _scatter))
_BACKWARD_IN_CONTEXT = _both_ways((_sum, _sum), (_gather, _reduce_scatter), (_scatter, _pad))


@compiled_only_inline
class _Map(TypedFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mapping: Mapping, how: Group | Split) -> Tensor:
        in_context = isinstance(how.group if isinstance(how, Split) else how, ContextGroup)
        ctx.opposite = (_BACKWARD_IN_CONTEXT if in_context else _BACKWARD)[mapping]
        ctx.how, ctx.on_context_group = how, in_context
        return mapping(tensor, how)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Map.apply(grad, ctx.opposite, ctx.how), None, None


@compiled_only_inline
class _Enter(TypedFunction):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, split: Split) -> Tensor:
        ctx.split = split
        return _scatter(whole, split)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return whole_gradient(grad, ctx.split), None


@compiled_only_inline
class _Reshard(TypedFunction):
    @staticmethod
    def forward(ctx: Any, local: Tensor, source: Split, target: Split) -> Tensor:
        ctx.splits = target, source
        return source.reshard(local, target, "reshard a split tensor")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Reshard.apply(grad, *ctx.splits), None, None


def gather_backward(grad: Tensor, split: Split) -> Tensor:
    """A local tensor's gradient, from that of the whole tensor."""
    return _Map.apply(grad, _reduce_scatter if split.in_context else _scatter, split)


def whole_gradient(grad: Tensor, split: Split) -> Tensor:
    """A whole tensor's true gradient, from that of the local tensor."""
    return _Map.apply(grad / split.group.size if split.in_context else grad, _gather, split)


def _is_nested(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "map_local")


def _inside(mapping: Mapping, tensor: Any, how: Group | Split) -> Tensor:
    if isinstance(how, Split) and how.dim == tensor.sharding.dim:
        return mapping(tensor.whole(), how)
    return tensor.map_local(lambda local: mapping(local, how))  # type: ignore[no-any-return]


def tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def reduce_from(term: Tensor, group: Group) -> Tensor:
    """All-reduce in forward, identity in backward: the output of a row-parallel layer."""
    if _is_nested(term):
        return _inside(reduce_from, term, group)
    observe("forward", "all-reduce")
    if isinstance(group, ContextGroup) and tracked(term):
        observe("backward", "all-reduce")
    return _Map.apply(term, _sum, group)


def from_each_rank(column: Tensor, group: Group) -> Tensor:
    """The ranks' tensors, whose last dimension has size one, side by side."""
    is_mine = torch.arange(group.size, device=column.device) == group.rank
    return reduce_from(torch.where(is_mine, column, 0), group)


def gather_from(local: Tensor, split: Split) -> Tensor:
    """All-gather in forward; backward keeps this rank's indices."""
    if _is_nested(local):
        return _inside(gather_from, local, split)
    observe("forward", "gather")
    if split.in_context and tracked(local):
        observe("backward", "reduce-scatter")
    return _Map.apply(local, _gather, split)


def scatter_to(whole: Tensor, split: Split) -> Tensor:
    """Keeps this rank's indices in forward; all-gather in backward."""
    if _is_nested(whole):
        return _inside(scatter_to, whole, split)
    if split.in_context:
        return _Map.apply(whole, _scatter, split)
    if not tracked(whole):
        return split.scatter(whole)
    observe("backward", "gather")
    return _Map.apply(whole, _scatter, split)


def enter(whole: Tensor, split: Split) -> Tensor:
    """`scatter_to` for an activation whose gradient a user may look at, which is then no term."""
    if tracked(whole):
        observe("backward", "gather")
    return _Enter.apply(whole, split)


def reshard(local: Tensor, source: Split, target: Split) -> Tensor:
    """All-to-all in both directions: to another dimension, or to other owners of the same one."""
    if source == target:
        return local
    observe("forward", "all-to-all")
    if tracked(local):
        observe("backward", "all-to-all")
    return _Reshard.apply(local, source, target)


# Query, key and value read one input. One `copy_to` for all three saves two all-reduces.
_recent_copies: deque[tuple[Tensor, int, Group, Tensor]] = deque(maxlen=4)


def copy_to(whole: Tensor, group: Group) -> Tensor:
    """Identity in forward, all-reduce in backward: the input of a column-parallel layer."""
    if _is_nested(whole):
        return _inside(copy_to, whole, group)
    if isinstance(group, ContextGroup) or not tracked(whole):
        return whole
    for source, seen, its_group, copy in _recent_copies:
        if source is whole and seen == version(whole) and its_group is group:
            if copy.is_set_to(whole):  # assigning `.data` leaves the version as it is
                return copy
            break
    observe("backward", "all-reduce")
    result = _Map.apply(whole, _copy, group)
    if not isinstance(whole, nn.Parameter):  # at stage 3 its memory comes and goes
        _recent_copies.append((whole, version(whole), group, result))
    return result


def forget_copies() -> None:
    _recent_copies.clear()
