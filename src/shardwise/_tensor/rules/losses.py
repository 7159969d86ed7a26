"""Losses over a split sequence: each rank sums its own tokens, and one number is all-reduced."""

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._tensor import calls
from shardwise._tensor.collectives import reduce_from
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.elementwise import on_local_tensors
from shardwise._tensor.rules.operands import replicated
from shardwise._tensor.tensor import Function, SplitTensor, local_of, whole_of, wrap


@rule("cross_entropy", "nll_loss", in_context=True)
def over_classes(
    func: Function,
    input: SplitTensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    **options: float,
) -> Tensor | None:
    split, positions = input.sharding, input.shape[:1] + input.shape[2:]
    are_labels = not target.is_floating_point()
    if (
        input.dim() < 2
        or split.dim == 1
        or (size_average, reduce) != (None, None)
        or reduction not in ("mean", "sum", "none")
        or target.shape != (positions if are_labels else input.shape)
    ):
        return None
    by_position = split.at(max(split.dim - 1, 0))
    if are_labels:
        calls.compare_targets(split.group, target)
    own = input.local, local_of(target, by_position if are_labels else split)
    weight = None if weight is None else replicated(weight, split)
    # A sum in 16 bits may overflow where the mean does not.
    how = "none" if reduction == "none" or input.itemsize < 4 else "sum"
    losses = func(*own, weight, ignore_index=ignore_index, reduction=how, **options)
    if reduction == "none":
        return wrap(losses, by_position)
    wide = torch.promote_types(losses.dtype, torch.float32)
    total = reduce_from(losses.sum(dtype=wide), split.group)
    if reduction == "mean" and not are_labels:
        total = total / positions.numel()
    elif reduction == "mean":
        counted = (labels := whole_of(target)) != ignore_index
        count = counted if weight is None else weight[labels.where(counted, 0).long()] * counted
        # As in torch, the mean over no tokens is NaN and has a zero gradient.
        total = total.where(counted.any(), 0) / count.sum()
    return total.to(losses.dtype)


@rule(
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", in_context=True,
)  # fmt: skip
def over_elements(
    func: Function, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: object
) -> Tensor | None:
    weights_count = not operators.name_of(func).startswith("binary")  # toward the mean's divisor
    unknown = ("size_average", "reduce", *["weight"] * weights_count)
    if (
        input.shape != target.shape
        or any(options.get(name) is not None for name in unknown)
        or reduction not in ("none", "mean", "sum", "batchmean")
    ):
        return None
    losses = on_local_tensors(func, False, (input, target), options | {"reduction": "none"})
    if losses is None or reduction == "none":
        return losses
    if reduction == "mean":
        return losses.mean()
    return losses.sum() / (len(input) if reduction == "batchmean" else 1)
