"""Operators that keep a sequence split, as long as they work along other dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._layout.ownership import Ownership
from shardwise._tensor.collectives import reduce_from, tracked
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.elementwise import on_local_tensors
from shardwise._tensor.rules.operands import local_operand, replicated
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, local_of, wrap
from shardwise._torch.tensors import map_only


def _table(names: str, place: int, default: int | None) -> dict[str, tuple[int, int | None]]:
    return dict.fromkeys(names.split(), (place, default))


# Where `dim` is among the arguments after the tensor, and its default. None means all dimensions.
_DIMS = {
    **_table("argmax argmin cumsum cumprod cummax cummin logcumsumexp prod median flip", 0, None),
    **_table("var std var_mean std_mean count_nonzero nansum nanmean aminmax unfold", 0, None),
    **_table("max min amax amin any all", 0, None),
    **_table("sort argsort mode glu", 0, -1),
    **_table("topk kthvalue", 1, -1),
    **_table("roll", 1, None),
    **_table("normalize", 1, 1),
}
_REPEATABLE = {"max": torch.amax, "min": torch.amin, "amax": torch.amax, "amin": torch.amin}
_REPEATABLE |= {"any": torch.any, "all": torch.all}  # type: ignore[dict-item]


def _dims(input: Tensor, given: Any) -> list[int] | None:
    if given is None or (isinstance(given, Sequence) and not given):
        return list(range(input.dim()))
    each = given if isinstance(given, Sequence) else [given]
    return [range(input.dim())[dim] for dim in each] if set(map(type, each)) == {int} else None


@rule(*_DIMS, in_context=True)
def along_other_dims(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    name, split = operators.name_of(func), input.sharding
    if name in ("max", "min") and args and isinstance(args[0], Tensor):
        return on_local_tensors(func, False, (input, *args), kwargs)
    place, default = _DIMS[name]
    named = [kwargs[key] for key in ("dim", "dims", "dimension") if key in kwargs]
    given = [*args[place : place + 1], *named, default][0]
    dims = _dims(input, args if name == "flip" and args and type(args[0]) is int else given)
    if dims is None or any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
        return None
    if split.dim not in dims:
        result = func(input.local, *args, **kwargs)
        first = result if isinstance(result, Tensor) else result[0]
        dropped = sum(dim < split.dim for dim in dims) if first.dim() < input.dim() else 0
        return map_only(Tensor, lambda local: wrap(local, split.at(split.dim - dropped)), result)
    if name == "roll" and given is not None and len(dims) == 1:
        shift = args[0] if args else kwargs["shifts"]
        kept = -(shift if isinstance(shift, int) else shift[0]) % max(input.shape[split.dim], 1)
        return torch.cat(input.tensor_split([kept], split.dim)[::-1], split.dim)
    gives_indices = name in ("max", "min") and given is not None
    if name in _REPEATABLE and not (gives_indices or tracked(input)) and input.numel():
        return func(_from_each_rank(_REPEATABLE[name], input, dims), *args, **kwargs)
    return None


def _from_each_rank(reduce: Function, input: SplitTensor, dims: list[int]) -> Tensor:
    """The ranks' own results, side by side along the split dimension."""
    (group, dim, ownership), local = input.sharding, input.local
    if local.shape[dim]:
        local = reduce(local, dims, keepdim=True)
    else:
        shape = [min(size, 1) if at in dims else size for at, size in enumerate(local.shape)]
        local = reduce(local.new_zeros(1), [0]).new_empty(shape)
    owners = Ownership.of((rank, min(ownership.count(rank), 1)) for rank in range(group.size))
    return wrap(local, Split(group, dim, owners)).whole()


@rule("one_hot", in_context=True)
def one_hot(func: Function, input: SplitTensor, num_classes: int = -1) -> Tensor | None:
    return wrap(func(input.local, num_classes), input.sharding) if num_classes > 0 else None


