"""Computes one chunk of a formula, and adds its share of the gradients.

Autograd differentiates any formula. The common ones have kernels that need no temporaries.
`F.linear_cross_entropy` would do for one of them, but it computes ignored rows, cannot write into a
bucket, and forms 16-bit gradients before the loss scale is known.
"""

import torch
from torch import Tensor

from shardwise._activations.logits import rowwise
from shardwise._activations.logits.formula import (
    Apply,
    Formula,
    Operand,
    Projection,
    device_of,
    evaluate,
    plain_logits,
)
from shardwise._activations.logits.sums import GradientSums
from shardwise._memory.buffers import allocate
from shardwise._tensor.rules.operands import wide
from shardwise._tensor.tensor import whole_of, wrap


def as_whole_rows(layer: Projection, local: Tensor) -> Tensor:
    return wrap(local, layer.split.at(1)) if layer.split else local


class Kernel:
    """For any formula."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        columns = max(layer.most_columns for layer in formula.layers)
        # Each step's result, and the temporaries of the last step and of backward.
        temporaries = len(formula.layers) + formula.steps + 2
        self.row_bytes = temporaries * columns * wide(formula.layers[0].dtype).itemsize

    def forward(self, ids: Tensor) -> Tensor:
        def read(leaf: Projection | Operand, rows: Tensor) -> Tensor:
            if isinstance(leaf, Operand):
                return leaf.rows(rows, leaf.tensor)
            return as_whole_rows(leaf, leaf.rows(rows))

        return whole_of(evaluate(self.formula, ids, read, {}))

    def both(self, ids: Tensor, grad: Tensor, sums: GradientSums) -> Tensor:
        """Adds the gradients to `sums`, and returns the values."""
        leaves: list[tuple[Projection | Operand, Tensor, Tensor]] = []

        def read(leaf: Projection | Operand, rows: Tensor) -> Tensor:
            is_layer = isinstance(leaf, Projection)
            with torch.no_grad():
                chunk = leaf.rows(rows) if is_layer else leaf.rows(rows, leaf.tensor).detach()  # type: ignore[call-arg,union-attr]
            if any(map(sums.wants, leaf.inputs)):
                leaves.append((leaf, rows, chunk.requires_grad_()))
            return as_whole_rows(leaf, chunk) if isinstance(leaf, Projection) else chunk

        # Checkpointing and offloading must not see what lives for only one chunk.
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.enable_grad(), unhooked:
            values = whole_of(evaluate(self.formula, ids, read, {}))
        if not values.requires_grad:
            return values
        chunks = [chunk for _, _, chunk in leaves]
        grads = torch.autograd.grad(values, chunks, grad, allow_unused=True)
        for (leaf, rows, _), each in zip(leaves, grads, strict=True):
            if each is None:
                continue
            if isinstance(leaf, Projection):
                sums.add_rows(leaf, rows, each)
            elif leaf.by_row:
                sums.of(leaf.tensor, each.dtype).index_add_(0, rows, each)
            else:
                sums.of(leaf.tensor, wide(each.dtype)).add_(each)
        return values.detach()

    def backward(self, ids: Tensor, grad: Tensor, sums: GradientSums) -> None:
        self.both(ids, grad, sums)


class _OnPlainLogits(Kernel):
    def __init__(self, formula: Formula, layer: Projection, index: Tensor | None) -> None:
        super().__init__(formula)
        self.layer, self._index = layer, index

    def layer_rows(self, ids: Tensor) -> Tensor:
        return ids if self._index is None else self._index.index_select(0, ids)

    def operands(self, ids: Tensor) -> list[Tensor]:
        assert isinstance(self.formula, Apply)
        operands = self.formula.operands
        return [each.rows(ids, each.tensor) for each in operands if isinstance(each, Operand)]


class _Logits(_OnPlainLogits):
    """The logits themselves, whose backward does not need them."""

    def backward(self, ids: Tensor, grad: Tensor, sums: GradientSums) -> None:
        sums.add_rows(self.layer, self.layer_rows(ids), grad.to(self.layer.dtype))


class _OneLogit(_OnPlainLogits):
    """One logit of each row is a product of two vectors."""

    def forward(self, ids: Tensor) -> Tensor:
        layer, classes = self.layer, self.operands(ids)[0][:, 0]
        hidden = layer.hidden.index_select(0, self.layer_rows(ids))
        values = hidden.mul_(layer.weight.values.index_select(0, classes)).sum(1)
        return (values + layer.bias.values[classes] if layer.bias else values)[:, None]

    def backward(self, ids: Tensor, grad: Tensor, sums: GradientSums) -> None:
        sums.add_entries(self.layer, self.layer_rows(ids), self.operands(ids)[0][:, 0], grad)


class _CrossEntropy(_OnPlainLogits):
    """One buffer holds in turn a chunk's logits, their log-softmax and their gradient."""

    def __init__(self, formula: Formula, layer: Projection, index: Tensor | None) -> None:
        super().__init__(formula, layer, index)
        self._dtypes = {layer.dtype, wide(layer.dtype)}
        self._buffers: dict[torch.dtype, Tensor] = {}
        self.row_bytes = layer.columns * sum(dtype.itemsize for dtype in self._dtypes)

    def _buffer(self, dtype: torch.dtype, rows: int) -> Tensor:
        size = rows * self.layer.columns
        if dtype not in self._buffers:  # the first chunk is the largest
            self._buffers[dtype] = allocate(size, dtype, device_of(self.layer))
        return self._buffers[dtype][:size].view(rows, self.layer.columns)

    def _log_softmax(self, rows: Tensor) -> Tensor:
        dtype = self.layer.dtype
        scores = self.layer.rows(rows, out=self._buffer(dtype, len(rows)))
        if len(self._dtypes) > 1:
            scores = self._buffer(wide(dtype), len(rows)).copy_(scores)
        return torch.log_softmax(scores, 1, out=scores)

    def forward(self, ids: Tensor) -> Tensor:
        return rowwise.negative_pick(self._log_softmax(self.layer_rows(ids)), *self.operands(ids))

    def both(self, ids: Tensor, grad: Tensor, sums: GradientSums) -> Tensor:
        rows, (labels, scale) = self.layer_rows(ids), self.operands(ids)
        scores = self._log_softmax(rows)
        values, scale = rowwise.negative_pick(scores, labels, scale), scale * grad
        scores.exp_().scatter_add_(1, labels, torch.full_like(scale, -1))
        if scores.dtype == self.layer.dtype:
            sums.add_rows(self.layer, rows, scores, scale)
        else:  # scaled before it is rounded, which is what loss scaling relies on
            rounded = torch.mul(scores, scale, out=self._buffer(self.layer.dtype, len(rows)))
            sums.add_rows(self.layer, rows, rounded)
        return values


def kernel_for(formula: Formula) -> Kernel:
    if plain := plain_logits(formula):
        return _Logits(formula, *plain)
    if isinstance(formula, Apply) and formula.function in (rowwise.cross_entropy, rowwise.pick):
        plain = plain_logits(formula.operands[0])
        if plain and formula.function is rowwise.cross_entropy:
            return _CrossEntropy(formula, *plain)
        if plain and formula.width == 1 and plain[0].dtype.itemsize >= 4:
            return _OneLogit(formula, *plain)
    return Kernel(formula)
