"""One rank's memory and traffic under each strategy, and which is best."""

import math
import operator
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import nn

from shardwise._memory.elements import master_dtype
from shardwise._offload.disk import DiskStore
from shardwise._tools.plan import replay
from shardwise._tools.plan.layout import PlannedBucket, PlannedUnit, lay_out, unsharded_bytes
from shardwise._tools.plan.quantised import parts
from shardwise._tools.plan.report import HEADROOM, Strategy
from shardwise._tools.plan.trace import Span, Trace, peak
from shardwise._tools.plan.update import Update

_WINDOWS = 3  # one is read while one is updated and one is written


@dataclass(frozen=True)
class Job:
    ranks: int
    hosts: int
    memory: int | None
    on_cpu: bool
    shared_memory: bool
    reduce_dtype: torch.dtype | None
    update: Update

    @property
    def usable_bytes(self) -> int:
        assert self.memory is not None
        return int(self.memory * (1 - HEADROOM))

    @property
    def offload(self) -> str:
        return "disk" if self.on_cpu else "cpu"


@dataclass(frozen=True)
class Workload:
    """The model as one rank has it."""

    model: nn.Module
    trace: Trace | None  # None if it cannot be run
    tensor_parallel: int = 1
    chunked_loss: bool = False
    recompute: bool | float = False
    context_parallel: int = 1
    expert_parallel: int = 1
    split_bytes_sent: tuple[int, int, int] = (0, 0, 0)  # within each of `groups`
    split_collectives: int = 0
    added: tuple[str, ...] = ()  # in words, the chunked loss and recomputation if not given

    @property
    def groups(self) -> tuple[int, int, int]:
        """Their sizes, from that of the nearest ranks outwards."""
        return self.tensor_parallel, self.context_parallel, self.expert_parallel


