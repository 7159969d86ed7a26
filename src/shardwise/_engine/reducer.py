"""Catches gradients as autograd delivers them, and averages them across the ranks.

Note [Joining a backward pass]
A rank whose loss touched none of the parameters, or that ran fewer micro-batches, reaches
`step()` while the others are in backward. Each pass is therefore announced, and a rank that
finds the others there runs an empty pass beside theirs: its gradients count as zero.
"""

import abc
import functools
import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from shardwise._comm.agreement import digest
from shardwise._comm.group import Group
from shardwise._comm.transport import Work
from shardwise._engine.gradients import Gradients
from shardwise._engine.schedule import Schedule
from shardwise._errors import DivergenceError, ShardwiseError
from shardwise._params.bucket import Bucket, master_dtype
from shardwise._params.slot import Slot
from shardwise._torch.autograd import AfterBackward, accumulator, in_backward, never_compiled
from shardwise._torch.tensors import ignoring_subclasses

_MOST_IN_FLIGHT = 2  # bounds the memory of buckets that are on their way


@dataclass
class _Pass:
    reduces: bool  # False under `no_sync`
    inherited: str  # a digest of the gradients that it adds to
    end: AfterBackward | None = None
    accumulating: bool = False  # autograd has delivered a complete gradient
    in_flight: deque[Work] = field(default_factory=deque)


class _Report(NamedTuple):
    """What a rank tells the others when its backward pass ends."""

    inherited: str
    present: int  # a bit for each parameter that has a gradient here
    unreduced: list[int]  # buckets
    order: list[int]


