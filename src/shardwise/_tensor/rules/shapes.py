"""Operators that rearrange, cut or concatenate tensors."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._layout.ownership import Ownership, after_reshape
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.attention.repeats import note_repeats, note_reshape
from shardwise._tensor.rules.on_meta import on_meta
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import Function, SplitTensor, local_of, split_along, wrap
from shardwise._torch.tensors import ignoring_subclasses

RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "ravel")
REORDERINGS = (
    "transpose", "permute", "t", "T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims",
    "unsqueeze",
)  # fmt: skip


_between = functools.lru_cache(maxsize=4096)(Ownership.between)


def _on_meta(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    with ignoring_subclasses():
        shape, dtype = input.shape, input.local_tensor.dtype
    return on_meta(func, shape, dtype, args, kwargs)


@rule(*RESHAPES)
def reshape(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    result, (group, dim, ownership) = _on_meta(func, input, *args, **kwargs), input.sharding
    found = after_reshape(input.shape, dim, ownership, result.shape)
    if found is None or result.dtype != input.local_tensor.dtype:
        return None
    split = Split(group, *found)
    local = input.local.reshape(split.local_shape(result.shape))
    note_reshape(input, local)
    return wrap(local, split)


@rule("view_as", "reshape_as", "expand_as")
def shaped_as(func: Function, input: Tensor, other: Tensor) -> Any:
    return getattr(input, operators.name_of(func).removesuffix("_as"))(other.shape)


@rule(
    "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "resize_", "resize_as_",
    "as_strided_", "set_",
)  # fmt: skip
def reshape_in_place(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor:
    name = operators.name_of(func)
    if name[:-1] in (*RESHAPES, *REORDERINGS) and not isinstance(input, torch.nn.Parameter):
        result = getattr(input, name[:-1])(*args, **kwargs)
        if isinstance(result, SplitTensor):
            return input.become(result.local_tensor, result.sharding)
    raise ShardwiseError(
        f"`{name}` cannot change the shape or memory of a split tensor. Use the out-of-place "
        "form, or do it before splitting."
    )


@rule(*REORDERINGS)
def reorder(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor:
    marked = tuple(1 + (dim == input.sharding.dim) for dim in range(input.dim()))  # 2 where split
    dim = on_meta(func, marked, torch.float32, args, kwargs).shape.index(2)
    return wrap(func(input.local, *args, **kwargs), input.sharding.at(dim))


@rule("expand", "broadcast_to")
def expand(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    shape = _on_meta(func, input, *args, **kwargs).shape
    split = input.sharding.at(input.sharding.dim + len(shape) - input.dim())
    if shape[split.dim] != split.ownership.size:
        return None
    return wrap(input.local.expand(split.local_shape(shape)), split)


@rule("repeat_interleave")
def repeat_interleave(
    func: Function, input: SplitTensor, repeats: Any = None, dim: int | None = None, **_: Any
) -> Tensor | None:
    if not isinstance(repeats, int) or dim is None:
        return None
    split = input.sharding
    if range(input.dim())[dim] == split.dim:
        split = Split(split.group, split.dim, split.ownership.stretched(repeats))
    local = func(input.local, repeats, dim)
    if split.in_context and range(input.dim())[dim] == 1:
        note_repeats(local, repeats)
    return wrap(local, split)


def sliced(split: Split, item: slice) -> tuple[slice, Split] | None:
    """For a slice of the split dimension without a step: this rank's, and the result's split."""
    group, dim, ownership = split
    first, stop, step = item.indices(ownership.size)
    if step != 1:
        return None
    kept, skipped = (
        _between(ownership, first, stop),
        _between(ownership, 0, first).count(group.rank),
    )
    return slice(skipped, skipped + kept.count(group.rank)), Split(group, dim, kept)


@rule("__getitem__")
def index(func: Function, tensor: SplitTensor, where: Any) -> Tensor | None:
    items = list(where) if isinstance(where, tuple) else [where]
    basic = all(item is None or item is ... or type(item) in (int, slice) for item in items)
    if not basic:
        return None
    _on_meta(func, tensor, where)
    indexed = sum(item is not None and item is not ... for item in items)
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (tensor.dim() - indexed)
    place = [number for number, item in enumerate(items) if item is not None][tensor.sharding.dim]
    if not isinstance(items[place], slice) or not (found := sliced(tensor.sharding, items[place])):
        return None
    items[place], split = found
    dim = sum(not isinstance(item, int) for item in items[:place])
    return wrap(func(tensor.local, tuple(items)), split.at(dim))


@rule("narrow")
def narrow(func: Function, input: SplitTensor, dim: int, start: int, length: int) -> Tensor:
    _on_meta(func, input, dim, int(start), length)
    first = int(start) + (input.shape[dim] if start < 0 else 0)
    return input[(*[slice(None)] * range(input.dim())[dim], slice(first, first + length))]


@rule("select")
def select(func: Function, input: SplitTensor, dim: int, index: int) -> Tensor:
    where: Any = (*[slice(None)] * range(input.dim())[dim], index)
    return input[where]


@rule("unbind")
def unbind(func: Function, input: SplitTensor, dim: int = 0) -> tuple[Tensor, ...] | None:
    dim, split = range(input.dim())[dim], input.sharding
    if dim == split.dim:
        return None
    split = split.at(split.dim - (dim < split.dim))
    return tuple(wrap(each, split) for each in input.local.unbind(dim))


@rule("tensor_split", in_context=True)
def cut_at(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
        return None
    sizes = [each.numel() for each in _on_meta(func, input, *args, **kwargs)]
    return cut(func, input, *args, **kwargs) if sum(sizes) == input.numel() else None


@rule("split", "split_with_sizes", "chunk")
def cut(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % input.dim()
    sizes = [each.shape[dim] for each in _on_meta(func, input, *args, **kwargs)]
    group, split_dim, ownership = input.sharding
    if dim != split_dim:
        return tuple(wrap(each, input.sharding) for each in input.local.split(sizes, dim))
    owners = [_between(ownership, *ends) for ends in pairwise(accumulate(sizes, initial=0))]
    chunks = input.local.split([each.count(group.rank) for each in owners], dim)
    return tuple(map(wrap, chunks, [Split(group, dim, each) for each in owners]))


@rule("cat", "concat", "concatenate")
def concatenate(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    candidates = [each for each in tensors if isinstance(each, SplitTensor)]
    lead = min(candidates, key=lambda each: each.sharding.in_context)
    tensors = [each for each in tensors if each is lead or each.shape != (0,)]  # torch skips these
    dim, split = range(lead.dim())[dim], lead.sharding
    if dim != split.dim:
        size = lead.shape[split.dim]
        if any(each.dim() != lead.dim() or each.shape[split.dim] != size for each in tensors):
            return None
        return wrap(torch.cat([local_of(each, split) for each in tensors], dim), split)
    if split.in_context:
        tensors = [split_along(each, split.group, dim) for each in tensors]
    alike = [t for t in tensors if isinstance(t, SplitTensor) and t.sharding[:2] == split[:2]]
    if len(alike) < len(tensors):
        return None
    ownership = sum((each.sharding.ownership for each in alike), Ownership(()))
    return wrap(torch.cat([each.local for each in alike], dim), Split(split.group, dim, ownership))


@rule("stack")
def stack(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim)
