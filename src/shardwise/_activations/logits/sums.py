"""The gradients of a formula's inputs, summed over chunks."""

import torch
from torch import Tensor

from shardwise._activations.logits.formula import Formula, Projection
from shardwise._grads import cpu_direct
from shardwise._memory.buffers import allocate
from shardwise._tensor.rules.operands import wide

_PIECES = 8  # of a 16-bit product, whose result is added to an fp32 sum


class GradientSums:
    """In backward, a weight's sum is made in its bucket, unless that would round each chunk."""

    def __init__(self, formula: Formula, in_backward: bool) -> None:
        self._formula, self._in_backward = formula, in_backward
        self._wanted = {id(tensor) for tensor in formula.inputs}
        self._sums: dict[int, Tensor] = {}
        self._delivered: set[int] = set()

    def wants(self, tensor: Tensor | None) -> bool:
        return id(tensor) in self._wanted

    def of(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if id(tensor) not in self._sums:
            self._sums[id(tensor)] = tensor.new_zeros(tensor.shape, dtype=dtype)
        return self._sums[id(tensor)]

    def _of_weight(self, layer: Projection) -> Tensor:
        key, shape, dtype = id(layer.weight_anchor), layer.weight.values.shape, wide(layer.dtype)
        if key not in self._sums:
            sparam = layer.weight.sparam if self._in_backward else None
            if sparam and (place := cpu_direct.destination(sparam, dtype)):
                self._sums[key] = place[0].zero_() if place[1] else place[0]
                self._delivered.add(key)
            else:
                flat = allocate(shape.numel(), dtype, layer.hidden.device)
                self._sums[key] = flat.view(shape).zero_()
        return self._sums[key]

    def add_rows(
        self, layer: Projection, ids: Tensor, grad: Tensor, scale: Tensor | None = None
    ) -> None:
        """`grad * scale` is the gradient of these logits. Scaling the other factors is cheaper."""

        def scaled(rows: Tensor) -> Tensor:
            return rows if scale is None else rows.mul_(scale)

        if self.wants(layer.hidden):
            rows = scaled(grad @ layer.weight.values)
            self.of(layer.hidden, layer.dtype).index_add_(0, ids, rows)
        if self.wants(layer.weight_anchor):
            total, hidden = self._of_weight(layer), layer.hidden.detach().index_select(0, ids)
            if total.dtype == grad.dtype:
                total.addmm_(grad.t(), scaled(hidden))
            else:
                for part, rows in zip(total.chunk(_PIECES), grad.t().chunk(_PIECES), strict=True):
                    part.add_(rows @ hidden)
        if layer.bias_anchor is not None and self.wants(layer.bias_anchor):
            column = grad.sum(0) if scale is None else grad.t() @ scale[:, 0]
            self.of(layer.bias_anchor, wide(layer.dtype)).add_(column)

    def add_entries(self, layer: Projection, ids: Tensor, classes: Tensor, grad: Tensor) -> None:
        """`grad` is the gradient of one logit in each of these rows."""
        if self.wants(layer.hidden):
            rows = layer.weight.values.index_select(0, classes).mul_(grad)
            self.of(layer.hidden, layer.dtype).index_add_(0, ids, rows)
        if self.wants(layer.weight_anchor):
            rows = layer.hidden.detach().index_select(0, ids).mul_(grad)
            self._of_weight(layer).index_add_(0, classes, rows)
        if layer.bias_anchor is not None and self.wants(layer.bias_anchor):
            self.of(layer.bias_anchor, layer.dtype).index_add_(0, classes, grad[:, 0])

    def results(self, factor: Tensor | None = None) -> list[Tensor | None]:
        """For autograd, one for each input. What a bucket takes does not go that way."""
        sums = {key: each for key, each in self._sums.items() if key not in self._delivered}
        for layer in self._formula.layers:
            key, sparam = id(layer.weight_anchor), layer.weight.sparam
            if key in sums and sparam and (place := cpu_direct.destination(sparam)):
                (out, fresh), total = place, sums.pop(key)
                total = total if factor is None else total.mul_(factor)
                out.copy_(total) if fresh else out.add_(total)
        for total in sums.values() if factor is not None else ():
            total.mul_(factor.to(total.device))  # type: ignore[union-attr]
        return [sums.get(id(tensor)) for tensor in self._formula.inputs]