@rule("view_as_complex", "view_as_real", "tril", "triu", "real", "imag", in_context=True)
def on_last_dims(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    used = {"view_as_complex": 1, "tril": 2, "triu": 2}.get(operators.name_of(func), 0)
    if input.sharding.dim >= input.dim() - used or any(isinstance(each, Tensor) for each in args):
        return None
    return wrap(func(input.local, *args, **kwargs), input.sharding)


@rule("cosine_similarity", in_context=True)
def cosine_similarity(
    func: Function, x1: SplitTensor, x2: Tensor, dim: int = 1, eps: float = 1e-8
) -> Tensor | None:
    dim, split = range(x1.dim())[dim], x1.sharding
    if dim == split.dim or torch.broadcast_shapes(x1.shape, x2.shape) != x1.shape:
        return None
    local = func(x1.local, local_operand(x2, split, x1.dim()), dim, eps)
    return wrap(local, split.at(split.dim - (dim < split.dim)))


@rule("repeat", "tile", in_context=True)
def repeat(func: Function, input: SplitTensor, *counts: Any) -> Tensor | None:
    times = counts[0] if counts and isinstance(counts[0], Sequence) else counts
    from_end = input.sharding.dim - input.dim()
    if len(times) >= -from_end and times[from_end] != 1:
        return None
    local = func(input.local, *counts)
    return wrap(local, input.sharding.at(local.dim() + from_end))


@rule("pad", in_context=True)
def pad(
    func: Function,
    input: SplitTensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Tensor | None:
    split, widths = input.sharding, list(pad)
    at = 2 * (input.dim() - 1 - split.dim)
    before, after = widths[at : at + 2] or (0, 0)
    if mode != "constant":
        return None
    widths[at : at + 2] = [0, 0] if widths[at:] else []
    inner: Tensor = wrap(func(input.local, widths, mode, value), split)
    length = inner.shape[split.dim] + min(before, 0) + min(after, 0)
    if length < 0:
        return None
    parts = [inner.narrow(split.dim, max(-before, 0), length) if min(before, after) < 0 else inner]
    for place, width in (0, before), (2, after):
        if width > 0:
            shape = [width if dim == split.dim else size for dim, size in enumerate(inner.shape)]
            parts.insert(place, inner.new_full(shape, value or 0))
    return torch.cat(parts, split.dim) if len(parts) > 1 else parts[0]


def _in_step(dim: int, *tensors: Tensor) -> Split | None:
    """The split of operands whose tokens correspond, for an operator along `dim`."""
    lead = next(each for each in tensors if isinstance(each, ContextTensor))
    split = lead.sharding
    if any(each.dim() != lead.dim() for each in tensors) or range(lead.dim())[dim] == split.dim:
        return None
    return split if all(t.shape[split.dim] == split.ownership.size for t in tensors) else None


@rule("gather", in_context=True)
def gather(func: Function, input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    split = _in_step(dim, input, index)
    return split and wrap(func(local_of(input, split), dim, local_of(index, split)), split)


@rule("take_along_dim", in_context=True)
def take_along_dim(func: Function, input: Tensor, indices: Tensor, dim: int) -> Tensor | None:
    split = None if dim is None else _in_step(dim, input, indices)
    return split and wrap(func(local_of(input, split), local_of(indices, split), dim), split)


@rule("scatter", "scatter_", "scatter_add", "scatter_add_", in_context=True)
def scatter(
    func: Function, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    name = operators.name_of(func)
    sources = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    is_split, writes = isinstance(input, SplitTensor), name.endswith("_")
    if (is_split or not writes) and (split := _in_step(dim, input, index, *sources)):
        args, kwargs = map_only(Tensor, lambda each: local_of(each, split), (args, kwargs))
        local = func(local_of(input, split), dim, local_of(index, split), *args, **kwargs)
        return input.become(local, split) if writes else wrap(local, split)  # type: ignore[attr-defined]
    # Counts and sums over the tokens, as for a router's auxiliary loss.
    if "add" not in name or is_split or not isinstance(index, SplitTensor):
        return None
    if input.dim() != 1 or sources[0].shape != index.shape:
        return None
    own = index.local, local_of(sources[0], index.sharding)
    total = reduce_from(torch.zeros_like(input).scatter_add(0, *own), index.sharding.group)
    return input.add_(total) if writes else input + total


@rule("histc", in_context=True)
def histc(
    func: Function, input: SplitTensor, bins: int = 100, min: float = 0, max: float = 0
) -> Tensor | None:
    if min == max or not math.isfinite(max - min):
        return None
    return reduce_from(func(input.local, bins, min, max), input.sharding.group)


@rule("prelu", in_context=True)
def prelu(func: Function, input: SplitTensor, weight: Tensor) -> Tensor | None:
    if input.sharding.dim == 1 and weight.numel() > 1:
        return None
    return wrap(func(input.local, replicated(weight, input.sharding)), input.sharding)
