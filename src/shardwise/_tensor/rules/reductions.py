"""Operators that work along some dimensions: sums, norms, softmax and cross-entropy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from shardwise import _operators as operators
from shardwise._tensor.collectives import copy_to, observe, reduce_from
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.operands import replicated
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


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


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
    # A sum in half precision may overflow where the mean does not.
    result = reduce_from(input.local.sum(dim, keepdim, dtype=_wide(wanted)), group)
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
    wide = _wide(dtype or input.dtype)
    mine = vector_norm(local, order if local.numel() else 2, dim, keepdim, dtype=wide)
    own_place = torch.arange(group.size, device=mine.device) == group.rank
    norms = reduce_from(torch.where(own_place, mine.unsqueeze(-1), 0), group)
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


def _largest(local: Tensor, split: Split) -> Tensor:
    """The maximum over all ranks along the split dimension, in at least fp32."""
    if isinstance(local, ContextTensor):
        return local.detach().map_local(lambda own: _largest(own, split))  # type: ignore[attr-defined,no-any-return]
    shape = [1 if dim == split.dim else size for dim, size in enumerate(local.shape)]
    with torch.no_grad():
        is_empty = not local.shape[split.dim]
        mine = local.new_full(shape, -math.inf) if is_empty else local.amax(split.dim, keepdim=True)
        observe("forward", "all-reduce")
        return split.group.stack(f"largest value {shape}", mine).amax(0).to(_wide(local.dtype))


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
    shifted = local - _largest(local, split)
    powers = shifted.exp()
    whole_sum = copy_to(reduce_from(powers.sum(dim, keepdim=True), split.group), split.group)
    is_log = operators.name_of(func) == "log_softmax"
    result = shifted - whole_sum.log() if is_log else powers / whole_sum
    return wrap(result.to(dtype), split)


@rule("cross_entropy")
def cross_entropy(
    func: Function,
    input: SplitTensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
    **rest: Any,
) -> Tensor | None:
    split, local = input.sharding, input.local
    target = target.whole() if isinstance(target, ContextTensor) else target
    if (
        split.dim != 1
        or any(value is not None for value in rest.values())
        or reduction not in ("mean", "sum", "none")
        or type(target) is not Tensor
        or target.dtype != torch.int64
        or target.shape != input.shape[:1] + input.shape[2:]
    ):
        return None
    counted, largest = target != ignore_index, _largest(local, split)
    places = split.local_indices(torch.where(counted, target, 0))
    chosen = local.gather(1, places.clamp(min=0).unsqueeze(1)) if local.shape[1] else local
    terms = [(local - largest).exp_().sum(1), torch.where(places >= 0, chosen.sum(1), 0)]
    if label_smoothing:
        terms.append(local.sum(1, dtype=largest.dtype) / split.ownership.size)
    powers, score, *mean = reduce_from(torch.stack(terms), split.group)
    if label_smoothing:
        score = torch.lerp(score, mean[0], label_smoothing)
    result = torch.where(counted, powers.log() - (score - largest.squeeze(1)), 0)
    if reduction != "none":
        result = result.sum() / (counted.sum() if reduction == "mean" else 1)
    autocast = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    return result if autocast else result.to(input.dtype)
