"""One backward pass: its reductions on their way, and the ranks' agreement that all is reduced."""

import functools
import weakref
from collections import deque
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from shardwise._comm.replies import Replies
from shardwise._comm.transport import Work
from shardwise._params.param import Bucket
from shardwise._torch.autograd import AfterBackward
from shardwise._torch.profiling import named_range

if TYPE_CHECKING:
    from shardwise._grads.reducer import Reducer

MOST_IN_FLIGHT = 2  # launches; bounds the memory of buckets that are on their way


class _Report(NamedTuple):
    """What a rank tells the others when a round of reductions ends."""

    finished: bool  # with its backward pass
    empty: bool  # it only serves the other ranks
    inherited: str
    present: int  # a bit for each parameter that has a gradient here
    unreduced: tuple[int, ...]  # buckets
    order: tuple[int, ...]


class BackwardPass:
    def __init__(self, reducer: "Reducer", reduces: bool, inherited: str) -> None:
        """`reduces` is False under `no_sync`; `inherited` digests the gradients it adds to."""
        self.reduces, self._inherited = reduces, inherited
        self._reducer: Reducer = weakref.proxy(reducer)  # which keeps a pass that has raised
        self.end: AfterBackward | None = None
        self.accumulating = False  # autograd has delivered a complete gradient
        self.expected = False  # and so not announced; see Note [Two exchanges a step]
        self.in_vain = False  # it was empty on every rank
        self._in_flight: deque[list[Work]] = deque()
        self._model_collectives = reducer.model_collectives if reduces else None
        if self._model_collectives:
            self._model_collectives.begin()

    @property
    def may_wait(self) -> bool:
        """For other ranks. See Note [Waiting would deadlock]."""
        return not (self._model_collectives and self._model_collectives.remain)

    @property
    def cut_short(self) -> bool:
        return self.end is not None and self.end.failed

    def launch(self, *buckets: Bucket) -> None:
        """Buckets that go together are awaited together, when backward is further on."""
        with named_range("reduce"):
            if may_wait := self.may_wait:
                self._reducer.group.advance_reductions()
            self._in_flight.append([self._reducer.reduce(bucket) for bucket in buckets])
            if may_wait:
                self._wait(leave=MOST_IN_FLIGHT)
            elif len(self._in_flight) > MOST_IN_FLIGHT:
                self._reducer.note_waiting_late()

    def _wait(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            for work in self._in_flight.popleft():
                work.wait()

    def end_round(self, finished: bool) -> Replies:
        """Reduce every bucket in which a gradient waits on some rank."""
        reducer = self._reducer
        schedule, numbers = reducer.schedule, reducer.numbers
        for bucket in schedule.rest() if schedule else ():
            self.launch(bucket)
        if schedule:  # a rank may be waiting for a bucket that got a late gradient
            reducer.group.advance_reductions()
        report = _Report(
            finished,
            self.end is None,
            self._inherited,
            present=reducer.present(),
            unreduced=tuple(numbers[bucket] for bucket in reducer.unreduced()),
            order=tuple(numbers[bucket] for bucket in schedule.latest_last) if schedule else (),
        )
        replies = reducer.group.all_gather_object(
            f"end of backward for {reducer.name}", tuple(report)
        )
        reports = replies.map(_Report._make)
        unreduced = {number for each in reports.distinct for number in each.unreduced}
        for number in sorted(unreduced, reverse=True):
            self.launch(reducer.buckets[number])
        return reports

    def finish(self) -> tuple[int, Replies]:
        """The bits of the parameters with a gradient anywhere, and what each rank inherited."""
        if self._model_collectives and self.end is not None and not self.cut_short:
            self._model_collectives.end()
        self._model_collectives = None
        reports = self.end_round(finished=True)
        while not all(report.finished for report in reports.distinct):
            reports = self.end_round(finished=True)
        with named_range("reduce"):
            self._reducer.group.advance_reductions()
            self._wait(leave=0)
        if schedule := self._reducer.schedule:
            orders = dict.fromkeys(each.order for each in reports.distinct)  # nearly always one
            schedule.learn([[self._reducer.buckets[n] for n in order] for order in orders])
        self.in_vain = all(report.empty for report in reports.distinct)
        present = functools.reduce(int.__or__, (report.present for report in reports.distinct))
        return present, reports.map(attrgetter("inherited"))
