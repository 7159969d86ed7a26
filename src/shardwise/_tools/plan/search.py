"""What to try when the usual strategies do not fit, from the cheapest remedy to the dearest.

The chunked loss costs nothing, recomputation at most a third more compute, tensor parallelism
collectives in every block, and offload a trip to the host in every step.
"""

import math
from dataclasses import replace

from shardwise._tools.plan.report import Strategy
from shardwise._tools.plan.strategies import Job, Workload, cheapest, later_stages
from shardwise._tools.plan.workloads import Variant, Workloads

_TENSOR_SIZES = (2, 4, 8)


class Search:
    def __init__(self, job: Job, workloads: Workloads, work: Workload) -> None:
        self._job, self._workloads = job, workloads
        self.leanest = work  # of all that it has tried without more tensor parallelism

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
        blocks = self._workloads.blocks if "recompute" in open_options else 0
        sizes = [given.tensor_parallel]
        if "tensor_parallel" in open_options:
            sizes += [size for size in _TENSOR_SIZES if job.ranks // job.hosts % size == 0]
        for offload in None, job.offload:
            for size in sizes:
                if (best := cheapest(found)) and not best.offload:
                    return found
                if size != given.tensor_parallel and not self._splitting_may_fit(size, offload):
                    continue
                rows = self._fewest_recomputed(
                    given._replace(tensor_parallel=size), blocks, offload
                )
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

    def _splitting_may_fit(self, size: int, offload: str | None) -> bool:
        """Tensor parallelism divides only the activations further. Tracing it takes time."""
        row = _smallest(later_stages(self._job, self.leanest, offload))
        return row.model_state_bytes + (row.activation_bytes or 0) // size <= self._job.usable_bytes

    def _fewest_recomputed(
        self, given: Variant, blocks: int, offload: str | None
    ) -> list[Strategy]:
        """The strategies with as few recomputed blocks as fit, or else the smallest one."""

        def rows(count: int) -> list[Strategy]:
            variant = given._replace(recompute=share_of(count, blocks)) if blocks else given
            if (work := self._workloads.if_possible(variant)) is None:
                return []
            if count == blocks and work.tensor_parallel == self.leanest.tensor_parallel:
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
