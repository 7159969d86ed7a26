"""When each bucket is reduced, when a rank may wait for that, and when hosts exchange.

The order is the same on every rank; the moment is each rank's own. A bucket goes when its
gradients have arrived, or when too many others wait behind it. Whatever arrives after that is
a stray. The ranks agree on a further round for those when backward ends, or sooner if they pile
up, so a wrong guess costs time, and neither memory nor correctness.

Note [Two exchanges a step]
One exchange ends backward, and one precedes the first use of the gradients, since another rank
may have a further pass to run. Two kinds are left out once the loop has shown its order:
- If backward always follows a step, it is not announced. A rank that has no pass to run knows that
  the others may, and runs an empty one; see Note [Joining a backward pass].
- Clipping and the step rely on the exchange that came just before, if they have nothing new to say.
  The next exchange checks that all ranks did.
All ranks see the same events in the same order, so they expect the same.

Note [Waiting would deadlock]
At stages 1 and 2 a rank may launch a reduction long before another, which has skipped a branch. If
it then waits, its stream never reaches a collective of the model's, as in SyncBatchNorm, that the
other rank must pass before it launches. So nothing is awaited until the model has issued as many
as in earlier passes. Those before the first gradient, as of a contrastive loss, do not matter.
"""

import enum
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import torch.distributed as dist
from torch import nn

from shardwise._comm.group import Group
from shardwise._comm.replies import Replies
from shardwise._params.param import Bucket, ShardedParam
from shardwise._torch.collectives import collectives_issued, process_groups
from shardwise._torch.communicators import is_twin

_PATIENCE = 4  # open buckets: one being filled for each of a few dtypes or groups


class Schedule:
    def __init__(self, forces: bool) -> None:
        """If it `forces`, the first bucket goes incomplete once too many others are open."""
        self._patience = _PATIENCE if forces else math.inf
        self._order: list[Bucket] = []
        self._expected: dict[ShardedParam, int] = {}  # reentrant checkpoints deliver more than once
        self.begin(set())

    def add(self, buckets: list[Bucket]) -> None:
        trainable = [bucket for bucket in buckets if bucket.sparams[0].param.requires_grad]
        self._order[:0] = reversed(trainable)

    def begin(self, trainable: set[ShardedParam]) -> None:
        self._queue = deque(self._order)
        self._arrivals: dict[ShardedParam, int] = {}
        self._open: set[Bucket] = set()
        self._strays: set[Bucket] = set()
        self._missing = {
            bucket: len(trainable.intersection(bucket.sparams)) for bucket in self._order
        }
        self.latest_last: dict[Bucket, None] = {}

    def arrived(self, sparams: list[ShardedParam]) -> Iterator[Bucket]:
        """The buckets to reduce now."""
        arrivals, expected = self._arrivals, self._expected
        for bucket, run in groupby(sparams, attrgetter("bucket")):
            self.latest_last.pop(bucket, None)
            self.latest_last[bucket] = None
            complete = 0
            for sparam in run:
                count = arrivals[sparam] = arrivals.get(sparam, 0) + 1
                complete += count == expected.get(sparam, 1)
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


class Phase(enum.IntEnum):
    BACKWARD = enum.auto()
    UNSCALE = enum.auto()
    CLIP = enum.auto()
    STEP = enum.auto()


@dataclass
class _Streak:
    """Each miss doubles the streak that it takes to be trusted again."""

    run: int = 0
    exceptions: int = 0

    def observe(self, kept: bool) -> None:
        self.run, self.exceptions = self.run + 1 if kept else 0, self.exceptions + (not kept)

    @property
    def trusted(self) -> bool:
        return self.run >> self.exceptions > 0


class Routine:
    """Learns the order of a training loop; see Note [Two exchanges a step]."""

    def __init__(self) -> None:
        self.enabled = False  # host collectives compare labels in exchanges of their own anyway
        self._latest: Phase | None = None
        self._replies: Replies | None = None  # of the latest event, if it was an exchange
        self._backward_after_step = _Streak()
        self._follows_exchange: dict[Phase, _Streak] = defaultdict(_Streak)

    def record(self, phase: Phase | None, replies: Replies | None = None) -> None:
        """None stands for any other use of the gradients."""
        if self._latest is Phase.STEP:
            self._backward_after_step.observe(phase is Phase.BACKWARD)
        if phase is not None:
            self._follows_exchange[phase].observe(self._leads_to(phase))
        self._latest, self._replies = phase, replies

    @property
    def expects_backward(self) -> bool:
        return self.enabled and self._latest is Phase.STEP and self._backward_after_step.trusted

    def ran_in_vain(self) -> None:
        """No rank had a backward pass of its own."""
        self._backward_after_step.observe(kept=False)

    def still_valid(self, phase: Phase | None, payload: object) -> Replies | None:
        """The latest replies, if this phase can do without an exchange."""
        if not (self.enabled and phase and self._leads_to(phase) and self._replies):
            return None
        unchanged = self._replies.distinct == [payload]
        return self._replies if unchanged and self._follows_exchange[phase].trusted else None

    def _leads_to(self, phase: Phase) -> bool:
        return self._latest is not None and Phase.BACKWARD < self._latest < phase


class ModelCollectives:
    """Counts the model's own collectives in backward; see Note [Waiting would deadlock]."""

    def __init__(self, group: Group, suspected: bool) -> None:
        self.suspected = suspected  # decides for the first pass
        self._peers = set(dist.get_process_group_ranks(group.with_replicas.process_group))
        self._matters = weakref.WeakKeyDictionary[dist.ProcessGroup, bool]()
        self._most: int | None = None  # in one pass
        self._at_start = 0

    def look_at(self, model: nn.Module) -> None:
        self.suspected |= any(isinstance(each, nn.SyncBatchNorm) for each in model.modules())

    def issued(self) -> int:
        """On the program's groups that join this rank to another of those it reduces with."""
        for group in (groups := process_groups()):
            if group not in self._matters:
                shared = self._peers.intersection(dist.get_process_group_ranks(group))
                self._matters[group] = len(shared) > 1 and not is_twin(group)
        return sum(collectives_issued(group) for group in groups if self._matters[group])

    def begin(self) -> None:
        self._at_start = self.issued()

    def end(self) -> None:
        self._most = max(self._most or 0, self.issued() - self._at_start)

    def all_issued(self) -> bool:
        expected = (math.inf if self.suspected else 0) if self._most is None else self._most
        return expected == 0 or self.issued() - self._at_start >= expected
