"""Operators that work along some dimensions: sums, norms, softmax and cross-entropy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._tensor.collectives import share, total
from shardwise._tensor.dispatch import rule
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import Function, SplitTensor, shared, wrap
from shardwise._torch.tensors import map_only

Dims = int | Sequence[int] | None


def reduced_dims(tensor: Tensor, dim: Dims) -> set[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(tensor.dim())
    return {each % tensor.dim() for each in dims}


def _after_reduction(input: SplitTensor, dims: set[int], local: Tensor) -> Tensor:
    dropped = 0 if local.dim() == input.dim() else sum(dim < input.sharding.dim for dim in dims)
    return wrap(local, input.sharding.at(input.sharding.dim - dropped))


@rule("sum", "mean")
def add_up(
    func: Function, input: SplitTensor, dim: Dims = None, keepdim: bool = False, **options: Any
) -> Tensor | None:
    if options.keys() - {"dtype"}:
        return None
    dims = reduced_dims(input, dim)
    if input.sharding.dim not in dims:
        return _after_reduction(input, dims, func(input.local, dim, keepdim, **options))
    result = total(input.local.sum(sorted(dims), keepdim, **options), input.sharding.group)
    return (
        result / math.prod(input.shape[each] for each in dims)
        if operators.name_of(func) == "mean"
        else result
    )


@rule("norm", "linalg_vector_norm")
def norm(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    named = dict(zip(("ord", "dim", "keepdim"), args, strict=False)) | kwargs
    order = named.get("ord", named.get("p", 2))
    order = 2 if order in ("fro", None) else order
    if isinstance(order, str) or order <= 0:
        return None
    dims, keepdim = reduced_dims(input, named.get("dim")), named.get("keepdim", False)
    local = input.local
    if input.sharding.dim not in dims:
        result = torch.linalg.vector_norm(
            local, order, sorted(dims), keepdim, dtype=named.get("dtype")
        )
        return _after_reduction(input, dims, result)
    if len(dims) < input.dim() or keepdim:
        return None
    # The norm of the ranks' norms. That of no elements is 0, whatever the order.
    mine = torch.linalg.vector_norm(local, order if local.numel() else 2, dtype=named.get("dtype"))
    group = input.sharding.group
    places = torch.arange(group.size, device=mine.device) == group.rank
    result = torch.linalg.vector_norm(total(torch.where(places, mine, 0), group), order)
    return result


@rule("layer_norm", "rms_norm")
def normalise(
    func: Function, input: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Tensor | None:
    if not isinstance(input, SplitTensor) or input.sharding.dim >= input.dim() - len(
        normalized_shape
    ):
        return None
    args, kwargs = map_only(Tensor, lambda weight: shared(weight, input.sharding), (args, kwargs))
    return wrap(func(input.local, normalized_shape, *args, **kwargs), input.sharding)


def _shifted(local: Tensor, split: Split) -> Tensor:
    """Less the largest value along the split dimension, in at least fp32."""
    local = local.to(torch.promote_types(local.dtype, torch.float32))
    shape = [1 if dim == split.dim else size for dim, size in enumerate(local.shape)]
    with torch.no_grad():
        mine = (
            local.amax(split.dim, keepdim=True)
            if local.shape[split.dim]
            else local.new_full(shape, -math.inf)
        )
        largest = split.group.stack(f"largest value {shape}", mine).amax(0)
    return local - largest


@rule("softmax", "log_softmax")
def softmax(
    func: Function, input: SplitTensor, dim: int | None = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    split = input.sharding
    if dim is None:
        return None
    if dim % input.dim() != split.dim:
        return wrap(func(input.local, dim, *args, **kwargs), split)
    dtype = kwargs.get("dtype") or next(
        (each for each in args if isinstance(each, torch.dtype)), input.dtype
    )
    shifted = _shifted(input.local.to(dtype), split)
    powers = shifted.exp()
    whole_sum = share(total(powers.sum(dim, keepdim=True), split.group), split.group)
    result = (
        powers / whole_sum if operators.name_of(func) == "softmax" else shifted - whole_sum.log()
    )
    return wrap(result.to(dtype), split)


@rule("cross_entropy")
def cross_entropy(
    func: Function,
    input: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
    **rest: Any,
) -> Tensor | None:
    plain = not label_smoothing and all(value is None for value in rest.values())
    if not isinstance(input, SplitTensor) or input.sharding.dim != 1 or not plain:
        return None
    if (
        type(target) is not Tensor
        or target.is_floating_point()
        or target.shape != input.shape[:1] + input.shape[2:]
    ):
        return None
    if reduction not in ("mean", "sum", "none"):
        return None
    split, counted = input.sharding, target != ignore_index
    shifted = _shifted(input.local, split)
    classes = torch.where(counted, target, 0).reshape(-1)
    places = split.local_indices(target.device).index_select(0, classes).view(target.shape)
    chosen = (
        shifted.gather(1, places.clamp(min=0).unsqueeze(1)).squeeze(1)
        if shifted.shape[1]
        else shifted.sum(1)
    )
    sums = total(
        torch.stack([shifted.exp().sum(1), torch.where(places >= 0, chosen, 0)]), split.group
    )
    losses = torch.where(counted, sums[0].log() - sums[1], 0)
    result = (
        losses
        if reduction == "none"
        else losses.sum() / (counted.sum() if reduction == "mean" else 1)
    )
    return result if torch.is_autocast_enabled(input.device.type) else result.to(input.dtype)
