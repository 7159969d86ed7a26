"""Follows a trace as the engine would, and notes its collectives and their buffers."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple, cast

from torch import Tensor, nn

from shardwise._grads import cpu_direct
from shardwise._grads.reducer import MOST_IN_FLIGHT
from shardwise._params.stage3.prefetcher import Prefetcher
from shardwise._params.stage3.unit import Unit
from shardwise._tensor.parameter import local_param
from shardwise._tools.plan.layout import PlannedBucket, PlannedUnit
from shardwise._tools.plan.trace import Kind, Span, Trace
from shardwise._torch.tensors import own_parameters


@dataclass(eq=False)
class Gather:
    bucket: PlannedBucket
    span: Span
    first_use: int | None = None


class Launch(NamedTuple):
    """Reductions that start together."""

    moment: int
    buckets: list[PlannedBucket]


@dataclass
class _Log:
    moment: int = 0
    backward: bool = False
    gathers: list[Gather] = field(default_factory=list)


class _Unit:
    """What the engine's `Prefetcher` needs of a unit."""

    retired = in_gathered_block = False

    def __init__(self, planned: PlannedUnit, log: _Log) -> None:
        self.use_count = 0
        self._planned, self._log, self.communicates = planned, log, planned.buckets[0].ranks > 1
        self._held: list[Gather] = []
        self._successors: tuple[dict[object, object], ...] = {}, {}

    @property
    def successors(self) -> dict[object, object]:
        return self._successors[self._log.backward]

    def start_gather(self, prefetch: bool) -> None:
        if not self._held:
            now, buckets = self._log.moment, self._planned.buckets
            self._held = [Gather(each, Span(each.whole(each.dtype), now)) for each in buckets]
            self._log.gathers += self._held

    def use(self, prefetcher: Prefetcher) -> None:
        prefetcher.need(cast(Unit, self))
        for gather in self._held:
            gather.first_use = gather.first_use or self._log.moment

    def release(self) -> None:
        for gather in self._held:
            gather.span.stop = self._log.moment
        self._held = []


def gathers(trace: Trace, planned: list[PlannedUnit]) -> list[Gather]:
    """Those of a step at stage 3, once the first step has shown what to fetch ahead."""
    log, prefetcher = _Log(), Prefetcher()
    holding: dict[Tensor, _Unit] = {}
    declared: dict[nn.Module, list[_Unit]] = {}
    for each in planned:
        unit = _Unit(each, log)
        holding |= dict.fromkeys(each.params, unit)
        for module in each.modules:
            declared.setdefault(module, []).append(unit)

    def needed_by(module: nn.Module) -> list[_Unit]:
        own = [
            holding[param] for param in map(local_param, own_parameters(module)) if param in holding
        ]
        return [*declared.get(module, ()), *own]

    for _ in range(2):
        log.gathers, log.backward = [], False
        for log.moment, kind, subject, _ in trace.events:
            if kind is Kind.BACKWARD:
                prefetcher.restart()
                log.backward = True
            elif kind is Kind.READ and subject in holding and not holding[subject].use_count:
                holding[subject].use(prefetcher)
            elif kind in (Kind.ENTER, Kind.LEAVE):
                for unit in needed_by(subject):
                    if kind is Kind.ENTER and not unit.use_count:
                        unit.use(prefetcher)
                    unit.use_count += 1 if kind is Kind.ENTER else -1
        prefetcher.clear()
    return log.gathers


def writes_in_place(param: Tensor, bucket: PlannedBucket) -> bool:
    """Whether a CPU rank computes this gradient straight into its bucket."""
    large = param.dim() == 2 and param.numel() >= cpu_direct.SMALLEST_WEIGHT
    return large and bucket.gradient_dtype == bucket.dtype


def autograd_gradients(trace: Trace, buckets: list[PlannedBucket], on_cpu: bool) -> Iterator[Span]:
    for bucket in buckets:
        for param in bucket.params:
            if not (on_cpu and writes_in_place(param, bucket)):
                yield from trace.gradients.get(param, ())


def launches(trace: Trace, planned: list[PlannedUnit], on_cpu: bool, by_unit: bool) -> list[Launch]:
    """In order. `by_unit`: a reduction waits for backward to ask for the next unit's weights."""
    arrivals, end = trace.arrivals, trace.events[-1].moment
    outermost = trace.events[0].subject
    requests = [e.moment for e in trace.events if e.kind in (Kind.READ, Kind.ENTER, Kind.END)]
    found = []
    for unit in planned:
        ready = [
            Launch(max(moments), [bucket])
            for bucket in unit.buckets
            if (moments := [arrivals[param] for param in bucket.params if param in arrivals])
        ]
        if by_unit and ready:
            last = end if outermost in unit.modules else max(each.moment for each in ready)
            moment = requests[bisect.bisect_left(requests, last)]
            buckets = [each.buckets[0] for each in reversed(ready)]
            ready = [Launch(moment, [b]) for b in buckets] if on_cpu else [Launch(moment, buckets)]
        found += ready
    return sorted(found, key=lambda launch: launch.moment)


def staging(trace: Trace, launched: list[Launch], on_cpu: bool) -> dict[PlannedBucket, Span]:
    """At stages 2 and 3 a bucket is whole from its first gradient until it has been reduced."""
    arrivals, spans = trace.arrivals, {}
    awaited = [launch.moment + 1 for launch in launched[MOST_IN_FLIGHT:]]
    for launch, stop in zip_longest(launched, awaited):
        for bucket in launch.buckets:
            params = [param for param in bucket.params if param in arrivals]
            early = [param for param in params if on_cpu and writes_in_place(param, bucket)]
            starts = [span.start for param in early for span in trace.gradients[param]]
            first = min([arrivals[param] for param in params] + starts)
            # A single rank's shard is the whole bucket.
            nbytes = bucket.whole(bucket.gradient_dtype) * (bucket.ranks > 1)
            spans[bucket] = Span(nbytes, first, stop)
    return spans
