"""A matrix that is not built: how to compute any of its rows from the output layer's input."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._activations.logits.snapshot import Carry, Snapshot
from shardwise._activations.logits.usage import Usage
from shardwise._errors import ShardwiseError
from shardwise._log import warn_at_user_line
from shardwise._tensor.casting import autocast_dtype
from shardwise._tensor.collectives import tracked
from shardwise._tensor.split import Split
from shardwise._torch.observation import write_counter
from shardwise._torch.tensors import ignoring_subclasses


class Formula:
    """It never changes, so what is derived from it is safe from later writes."""

    width: int
    dtype: torch.dtype
    layers: tuple["Projection", ...] = ()
    inputs: tuple[Tensor, ...] = ()  # those that get a gradient
    steps = 0  # operators, each of which makes a temporary


class Projection(Formula):
    """`hidden @ weight.T + bias`. With a split vocabulary, these are this rank's columns."""

    def __init__(
        self, usage: Usage, hidden: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None
    ) -> None:
        self.usage, self.split = usage, split
        self.sequences = len(hidden) if hidden.dim() > 2 else 1
        rows = hidden.reshape(-1, hidden.shape[-1])
        # Only a weight gradient makes torch forbid a later write to the input.
        self.hidden = rows if tracked(weight) else rows.clone()
        self._writes = write_counter(self.hidden)
        self.weight, self.weight_anchor = self._hold(weight)
        self.bias: Snapshot | None = None
        self.bias_anchor: Tensor | None = None
        if bias is not None:
            self.bias, self.bias_anchor = self._hold(bias)
        self.columns, self.dtype = len(self.weight.values), hidden.dtype
        self.width = split.ownership.size if split else self.columns
        # Ranks that split a vocabulary unevenly must still cut the same chunks.
        shares = map(split.ownership.count, range(split.group.size)) if split else [self.columns]
        self.most_columns = max(shares)
        anchors = self.hidden, self.weight_anchor, self.bias_anchor
        self.inputs = tuple(each for each in anchors if each is not None and each.requires_grad)

    @property
    def layers(self) -> tuple["Projection", ...]:  # type: ignore[override]
        return (self,)

    def _hold(self, tensor: Tensor) -> tuple[Snapshot, Tensor | None]:
        """Its values, and a tensor without memory through which its gradient goes."""
        snapshot = self.usage.snapshots.get(id(tensor))
        if snapshot is None or not snapshot.is_of(tensor):
            snapshot = self.usage.snapshots[id(tensor)] = Snapshot(tensor)
        if not tracked(tensor):
            return snapshot, None
        with ignoring_subclasses():
            return snapshot, Carry.apply(tensor, snapshot.values.new_empty(()).expand(tensor.shape))

    def check(self) -> None:
        self.weight.check()
        if self.bias:
            self.bias.check()
        if self._writes():
            raise ShardwiseError(
                "The output layer's input was modified in place, and with chunked_loss=True its "
                "logits are computed only later. Use the out-of-place form of the operator."
            )

    def rows(self, ids: Tensor, out: Tensor | None = None) -> Tensor:
        hidden, weight = self.hidden.detach().index_select(0, ids), self.weight.values.t()
        if self.bias is None:
            return torch.mm(hidden, weight, out=out)
        return torch.addmm(self.bias.values, hidden, weight, out=out)

    def tracked_rows(self, ids: Tensor, aliases: dict[int, Tensor]) -> Tensor:
        """With autograd's own history, which leads to the aliases of `inputs`."""

        def carried(snapshot: Snapshot, anchor: Tensor | None) -> Tensor:
            alias = aliases.get(id(anchor))
            return snapshot.values if alias is None else Carry.apply(alias, snapshot.values)

        hidden = aliases.get(id(self.hidden), self.hidden.detach()).index_select(0, ids)
        bias = carried(self.bias, self.bias_anchor) if self.bias else None
        return F.linear(hidden, carried(self.weight, self.weight_anchor), bias)


class Operand(Formula):
    """An ordinary tensor: one row for each row of the result, or the same for all."""

    def __init__(self, tensor: Tensor, by_row: bool) -> None:
        self.tensor, self.by_row, self.dtype = tensor, by_row, tensor.dtype
        self.width = tensor.shape[-1] if tensor.dim() else 1
        self.inputs = (tensor,) if tensor.requires_grad else ()

    def rows(self, ids: Tensor, tensor: Tensor) -> Tensor:
        return tensor.index_select(0, ids) if self.by_row else tensor


