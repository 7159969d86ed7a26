"""What to try beyond the usual strategies, in search of the fastest that fits.

Each variant costs a trace, so none is tried that could not beat the best so far. Remedies for
memory come from the cheapest to the dearest: the chunked loss, recomputation, context and tensor
parallelism in ever larger groups, and offload. Expert parallelism can also save time.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from shardwise._tools.plan.job import Job
from shardwise._tools.plan.report import Strategy, speed
from shardwise._tools.plan.strategies import Workload, fastest, later_stages
from shardwise._tools.plan.workloads import Variant, Workloads

_LARGEST_TENSOR_GROUP = 8
_WORTH_A_TRACE = 1.02  # a smaller gain is lost in the estimate's error


class Search:
    def __init__(self, job: Job, workloads: Workloads, work: Workload) -> None:
        self._job, self._workloads = job, workloads
        self.leanest = work  # of all that it has tried with no more ranks to a batch
        self._found: list[Strategy] = []

    def extend(
        self, usual: list[Strategy], given: Variant, open_options: set[str]
    ) -> list[Strategy]:
        """Adds strategies to `usual`, which differ from `given` only in `open_options`."""
        job, self._found = self._job, list(usual)
        is_short = job.memory and fastest(usual) != _fastest_without_limit(usual)
        if is_short and "chunked_loss" in open_options and self._chunking_helps(given):
            given = given._replace(chunked_loss=True)
            self._found += later_stages(job, self.leanest)
        unsplit = [given]
        if "expert_parallel" in open_options and (divided := self._with_experts_divided(given)):
            unsplit.insert(0, divided)
        # Recomputing, sharing a batch and offloading all slow a job down.
        bound = speed(_fastest_without_limit(self._found))
        blocks = self._workloads.blocks if "recompute" in open_options else 0
        kinds = [kind for kind in ("context_parallel", "tensor_parallel") if kind in open_options]
        for offload in None, job.offload:
            for variant in unsplit:
                self._try(variant, blocks, offload)
            for kind in kinds:
                for variant in self._splits(unsplit[0], kind, "expert_parallel" in open_options):
                    if not self._could_win(bound):
                        break
                    may_fit = self._splitting_may_fit(variant, offload)
                    if may_fit and not self._try(variant, blocks, offload):
                        break  # larger groups are slower still
        return self._found

    def _could_win(self, reached: float) -> bool:
        return reached > _WORTH_A_TRACE * speed(fastest(self._found))

    def _chunking_helps(self, given: Variant) -> bool:
        plain = self.leanest.trace
        if not (plain and plain.logit_bytes):
            return False
        work = self._workloads.if_possible(given._replace(chunked_loss=True))
        if work and work.trace and work.trace.activation_bytes < plain.activation_bytes:
            self.leanest = work
        return self.leanest.chunked_loss

    def _with_experts_divided(self, given: Variant) -> Variant | None:
        """Among as many ranks of a host as can have one, if that saves memory or time."""
        job = self._job
        free = math.gcd(job.on_host, job.ranks // given.group_size)
        sizes = [size for size in range(2, self._workloads.experts + 1) if free % size == 0]
        variant = given._replace(expert_parallel=max(sizes, default=1))
        if not sizes or (work := self._workloads.if_possible(variant)) is None:
            return None
        rows = later_stages(job, work)
        if _smallest(rows).total_bytes < _smallest(later_stages(job, self.leanest)).total_bytes:
            self.leanest = work
        elif not self._could_win(speed(_fastest_without_limit(rows))):
            return None
        self._found += rows
        return variant

    def _splits(self, given: Variant, kind: str, resizes_experts: bool) -> Iterator[Variant]:
        """Those in which more ranks share a batch. Experts make do with the ranks that are left."""
        ranks = self._job.ranks
        for size in (2**power for power in range(1, ranks.bit_length())):
            if kind == "context_parallel":
                variant = given._replace(context_parallel=size)
            elif size <= _LARGEST_TENSOR_GROUP and self._job.on_host % size == 0:
                variant = given._replace(tensor_parallel=size)
            else:
                return
            if resizes_experts:
                left = ranks // (variant.tensor_parallel * variant.context_parallel)
                variant = variant._replace(expert_parallel=math.gcd(left, given.expert_parallel))
            if ranks % variant.group_size == 0:
                yield variant

    def _splitting_may_fit(self, variant: Variant, offload: str | None) -> bool:
        """Sharing a batch divides only the activations further. Tracing it takes time."""
        row = _smallest(later_stages(self._job, self.leanest, offload))
        size = variant.tensor_parallel * variant.context_parallel
        size //= row.tensor_parallel * row.context_parallel
        return row.model_state_bytes + (row.activation_bytes or 0) // size <= self._job.usable_bytes

    def _try(self, given: Variant, blocks: int, offload: str | None) -> bool:
        """With as few recomputed blocks as fit. False if it is too slow even with none."""

        @functools.cache
        def rows(count: int) -> list[Strategy]:
            variant = given._replace(recompute=share_of(count, blocks)) if blocks else given
            if (work := self._workloads.if_possible(variant)) is None:
                return []
            if count == blocks and work.groups == self.leanest.groups:
                self.leanest = work
            return later_stages(self._job, work, offload)

        if fastest(self._found) and not self._could_win(max(map(speed, rows(0)), default=0)):
            return False
        if not rows(blocks):  # it cannot be traced with recomputation
            return bool(blocks) and self._try(given, 0, offload)
        if not fastest(self._found + rows(blocks)):
            self._add(_smallest(rows(blocks)))  # to show how far off it is
        for index, row in sorted(enumerate(rows(blocks)), key=lambda each: each[1].total_bytes):
            if row.fits is not False:
                row = self._fewest_recomputed(rows, index, blocks)
                if fastest([*self._found, row]) is row:
                    self._add(row)
        return True

    def _add(self, row: Strategy) -> None:
        if row not in self._found:
            self._found.append(row)

    def _fewest_recomputed(
        self, rows: Callable[[int], list[Strategy]], index: int, blocks: int
    ) -> Strategy:
        """For one of the `rows`, which fits with all blocks. It gives up once it cannot win."""
        enough, fitting = blocks, rows(blocks)[index]
        too_few, failing = 0, (rows(0) or rows(blocks))[index]
        if failing.fits is not False:
            return failing
        while enough - too_few > 1:
            # Blocks are much alike, so interpolation needs fewer traces than bisection.
            most, least = failing.total_bytes, fitting.total_bytes
            steps = math.ceil((enough - too_few) * (most - self._job.usable_bytes) / (most - least))
            count = min(too_few + steps, enough - 1)
            # The last block saves less than the others, so one fewer may be enough.
            slowdown = (speed(failing) - speed(fitting)) * (steps - 1) / (enough - too_few)
            if not self._could_win(speed(failing) - slowdown):
                break
            tried = rows(count)[index] if rows(count) else failing
            if tried.fits:
                enough, fitting = count, tried
            else:
                too_few, failing = count, tried
        return fitting


def _smallest(strategies: list[Strategy]) -> Strategy:
    return min(strategies, key=lambda each: each.total_bytes)


def _fastest_without_limit(strategies: list[Strategy]) -> Strategy | None:
    return fastest([replace(each, fits=True) for each in strategies])


def share_of(count: int, blocks: int) -> bool | float:
    """The shortest decimal that `recompute=` takes for this many of the blocks."""
    if count in (0, blocks):
        return bool(count)
    scale = 10
    while (share := count * scale // blocks / scale) * blocks <= count - 0.9:  # it rounds up
        scale *= 10
    return share
