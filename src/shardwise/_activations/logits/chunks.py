"""Runs a formula in chunks of rows, as one autograd node.

Note [Gradients in forward]
Backward must compute each chunk's logits again: four matrix products where the plain layer has
three. But the gradients of a sum over rows are known in forward, up to one factor. They are formed
there, and backward scales them and adds them to the bucket. That is not done in fp16, where they
would underflow without the loss scale, and only for one loss of a model at a time.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._activations.logits.counted import Rows
from shardwise._activations.logits.formula import Formula, Operand, Projection, evaluate, note_built
from shardwise._activations.logits.kernels import Kernel, as_whole_rows, kernel_for
from shardwise._activations.logits.sums import GradientSums
from shardwise._errors import ShardwiseError
from shardwise._tensor.casting import without_autocast
from shardwise._tensor.collectives import TypedFunction
from shardwise._tensor.rules.operands import wide
from shardwise._tensor.tensor import whole_of
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.replay import graph_is_retained


def _start(formula: Formula) -> Kernel:
    for layer in formula.layers:
        layer.check()
    return kernel_for(formula)


def _gradient_bytes(formula: Formula) -> int:
    trained = [layer for layer in formula.layers if layer.weight_anchor is not None]
    return sum(layer.weight.values.numel() * wide(layer.dtype).itemsize for layer in trained)


def _chunks(kernel: Kernel, rows: Rows, held_bytes: int = 0) -> Iterator[slice]:
    layer = kernel.formula.layers[0]
    return rows.chunks(layer.usage.rows_in_chunk(len(layer.hidden), kernel.row_bytes, held_bytes))


def compute(formula: Formula, rows: Rows) -> Tensor:
    ids = rows.ids
    with torch.no_grad(), without_autocast(ids.device):
        kernel, new = _start(formula), torch.zeros if rows.wanted else torch.empty
        values = new(len(ids), formula.width, dtype=formula.dtype, device=ids.device)
        for chunk in _chunks(kernel, rows):
            values[chunk] = kernel.forward(ids[chunk])
    return _with_history(values, formula, rows, None)


def compute_sum(formula: Formula, rows: Rows) -> Tensor:
    """Of a single column. See Note [Gradients in forward]."""
    ids = rows.ids
    kernel = _start(formula)
    if not (formula.inputs and torch.is_grad_enabled() and _may_start_early(formula, len(ids))):
        return compute(formula, rows).sum()
    with torch.no_grad(), without_autocast(ids.device):
        sums = GradientSums(formula, in_backward=False)
        values = torch.zeros(len(ids), 1, dtype=formula.dtype, device=ids.device)
        ones = torch.ones_like(values)
        for chunk in _chunks(kernel, rows, _gradient_bytes(formula)):
            values[chunk] = kernel.both(ids[chunk], ones[chunk], sums)
    if _gradient_bytes(formula):
        formula.layers[0].usage.early_sums = weakref.ref(sums)
    return _with_history(values.sum(), formula, rows, sums)


def _may_start_early(formula: Formula, rows: int) -> bool:
    """Ranks that split a vocabulary could decide differently, and then not meet."""
    for layer in formula.layers:
        if layer.dtype == torch.float16 or layer.split:
            return False
    nbytes = _gradient_bytes(formula)  # not worth holding if the logits are smaller
    return nbytes <= 4 * rows * formula.layers[0].width and formula.layers[0].usage.has_room_for(
        nbytes
    )


def _with_history(
    values: Tensor, formula: Formula, rows: Rows, sums: GradientSums | None
) -> Tensor:
    if not (formula.inputs and torch.is_grad_enabled()):
        return values
    return _Chunked.apply([values], formula, rows, sums, *formula.inputs)


@compiled_only_inline
class _Chunked(TypedFunction):
    """It saves nothing through hooks; see Note [Holding the gathered weight]."""

    @staticmethod
    def forward(
        ctx: Any,
        result: list[Tensor],
        formula: Formula,
        rows: Rows,
        sums: GradientSums | None,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.formula, ctx.rows, ctx.sums = formula, rows, sums
        ctx.set_materialize_grads(False)
        return result.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        formula, rows, sums, ctx.sums = ctx.formula, ctx.rows, ctx.sums, None
        if formula is None:
            raise ShardwiseError(
                "Trying to backward through the graph a second time, after the chunked loss has "
                "freed what it needs. Pass retain_graph=True to the first backward."
            )
        if not graph_is_retained():
            ctx.formula = ctx.rows = None
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if sums is None or torch.is_grad_enabled():
            grads = pull_back(formula, rows, grad.expand(len(rows.ids), formula.width))
        else:
            for layer in formula.layers:
                layer.check()
            grads = sums.results(grad)
        return None, None, None, None, *grads


def pull_back(formula: Formula, rows: Rows, grad: Tensor) -> list[Tensor | None]:
    """In backward: the gradients of the formula's inputs, from that of these rows."""
    ids = rows.ids
    with without_autocast(ids.device):
        kernel = _start(formula)
        if torch.is_grad_enabled():
            return _with_graph(formula, ids, grad)
        sums = GradientSums(formula, in_backward=True)
        for chunk in _chunks(kernel, rows):
            kernel.backward(ids[chunk], grad[chunk], sums)
        return sums.results()


def _with_graph(formula: Formula, ids: Tensor, grad: Tensor) -> list[Tensor | None]:
    # One input may depend on another, and the gradient of that way is not ours to give.
    aliases = {id(each): each.view_as(each) for each in formula.inputs}

    def read(leaf: Projection | Operand, rows: Tensor) -> Tensor:
        if isinstance(leaf, Operand):
            return leaf.rows(rows, aliases.get(id(leaf.tensor), leaf.tensor.detach()))
        return as_whole_rows(leaf, leaf.tracked_rows(rows, aliases))

    note_built(formula.layers[0], len(ids), "create_graph=True")
    values = whole_of(evaluate(formula, ids, read, {}))
    inputs = list(aliases.values())
    return list(torch.autograd.grad(values, inputs, grad, create_graph=True, allow_unused=True))