class Reindex(Formula):
    """Its row `i` is row `index[i]` of another."""

    def __init__(self, inner: Formula, index: Tensor) -> None:
        if isinstance(inner, Reindex):
            index = inner.index.index_select(0, index)
            inner = inner.inner
        self.inner: Formula = inner
        self.index: Tensor = index
        self.width, self.dtype, self.steps = inner.width, inner.dtype, inner.steps
        self.layers, self.inputs = inner.layers, inner.inputs


class Apply(Formula):
    """A function that treats each row by itself, under the autocast of the time of the call."""

    def __init__(self, function: Callable[..., Tensor], operands: Sequence[Formula]) -> None:
        self.function, self.operands = function, operands
        self.layers = tuple(dict.fromkeys(layer for each in operands for layer in each.layers))
        self.steps = 1 + sum(each.steps for each in dict.fromkeys(operands))
        device = device_of(self)
        self._device, self._autocast = device.type, autocast_dtype(device)
        with torch.no_grad():
            sample = function(*(no_rows(each, device) for each in operands))
        self.width, self.dtype = sample.shape[1], sample.dtype
        if torch.is_grad_enabled() and function is not stop_gradient and sample.is_floating_point():
            self.inputs = _distinct(tensor for each in operands for tensor in each.inputs)

    def __call__(self, chunks: Sequence[Tensor]) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.inputs)):
            if self._autocast is None:
                return self.function(*chunks)
            with torch.autocast(self._device, self._autocast, cache_enabled=False):
                return self.function(*chunks)


def stop_gradient(chunk: Tensor) -> Tensor:
    return chunk.detach()


class Cast:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, chunk: Tensor) -> Tensor:
        return chunk.to(self.dtype)


def _distinct(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple({id(tensor): tensor for tensor in tensors}.values())


def device_of(formula: Formula) -> torch.device:
    return formula.layers[0].hidden.device


def no_rows(formula: Formula, device: torch.device) -> Tensor:
    """An operator on this gives its result's dtype, or raises what it would on the values."""
    if isinstance(formula, Operand) and not formula.by_row:
        return formula.tensor
    return torch.empty(0, formula.width, dtype=formula.dtype, device=device)


Read = Callable[[Projection | Operand, Tensor], Tensor]


def evaluate(
    formula: Formula, ids: Tensor, read: Read, known: dict[tuple[Formula, int], Tensor]
) -> Tensor:
    """The rows `ids`. Pass an empty `known`."""
    key = formula, id(ids)
    if isinstance(formula, Reindex):
        if key not in known:
            known[key] = formula.index.index_select(0, ids)
        return evaluate(formula.inner, known[key], read, known)
    if key not in known:
        if isinstance(formula, Apply):
            known[key] = formula([evaluate(each, ids, read, known) for each in formula.operands])
        else:
            assert isinstance(formula, Projection | Operand)
            known[key] = read(formula, ids)
    return known[key]


def plain_logits(formula: Formula) -> tuple[Projection, Tensor | None] | None:
    """The layer and its rows, if the formula only chooses rows of an unsplit one or widens them."""
    index: Tensor | None = None
    while not isinstance(formula, Projection):
        if isinstance(formula, Reindex):
            index = formula.index if index is None else formula.index.index_select(0, index)
            formula = formula.inner
        elif isinstance(formula, Apply) and _keeps_values(formula):
            formula = formula.operands[0]
        else:
            return None
    return None if formula.split else (formula, index)


def _keeps_values(formula: Apply) -> bool:
    if not isinstance(formula.function, Cast):
        return formula.function is stop_gradient
    return formula.dtype == torch.float32 and formula.operands[0].dtype.itemsize < 4


def note_built(formula: Formula, rows: int, cause: str) -> None:
    """One position of each sequence, which is what generation reads, is not worth a word."""
    layer, nbytes = formula.layers[0], rows * formula.width * formula.dtype.itemsize
    if not formula.inputs and rows <= layer.sequences:
        return
    layer.usage.was_built = True
    if layer.usage.required or nbytes > layer.usage.chunk_bytes:
        warn_at_user_line(
            "logits built",
            f"{cause} needs the logits themselves, so the chunked loss built them "
            f"({nbytes / 1e6:.3g} MB). The result is the same. To save that memory, use them only "
            "through cross_entropy, log_softmax with gather or nll_loss, logsumexp and argmax.",
        )
