"""Takes gradients from autograd into their buckets, and averages them across the ranks.

`Reducer._launch` starts every reduction, and `Pass.wait` awaits it.

Note [Joining a backward pass]
A rank whose loss touched none of the parameters, or that ran fewer micro-batches, reaches
`step()` while the others are in backward. Each pass is therefore announced, and a rank that
finds the others there runs an empty pass beside theirs: its gradients count as zero.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.replies import Replies
from shardwise._errors import ShardwiseError
from shardwise._grads.arrivals import Arrivals
from shardwise._grads.buffers import ShardedGradBucket
from shardwise._grads.gradients import Gradients, Stepper
from shardwise._grads.join import Join
from shardwise._grads.order import ModelCollectives, Phase, Routine, Schedule
from shardwise._grads.passes import Pass, Report, require_one_state
from shardwise._grads.replicated import ReplicatedGradBucket
from shardwise._grads.user_hooks import GradientHooks
from shardwise._log import warn_once
from shardwise._memory.elements import sum_dtype
from shardwise._params.masters import history
from shardwise._params.param import Bucket, ShardedParam, by_bucket
from shardwise._settings import Settings
from shardwise._torch.autograd import AfterBackward, backward_number, in_backward
from shardwise._torch.profiling import named_range
from shardwise._torch.tensors import ignoring_subclasses

MOST_IN_FLIGHT = 2  # launches; bounds the memory of buckets that are on their way
_BATCH_ELEMENTS = 1 << 18  # small gradients stay in `param.grad` until there are this many


class Reducer(Gradients):
    latest_backward = -1  # the number of the last pass that reached any sharded parameter

    def __init__(
        self, group: Group, settings: Settings, gathers: bool, stepper: Stepper | None
    ) -> None:
        """Without a schedule, buckets go when `backward_passed` says so or when backward ends."""
        super().__init__(group, settings.stage > 1 or bool(stepper), stepper)
        self._reduce_dtype = settings.reduce_dtype
        self._schedule = Schedule(forces=not stepper) if settings.overlap and not gathers else None
        self.arrivals, self._routine = Arrivals(self), Routine()
        self._pass: Pass | None = None
        self.passes = 0
        self._launched: dict[Bucket, None] = {}  # since the last pass ended, in that order
        self._groups: dict[Group, None] = {}  # of the buckets
        self._users_hooks = GradientHooks() if group.with_replicas.size > 1 else None
        if self._users_hooks and not group.is_fake:
            self.checks.append(self._users_hooks)
            # With a stepper a wait is an update, and those have one order on all ranks.
            if self._schedule and not stepper:  # at stage 1 waiting late costs no memory
                self.model_collectives = ModelCollectives(group, suspected=not self.is_sharded)

    def add(self, buckets: list[Bucket]) -> None:
        super().add(buckets)
        largest = max((bucket.layout.size for bucket in self.buckets), default=0)
        self._routine.enabled = all(bucket.on_accelerator for bucket in self.buckets)
        one_thread = len({bucket.device for bucket in self.buckets}) == 1  # of autograd's
        self.arrivals.limit = min(_BATCH_ELEMENTS, largest // 2) if one_thread else 0
        for bucket in buckets:
            dtype = sum_dtype(bucket.dtype, self._reduce_dtype)
            if self._stepper:
                new = self._stepper.new_bucket(bucket, dtype)
            elif self.is_sharded:
                new = ShardedGradBucket(bucket, dtype, weakref.ref(self), self._scale)
            else:
                new = self._replicated[bucket] = ReplicatedGradBucket(bucket, dtype)
            new.number, bucket.listener = len(self.grad_buckets), weakref.ref(self)
            self.grad_buckets[bucket], self._groups[bucket.group] = new, None
            for sparam, param in new.params.items():
                if dtype != bucket.dtype:
                    param.grad_dtype = None
                self.arrivals.watch(sparam, param)
        if self._schedule:
            self._schedule.add(buckets)
        if self._users_hooks:
            self._users_hooks.look_at(self.params)

    def unhook(self) -> None:
        """Another engine takes the parameters over, and needs whole gradients."""
        if self.is_sharded:
            self.finish_sync("hand-over")
            for sparam in filter(self.has, self.params):
                self.params[sparam].grad = self.whole(sparam)
        self.arrivals.stop()

    # During backward.

    def needs_notice(self, sparam: ShardedParam) -> bool:
        running = self._pass
        if running is None or running.end is None or running.end.failed:
            return True
        return sparam in self.grad_buckets[sparam.bucket].grads

    def arriving(self, sparam: ShardedParam, gradient: Tensor | None) -> None:
        self._ensure_pass()
        if sparam in (each := self.grad_buckets[sparam.bucket]).grads:
            each.before_accumulate(sparam, gradient)

    def is_first(self, sparam: ShardedParam) -> bool:
        """Only a first gradient may wait: should backward raise, zero_grad() then undoes it."""
        each = self.grad_buckets[sparam.bucket]
        return sparam not in each.grads and sparam not in each.unreduced

    def arrived(self, sparam: ShardedParam) -> None:
        assert self._pass is not None
        self._pass.accumulating = True
        if self.arrivals.add_to_batch(sparam) or not self.is_first(sparam):
            self._collect_batch(self._pass)

    def destination(self, sparam: ShardedParam) -> tuple[Tensor, bool]:
        """For an operator that writes its gradient straight into the bucket."""
        self._ensure_pass()
        if self._pass and sparam in self.arrivals.batch:  # an earlier gradient is in `param.grad`
            self._collect_batch(self._pass)
        if replicated := self._replicated.get(sparam.bucket):
            replicated.wait_until_sent()
        place = (each := self.grad_buckets[sparam.bucket]).destination(sparam)
        each.unreduced.add(sparam)
        return place

    @torch.no_grad()
    def _store_batch(self) -> list[ShardedParam]:
        batch = self.arrivals.take_batch()
        with ignoring_subclasses():
            for bucket, sparams in by_bucket(dict.fromkeys(batch)).items():
                self.grad_buckets[bucket].collect(sparams)
        return batch

    @torch.no_grad()
    def _collect_batch(self, running: Pass) -> None:
        batch = self._store_batch()
        if running.reduces and self._schedule:
            for bucket in self._schedule.arrived(batch):
                self._launch(running, [bucket])
            if self._schedule.overflowing and running.may_wait():
                self._end_round(running, finished=False)

    @torch.no_grad()
    def backward_passed(self, unit: Sequence[Bucket]) -> None:
        """See `BackwardListener`. Under `autograd.grad` no pass is running."""
        running = self._pass
        if running is None or not running.accumulating or running.raised:
            return
        with ignoring_subclasses():
            buckets = [b for b in unit if any(self.params[s].requires_grad for s in b.sparams)]
        if buckets:
            self._collect_batch(running)
            # On the host its own cores do the sums, so waiting costs little and saves memory.
            for together in [buckets] if buckets[0].on_accelerator else zip(buckets):
                self._request(running, together)

    def _request(self, running: Pass, buckets: Sequence[Bucket]) -> None:
        self._launch(running, buckets)

    def _launch(self, running: Pass, buckets: Sequence[Bucket]) -> None:
        """Buckets that go together are awaited together, when backward is further on."""
        with named_range("reduce"):
            if may_wait := running.may_wait():
                self._advance_reductions()
            running.in_flight.append([self.grad_buckets[bucket].reduce() for bucket in buckets])
            self._launched |= dict.fromkeys(buckets)
            if may_wait:
                running.wait(leave=MOST_IN_FLIGHT)
            elif self.is_sharded and len(running.in_flight) > MOST_IN_FLIGHT:
                warn_once(
                    "The model issues collectives of its own in backward, as SyncBatchNorm does. "
                    "Until its last one, each rank holds whole gradients, or ranks could deadlock. "
                    "Stage 3 on GPUs does not need to."
                )

    def _advance_reductions(self) -> None:
        for group in self._groups:
            group.advance_reductions()

    # The start and the end of a pass.

    def _ensure_pass(self) -> None:
        if self._pass is None or self._pass.raised:
            self.finish_pass()
            if Join.current:
                Join.current.before_backward(self, reduces=not self.deferring)
            self._begin_pass(reduces=not self.deferring)
        if self._pass and self._pass.end is None:  # it is new, or began by serving other ranks
            Reducer.latest_backward, this = backward_number(), weakref.ref(self)
            self._pass.end = AfterBackward(functools.partial(_finish_pass_of, this))

    def run_empty_pass(self) -> None:
        self._begin_pass(reduces=True)
        self.finish_pass()

    def _begin_pass(self, reduces: bool) -> Pass:
        if self._stepper:
            self._stepper.before_pass()
        self._reconcile()
        if self._users_hooks:
            self._users_hooks.look_at(self.params)
        history.passes += 1
        self.passes += 1
        running = self._pass = Pass(reduces, self._state(), self._expects_backward)
        if reduces:
            self._routine.record(Phase.BACKWARD)
        if reduces and self._schedule:
            if self.model_collectives:
                self.model_collectives.begin()
                running.may_wait = self.model_collectives.all_issued
            if not running.expected:
                self._announce()
            with ignoring_subclasses():
                self._schedule.begin({s for s, param in self.params.items() if param.requires_grad})
        if self._users_hooks and self.is_sharded and in_backward():
            self._users_hooks.before_adding_to(self.has)
        self._scale.apply()
        for each in self._replicated.values():
            each.version = None  # each rank now adds its own gradients, which is no edit
        return running

    @property
    def _beside_turns(self) -> bool:
        """Other ranks may need this one for a model at stage 3, before they come to backward."""
        return (server := self.group.with_replicas.server) is not None and server.has_run

    @property
    def _expects_backward(self) -> bool:
        return self._routine.expects_backward and not self._beside_turns

    def _announce(self) -> None:
        if self._beside_turns and (server := self.group.with_replicas.server):
            self.group.all_gather_object(self._announcement)
            server.stand_aside()
        else:
            self.group.all_gather_object_async(self._announcement)

    @property
    def _announcement(self) -> str:
        return f"{'' if self._schedule else 'end of '}backward for {self.name}"

    def finish_pass(self) -> None:
        """Also ends a pass that an exception cut short."""
        if self._pass is not None:
            self._finish(self._pass)

    def _recover(self, running: Pass) -> None:
        for each in self.grad_buckets.values() if running.raised else ():
            each.recover()

    @torch.no_grad()
    def _finish(self, running: Pass, reports: Replies | None = None) -> None:
        """`reports` are the last ones of all ranks, if they have been exchanged."""
        raised = running.raised
        try:
            self._recover(running)
            self._collect_batch(running)
            if not running.reduces:
                return
            reports = self._reduce_the_rest(running, reports)
        finally:
            self._pass = None
        launched, self._launched = self._launched, {}
        if not self.is_sharded:
            with named_range("gather"):
                for work in [self._replicated[bucket].all_gather() for bucket in launched]:
                    work.wait()
        present = functools.reduce(int.__or__, (report.present for report in reports.distinct))
        for each, sparams in self._from_bits(present).items():
            each.finish_pass(sparams)
            each.averaged = set(each.grads)
        self.edits.digest = 0
        if self._stepper:
            self._stepper.after_pass(raised)
        require_one_state(reports.map(attrgetter("inherited")))

    def _reduce_the_rest(self, running: Pass, reports: Replies | None) -> Replies:
        """Returns every rank's last `Report`."""
        if self.model_collectives and running.end and not running.raised:
            self.model_collectives.end()
        running.may_wait = lambda: True
        if reports is not None:
            self._launch_unreduced(running, reports)
        while reports is None or not all(report.finished for report in reports.distinct):
            reports = self._end_round(running, finished=True)
        with named_range("reduce"):
            self._advance_reductions()
            running.wait(leave=0)
        if self._schedule:
            orders = dict.fromkeys(each.order for each in reports.distinct)  # nearly always one
            self._schedule.learn([[self.buckets[n] for n in order] for order in orders])
        if running.expected and all(report.empty for report in reports.distinct):
            self._routine.ran_in_vain()
        return reports

    def _end_round(self, running: Pass, finished: bool) -> Replies:
        """Reduce every bucket in which a gradient waits on some rank."""
        if self._schedule:
            for bucket in self._schedule.rest():
                self._launch(running, [bucket])
            self._advance_reductions()  # a rank may be waiting for a bucket with a late gradient
        label, mine = f"end of backward for {self.name}", self._report(running, finished)
        reports = self.group.all_gather_object(label, tuple(mine)).map(Report._make)
        self._launch_unreduced(running, reports)
        return reports

    def _report(self, running: Pass, finished: bool) -> Report:
        latest_last = self._schedule.latest_last if self._schedule else ()
        order = tuple(self.grad_buckets[bucket].number for bucket in latest_last)
        present = self._to_bits([each.present() for each in self.grad_buckets.values()])
        empty, unreduced = not running.end, self.unreduced()
        return Report(finished, empty, running.inherited, present, unreduced, order)

    def _launch_unreduced(self, running: Pass, reports: Replies) -> None:
        for number in sorted({n for each in reports.distinct for n in each.unreduced})[::-1]:
            self._launch(running, [self.buckets[number]])

    # Between passes.

    def finish_sync(self, purpose: str, note: object = None, phase: Phase | None = None) -> Replies:
        if self._pass and in_backward():
            raise ShardwiseError(
                f"{purpose} was called while backward is running and gradients are incomplete. "
                "Call it afterwards, or use shard(step_in_backward=True)."
            )

        def state_and_note() -> object:
            self._reconcile()
            return self._state(), note

        replies = self._exchange_between_passes(purpose, state_and_note, phase)
        require_one_state(replies.map(itemgetter(0)))
        return replies.map(itemgetter(1))

    def _exchange_between_passes(
        self, purpose: str, payload: Callable[[], object], phase: Phase | None = None
    ) -> Replies:
        """First runs passes until no rank is in one or has anything left to reduce."""
        self.finish_pass()
        label, routine = f"{purpose} of {self.name}", self._routine
        if self._expects_backward and self._schedule:
            self.run_empty_pass()
        while True:
            mine, passes = (payload(), bool(self.unreduced())), self.passes
            if (replies := routine.still_valid(phase, mine)) is not None:
                self.group.note(label)
            else:
                served = functools.partial(self._has_ended_pass, passes)
                replies = self.group.all_gather_object_unless(
                    self._announcement, label, self._with_checks(mine), served
                )
                replies = None if replies is None else self._hear_checks(replies)
            if replies is not None and not any(unreduced for _, unreduced in replies.distinct):
                routine.record(phase, replies)
                return replies.map(itemgetter(0))
            if not self._has_ended_pass(passes):
                self.run_empty_pass()

    def _has_ended_pass(self, earlier: int) -> bool:
        return self.passes != earlier and self._pass is None

    def skip_exchange(self, purpose: str, phase: Phase) -> None:
        """There has just been one. The next checks that the ranks have edited alike since."""
        self.group.note(f"{purpose} of {self.name} with gradient edits {self._state()}")
        self._routine.record(phase)

    def prepare_use(self, sparam: ShardedParam, together: bool) -> None:
        """Of a sharded gradient. `together`: by all ranks, some of which may be in backward."""
        if together or self._pass or self.unreduced():
            with torch.no_grad():
                self._exchange_between_passes(f"use of {sparam.name}.grad", lambda: None)
        self._scale.apply()

    def zero(self, sparam: ShardedParam) -> bool:
        """Zero a sharded gradient that `no_sync` left unreduced, without reducing it first."""
        each = self.grad_buckets[sparam.bucket]
        if done := not self._pass and sparam in each.unreduced:
            each.zero(sparam)
        return done

    def tidy(self) -> None:
        if self._stepper:
            self._stepper.end_failed_pass()
        if self._pass is None:
            self._reconcile()


def _finish_pass_of(reference: weakref.ref[Reducer]) -> None:
    if reducer := reference():
        reducer.finish_pass()
