"""What a rank will hold at each point of backward, worked out when forward ends."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from shardwise._activations.ledger import Entry, Segment
from shardwise._grads.reducer import MOST_IN_FLIGHT

Need = dict[str, int]  # bytes, by what they are for

ACTIVATIONS, WORK = "saved activations", "working memory"
GRADIENTS, BUFFERS = "gradients", "gathered weights and gradient buckets"


@dataclass(eq=False)
class UnitCost:
    gathered: int  # bytes, while it is in use


@dataclass(eq=False)
class BucketCost:
    unit: UnitCost
    kept: int  # bytes of gradients that backward has yet to allocate, and leaves behind
    in_flight: int  # from its first gradient until it has been reduced
    launch: object  # equal for buckets that are reduced together


class ParamCost(NamedTuple):
    bucket: BucketCost
    gradient: int  # bytes that autograd allocates before the bucket takes them over


@dataclass
class Holdings:
    """Everything but activations, when a forward pass begins."""

    steady: Need  # also the optimizer state that the first step will allocate
    gradients: int
    allocated: int  # how much of those two exists already
    update: int  # temporaries of the step
    batched: int  # the most bytes of small gradients that wait for their buckets together
    params: dict[nn.Parameter, ParamCost]
    storages: set[int | None]  # of weights and buffers
    pinned: set[UnitCost] = field(default_factory=set)  # gathered throughout backward

    def costs(self, segment: Segment) -> list[ParamCost]:
        return [self.params[param] for param in segment.params if param in self.params]

    def units(self, segment: Segment) -> set[UnitCost]:
        return {cost.bucket.unit for cost in self.costs(segment)}


def gathered(units: Iterable[UnitCost]) -> int:
    return sum(unit.gathered for unit in units)


def backward_needs(
    segments: list[Segment], entries: list[Entry], holdings: Holdings
) -> tuple[list[Need], Need]:
    """The peak of each segment's backward, in forward's order; and that of the update."""
    costs = [holdings.costs(segment) for segment in segments]
    uses = Counter(param for segment in segments for param in segment.params)
    opening, closing = _lifetimes(costs, holdings)
    resident = _resident(segments, holdings)
    level, freed, returning = (
        sum(entry.nbytes for entry in entries),
        Counter[object](),
        Counter[object](),
    )
    for segment in segments:
        for entry in filter(None, (ref() for ref in segment.on_host)):
            returning[segment] += entry.nbytes
            freed[entry.first] += entry.nbytes
    for entry in entries:
        if not entry.stays and any(holder() for holder in entry.holders):
            freed[entry.first] += entry.nbytes

    gradients, filling, needs = holdings.gradients, 0, []
    in_flight: deque[int] = deque(maxlen=MOST_IN_FLIGHT)
    for index, segment in reversed(list(enumerate(segments))):
        gradients += sum(bucket.kept for bucket in opening[index])
        filling += sum(bucket.in_flight for bucket in opening[index])
        level += returning.pop(segment, 0) + returning.pop(segment.before, 0)
        # The gradient of a weight with several uses is a sum, with its terms beside it.
        sizes = [
            holdings.params[param].gradient * min(uses[param], 2)
            for param in segment.params
            if param in holdings.params
        ]
        waiting = min(sum(sizes), max(sizes, default=0) + holdings.batched)
        needs.append(
            holdings.steady
            | {
                GRADIENTS: gradients,
                BUFFERS: resident[index] + filling + sum(in_flight) + waiting,
                ACTIVATIONS: level,
                WORK: segment.recreated + segment.work,
            }
        )
        level -= freed[segment]
        launches = Counter[object]()
        for bucket in closing[index]:
            launches[bucket.launch] += bucket.in_flight
        filling -= launches.total()
        in_flight.extend(sorted(size for size in launches.values() if size))
    update = holdings.steady | {GRADIENTS: gradients, ACTIVATIONS: level, WORK: holdings.update}
    return needs[::-1], update


def _lifetimes(
    costs: list[list[ParamCost]], holdings: Holdings
) -> tuple[list[list[BucketCost]], list[list[BucketCost]]]:
    """For each segment, the buckets that get their first gradient there, and their last."""
    spans: dict[BucketCost, tuple[int, int]] = {}
    for index, each in enumerate(costs):
        for bucket, _ in each:
            spans[bucket] = spans.get(bucket, (index,))[0], index
    opening: list[list[BucketCost]] = [[] for _ in costs]
    closing: list[list[BucketCost]] = [[] for _ in costs]
    for bucket in dict.fromkeys(cost.bucket for cost in holdings.params.values()):
        if bucket in spans:
            closing[spans[bucket][0]].append(bucket)
        # One that no segment has shown may be used anywhere.
        opening[spans.get(bucket, (-1, -1))[1]].append(bucket)
    return opening, closing


def _resident(segments: list[Segment], holdings: Holdings) -> list[int]:
    """Stage 3 keeps the units in use, their neighbours, and one that the pass comes back to."""
    units = [holdings.units(segment) for segment in segments]
    uses = Counter(unit for each in units for unit in each)
    everywhere = {cost.bucket.unit for cost in holdings.params.values()}
    others = sorted((unit for unit in everywhere if uses[unit] != 1), key=lambda u: u.gathered)
    units = [each if s.gathers else set() for each, s in zip(units, segments, strict=True)]
    using = [index for index, each in enumerate(units) if each]
    resident, passed = [], 0
    for index in range(len(units)):
        near = using[max(passed - 1, 0) : passed + 1 + bool(units[index])]
        resident.append(
            gathered(holdings.pinned.union(others[-1:], *(units[each] for each in near)))
        )
        passed += bool(units[index])
    return resident


def size(nbytes: float) -> str:
    unit, scale = next((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if nbytes >= s)
    return f"{nbytes / (scale or 1e3):,.2f} {unit}"


def itemised(need: Need) -> str:
    parts = sorted(need.items(), key=lambda part: -part[1])
    listed = ", ".join(f"{name} {size(nbytes)}" for name, nbytes in parts if nbytes > 0)
    return f"{size(sum(need.values()))} ({listed})"
