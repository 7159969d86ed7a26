"""Losses over split tokens or classes. Each rank sums its own, and the sums are all-reduced."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._tensor import calls
from shardwise._tensor.casting import autocast_dtype
from shardwise._tensor.collectives import TypedFunction, reduce_from
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.elementwise import on_local_tensors
from shardwise._tensor.rules.operands import replicated, wide
from shardwise._tensor.rules.reductions import largest
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, local_of, whole_of, wrap
from shardwise._torch.compiler import compiled_only_inline


class LossOptions(NamedTuple):
    """Of `cross_entropy` and `nll_loss`, which pass them on as keywords."""

    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0

    @classmethod
    def of(cls, kwargs: dict[str, Any]) -> "LossOptions | None":
        """None for deprecated or invalid ones, which are left to torch."""
        given = {name: value for name, value in kwargs.items() if value is not None}
        is_valid = given.get("reduction", "mean") in ("mean", "sum", "none")
        return cls(**given) if is_valid and given.keys() <= set(cls._fields) else None


@compiled_only_inline
class _ClassSums(TypedFunction):
    """Along dimension 1: the sum of `exp(logits - shift)`, the target's logit, and perhaps the sum.

    It saves only the logits, and backward makes one tensor of their size where autograd makes two.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, shift: Tensor, places: Tensor, smooths: bool) -> Tensor:
        """`places` is -1 where another rank has the target."""
        ctx.save_for_backward(logits, shift, places)
        chosen = logits.gather(1, places.clamp(min=0)) if logits.shape[1] else shift
        sums = [(logits - shift).exp_().sum(1, keepdim=True), torch.where(places >= 0, chosen, 0)]
        if smooths:
            sums.append(logits.sum(1, keepdim=True, dtype=shift.dtype))
        return torch.cat([each.to(shift.dtype) for each in sums], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, shift, places = ctx.saved_tensors
        for_powers, for_target, *for_all = grad.split(1, 1)
        powers = (logits - shift).exp_()
        result = powers * for_powers if torch.is_grad_enabled() else powers.mul_(for_powers)
        if logits.shape[1]:
            result.scatter_add_(1, places.clamp(min=0), torch.where(places >= 0, for_target, 0))
        return result.add_(*for_all) if for_all else result, None, None, None


def _class_sums(logits: Tensor, shift: Tensor, places: Tensor, smooths: bool) -> Tensor:
    if not isinstance(logits, ContextTensor):
        return _ClassSums.apply(logits, shift, places, smooths)
    own = (local_of(each, logits.sharding) for each in (logits, shift, places))
    return wrap(_ClassSums.apply(*own, smooths), logits.sharding)


@rule("cross_entropy")
def over_classes(
    func: Function, input: SplitTensor, target: Tensor, **kwargs: Any
) -> Tensor | None:
    split, local = input.sharding, input.local
    target = target.whole() if isinstance(target, ContextTensor) else target
    if (
        (options := LossOptions.of(kwargs)) is None
        or options.weight is not None
        or split.dim != 1
        or (isinstance(local, ContextTensor) and local.sharding.dim == 1)
        or type(target) is not Tensor
        or target.dtype != torch.int64
        or target.shape != input.shape[:1] + input.shape[2:]
    ):
        return None
    _, ignore_index, reduction, smoothing = options
    counted, shift = target != ignore_index, largest(local, split)
    places = split.local_indices(torch.where(counted, target, 0)).unsqueeze(1)
    sums = reduce_from(_class_sums(local, shift, places, bool(smoothing)), split.group)
    powers, score, *total = sums.unbind(1)
    if smoothing:
        score = torch.lerp(score, total[0] / split.ownership.size, smoothing)
    result = torch.where(counted, powers.log() - (score - shift.squeeze(1)), 0)
    if reduction != "none":
        result = result.sum() / (counted.sum() if reduction == "mean" else 1)
    return result if autocast_dtype(input.device) else result.to(input.dtype)


@rule("cross_entropy", "nll_loss", in_context=True)
def over_tokens(func: Function, input: SplitTensor, target: Tensor, **kwargs: Any) -> Tensor | None:
    split, positions = input.sharding, input.shape[:1] + input.shape[2:]
    are_labels = not target.is_floating_point()
    if (
        (options := LossOptions.of(kwargs)) is None
        or input.dim() < 2
        or split.dim == 1
        or target.shape != (positions if are_labels else input.shape)
    ):
        return None
    weight, ignore_index, reduction, _ = options
    by_position = split.at(max(split.dim - 1, 0))
    if are_labels:
        calls.compare_targets(split.group, target)
    own = input.local, local_of(target, by_position if are_labels else split)
    weight = None if weight is None else replicated(weight, split)
    # A sum in 16 bits may overflow where the mean does not.
    how = "none" if reduction == "none" or input.itemsize < 4 else "sum"
    losses = func(*own, **kwargs | {"weight": weight, "reduction": how})
    if reduction == "none":
        return wrap(losses, by_position)
    total = reduce_from(losses.sum(dtype=wide(losses.dtype)), split.group)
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
