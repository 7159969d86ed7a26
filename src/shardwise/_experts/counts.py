"""How many tokens each rank sends to each expert: the one thing that the host has to wait for.

Note [Counting once]
A recomputation routes as its forward pass did, so it uses that pass's counts. The
autograd node that asks for it tells which pass that was, since nodes are numbered in order: a
reentrant checkpoint's node comes just before its calls, and any other comes after them.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._errors import ShardwiseError
from shardwise._memory.elements import chunk_sums
from shardwise._params.stage3.saved import hooks_in_force
from shardwise._torch.autograd import backward_number, in_backward, in_custom_function
from shardwise._torch.fake import faking
from shardwise._torch.node_order import next_node_number, running_node_number

_REENTRANT_CALLS = 256  # remembered for each layer, since no graph says when they are over


class Needs(NamedTuple):
    """Which gradients are wanted."""

    tokens: bool
    weights: bool  # the router's
    any: bool

    @classmethod
    def of_group(cls, ranks: Iterable[Sequence[bool]]) -> "Needs":
        return cls(*map(any, zip(*ranks, strict=True)))


@dataclass(eq=False)
class Counts:
    """Of one call of a layer."""

    own: tuple[int, ...]  # for each expert
    slots: int  # of this rank, also those that name no expert
    needs: Needs
    by_rank: list[tuple[int, ...]] | None = None  # None unless the whole group made the call
    serial: int = 0  # among the calls that the whole group made
    is_intact: bool = True  # no recomputation has run without the whole group
    number: int = field(default_factory=next_node_number)
    region: object = None  # calls that are recomputed together have the same


def count(experts: Tensor, size: int, compared: list[Tensor]) -> tuple[tuple[int, ...], int]:
    """`experts` has each slot's choice, and `size` for none.

    A checksum of `compared` comes to the host with the counts.
    """
    slots = len(experts)
    if faking() or experts.is_meta:  # there are no values, so assume an even load
        return tuple(slots // size + (expert < slots % size) for expert in range(size)), 0
    # `bincount` would wait a second time.
    totals = experts.new_zeros(size + 1).index_add_(0, experts, torch.ones_like(experts))
    sums = [chunk_sums(each).to(experts.device, non_blocking=True) for each in compared]
    numbers = tuple((torch.cat([totals, *sums]) if sums else totals).tolist())
    return numbers[:size], hash(numbers[size + 1 :])


class History:
    """One layer's counts, for as long as their passes may be recomputed."""

    def __init__(self) -> None:
        self._in_graphs: weakref.WeakSet[Counts] = weakref.WeakSet()
        self._reentrant: deque[Counts] = deque(maxlen=_REENTRANT_CALLS)
        self._repeat: tuple[int, int] | None = None  # the backward pass and its node
        self._remaining: deque[weakref.ref[Counts]] | None = None

    def add(self, counts: Counts) -> None:
        if in_backward():
            return
        if in_custom_function():
            self._reentrant.append(counts)
        elif counts.needs.any:
            pack = hooks_in_force()[0]
            pack = (getattr(pack, "outer", None) or [pack])[0]  # under those of stage 3
            counts.region = id(getattr(pack, "__self__", pack))
            self._in_graphs.add(counts)

    def recall(self, name: str, slots: int) -> Counts | None:
        """Those of the call that is being recomputed. None if that is not certain."""
        if not in_backward() or (node := running_node_number()) is None:
            return None
        if (repeat := (backward_number(), node.number)) != self._repeat:
            calls = self._calls(node.number, node.is_checkpoint)
            self._repeat, self._remaining = repeat, deque(map(weakref.ref, calls)) or None
        if self._remaining is None:
            return None
        counts = self._remaining.popleft()() if self._remaining else None
        if counts is None or counts.slots != slots:
            raise ShardwiseError(
                f"Backward runs {name} on other tokens than the forward pass that it recomputes. "
                "Do not nest checkpoints around a layer of experts that is called several times."
            )
        return counts

    def _calls(self, number: int, is_reentrant: bool) -> list[Counts]:
        if is_reentrant:
            kept = list(self._reentrant)
            is_complete = len(kept) < _REENTRANT_CALLS or kept[0].number <= number
            return [each for each in kept if each.number > number and is_complete]
        earlier = sorted((e for e in self._in_graphs if e.number <= number), key=lambda e: e.number)
        return [each for each in earlier if each.region == earlier[-1].region]
