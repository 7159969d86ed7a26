"""Catches gradients as autograd delivers them, and averages them across the ranks.

Note [Joining a backward pass]
A rank whose loss touched none of the parameters, or that ran fewer micro-batches, reaches
`step()` while the others are in backward. Each pass is therefore announced, and a rank that
finds the others there runs an empty pass beside theirs: its gradients count as zero.
"""

import abc
import functools
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.agreement import digest
from shardwise._comm.group import Group
from shardwise._comm.transport import Work
from shardwise._engine.arrivals import Arrivals
from shardwise._engine.gradients import Gradients
from shardwise._engine.join import Join
from shardwise._engine.schedule import Schedule
from shardwise._errors import DivergenceError, ShardwiseError
from shardwise._params.bucket import Bucket, master_dtype
from shardwise._params.slot import Slot
from shardwise._torch.autograd import AfterBackward, in_backward
from shardwise._torch.profiling import named_range
from shardwise._torch.tensors import ignoring_subclasses

_MOST_IN_FLIGHT = 2  # bounds the memory of buckets that are on their way


@dataclass
class _Pass:
    reduces: bool  # False under `no_sync`
    inherited: str  # a digest of the gradients that it adds to
    end: AfterBackward | None = None
    accumulating: bool = False  # autograd has delivered a complete gradient
    in_flight: deque[Work] = field(default_factory=deque)

    @property
    def cut_short(self) -> bool:
        return self.end is not None and self.end.failed


class _Report(NamedTuple):
    """What a rank tells the others when a round of reductions ends."""

    finished: bool  # with its backward pass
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
        self.arrivals = Arrivals(self)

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
        for slot in (slot for bucket in buckets for slot in bucket.slots):
            if self.dtype_of(slot.bucket) != slot.bucket.dtype:
                slot.param.grad_dtype = None
            self.arrivals.watch(slot, slot.param)
        if self._schedule:
            self._schedule.add(buckets)

    def unhook(self) -> None:
        self.arrivals.stop()

    def destination(self, slot: Slot) -> tuple[Tensor, bool]:
        """For an operator that writes its gradient straight into the bucket."""
        self._ensure_pass()
        return self._stage(slot)

    def _stage(self, slot: Slot) -> tuple[Tensor, bool]:
        place = self._destination(slot)
        self._staged.setdefault(slot.bucket, set()).add(slot)
        return place

    def arriving(self, slot: Slot) -> None:
        self._ensure_pass()
        self._before_accumulate(slot)

    @torch.no_grad()
    def arrived(self, slot: Slot) -> None:
        running = self._pass
        assert running is not None
        with ignoring_subclasses():
            self._collect(slot)
        running.accumulating = True
        if running.reduces and self._schedule:
            for bucket in self._schedule.arrived(slot):
                self._launch(bucket)
            if self._schedule.overflowing:
                self._end_round(running, finished=False)

    def backward_passed(self, bucket: Bucket) -> None:
        """See `BackwardProgress`. Under `autograd.grad` no pass is running."""
        running = self._pass
        under_way = running and running.accumulating and not running.cut_short
        if under_way and any(self.params[slot].requires_grad for slot in bucket.slots):
            self._launch(bucket)

    # A backward pass.

    def _ensure_pass(self) -> None:
        if self._pass is None or self._pass.cut_short:
            self.finish_pass()
            if Join.current:
                Join.current.before_backward(self, reduces=not self.deferring)
            self._begin(reduces=not self.deferring)
            assert self._pass is not None
            self._pass.end = AfterBackward(self.finish_pass)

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
        with named_range("reduce"):
            in_flight.append(self._reduce(bucket, self._staged.pop(bucket, set())))
            while len(in_flight) > _MOST_IN_FLIGHT:
                in_flight.popleft().wait()

    @torch.no_grad()
    def finish_pass(self) -> None:
        """Also ends a pass that an exception cut short."""
        running = self._pass
        if running and running.cut_short:
            self._recover()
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

    def _recover(self) -> None:
        """Backward raised. As in autograd, what had not reached `param.grad` by then is lost."""
        for slots in self._staged.values():
            slots.intersection_update(self._shown)

    def _reduce_the_rest(self, running: _Pass) -> list[_Report]:
        reports = self._end_round(running, finished=True)
        while not all(report.finished for report in reports):
            reports = self._end_round(running, finished=True)
        with named_range("reduce"):
            while running.in_flight:
                running.in_flight.popleft().wait()
        if self._schedule:
            orders = dict.fromkeys(tuple(each.order) for each in reports)  # nearly always one
            self._schedule.learn([[self.buckets[n] for n in order] for order in orders])
        return reports

    def _end_round(self, running: _Pass, finished: bool) -> list[_Report]:
        """Reduce every bucket in which a gradient waits on some rank."""
        schedule, numbers = self._schedule, self._numbers
        for bucket in schedule.rest() if schedule else ():
            self._launch(bucket)
        report = _Report(
            finished,
            running.inherited,
            present=self._bits(set(self._shown).union(*self._staged.values())),
            unreduced=[numbers[bucket] for bucket, slots in self._staged.items() if slots],
            order=[numbers[bucket] for bucket in schedule.latest_last] if schedule else [],
        )
        replies = self.group.meet(f"end of backward for {self.name}", tuple(report))
        reports = [_Report(*reply) for reply in replies]
        for number in sorted({n for each in reports for n in each.unreduced}, reverse=True):
            self._launch(self.buckets[number])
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

        def state_and_note() -> object:
            self._reconcile()
            return self._state(), note

        replies = self._meet_between_passes(purpose, state_and_note)
        _require_one_state([state for state, _ in replies])
        return [theirs for _, theirs in replies]

    def _meet_between_passes(self, purpose: str, payload: Callable[[], object]) -> list[Any]:
        """First runs passes until no rank is in one or has anything left to reduce."""
        self.finish_pass()
        while True:
            mine = payload(), any(self._staged.values())
            replies = self.group.meet_unless(self._announcement, f"{purpose} of {self.name}", mine)
            if replies is not None and not any(unreduced for _, unreduced in replies):
                return [theirs for theirs, _ in replies]
            self.run_empty_pass()

    def run_empty_pass(self) -> None:
        self._begin(reduces=True)
        self.finish_pass()

    # See Note [Following the ranks that go on].

    def has_unreduced(self) -> bool:
        self.tidy()
        return any(self._staged.values())

    def progress(self) -> Any:
        """What this rank has done to its averaged gradients without the other ranks."""
        self._reconcile()
        return self._bits(self._averaged)

    def follow(self, progress: Any, leader: int, behind: bool) -> None:
        """Every rank calls it; those that are behind do what the leader has done."""
        if behind:
            with ignoring_subclasses():
                for bit, (slot, param) in enumerate(self.params.items()):
                    if slot in self._averaged and not progress >> bit & 1:
                        param.grad = None
            self._reconcile()


def _require_one_state(states: list[str]) -> None:
    if different := [rank for rank, state in enumerate(states) if state != states[0]]:
        raise DivergenceError(
            f"Rank {different[0]} has discarded or edited gradients differently from rank 0. "
            "After backward they are sums over all ranks, so zero_grad, clipping and scaling must "
            "be the same everywhere. To drop or weight one rank's batch, scale its loss instead."
        )


def store(gradient: Tensor, destination: Tensor, fresh: bool) -> None:
    if not fresh:
        destination.add_(gradient.to(destination.device))
    elif gradient.layout == torch.strided:
        destination.copy_(gradient)
    else:
        destination.zero_().add_(gradient)
