"""The reducer for a backward pass that has other collectives too, such as stage 3's gathers.

Each reduction then takes a turn among those; see Note [Taking turns]. A rank that serves one sends
the gradients that it has, and opens a pass for that if it has none.
"""

from collections.abc import Sequence

import torch

from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.replies import Replies
from shardwise._comm.turns import Turns, turns_of
from shardwise._grads.buffers import LazyScale, ShardedGradBucket
from shardwise._grads.gradients import Stepper
from shardwise._grads.passes import Pass, Report
from shardwise._grads.reducer import MOST_IN_FLIGHT, Reducer
from shardwise._params.param import Bucket, ShardedParam
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._settings import Settings
from shardwise._torch.autograd import in_backward, will_run
from shardwise._torch.tensors import ignoring_subclasses


class OrderedReducer(Reducer):
    def __init__(
        self, turns: Turns, group: Group, settings: Settings, gathers: bool, stepper: Stepper | None
    ) -> None:
        super().__init__(group, settings, gathers, stepper)
        self.model_collectives = None
        self._turns = turns
        self._reduce = turns.add_pass(self, "reduce gradients", final=stepper is not None)
        self._requested: set[int] = set()  # buckets, in this pass
        self._served: set[int] = set()
        self._unscheduled: list[ShardedParam] = []  # they arrived before a turn that was served
        self.can_set_aside = gathers and self.is_sharded and stepper is None
        self._aside: list[ShardedGradBucket] = []  # see Note [Voting early]
        self._aside_pass = Pass(reduces=True, inherited="", expected=False)

    # This rank's own backward pass.

    @torch.no_grad()
    def _collect_batch(self, running: Pass) -> None:
        batch, self._unscheduled = self._unscheduled + self._store_batch(), []
        if running.reduces and self._schedule and batch:
            for bucket in list(self._schedule.arrived(batch)):
                self._request(running, [bucket])

    def _request(self, running: Pass, buckets: Sequence[Bucket]) -> None:
        """If it is refused, the buckets go in another rank's turn or when backward ends."""
        numbers = tuple(self.grad_buckets[bucket].number for bucket in buckets)
        self._requested.update(numbers)
        if self._served.issuperset(numbers) and set(numbers).isdisjoint(self.unreduced()):
            return  # they went complete, as this rank caught up
        with self._turns.turn(self._reduce, numbers) as granted:
            if granted:
                self._launch(running, buckets)

    def finish_pass(self) -> None:
        if (running := self._pass) is None or not running.reduces:
            return super().finish_pass()
        # At the end of backward, one exchange serves all reducers.
        passes = None if running.end and not running.raised else (self._reduce.number,)
        try:
            return self._turns.end_backward(passes)
        finally:
            if self._pass is running:
                self._pass = None

    @property
    def _expects_backward(self) -> bool:
        return False

    def _announce(self) -> None:
        """The first vote does."""

    # Gradients that this rank computes for others; see Note [Asking the owner].

    def open_pass(self) -> None:
        """In backward, before other ranks are asked for gradients."""
        self._ensure_pass()

    def add_gradient(self, sparam: ShardedParam, gradient: torch.Tensor) -> None:
        """As autograd would, but it asks for no turn, and works outside of backward."""
        if self._pass is None:
            self._begin_pass(reduces=not self.deferring)
        self._unscheduled += self._store_batch()
        each, param = self.grad_buckets[sparam.bucket], self.params[sparam]
        if sparam in each.grads:
            each.before_accumulate(sparam, gradient)
        with ignoring_subclasses():
            param.grad = gradient if param.grad is None else param.grad.add_(gradient)
            each.collect([sparam])

    # See `PassService`.

    @property
    def is_in_pass(self) -> bool:
        return self._pass is not None and self._pass.reduces and not self._pass.raised

    def awaits(self, numbers: tuple[int, ...]) -> bool:
        """Whether this rank's backward has yet to pass these buckets."""
        bucket = self.buckets[numbers[0]]
        unit = bucket.unit if isinstance(bucket, ShardedBucket) else None
        if unit and unit.turns and unit.gather.number not in self._turns.ahead:
            return False
        return not self._requested.issuperset(numbers)

    def outlook(self) -> int:
        nodes = enumerate(self.arrivals.nodes.values())
        reached = tuple(index for index, node in nodes if will_run(node))
        return hash((self._reduce.number, reached)) if reached else 0

    def serve(self, numbers: tuple[int, ...]) -> None:
        self._served.update(numbers)
        self._launch(self._join(), [self.buckets[number] for number in numbers])

    def set_aside(self, numbers: tuple[int, ...]) -> None:
        """It issues and awaits what `_launch` would, on buffers that zero_grad() cannot reach."""
        own = [self.grad_buckets[self.buckets[number]] for number in numbers]
        spares = [ShardedGradBucket(b.bucket, b.dtype, lambda: None, LazyScale()) for b in own]
        self._aside += spares
        self._advance_reductions()
        self._aside_pass.in_flight.append([spare.reduce() for spare in spares])
        self._aside_pass.wait(leave=MOST_IN_FLIGHT)

    def report(self) -> object:
        running = self._join()
        if self._schedule:  # it learns the order; what is still due goes after the reports
            list(self._schedule.arrived(self._unscheduled))
        self._unscheduled = []
        report = self._report(running, finished=True)
        # Those buckets go once more, so that each has an output to add to.
        again = {self.grad_buckets[spare.bucket].number for spare in self._aside}
        return tuple(report._replace(unreduced=tuple(sorted(again.union(report.unreduced)))))

    def conclude(self, reports: Replies) -> None:
        assert self._pass is not None
        aside, self._aside, self._requested, self._served = self._aside, [], set(), set()
        self._finish(self._pass, reports.map(Report._make))
        self._aside_pass.wait(leave=0)
        for spare in aside:
            for sparam in (each := self.grad_buckets[spare.bucket]).grads:
                each.shards[sparam].add_(spare.shards[sparam])

    @torch.no_grad()
    def _join(self) -> Pass:
        if (running := self._pass) is None:
            running = self._begin_pass(reduces=True)
            # The rest of a script, after a backward pass that raised before its first gradient.
            running.abandoned = self._turns.owes_end and not in_backward()
        running.reduces = True
        self._recover(running)
        self._unscheduled += self._store_batch()
        return running


def new_reducer(
    mesh: Mesh,
    group: Group,
    settings: Settings,
    gathers: bool,
    stepper: Stepper | None,
    has_experts: bool,
) -> Reducer | None:
    """None if something else averages the gradients."""
    if not settings.average_gradients:
        return None
    if (gathers or has_experts) and (turns := turns_of(mesh, group)):
        return OrderedReducer(turns, group, settings, gathers, stepper)
    return Reducer(group, settings, gathers, stepper)
