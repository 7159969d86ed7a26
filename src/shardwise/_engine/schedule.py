"""When, during backward, each bucket is reduced.

The order is the same on every rank; the moment is each rank's own. A bucket goes when its
gradients have arrived, or when too many others wait behind it. Whatever arrives after that is
a stray. The ranks agree on a further round for those when backward ends, or sooner if they pile
up, so a wrong guess costs time, and neither memory nor correctness.
"""

from collections import deque
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from shardwise._params.bucket import Bucket
from shardwise._params.slot import Slot


class Schedule:
    def __init__(self, patience: float) -> None:
        self._patience = patience  # how many buckets may be open before the first is forced out
        self._order: list[Bucket] = []
        self._expected: dict[Slot, int] = {}  # reentrant checkpoints deliver more than once
        self.begin(set())

    def add(self, buckets: list[Bucket]) -> None:
        trainable = [bucket for bucket in buckets if bucket.slots[0].param.requires_grad]
        self._order[:0] = reversed(trainable)

    def begin(self, trainable: set[Slot]) -> None:
        self._queue = deque(self._order)
        self._arrivals: dict[Slot, int] = {}
        self._open: set[Bucket] = set()
        self._strays: set[Bucket] = set()
        self._missing = {
            bucket: len(trainable.intersection(bucket.slots)) for bucket in self._order
        }
        self.latest_last: dict[Bucket, None] = {}

    def arrived(self, slots: list[Slot]) -> Iterator[Bucket]:
        """The buckets to reduce now."""
        arrivals, expected = self._arrivals, self._expected
        for bucket, run in groupby(slots, attrgetter("bucket")):
            self.latest_last.pop(bucket, None)
            self.latest_last[bucket] = None
            complete = 0
            for slot in run:
                count = arrivals[slot] = arrivals.get(slot, 0) + 1
                complete += count == expected.get(slot, 1)
            if bucket in self._missing:
                self._open.add(bucket)
                self._missing[bucket] -= complete
            else:
                self._strays.add(bucket)
        while self._queue and (
            self._missing[self._queue[0]] <= 0 or len(self._open) > self._patience
        ):
            first = self._queue.popleft()
            self._open.discard(first)
            del self._missing[first]
            yield first

    @property
    def overflowing(self) -> bool:
        return len(self._strays) > self._patience

    def rest(self) -> list[Bucket]:
        """Ends the round: every later arrival is a stray."""
        rest = list(self._queue)
        self._queue, self._missing, self._open, self._strays = deque(), {}, set(), set()
        return rest

    def learn(self, orders: list[list[Bucket]]) -> None:
        """Follow, from now on, the order in which the slowest rank finished each bucket."""
        place: dict[Bucket, float] = {}
        for order in orders:
            for index, bucket in enumerate(order, start=1):
                place[bucket] = max(place.get(bucket, 0), index / len(order))
        if place:
            self._order = sorted(place, key=place.__getitem__)
            self._expected = self._arrivals