def estimate(
    job: Job, work: Workload, stage: int, offload: str | None = None, replicas: int = 1
) -> Strategy:
    """Stage 0 stands for plain data parallelism."""
    data_ranks, on_host = job.ranks // work.tensor_parallel, job.ranks // job.hosts
    ranks = data_ranks // replicas if stage else 1
    # Experts are not split along their features, so tensor-parallel ranks shard them too.
    expert_ranks = job.ranks // replicas // work.expert_parallel if stage else 1
    replicas = replicas if stage else data_ranks
    units = lay_out(work.model, stage, ranks, expert_ranks, job.reduce_dtype, job.on_cpu)
    buckets = [bucket for unit in units for bucket in unit.buckets]
    trained = [bucket for bucket in buckets if bucket.trained]
    within_host = ranks * work.tensor_parallel <= on_host
    mapped = job.on_cpu and job.shared_memory and within_host
    gathering = stage == 3 and ranks > 1 and not mapped
    gathers = replay.gathers(work.trace, units) if gathering and work.trace else []
    update = job.update.cost(trained, job.on_cpu)

    sent = [bucket.others(bucket.gradient_dtype) for bucket in trained] * (2 if stage == 1 else 1)
    if stage < 3:
        sent += [bucket.others(bucket.dtype) for bucket in trained]
    elif gathering:
        gathered = [bucket for bucket, _ in gathers] if work.trace else buckets * 2
        sent += [bucket.others(bucket.dtype) for bucket in gathered]
    within = sum(sent) + update.bytes_sent
    across = [2 * b.shard(b.gradient_dtype) * (replicas - 1) // replicas for b in trained]
    collectives = sum(map(bool, sent + across)) + update.collectives

    masters = sum(
        bucket.shard(master_dtype(bucket.dtype))
        for bucket in trained
        if master_dtype(bucket.dtype) != bucket.dtype or (offload and not job.on_cpu)
    )
    buffers = None
    if work.trace:
        spans = [span for _, span in gathers]
        spans += _gradient_buffers(job, work.trace, units, stage, gathering)
        buffers = max(peak(spans), 0 if offload else update.buffer_bytes)
        buffers += sum(buffer.nbytes for buffer in work.model.buffers())
        buffers += max((p.nbytes for p in work.model.parameters() if parts(p)), default=0)  # dense
        buffers += _window_bytes(update.state_bytes + masters, trained) * (offload == "disk")
    # Each ring that spans hosts leaves a host once, and carries what one rank sends.
    leaving = sum(across) * (ranks if within_host else 1) + within * (not within_host)
    leaving = leaving * work.tensor_parallel
    reach = zip(work.split_bytes_sent, accumulate(work.groups, operator.mul), strict=True)
    tensor, *others = (nbytes * (spanned > on_host) for nbytes, spanned in reach)
    leaving += tensor + on_host * sum(others)  # in an all-to-all, each rank sends for itself
    strategy = Strategy(
        name=_name(work, stage, offload, replicas if stage else 1),
        stage=stage,
        offload=offload,
        replicas=replicas if stage else 1,
        tensor_parallel=work.tensor_parallel,
        weight_bytes=sum(b.shard(b.dtype) if stage == 3 else b.whole(b.dtype) for b in buckets)
        + unsharded_bytes(work.model, stage),
        gradient_bytes=sum((b.shard if stage > 1 else b.whole)(b.gradient_dtype) for b in trained),
        master_bytes=0 if offload else masters,
        state_bytes=0 if offload else update.state_bytes,
        buffer_bytes=buffers,
        activation_bytes=work.trace.activation_bytes if work.trace else None,
        offloaded_bytes=masters + update.state_bytes if offload else 0,
        bytes_sent=within + sum(across) + sum(work.split_bytes_sent),
        bytes_leaving_host=leaving if job.hosts > 1 else 0,
        collectives=collectives + work.split_collectives if work.trace else None,
        fits=None,
        logit_bytes=work.trace.logit_bytes if work.trace else None,
        chunked_loss=work.chunked_loss,
        recompute=work.recompute,
        context_parallel=work.context_parallel,
        expert_parallel=work.expert_parallel,
        heap_bytes=work.trace.heap_bytes if work.trace and job.on_cpu else 0,
    )
    if job.memory is None:
        return strategy
    return replace(strategy, fits=strategy.total_bytes <= job.usable_bytes)


def _name(work: Workload, stage: int, offload: str | None, replicas: int) -> str:
    words = [f"stage {stage}" if stage else "unsharded", *work.added]
    words += [f"{replicas} replicas"] * (replicas > 1)
    for kind, size in zip(("expert", "context", "tensor"), work.groups[::-1], strict=True):
        words += [f"{kind} parallel {size}"] * (size > 1)
    words += [f"offload {offload}"] * bool(offload)
    return ", ".join(words)


def _gradient_buffers(
    job: Job, trace: Trace, units: list[PlannedUnit], stage: int, gathering: bool
) -> list[Span]:
    trained = [bucket for unit in units for bucket in unit.buckets if bucket.trained]
    spans = list(replay.autograd_gradients(trace, trained, job.on_cpu and stage > 0))
    if stage == 1:  # the means wait until backward ends
        spans += [Span(bucket.shard(bucket.gradient_dtype), 0) for bucket in trained]
    elif stage > 1:
        spans += replay.staging(trace, units, job.on_cpu, by_unit=gathering)
    return spans


def _window_bytes(on_disk: int, trained: list[PlannedBucket]) -> int:
    """The part of what is on disk that is being read, updated or written."""
    elements = sum(bucket.layout.shard_size for bucket in trained)
    return on_disk * min(elements, _WINDOWS * DiskStore.window_elements) // elements


def usual_strategies(job: Job, work: Workload) -> list[Strategy]:
    found = [estimate(job, work, stage) for stage in (0, 1)]
    return found + later_stages(job, work) + later_stages(job, work, job.offload)


def later_stages(job: Job, work: Workload, offload: str | None = None) -> list[Strategy]:
    """Stages 2 and 3; without offload also with a replica on each host."""
    found = [estimate(job, work, stage, offload) for stage in (2, 3)]
    on_host = job.ranks // job.hosts
    shards_on_host = on_host > work.tensor_parallel and not on_host % math.prod(work.groups)
    if job.hosts > 1 and shards_on_host and not offload:
        found += [estimate(job, work, stage, replicas=job.hosts) for stage in (2, 3)]
    return found


def cheapest(strategies: list[Strategy]) -> Strategy | None:
    return min(
        (each for each in strategies if each.stage and each.fits is not False),
        key=lambda each: (
            bool(each.offload),
            each.tensor_parallel * each.context_parallel,
            each.tensor_parallel,
            each.recompute,
            each.bytes_leaving_host,
            each.bytes_sent,
            each.chunked_loss,
            each.total_bytes,
        ),
        default=None,
    )
