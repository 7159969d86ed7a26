"""Estimates the seconds of a step, by issuing and awaiting collectives where the engine would.

The rules are those of the stream model in `benchmarks.timeline`, which runs the engine itself and
against which a test holds this: the host is infinitely fast, no rank is late, and collectives take
a link one at a time without slowing the kernels.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable

from shardwise._grads.reducer import MOST_IN_FLIGHT
from shardwise._tools.plan.hardware import Link
from shardwise._tools.plan.job import Job, Transfer
from shardwise._tools.plan.layout import PlannedBucket
from shardwise._tools.plan.replay import Gather, Launch
from shardwise._tools.plan.trace import Kind, Trace


class Timeline:
    """The compute stream's clock, the link within the host, and the network."""

    def __init__(self, job: Job, replicas: int) -> None:
        self._job, self._replicas = job, replicas
        self.now = 0.0
        self._free = {False: 0.0, True: 0.0}  # when each link is, by whether it leaves the host
        self._ends: dict[object, float] = {}  # of the collectives in flight
        self._scattering: list[PlannedBucket] = []  # not yet sent across the replicas
        self._reducing: deque[list[PlannedBucket]] = deque()

    def send(self, transfer: Transfer, name: object = None) -> None:
        """It starts once its link is free and the compute stream has come this far."""
        if not transfer.nbytes:
            return
        rates, load = self._job.rates, self._job.network_load(transfer)
        link = rates.link
        if load:
            link = Link(min(link.bandwidth, rates.network.bandwidth / load), rates.network.latency)
        end = max(self.now, self._free[load > 0]) + link.seconds(transfer.nbytes)
        self._ends[name] = self._free[load > 0] = end
        if self._job.on_cpu:  # the cores that compute also move the data
            self.now = end

    def wait(self, name: object = None) -> None:
        self.now = max(self.now, self._ends.pop(name, 0.0))

    def exchange(self, transfer: Transfer) -> None:
        self.send(transfer)
        self.wait()

    def _all_gather(self, bucket: PlannedBucket, name: object) -> None:
        self.send(self._job.within(bucket.others(bucket.dtype), bucket.ranks, self._replicas), name)

    def _scatter_of(self, bucket: PlannedBucket) -> Transfer:
        return self._job.within(bucket.others(bucket.gradient_dtype), bucket.ranks, self._replicas)

    def _reduce(self, buckets: list[PlannedBucket]) -> None:
        """As `Reducer._launch`, after the gradients have been copied into their buckets."""
        copied = sum(b.whole(b.dtype) + b.whole(b.gradient_dtype) for b in buckets)
        self.now += self._job.rates.streaming(copied)
        self._sum_across_replicas()
        for bucket in buckets:
            self.send(self._scatter_of(bucket), ("reduce", bucket))
        self._scattering += buckets
        self._reducing.append(buckets)
        self._finish_reductions(leave=MOST_IN_FLIGHT)

    def _sum_across_replicas(self) -> None:
        while self._replicas > 1 and self._scattering:
            bucket = self._scattering.pop(0)
            shard = bucket.shard(bucket.gradient_dtype)
            self.wait(("reduce", bucket))
            self.now += self._job.rates.streaming(4 * shard)  # it is scaled, and copied
            self.send(self._job.across(shard, self._replicas), ("reduce", bucket))

    def _finish_reductions(self, leave: int) -> None:
        while len(self._reducing) > leave:
            for bucket in self._reducing.popleft():
                self.wait(("reduce", bucket))
                self.now += self._job.rates.streaming(2 * bucket.shard(bucket.gradient_dtype))

    def run_passes(
        self, trace: Trace, stage: int, gathers: list[Gather], launches: list[Launch]
    ) -> None:
        """Forward and backward, until the gradients are averaged."""
        due: defaultdict[int, list[Callable[[], None]]] = defaultdict(list)
        for each in gathers:
            due[each.span.start].append(functools.partial(self._all_gather, each.bucket, each))
        for launch in launches:
            due[launch.moment].append(functools.partial(self._reduce, launch.buckets))
        for each in gathers:
            if each.first_use is not None:
                due[each.first_use].append(functools.partial(self.wait, each))
        trained = [bucket for launch in reversed(launches) for bucket in launch.buckets]
        # Below stage 3 the previous update's weights arrive behind forward.
        arriving = {p: bucket for bucket in trained for p in bucket.params} if stage < 3 else {}
        for bucket in dict.fromkeys(arriving.values()):
            self._all_gather(bucket, bucket)

        computed = 0.0
        for moment, kind, subject, seconds in trace.events:
            self.now, computed = self.now + seconds - computed, seconds
            if kind is Kind.SEND:
                self.send(subject, subject)
            elif kind is Kind.WAIT:
                self.wait(subject)
            elif kind is Kind.READ and subject in arriving:
                self.wait(arriving[subject])
            for action in due.get(moment, ()):
                action()
        self._sum_across_replicas()
        self._finish_reductions(leave=0)
        for bucket in trained if stage == 1 else ():  # it gathers the averaged gradients
            self.exchange(self._scatter_of(bucket))
