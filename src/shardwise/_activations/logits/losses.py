"""Operators that reduce the classes, and so give an ordinary tensor that is computed in chunks."""

import functools
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._activations.logits import chunks, rowwise
from shardwise._activations.logits.counted import Rows, counted_rows
from shardwise._activations.logits.dispatch import rule
from shardwise._activations.logits.formula import Apply, Formula, Operand, Reindex, no_rows
from shardwise._activations.logits.labels import Labels, most_counted
from shardwise._activations.logits.passing import class_axis
from shardwise._activations.logits.tensor import Function, Logits
from shardwise._tensor import first_pass
from shardwise._tensor.rules.losses import LossOptions
from shardwise._tensor.rules.operands import wide
from shardwise._torch.fake import faking


def _at_every_position(formula: Formula, input: Logits, axis: int, keepdim: bool) -> Tensor:
    shape = input.positions(axis)
    ids = torch.arange(torch.Size(shape).numel(), device=input.device)
    values = chunks.compute(formula, Rows(ids)).view(*shape, formula.width).movedim(-1, axis)
    return values.contiguous() if keepdim else values.squeeze(axis)


def _compare_once(scores: Formula, targets: Tensor) -> None:
    layer = scores.layers[0]
    if layer.split and not layer.usage.compared_targets and not faking():
        layer.usage.compared_targets = True
        first_pass.compare_targets(layer.split.group, targets)


def _before_log_softmax(formula: Formula) -> Formula | None:
    """The logits, if these are their log-probabilities."""
    if isinstance(formula, Reindex):
        inner = _before_log_softmax(formula.inner)
        return None if inner is None else Reindex(inner, formula.index)
    if isinstance(formula, Apply) and formula.function is rowwise.log_softmax:
        same_history = bool(formula.inputs) == bool(formula.operands[0].inputs)
        return formula.operands[0] if same_history else None
    return None


@rule("logsumexp", "special_logsumexp", "argmax", "argmin", "amax", "amin")
def reduce_classes(
    func: Function, input: Logits, dim: Any = None, keepdim: bool = False, *, axis: Any = None
) -> Tensor | None:
    if (axis := class_axis(input, axis if dim is None else dim)) is None:
        return None
    own = {"logsumexp": rowwise.logsumexp, "argmax": rowwise.argmax}
    function = own.get(operators.name_of(func).removeprefix("special_"))
    formula = Apply(function or (lambda chunk: func(chunk, 1, True)), [input.matrix()])
    return _at_every_position(formula, input, axis, keepdim)


@rule("sum", "mean")
def add_up(
    func: Function,
    input: Logits,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    axis: Any = None,
) -> Tensor | None:
    """The classes, alone or with other dimensions."""
    dim = axis if dim is None else dim
    dims = list(dim) if isinstance(dim, list | tuple) else [] if dim is None else [dim]
    dims = dims or list(range(input.dim()))
    if not (layout := input.classes) or all(class_axis(input, each) is None for each in dims):
        return None
    result = func(input.new_zeros(1), dtype=dtype).dtype  # which autocast may change
    if not result.is_floating_point:
        return None

    def row_sums(chunk: Tensor) -> Tensor:
        return chunk.to(dtype or chunk.dtype).to(wide(result)).sum(1, keepdim=True)

    sums = _at_every_position(Apply(row_sums, [input.matrix()]), input, layout.axis, keepdim=True)
    if operators.name_of(func) == "mean":
        sums = sums / input.shape[layout.axis]
    total: Tensor = func(sums, dims, keepdim)
    return total.to(result)


@rule("max")
def largest(func: Function, input: Logits, dim: Any = None, keepdim: bool = False) -> Any:
    if (axis := class_axis(input, dim)) is None:
        return None
    index = input.argmax(axis, keepdim=True)
    values = input.gather(axis, index)
    pair = (values, index) if keepdim else (values.squeeze(axis), index.squeeze(axis))
    return torch.return_types.max(pair)


@rule("take_along_dim")
def take_along_dim(func: Function, input: Logits, indices: Tensor, dim: Any = None) -> Any:
    return gather(func, input, dim, indices)


@rule("gather")
def gather(func: Function, input: Logits, dim: int, index: Tensor) -> Tensor | None:
    if (axis := class_axis(input, dim)) is None or index.dim() != input.dim():
        return None
    classes = index.movedim(axis, -1)
    if classes.shape[:-1] != input.positions(axis) or index.dtype != torch.int64:
        return None
    scores, picks = input.matrix(), Operand(classes[None].flatten(0, -2).clone(), True)
    _compare_once(scores, index)
    if picks.width == 1 and (logits := _before_log_softmax(scores)):
        minus_one = torch.full_like(picks.tensor, -1, dtype=wide(input.dtype))
        formula = Apply(rowwise.cross_entropy, [logits, picks, Operand(minus_one, True)])
    else:
        formula = Apply(rowwise.pick, [scores, picks])
    return _at_every_position(formula, input, axis, keepdim=True).to(input.dtype)


@rule("cross_entropy", "nll_loss")
def loss(func: Function, input: Logits, target: Tensor, **kwargs: Any) -> Tensor | None:
    if (
        (axis := class_axis(input, min(1, input.dim() - 1))) is None
        or (options := LossOptions.of(kwargs)) is None
        or target.dtype != torch.int64  # probabilities are as large as the logits
        or target.shape != input.positions(axis)
        or (options.weight is not None and options.weight.requires_grad)
    ):
        return None
    weight, ignore_index, reduction, smoothing = options
    most = most_counted(target, ignore_index)
    target = target.plain if isinstance(target, Labels) else target
    scores, labels = input.matrix(), target.reshape(-1, 1)
    sample = no_rows(scores, input.device)
    dtype = func(sample, labels[:0, 0], **kwargs | {"reduction": "none"}).dtype
    _compare_once(scores, labels)
    counted = labels != ignore_index
    labels, scale = torch.where(counted, labels, 0), counted.to(wide(input.dtype))
    if weight is not None:
        scale = scale * weight.index_select(0, labels[:, 0])[:, None]
    formula = _row_losses(func, scores, labels, scale, counted, weight, smoothing)
    rows = counted_rows(counted[:, 0], any(layer.split for layer in scores.layers), most)
    # As in torch, an ignored row gets no gradient even from an infinite one, such as that of 0 / 0.
    if reduction == "none":
        values = chunks.compute(formula, rows)
        values = values.new_zeros(labels.shape).index_copy(0, rows.ids, values)
        return torch.where(counted, values, 0).view(target.shape).to(dtype)
    total = torch.where(counted.any(), chunks.compute_sum(formula, rows), 0)
    return (total / scale.sum() if reduction == "mean" else total).to(dtype)


def _row_losses(
    func: Function,
    scores: Formula,
    labels: Tensor,
    scale: Tensor,
    counted: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
) -> Formula:
    by_row = [Operand(labels, True), Operand(scale, True)]
    if operators.name_of(func) == "nll_loss":
        if logits := _before_log_softmax(scores):
            return Apply(rowwise.cross_entropy, [logits, *by_row])
        return Apply(rowwise.negative_pick, [scores, *by_row])
    if not label_smoothing:
        return Apply(rowwise.cross_entropy, [scores, *by_row])
    weights = [] if weight is None else [Operand(weight[None].clone(), False)]
    function = functools.partial(rowwise.smoothed_cross_entropy, label_smoothing)
    return Apply(function, [scores, *by_row, Operand(counted, True), *weights])
