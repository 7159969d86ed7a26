"""Operators that work along some dimensions: sums, norms and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from shardwise import _operators as operators
from shardwise._tensor.collectives import copy_to, from_each_rank, observe, reduce_from
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.operands import replicated, wide
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, wrap
from shardwise._torch.tensors import map_only

Dims = int | list[int] | tuple[int, ...] | None


def reduced_dims(tensor: Tensor, dim: Dims) -> set[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(tensor.dim())
    return {range(tensor.dim())[each] for each in dims}


def _after_reduction(input: SplitTensor, dims: set[int], local: Tensor) -> Tensor:
    dropped = 0 if local.dim() == input.dim() else sum(dim < input.sharding.dim for dim in dims)
    return wrap(local, input.sharding.at(input.sharding.dim - dropped))


@rule("sum", "mean")
def add_up(
    func: Function,
    input: SplitTensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    dims, group = reduced_dims(input, dim), input.sharding.group
    if input.sharding.dim not in dims:
        return _after_reduction(input, dims, func(input.local, dim, keepdim, dtype=dtype))
    is_mean, wanted = operators.name_of(func) == "mean", dtype or input.dtype
    if not wanted.is_floating_point:
        return None if is_mean else reduce_from(input.local.sum(dim, keepdim, dtype=dtype), group)
    result = reduce_from(input.local.sum(dim, keepdim, dtype=wide(wanted)), group)
    return (result / math.prod(input.shape[d] for d in dims) if is_mean else result).to(wanted)


@rule("amax", "amin", "logsumexp")
def along_other_dims(
    func: Function, input: SplitTensor, dim: Dims = None, keepdim: bool = False
) -> Tensor | None:
    dims = reduced_dims(input, dim)
    if input.sharding.dim in dims:
        return None
    return _after_reduction(input, dims, func(input.local, dim, keepdim))


@rule("norm", "linalg_vector_norm")
def norm(
    func: Function,
    input: SplitTensor,
    ord: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    p: Any = None,
) -> Tensor | None:
    order = ord if p is None else p
    order = 2 if order in ("fro", None) else order
    if isinstance(order, str) or order <= 0:
        return None
    dims, local, group = reduced_dims(input, dim), input.local, input.sharding.group
    if input.sharding.dim not in dims:
        return _after_reduction(input, dims, vector_norm(local, order, dim, keepdim, dtype=dtype))
    # The norm of no elements is 0, though torch says so only for some orders.
    sum_dtype = wide(dtype or input.dtype)
    mine = vector_norm(local, order if local.numel() else 2, dim, keepdim, dtype=sum_dtype)
    norms = from_each_rank(mine.unsqueeze(-1), group)
    result: Tensor = vector_norm(norms, order, -1)
    return result.to((dtype or input.dtype).to_real())


@rule("layer_norm", "rms_norm")
def normalise(
    func: Function, input: SplitTensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Tensor | None:
    if input.sharding.dim >= input.dim() - len(normalized_shape):
        return None
    args, kwargs = map_only(
        Tensor, lambda weight: replicated(weight, input.sharding), (args, kwargs)
    )
    return wrap(func(input.local, normalized_shape, *args, **kwargs), input.sharding)


def largest(local: Tensor, split: Split) -> Tensor:
    """The maximum over all ranks along the split dimension, in at least fp32."""
    if isinstance(local, ContextTensor):
        return local.detach().map_local(lambda own: largest(own, split))  # type: ignore[attr-defined,no-any-return]
    shape = [1 if dim == split.dim else size for dim, size in enumerate(local.shape)]
    with torch.no_grad():
        is_empty = not local.shape[split.dim]
        mine = local.new_full(shape, -math.inf) if is_empty else local.amax(split.dim, keepdim=True)
        observe("forward", "all-reduce")
        return split.group.stack(f"largest value {shape}", mine).amax(0).to(wide(local.dtype))


@rule("softmax", "log_softmax")
def softmax(
    func: Function, input: SplitTensor, dim: int | None = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    split = input.sharding
    if dim is None:
        return None
    if range(input.dim())[dim] != split.dim:
        return wrap(func(input.local, dim, *args, **kwargs), split)
    positional = (each for each in args if isinstance(each, torch.dtype))
    dtype = kwargs.get("dtype") or next(positional, input.dtype)
    local = input.local.to(dtype)
    shifted = local - largest(local, split)
    powers = shifted.exp()
    whole_sum = copy_to(reduce_from(powers.sum(dim, keepdim=True), split.group), split.group)
    is_log = operators.name_of(func) == "log_softmax"
    result = shifted - whole_sum.log() if is_log else powers / whole_sum
    return wrap(result.to(dtype), split)
