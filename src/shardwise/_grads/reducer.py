"""Catches gradients as autograd delivers them, and averages them across the ranks.

Note [Joining a backward pass]
A rank whose loss touched none of the parameters, or that ran fewer micro-batches, reaches
`step()` while the others are in backward. Each pass is therefore announced, and a rank that
finds the others there runs an empty pass beside theirs: its gradients count as zero.
"""

import abc
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.agreement import digest
from shardwise._comm.group import Group
from shardwise._comm.replies import Replies
from shardwise._comm.transport import Work
from shardwise._errors import DivergenceError, ShardwiseError
from shardwise._grads.arrivals import Arrivals
from shardwise._grads.backward_pass import BackwardPass
from shardwise._grads.gradients import Gradients
from shardwise._grads.join import Join
from shardwise._grads.order import ModelCollectives, Phase, Routine, Schedule
from shardwise._grads.user_hooks import GradientHooks
from shardwise._memory.elements import sum_dtype
from shardwise._params.masters import history
from shardwise._params.param import Bucket, ShardedParam, by_bucket
from shardwise._torch.autograd import AfterBackward, backward_number, in_backward
from shardwise._torch.tensors import ignoring_subclasses

# Small gradients stay in `param.grad` until this many elements can be collected in one go.
_BATCH_ELEMENTS = 1 << 18
_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Reducer(Gradients):
    """Subclasses decide where a gradient waits to be reduced, and what `param.grad` is."""

    latest_backward = -1  # the number of the last pass that reached any sharded parameter

    def __init__(
        self, group: Group, reduce_dtype: torch.dtype | None, schedule: Schedule | None
    ) -> None:
        """Without a schedule, buckets go when `backward_passed` says so or when backward ends."""
        super().__init__(group)
        self._reduce_dtype, self.schedule = reduce_dtype, schedule
        self._pass: BackwardPass | None = None
        self._shown: dict[ShardedParam, Tensor] = {}  # what we last put in `param.grad`
        self._averaged: set[ShardedParam] = set()  # those that hold other ranks' contributions
        self._staged: dict[
            Bucket, set[ShardedParam]
        ] = {}  # local contributions that are not reduced yet
        self._batch: list[ShardedParam] = []
        self._batch_elements = self._batch_limit = self.passes = 0
        self.numbers: dict[Bucket, int] = {}
        self.arrivals = Arrivals(self)
        self._routine = Routine()
        self._users_hooks = GradientHooks() if group.with_replicas.size > 1 else None
        if self._users_hooks and not group.is_fake:
            self.checks.append(self._users_hooks)
        if schedule and group.with_replicas.size > 1 and not group.is_fake:
            self.model_collectives = ModelCollectives(group)

    # What subclasses provide.

    @abc.abstractmethod
    def _destination(self, sparam: ShardedParam) -> tuple[Tensor, bool]:
        """Where a local contribution goes, and whether that place holds nothing yet."""

    @abc.abstractmethod
    def _before_accumulate(self, sparam: ShardedParam, gradient: Tensor | None) -> None:
        """Autograd is about to add to what `param.grad` shows."""

    @abc.abstractmethod
    def _collect(self, bucket: Bucket, sparams: list[ShardedParam]) -> None:
        """Take what autograd or the user has put in `param.grad`."""

    @abc.abstractmethod
    def _reduce(self, bucket: Bucket, staged: set[ShardedParam]) -> Work: ...

    @abc.abstractmethod
    def _complete(self, present: list[ShardedParam]) -> None:
        """Every reduction has ended, and some rank had a gradient for each of these."""

    @abc.abstractmethod
    def _discard(self, bucket: Bucket, sparams: list[ShardedParam]) -> None:
        """Take these out of `_shown`. They have just left `_averaged` and `_staged`."""

    @abc.abstractmethod
    def _edits(self) -> object:
        """Differs between ranks that have edited their averaged gradients differently."""

    def note_waiting_late(self) -> None:
        """More reductions are on their way than is usual."""

    def _changed(self) -> list[ShardedParam]:
        shown = self._shown.get
        return [sparam for sparam, param in self.params.items() if param.grad is not shown(sparam)]

    def dtype_of(self, bucket: Bucket) -> torch.dtype:
        return sum_dtype(bucket.dtype, self._reduce_dtype)

    # Hooks.

    def add(self, buckets: list[Bucket]) -> None:
        super().add(buckets)
        self.numbers = {bucket: number for number, bucket in enumerate(self.buckets)}
        largest = max((bucket.layout.size for bucket in self.buckets), default=0)
        self._routine.enabled = all(bucket.on_accelerator for bucket in self.buckets)
        self._batch_limit = min(_BATCH_ELEMENTS, largest // 2)
        for bucket in buckets:
            self._staged[bucket], bucket.listener = set(), weakref.ref(self)
            for sparam in bucket.sparams:
                if self.dtype_of(bucket) != bucket.dtype:
                    sparam.param.grad_dtype = None
                self.arrivals.watch(sparam, sparam.param)
        if self.schedule:
            self.schedule.add(buckets)
        if self._users_hooks:
            self._users_hooks.look_at(self.params)

    def unhook(self) -> None:
        self.arrivals.stop()

    def destination(self, sparam: ShardedParam) -> tuple[Tensor, bool]:
        """For an operator that writes its gradient straight into the bucket."""
        self._ensure_pass()
        if self._pass and sparam in self._batch:  # its earlier gradient is still in `param.grad`
            self._collect_batch(self._pass)
        place = self._destination(sparam)
        self._staged[sparam.bucket].add(sparam)
        return place

    def needs_notice(self, sparam: ShardedParam) -> bool:
        return self._pass is None or sparam in self._shown or self._pass.cut_short

    def arriving(self, sparam: ShardedParam, gradient: Tensor | None) -> None:
        self._ensure_pass()
        if sparam in self._shown:
            self._before_accumulate(sparam, gradient)

    def arrived(self, sparam: ShardedParam) -> None:
        assert self._pass is not None
        self._pass.accumulating = True
        self._batch.append(sparam)
        self._batch_elements += sparam.numel
        # Only a first contribution may wait: should backward raise, zero_grad() then undoes it.
        first = sparam not in self._shown and sparam not in self._staged[sparam.bucket]
        if not first or self._batch_elements >= self._batch_limit:
            self._collect_batch(self._pass)

    @torch.no_grad()
    def _collect_batch(self, running: BackwardPass) -> None:
        batch, self._batch, self._batch_elements = self._batch, [], 0
        with ignoring_subclasses():
            for bucket, sparams in by_bucket(dict.fromkeys(batch)).items():
                self._collect(bucket, sparams)
        if running.reduces and self.schedule:
            for bucket in self.schedule.arrived(batch):
                running.launch(bucket)
            if self.schedule.overflowing and running.may_wait:
                running.end_round(finished=False)

    @torch.no_grad()
    def backward_passed(self, unit: Sequence[Bucket]) -> None:
        """See `BackwardListener`. Under `autograd.grad` no pass is running."""
        running = self._pass
        if running is None or not running.accumulating or running.cut_short:
            return
        with ignoring_subclasses():
            buckets = [b for b in unit if any(self.params[s].requires_grad for s in b.sparams)]
        if not buckets:
            return
        self._collect_batch(running)
        if buckets[0].on_accelerator:
            running.launch(*buckets)
        else:  # the host's cores do the sums, so waiting costs little and saves memory
            for bucket in buckets:
                running.launch(bucket)

    # A backward pass.

    def _ensure_pass(self) -> None:
        if self._pass is None or self._pass.cut_short:
            self.finish_pass()
            if Join.current:
                Join.current.before_backward(self, reduces=not self.deferring)
            Reducer.latest_backward = backward_number()
            finish = functools.partial(_finish_pass_of, weakref.ref(self))
            self._begin(reduces=not self.deferring).end = AfterBackward(finish)

    def _begin(self, reduces: bool) -> BackwardPass:
        self._reconcile()
        if self._users_hooks:
            self._users_hooks.look_at(self.params)
        history.passes += 1
        self.passes += 1
        self._pass = BackwardPass(self, reduces, self._state())
        self._pass.expected = self._routine.expects_backward
        if reduces:
            self._routine.record(Phase.BACKWARD)
        if reduces and self.schedule:
            if not self._pass.expected:
                self.group.all_gather_object_async(self._announcement)
            with ignoring_subclasses():
                trainable = {sparam for sparam, param in self.params.items() if param.requires_grad}
            self.schedule.begin(trainable)
        return self._pass

    @property
    def _announcement(self) -> str:
        return f"{'' if self.schedule else 'end of '}backward for {self.name}"

    def reduce(self, bucket: Bucket) -> Work:
        staged, self._staged[bucket] = self._staged[bucket], set()
        return self._reduce(bucket, staged)

    def unreduced(self) -> list[Bucket]:
        return [bucket for bucket, sparams in self._staged.items() if sparams]

    def present(self) -> int:
        return self._bits(set(self._shown).union(*self._staged.values()))

    @torch.no_grad()
    def finish_pass(self) -> None:
        """Also ends a pass that an exception cut short."""
        if (running := self._pass) is None:
            return
        try:
            if running.cut_short:
                self._recover()
            self._collect_batch(running)
            if not running.reduces:
                return
            present, inherited = running.finish()
        finally:
            self._pass = None
        if running.in_vain and running.expected:
            self._routine.ran_in_vain()
        self._complete(self._having(present))
        self._averaged = set(self._shown)
        _require_one_state(inherited)

    def _recover(self) -> None:
        """Backward raised. As in autograd, what had not reached `param.grad` by then is lost."""
        for sparams in self._staged.values():
            sparams.intersection_update(self._shown)

    def run_empty_pass(self) -> None:
        self._begin(reduces=True)
        self.finish_pass()

    def _bits(self, sparams: Collection[ShardedParam]) -> int:
        return int(b"1" + bytes(map(sparams.__contains__, self.params)).translate(_DIGITS), 2)

    def _having(self, bits: int) -> list[ShardedParam]:
        return list(compress(self.params, map("1".__eq__, f"{bits:b}"[1:])))

    # Between passes.

    @torch.no_grad()
    def _reconcile(self) -> None:
        """Catch up with what the user has done to `param.grad`."""
        with ignoring_subclasses():
            changed = by_bucket(self._changed())
            for bucket, sparams in changed.items():
                if gone := [sparam for sparam in sparams if sparam in self._shown]:
                    self._averaged.difference_update(gone)
                    self._staged[bucket].difference_update(gone)
                    self._discard(bucket, gone)
            for bucket, sparams in changed.items():
                if assigned := [
                    sparam for sparam in sparams if self.params[sparam].grad is not None
                ]:
                    self._collect(bucket, assigned)

    def skip_meeting(self, purpose: str, phase: Phase) -> None:
        """The ranks have just met. Their next exchange checks that they have edited alike since."""
        self.group.note(f"{purpose} of {self.name} with gradient edits {self._state()}")
        self._routine.record(phase)

    def _state(self) -> str:
        return digest((hex(self._bits(self._averaged)), self._edits()))

    def tidy(self) -> None:
        if self._pass is None:
            self._reconcile()

    def tidy_if_discarded(self) -> None:
        with ignoring_subclasses():
            discarded = bool(self._shown) and all(p.grad is None for p in self.params.values())
        if discarded:
            self.tidy()

    def has(self, sparam: ShardedParam) -> bool:
        return sparam in self._shown

    def finish_sync(self, purpose: str, note: object = None, phase: Phase | None = None) -> Replies:
        if self._pass and in_backward():
            raise ShardwiseError(
                f"{purpose} was called while backward is running and gradients are incomplete. "
                "Call it afterwards, or use shard(step_in_backward=True)."
            )

        def state_and_note() -> object:
            self._reconcile()
            return self._state(), note

        replies = self._meet_between_passes(purpose, state_and_note, phase)
        _require_one_state(replies.map(itemgetter(0)))
        return replies.map(itemgetter(1))

    def _meet_between_passes(
        self, purpose: str, payload: Callable[[], object], phase: Phase | None = None
    ) -> Replies:
        """First runs passes until no rank is in one or has anything left to reduce."""
        self.finish_pass()
        label, routine = f"{purpose} of {self.name}", self._routine
        if routine.expects_backward and self.schedule:
            self.run_empty_pass()
        while True:
            mine = payload(), bool(self.unreduced())
            if (replies := routine.still_valid(phase, mine)) is not None:
                self.group.note(label)
            else:
                replies = self.group.all_gather_object_unless(
                    self._announcement, label, self._with_checks(mine)
                )
                replies = None if replies is None else self._hear_checks(replies)
            if replies is not None and not any(unreduced for _, unreduced in replies.distinct):
                routine.record(phase, replies)
                return replies.map(itemgetter(0))
            self.run_empty_pass()

    # See Note [Following the ranks that go on].

    def progress(self) -> Any:
        """What this rank has done to its averaged gradients without the other ranks."""
        self._reconcile()
        return self._bits(self._averaged)

    def follow(self, progress: Any, leader: int, behind: bool) -> None:
        """Every rank calls it; those that are behind do what the leader has done."""
        if behind:
            for sparam in self._averaged.difference(self._having(progress)):
                self.params[sparam].grad = None
            self._reconcile()


def _finish_pass_of(reference: weakref.ref[Reducer]) -> None:
    if reducer := reference():
        reducer.finish_pass()


def _require_one_state(states: Replies) -> None:
    if len(states.distinct) > 1:
        raise DivergenceError(
            f"Rank {states.index(states.distinct[1])} has discarded or edited gradients "
            "differently from rank 0. After backward they are sums over all ranks, so zero_grad, "
            "clipping and scaling must be the same everywhere. To drop or weight one rank's batch, "
            "scale its loss instead."
        )