class Reducer(Gradients):
    """Subclasses decide where a gradient waits to be reduced, and what `param.grad` is."""

    def __init__(
        self, group: Group, reduce_dtype: torch.dtype | None, schedule: Schedule | None
    ) -> None:
        """Without a schedule, buckets go when `backward_passed` says so or when backward ends."""
        super().__init__(group)
        self._reduce_dtype, self._schedule = reduce_dtype, schedule
        self._pass: _Pass | None = None
        self._shown: dict[Slot, Tensor] = {}  # what we last put in `param.grad`
        self._averaged: set[Slot] = set()  # those that hold other ranks' contributions
        self._staged: dict[Bucket, set[Slot]] = {}  # local contributions that are not reduced yet
        self._numbers: dict[Bucket, int] = {}
        self.nodes: dict[Slot, Node] = {}
        self._hooks: dict[Slot, list[RemovableHandle]] = {}

    # What subclasses provide.

    @abc.abstractmethod
    def _destination(self, slot: Slot) -> tuple[Tensor, bool]:
        """Where a local contribution goes, and whether that place holds nothing yet."""

    @abc.abstractmethod
    def _before_accumulate(self, slot: Slot) -> None: ...

    @abc.abstractmethod
    def _collect(self, slot: Slot) -> None:
        """Take what autograd or the user has put in `param.grad`."""

    @abc.abstractmethod
    def _reduce(self, bucket: Bucket, staged: set[Slot]) -> Work: ...

    @abc.abstractmethod
    def _complete(self, present: list[Slot]) -> None:
        """Every reduction has ended, and some rank had a gradient for each of these."""

    @abc.abstractmethod
    def _discard(self, slots: list[Slot]) -> None:
        """These have just been taken out of `_shown`, `_averaged` and `_staged`."""

    @abc.abstractmethod
    def _edits(self) -> object:
        """Differs between ranks that have edited their averaged gradients differently."""

    def _is_intact(self, slot: Slot, grad: Tensor | None) -> bool:
        return grad is self._shown.get(slot)

    def dtype_of(self, bucket: Bucket) -> torch.dtype:
        usual = master_dtype(bucket.dtype)
        return self._reduce_dtype or usual if usual.is_floating_point else usual

    # Hooks.

    def add(self, buckets: list[Bucket]) -> None:
        super().add(buckets)
        self._numbers = {bucket: number for number, bucket in enumerate(self.buckets)}
        for bucket in buckets:
            if self.dtype_of(bucket) != bucket.dtype:
                for slot in bucket.slots:
                    slot.param.grad_dtype = None  # type: ignore[attr-defined]
        if self._schedule:
            self._schedule.add(buckets)
        self.rehook()

    def rehook(self) -> None:
        # Weak, since the collector cannot see a cycle that runs through an autograd node.
        reducer = weakref.ref(self)
        for slot, param in self.params.items():
            if (node := accumulator(param)) is not self.nodes.get(slot):
                self.nodes[slot] = node
                self._hooks[slot] = [
                    node.register_prehook(functools.partial(_before, reducer, slot)),
                    node.register_hook(functools.partial(_after, reducer, slot)),
                ]

    def unhook(self) -> None:
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()

    def destination(self, slot: Slot) -> tuple[Tensor, bool]:
        """For an operator that writes its gradient straight into the bucket."""
        self._ensure_pass()
        return self._stage(slot)

    def _stage(self, slot: Slot) -> tuple[Tensor, bool]:
        place = self._destination(slot)
        self._staged.setdefault(slot.bucket, set()).add(slot)
        return place

    def _arrived(self, slot: Slot) -> None:
        running = self._pass
        assert running is not None
        with ignoring_subclasses():
            self._collect(slot)
        running.accumulating = True
        if running.reduces and self._schedule:
            for bucket in self._schedule.arrived(slot):
                self._launch(bucket)

    def backward_passed(self, bucket: Bucket) -> None:
        """See `BackwardProgress`. Under `autograd.grad` no pass is running."""
        running = self._pass
        if running and running.accumulating and running.end and not running.end.failed:
            if any(self.params[slot].requires_grad for slot in bucket.slots):
                self._launch(bucket)

    # A backward pass.

    def _ensure_pass(self) -> None:
        if self._pass is None or self._pass.end is None or self._pass.end.failed:
            self._finish()
            self._begin(reduces=not self.deferring)
            assert self._pass is not None
            self._pass.end = AfterBackward(self._finish)

    def _begin(self, reduces: bool) -> None:
        self._reconcile()
        self._pass = _Pass(reduces, self._state())
        if reduces and self._schedule:
            self.group.post(self._announcement)
            with ignoring_subclasses():
                trainable = frozenset(s for s, param in self.params.items() if param.requires_grad)
            self._schedule.begin(trainable)

    @property
    def _announcement(self) -> str:
        return f"{'' if self._schedule else 'end of '}backward for {self.name}"

    def _launch(self, bucket: Bucket) -> None:
        assert self._pass is not None
        in_flight = self._pass.in_flight
        in_flight.append(self._reduce(bucket, self._staged.pop(bucket, set())))
        while len(in_flight) > _MOST_IN_FLIGHT:
            in_flight.popleft().wait()

    @torch.no_grad()
    def _finish(self) -> None:
        """Also ends a pass that an exception cut short."""
        running = self._pass
        if running is None or not running.reduces:
            self._pass = None
            return
        try:
            reports = self._reduce_the_rest(running)
        finally:
            self._pass = None
        present = functools.reduce(int.__or__, (report.present for report in reports))
        self._complete([slot for bit, slot in enumerate(self.params) if present >> bit & 1])
        self._averaged = set(self._shown)
        _require_one_state([report.inherited for report in reports])

    def _reduce_the_rest(self, running: _Pass) -> list[_Report]:
        schedule, numbers = self._schedule, self._numbers
        for bucket in schedule.rest() if schedule else ():
            self._launch(bucket)
        report = _Report(
            running.inherited,
            present=self._bits(self._shown)
            | self._bits({s for each in self._staged.values() for s in each}),
            unreduced=[numbers[bucket] for bucket, slots in self._staged.items() if slots],
            order=[numbers[bucket] for bucket in schedule.latest_last] if schedule else [],
        )
        replies = self.group.meet(f"end of backward for {self.name}", tuple(report))
        reports = [_Report(*reply) for reply in replies]
        for number in sorted(
            {number for each in reports for number in each.unreduced}, reverse=True
        ):
            self._launch(self.buckets[number])
        while running.in_flight:
            running.in_flight.popleft().wait()
        if schedule:
            schedule.learn([[self.buckets[number] for number in each.order] for each in reports])
        return reports

    def _bits(self, slots: Collection[Slot]) -> int:
        return sum(1 << bit for bit, slot in enumerate(self.params) if slot in slots)

    # Between passes.

    @torch.no_grad()
    def _reconcile(self) -> None:
        """Catch up with what the user has done to `param.grad`."""
        with ignoring_subclasses():
            changed = [
                slot for slot, param in self.params.items() if not self._is_intact(slot, param.grad)
            ]
            if gone := [slot for slot in changed if slot in self._shown]:
                for slot in gone:
                    del self._shown[slot]
                    self._averaged.discard(slot)
                    self._staged.get(slot.bucket, set()).discard(slot)
                self._discard(gone)
            for slot in changed:
                self._collect(slot)

    def _state(self) -> str:
        return digest((self._bits(self._averaged), self._edits()))

    def tidy(self) -> None:
        if self._pass is None:
            self._reconcile()

    def has(self, slot: Slot) -> bool:
        return slot in self._shown

    def settle(self, purpose: str, note: object = None) -> list[Any]:
        if self._pass and in_backward():
            raise ShardwiseError(
                f"{purpose} was called while backward is running and gradients are incomplete. "
                "Call it afterwards, or use shard(step_in_backward=True)."
            )
        self._finish()
        while True:
            self._reconcile()
            mine = any(self._staged.values()), self._state(), note
            replies = self.group.meet_unless(self._announcement, f"{purpose} of {self.name}", mine)
            if replies is not None and not any(unreduced for unreduced, _, _ in replies):
                _require_one_state([state for _, state, _ in replies])
                return [theirs for _, _, theirs in replies]
            self._begin(reduces=True)
            self._finish()


def _require_one_state(states: list[str]) -> None:
    if different := [rank for rank, state in enumerate(states) if state != states[0]]:
        raise DivergenceError(
            f"Rank {different[0]} has discarded or edited gradients differently from rank 0. "
            "After backward they are sums over all ranks, so zero_grad, clipping and scaling must "
            "be the same everywhere. To drop or weight one rank's batch, scale its loss instead."
        )


@never_compiled
def _before(reference: weakref.ref[Reducer], slot: Slot, _gradients: object) -> None:
    if reducer := reference():
        reducer._ensure_pass()
        reducer._before_accumulate(slot)


@never_compiled
def _after(reference: weakref.ref[Reducer], slot: Slot, _inputs: object, _outputs: object) -> None:
    if reducer := reference():
        with torch.no_grad():
            reducer._arrived(slot)


def store(gradient: Tensor, destination: Tensor, fresh: bool) -> None:
    if not fresh:
        destination.add_(gradient.to(destination.device))
    elif gradient.layout == torch.strided:
        destination.copy_(gradient)
    else:
        destination.zero_().add_(gradient)
