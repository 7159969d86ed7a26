"""What the output layer and its loss will take, for a memory budget."""

import weakref

import torch
from torch import Tensor, nn

from shardwise._activations.chunked_loss import ChunkedLoss
from shardwise._activations.logits.output_layer import find_output_layers
from shardwise._activations.logits.tensor import Logits
from shardwise._activations.projection import Holdings, ParamCost
from shardwise._tensor.tensor import in_context, innermost, splits_of


class Head:
    """The loss is always chunked, since ranks that chose differently would not stay in step."""

    def __init__(self, model: nn.Module, chunked_loss: ChunkedLoss) -> None:
        self.loss, layers = chunked_loss, find_output_layers(model)
        self.modules = weakref.WeakSet(each for layer in layers for each in layer.modules)
        self.is_bare = model in self.modules  # a product that no module of its own surrounds
        self.is_built = False  # the latest training step needed the logits themselves
        self._weight = weakref.ref(layers[-1].weight) if layers else lambda: None
        self._classes, self._most = layers[-1].classes if layers else 0, chunked_loss.chunk_bytes
        self._logits = self._gradient = self._rows = 0  # bytes; the first two in fp32

    def _cost(self, holdings: Holdings) -> ParamCost | None:
        return (
            holdings.params.get(weight)
            if isinstance(weight := self._weight(), nn.Parameter)
            else None
        )

    def prepare(self, hidden: Tensor) -> int:
        """Sizes the chunks, from shapes alone. Returns the working memory in forward."""
        if (weight := self._weight()) is None or not hidden.dim():
            return 0
        itemsize, rows = max(hidden.itemsize, 4), hidden.shape[:-1].numel()
        if in_context(hidden):
            rows = -(-rows // splits_of(hidden)[0].group.size)
        self._logits = rows * self._classes * itemsize
        self._gradient = weight.shape.numel() * itemsize * weight.requires_grad
        self._rows = 4 * rows * hidden.shape[-1] * hidden.itemsize
        chunks = max(self._gradient, self._logits // 8, 8 * self._classes * itemsize)
        self.loss.chunk_bytes = min(self._gradient + chunks, max(self._most, 2 * self._gradient))
        return self._rows + (3 * self._logits if self.is_built else self.loss.chunk_bytes)

    def backward_work(self, holdings: Holdings) -> int:
        """Beside the layer's gradient bucket, which the chunks' sum may be made in."""
        cost = self._cost(holdings)
        bucket = cost.bucket.kept + cost.bucket.in_flight + cost.gradient if cost else 0
        chunks = self.loss.chunk_bytes - min(self._gradient, bucket)
        return self._rows + max(chunks, self._gradient)

    def count_output(self, output: list[Tensor], holdings: Holdings) -> int:
        """What stand-ins hold for as long as the caller does. Returns more working memory."""
        if not any(isinstance(innermost(each), Logits) for each in output):
            return 0
        if cost := self._cost(holdings):
            holdings.pinned.add(cost.bucket.unit)
        if (weight := self._weight()) is not None and torch.is_autocast_enabled(weight.device.type):
            holdings.steady["weights"] += 2 * weight.shape.numel()
        if not (self.is_built or self.loss.was_built):
            return 0
        holdings.steady["logits"] = self.loss.logits_bytes
        return 3 * self._logits
