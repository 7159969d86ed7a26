"""One backward pass: its reductions on their way, and the ranks' agreement that all is reduced."""

import functools
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from shardwise._comm.transport import Work
from shardwise._params.bucket import Bucket
from shardwise._torch.autograd import AfterBackward
from shardwise._torch.profiling import named_range

if TYPE_CHECKING:
    from shardwise._engine.reducer import Reducer

MOST_IN_FLIGHT = 2  # bounds the memory of buckets that are on their way


class _Report(NamedTuple):
    """What a rank tells the others when a round of reductions ends."""

    finished: bool  # with its backward pass
    inherited: str
    present: int  # a bit for each parameter that has a gradient here
    unreduced: list[int]  # buckets
    order: list[int]


class BackwardPass:
    def __init__(self, reducer: "Reducer", reduces: bool, inherited: str) -> None:
        """`reduces` is False under `no_sync`; `inherited` digests the gradients it adds to."""
        self.reduces, self._reducer, self._inherited = reduces, reducer, inherited
        self.end: AfterBackward | None = None
        self.accumulating = False  # autograd has delivered a complete gradient
        self._in_flight: deque[Work] = deque()

    @property
    def cut_short(self) -> bool:
        return self.end is not None and self.end.failed

    def launch(self, bucket: Bucket) -> None:
        with named_range("reduce"):
            self._in_flight.append(self._reducer.reduce(bucket))
            while len(self._in_flight) > MOST_IN_FLIGHT:
                self._in_flight.popleft().wait()

    def end_round(self, finished: bool) -> list[_Report]:
        """Reduce every bucket in which a gradient waits on some rank."""
        reducer = self._reducer
        schedule, numbers = reducer.schedule, reducer.numbers
        for bucket in schedule.rest() if schedule else ():
            self.launch(bucket)
        report = _Report(
            finished,
            self._inherited,
            present=reducer.present(),
            unreduced=[numbers[bucket] for bucket in reducer.unreduced()],
            order=[numbers[bucket] for bucket in schedule.latest_last] if schedule else [],
        )
        replies = reducer.group.meet(f"end of backward for {reducer.name}", tuple(report))
        reports = [_Report(*reply) for reply in replies]
        for number in sorted({n for each in reports for n in each.unreduced}, reverse=True):
            self.launch(reducer.buckets[number])
        return reports

    def finish(self) -> tuple[int, list[str]]:
        """The bits of the parameters with a gradient anywhere, and what each rank inherited."""
        reports = self.end_round(finished=True)
        while not all(report.finished for report in reports):
            reports = self.end_round(finished=True)
        with named_range("reduce"):
            while self._in_flight:
                self._in_flight.popleft().wait()
        if schedule := self._reducer.schedule:
            orders = dict.fromkeys(tuple(each.order) for each in reports)  # nearly always one
            schedule.learn([[self._reducer.buckets[n] for n in order] for order in orders])
        present = functools.reduce(int.__or__, (report.present for report in reports))
        return present, [report.inherited for report in reports]
