"""One rank's memory, traffic and time under each strategy, and which is best."""

import math
from dataclasses import dataclass, replace

from torch import nn

from shardwise._memory.elements import master_dtype
from shardwise._offload.disk import DiskStore
from shardwise._tools.plan import replay
from shardwise._tools.plan.hardware import CPU_CORE
from shardwise._tools.plan.job import Job
from shardwise._tools.plan.layout import PlannedBucket, lay_out, unsharded_bytes
from shardwise._tools.plan.quantised import parts
from shardwise._tools.plan.report import Strategy, speed
from shardwise._tools.plan.timing import Timeline
from shardwise._tools.plan.trace import Kind, Span, Trace, peak

_WINDOWS = 3  # one is read while one is updated and one is written
_CACHED = 1 / 16  # beyond the peak of a CPU's tensors, at most; see Note [The host's allocator]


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
    added: tuple[str, ...] = ()  # in words, the chunked loss and recomputation if not given

    @property
    def groups(self) -> tuple[int, int, int]:
        """Their sizes, from that of the nearest ranks outwards."""
        return self.tensor_parallel, self.context_parallel, self.expert_parallel


def estimate(
    job: Job, work: Workload, stage: int, offload: str | None = None, replicas: int = 1
) -> Strategy:
    """Stage 0 stands for plain data parallelism."""
    data_ranks = job.ranks // work.tensor_parallel
    ranks = data_ranks // replicas if stage else 1
    # Experts are not split along their features, so tensor-parallel ranks shard them too.
    expert_ranks = job.ranks // replicas // work.expert_parallel if stage else 1
    replicas = replicas if stage else data_ranks
    units = lay_out(work.model, stage, ranks, expert_ranks, job.reduce_dtype, job.on_cpu)
    buckets = [bucket for unit in units for bucket in unit.buckets]
    trained = [bucket for bucket in buckets if bucket.trained]
    mapped = job.on_cpu and job.shared_memory and ranks * work.tensor_parallel <= job.on_host
    gathering = stage == 3 and ranks > 1 and not mapped
    gathers = replay.gathers(work.trace, units) if gathering and work.trace else []
    update = job.update.cost(trained, job.on_cpu)

    sent = [(bucket, bucket.gradient_dtype) for bucket in trained] * (2 if stage == 1 else 1)
    if stage < 3:
        sent += [(bucket, bucket.dtype) for bucket in trained]
    elif gathering:
        gathered = [each.bucket for each in gathers] if work.trace else buckets * 2
        sent += [(bucket, bucket.dtype) for bucket in gathered]
    transfers = [job.within(bucket.others(dtype), bucket.ranks, replicas) for bucket, dtype in sent]
    transfers += [job.across(bucket.shard(bucket.gradient_dtype), replicas) for bucket in trained]
    transfers = [each for each in transfers if each.nbytes]
    transfers += [e.subject for e in work.trace.events if e.kind is Kind.SEND] if work.trace else []
    collectives = len(transfers) + update.collectives
    transfers.append(to_owners := job.within(update.bytes_sent, ranks, replicas))

    masters = sum(
        bucket.shard(master_dtype(bucket.dtype))
        for bucket in trained
        if master_dtype(bucket.dtype) != bucket.dtype or (offload and not job.on_cpu)
    )
    buffers = seconds = reused = None
    if work.trace:
        launches = replay.launches(work.trace, units, job.on_cpu, by_unit=gathering)
        timeline = Timeline(job, replicas)
        timeline.run_passes(work.trace, stage, gathers, launches)
        timeline.exchange(to_owners)
        seconds = timeline.now + _update_seconds(
            job, trained, offload, update.state_bytes + masters
        )
        seconds = float(f"{seconds:.4g}")  # further digits would only break ties at random
        staging = replay.staging(work.trace, launches, job.on_cpu) if stage > 1 else {}
        spans = [*(each.span for each in gathers), *staging.values()]
        spans += replay.autograd_gradients(work.trace, trained, job.on_cpu and stage > 0)
        if stage == 1:  # the means wait until backward ends
            spans += [Span(bucket.shard(bucket.gradient_dtype), 0) for bucket in trained]
        in_update = 0 if offload else update.buffer_bytes
        buffers = max(peak(spans), in_update)
        if job.on_cpu:
            reused = _reused_bytes(work.trace, spans, staging, in_update) if stage else 0
        buffers += sum(buffer.nbytes for buffer in work.model.buffers())
        buffers += max((p.nbytes for p in work.model.parameters() if parts(p)), default=0)  # dense
        buffers += _window_bytes(update.state_bytes + masters, trained) * (offload == "disk")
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
        bytes_sent=sum(each.nbytes for each in transfers),
        bytes_leaving_host=int(sum(each.nbytes * job.network_load(each) for each in transfers)),
        collectives=collectives if work.trace else None,
        fits=None,
        logit_bytes=work.trace.logit_bytes if work.trace else None,
        chunked_loss=work.chunked_loss,
        recompute=work.recompute,
        context_parallel=work.context_parallel,
        expert_parallel=work.expert_parallel,
        estimated_seconds=seconds,
    )
    if reused is not None:
        cached = int(_CACHED * (strategy.total_bytes - reused))
        strategy = replace(strategy, heap_bytes=cached - reused)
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


def _update_seconds(
    job: Job, trained: list[PlannedBucket], offload: str | None, offloaded_bytes: int
) -> float:
    """An offloaded update runs in windows, so its slowest stage sets the pace."""
    rates = job.rates
    if offload == "cpu":
        host = replace(CPU_CORE, memory_gb_s=rates.host_memory_gb_s)
        copied = sum(max(b.shard(b.gradient_dtype), b.shard(b.dtype)) for b in trained)
        return max(job.update.seconds(trained, host), copied / (1e9 * rates.pcie_gb_s))
    on_disk = 2 * offloaded_bytes / (1e9 * rates.disk_gb_s) if offload else 0.0
    return max(job.update.seconds(trained, rates), on_disk)


def _reused_bytes(
    trace: Trace, buffers: list[Span], staging: dict[PlannedBucket, Span], in_update: int
) -> int:
    """Activations, buffers and gradient shards peak at different times, and so share memory."""
    shards = [Span(b.shard(b.gradient_dtype), span.start) for b, span in staging.items()]
    apart = trace.activation_bytes + max(peak(buffers), in_update) + peak(shards)
    return apart - max(peak([*trace.activations, *buffers, *shards]), peak(shards) + in_update)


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
    shards_on_host = job.on_host > work.tensor_parallel and not job.on_host % math.prod(work.groups)
    if job.hosts > 1 and shards_on_host and not offload:
        found += [estimate(job, work, stage, replicas=job.hosts) for stage in (2, 3)]
    return found


def fastest(strategies: list[Strategy]) -> Strategy | None:
    """Of those that fit. Without a trace there are no times, and the traffic decides."""
    return min(
        (each for each in strategies if each.stage and each.fits is not False),
        key=lambda each: (
            -speed(each),
            bool(each.offload),
            each.bytes_leaving_host,
            each.bytes_sent,
            each.total_bytes,
        ),
        default=None,
    )
