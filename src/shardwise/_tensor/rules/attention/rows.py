"""Attention of one rank's queries to all keys, forward and backward, without communication.

Note [Causal attention without a mask]
A rank's queries are a few runs of the sequence. A run sees all keys before it, and its own keys
under the kernel's causal mode. The two results are merged by their log-sum-exp. Given the merged
output and log-sum-exp, each block's backward yields its exact share of the gradients.
"""

import abc
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._tensor.randomness import random_states, same_random_state_after, set_random_states
from shardwise._torch.attention import Block, Kernel

_CHUNK_ROWS = 512


class Operands(NamedTuple):
    """Each is (batch, heads, tokens, width). The mask may broadcast."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None


class Run(NamedTuple):
    """Adjacent queries."""

    rows: slice  # of the local tensor
    diagonal: int | None  # the last key that the first of them sees; None if they see all


@dataclass(frozen=True)
class Rows(abc.ABC):
    runs: list[Run]
    dropout: float
    scale: float | None

    @abc.abstractmethod
    def forward(self, operands: Operands, out: Tensor, lse: Tensor) -> Any:
        """Fills `out`, and `lse` if backward needs it. Returns the state for backward."""

    @abc.abstractmethod
    def backward(
        self, operands: Operands, grad: Tensor, results: list[Tensor], state: Any, grads: Any
    ) -> None:
        """Adds to those of `grads` that are not None. `results` are `out` and `lse`."""


def _cut(operands: Any, rows: slice, keys: slice) -> list[Any]:
    """Views of the operands, or of their gradients."""
    query, key, value, mask = operands
    if mask is not None:
        mask = mask[:, :, rows] if mask.shape[2] > 1 else mask
        mask = mask[..., keys] if mask.shape[3] > 1 else mask
    cuts = (query, rows), (key, keys), (value, keys)
    return [*(None if each is None else each[:, :, cut] for each, cut in cuts), mask]


def _add(totals: list[Tensor | None], terms: Any) -> None:
    for total, term in zip(totals, terms, strict=True):
        if total is not None:
            total += term.sum_to_size(total.shape)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), -math.inf)


@dataclass(frozen=True)
class Fused(Rows):
    """See Note [Causal attention without a mask]. It takes a mask or a diagonal, but not both."""

    kernel: Kernel

    def _blocks(self, operands: Operands) -> Iterator[tuple[slice, slice, Block]]:
        """Those that start at the first key come first for their rows."""
        length = operands.key.shape[2]
        for rows, diagonal in self.runs:
            start = length if diagonal is None else min(diagonal, length)
            side = min(rows.stop - rows.start, length - start)
            middle = rows.start + side  # queries from here on see every key
            for own, keys, causal in [
                (rows, slice(0, start), False),
                (slice(rows.start, middle), slice(start, start + side), True),
                (slice(middle, rows.stop), slice(start, length), False),
            ]:
                if own.start < own.stop and keys.start < keys.stop:
                    query, key, value, mask = _cut(operands, own, keys)
                    bias = None if mask is None else _additive(mask, query.dtype)
                    yield (
                        own,
                        keys,
                        Block(query, key, value, bias, self.dropout, causal, self.scale),
                    )

    def forward(self, operands: Operands, out: Tensor, lse: Tensor) -> Any:
        states = []
        for rows, keys, block in self._blocks(operands):
            its_out, its_lse, state = self.kernel.forward(block)
            states.append(state)
            if keys.start:
                weight = (its_lse - lse[:, :, rows]).sigmoid().unsqueeze(-1)
                its_out = out[:, :, rows].to(lse.dtype).lerp(its_out.to(lse.dtype), weight)
                its_lse = torch.logaddexp(its_lse, lse[:, :, rows])
            out[:, :, rows], lse[:, :, rows] = its_out, its_lse
        return states

    def backward(
        self, operands: Operands, grad: Tensor, results: list[Tensor], state: Any, grads: Any
    ) -> None:
        for (rows, keys, block), own in zip(self._blocks(operands), state, strict=True):
            its_grad, out, lse = (each[:, :, rows] for each in (grad, *results))
            terms = self.kernel.backward(block, its_grad, out, lse, own, grads[3] is not None)
            _add(_cut(grads, rows, keys), terms)


@dataclass(frozen=True)
class Recomputed(Rows):
    """Torch's own attention on a bounded number of rows at a time, which backward runs again."""

    def _chunks(self, length: int) -> Iterator[tuple[slice, slice, int | None]]:
        for rows, diagonal in self.runs:
            for start in range(rows.start, rows.stop, _CHUNK_ROWS):
                chunk = slice(start, min(start + _CHUNK_ROWS, rows.stop))
                if diagonal is None:
                    yield chunk, slice(0, length), None
                else:
                    first = diagonal + start - rows.start
                    yield chunk, slice(0, min(length, first + chunk.stop - start)), first

    def _attend(self, operands: list[Any], diagonal: int | None) -> Tensor:
        query, key, value, mask = operands
        if diagonal is not None:
            shape = query.shape[2], key.shape[2]
            seen = torch.ones(shape, dtype=torch.bool, device=query.device).tril(diagonal)
            mask = seen if mask is None else _additive(mask, query.dtype).where(seen, -math.inf)
        grouped = key.shape[1] != query.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, self.dropout, scale=self.scale, enable_gqa=grouped
        )

    def forward(self, operands: Operands, out: Tensor, lse: Tensor) -> Any:
        states = random_states() if self.dropout else None
        for rows, result in self.results(operands):
            out[:, :, rows] = result
        return states

    def results(self, operands: Operands) -> Iterator[tuple[slice, Tensor]]:
        for rows, keys, diagonal in self._chunks(operands.key.shape[2]):
            yield rows, self._attend(_cut(operands, rows, keys), diagonal)

    def backward(
        self, operands: Operands, grad: Tensor, results: list[Tensor], state: Any, grads: Any
    ) -> None:
        with same_random_state_after() if state else contextlib.nullcontext():
            if state:
                set_random_states(state)
            for rows, keys, diagonal in self._chunks(operands.key.shape[2]):
                inputs, totals = _cut(operands, rows, keys), _cut(grads, rows, keys)
                wanted = [index for index, total in enumerate(totals) if total is not None]
                for index in wanted:
                    inputs[index] = inputs[index].detach().requires_grad_()
                with torch.enable_grad():
                    result = self._attend(inputs, diagonal)
                terms = torch.autograd.grad(result, [inputs[i] for i in wanted], grad[:, :, rows])
                _add([totals[index] for index in wanted], terms)
