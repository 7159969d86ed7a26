"""What to try when the usual strategies do not fit, from the cheapest remedy to the dearest.

The chunked loss costs nothing, and expert parallelism sends tokens in place of weights.
Recomputation costs at most a third more compute. Context parallelism costs collectives in
attention, and tensor parallelism larger ones in every block; smaller groups come first. Offload
costs a trip to the host in every step.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from shardwise._tools.plan.report import Strategy
from shardwise._tools.plan.strategies import Job, Workload, cheapest, later_stages
from shardwise._tools.plan.workloads import Variant, Workloads

_TENSOR_SIZES = (2, 4, 8)


class Search:
    def __init__(self, job: Job, workloads: Workloads, work: Workload) -> None:
        self._job, self._workloads = job, workloads
        self.leanest = work  # of all that it has tried with no more ranks to a batch

    def extend(
        self, usual: list[Strategy], given: Variant, open_options: set[str]
    ) -> list[Strategy]:
        """Adds strategies to `usual`, which differ from `given` only in `open_options`."""
        job, found = self._job, list(usual)
        if cheapest(found) == _cheapest_without_limit(found):
            return found
        if "chunked_loss" in open_options and self._chunking_helps(given):
            given = given._replace(chunked_loss=True)
            found += later_stages(job, self.leanest)
        if "expert_parallel" in open_options and (divided := self._with_experts_divided(given)):
            given = divided
            found += later_stages(job, self.leanest)
        blocks = self._workloads.blocks if "recompute" in open_options else 0
        for offload in None, job.offload:
            for variant in given, *self._splits(given, open_options):
                if (best := cheapest(found)) and not best.offload:
                    return found
                if variant != given and not self._splitting_may_fit(variant, offload):
                    continue
                rows = self._fewest_recomputed(variant, blocks, offload)
                found += [row for row in rows if row not in found]
                if cheapest(rows):
                    return found
        return found

    def _chunking_helps(self, given: Variant) -> bool:
        plain = self.leanest.trace
        if not (plain and plain.logit_bytes):
            return False
        work = self._workloads.if_possible(given._replace(chunked_loss=True))
        if work and work.trace and work.trace.activation_bytes < plain.activation_bytes:
            self.leanest = work
        return self.leanest.chunked_loss

    def _with_experts_divided(self, given: Variant) -> Variant | None:
        """Among as many ranks of a host as can have one, if that saves memory."""
        job = self._job
        free = math.gcd(job.ranks // job.hosts, job.ranks // given.group_size)
        sizes = [size for size in range(2, self._workloads.experts + 1) if free % size == 0]
        variant = given._replace(expert_parallel=max(sizes, default=1))
        if not sizes or (work := self._workloads.if_possible(variant)) is None:
            return None
        before, after = (_smallest(later_stages(job, each)) for each in (self.leanest, work))
        if after.total_bytes >= before.total_bytes:
            return None
        self.leanest = work
        return variant

    def _splits(self, given: Variant, open_options: set[str]) -> Iterator[Variant]:
        """Those in which more ranks share a batch. Experts make do with the ranks that are left."""
        ranks, on_host = self._job.ranks, self._job.ranks // self._job.hosts
        for size in (2**power for power in range(1, ranks.bit_length())):
            variants = [given._replace(context_parallel=size)] * (
                "context_parallel" in open_options
            )
            if "tensor_parallel" in open_options and size in _TENSOR_SIZES and on_host % size == 0:
                variants.append(given._replace(tensor_parallel=size))
            for variant in variants:
                if "expert_parallel" in open_options:
                    left = ranks // (variant.tensor_parallel * variant.context_parallel)
                    variant = variant._replace(
                        expert_parallel=math.gcd(left, given.expert_parallel)
                    )
                if ranks % variant.group_size == 0:
                    yield variant

    def _splitting_may_fit(self, variant: Variant, offload: str | None) -> bool:
        """Sharing a batch divides only the activations further. Tracing it takes time."""
        row = _smallest(later_stages(self._job, self.leanest, offload))
        size = variant.tensor_parallel * variant.context_parallel
        size //= row.tensor_parallel * row.context_parallel
        return row.model_state_bytes + (row.activation_bytes or 0) // size <= self._job.usable_bytes

    def _fewest_recomputed(
        self, given: Variant, blocks: int, offload: str | None
    ) -> list[Strategy]:
        """The strategies with as few recomputed blocks as fit, or else the smallest one."""

        def rows(count: int) -> list[Strategy]:
            variant = given._replace(recompute=share_of(count, blocks)) if blocks else given
            if (work := self._workloads.if_possible(variant)) is None:
                return []
            if count == blocks and work.groups == self.leanest.groups:
                self.leanest = work
            return later_stages(self._job, work, offload)

        enough, fitting = blocks, rows(blocks)
        if not fitting and blocks:  # it cannot be traced with recomputation
            return self._fewest_recomputed(given, 0, offload)
        if not cheapest(fitting):
            return [_smallest(fitting)] if fitting else []
        too_few, failing = 0, rows(0)
        if not failing or cheapest(failing):
            return failing or fitting
        while enough - too_few > 1:
            # Blocks are much alike, so interpolation needs fewer traces than bisection.
            most, least = _smallest(failing).total_bytes, _smallest(fitting).total_bytes
            steps = math.ceil((enough - too_few) * (most - self._job.usable_bytes) / (most - least))
            count = min(too_few + steps, enough - 1)
            if cheapest(tried := rows(count)):
                enough, fitting = count, tried
            else:
                too_few, failing = count, tried or failing
        return fitting


def _smallest(strategies: list[Strategy]) -> Strategy:
    return min(strategies, key=lambda each: each.total_bytes)


def _cheapest_without_limit(strategies: list[Strategy]) -> Strategy | None:
    return cheapest([replace(each, fits=True) for each in strategies])


def share_of(count: int, blocks: int) -> bool | float:
    """The shortest decimal that `recompute=` takes for this many of the blocks."""
    if count in (0, blocks):
        return bool(count)
    scale = 10
    while (share := count * scale // blocks / scale) * blocks <= count - 0.9:  # it rounds up
        scale *= 10
    return share
