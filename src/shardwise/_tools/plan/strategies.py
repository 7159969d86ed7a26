"""One rank's memory and traffic under each strategy, which is best, and what to tell the user."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from shardwise._memory.elements import master_dtype
from shardwise._offload.disk import DiskStore
from shardwise._tools.plan import replay
from shardwise._tools.plan.layout import PlannedBucket, PlannedUnit, is_shardable, lay_out
from shardwise._tools.plan.report import Strategy, in_words
from shardwise._tools.plan.trace import Span, Trace, peak
from shardwise._tools.plan.update import Update

_WINDOWS = 3  # one is read while one is updated and one is written
_TENSOR_SIZES = (2, 4, 8)
_MOST_RANKS = 1 << 14
_TIGHT = 0.85  # of the memory; beyond it the prediction's own error may decide


@dataclass(frozen=True)
class Job:
    ranks: int
    hosts: int
    memory: int | None
    on_cpu: bool
    shared_memory: bool
    reduce_dtype: torch.dtype | None
    update: Update


@dataclass(frozen=True)
class Workload:
    """The model as one rank has it."""

    model: nn.Module
    trace: Trace | None  # None if it cannot be run
    tensor_parallel: int = 1
    tensor_bytes_sent: int = 0
    tensor_collectives: int = 0


def estimate(
    job: Job, work: Workload, stage: int, offload: str | None = None, replicas: int = 1
) -> Strategy:
    """Stage 0 stands for plain data parallelism."""
    data_ranks = job.ranks // work.tensor_parallel
    ranks, replicas = (data_ranks // replicas, replicas) if stage else (1, data_ranks)
    units = lay_out(work.model, stage, ranks, job.reduce_dtype, job.on_cpu)
    buckets = [bucket for unit in units for bucket in unit.buckets]
    trained = [bucket for bucket in buckets if bucket.trained]
    within_host = ranks * work.tensor_parallel <= job.ranks // job.hosts
    mapped = job.on_cpu and job.shared_memory and within_host
    gathering = stage == 3 and ranks > 1 and not mapped
    gathers = replay.gathers(work.trace, units) if gathering and work.trace else []
    update = job.update.cost(trained, ranks, job.on_cpu)

    sent = [bucket.others(bucket.gradient_dtype) for bucket in trained] * (2 if stage == 1 else 1)
    if stage < 3:
        sent += [bucket.others(bucket.dtype) for bucket in trained]
    elif gathering:
        gathered = [bucket for bucket, _ in gathers] if work.trace else buckets * 2
        sent += [bucket.others(bucket.dtype) for bucket in gathered]
    within = sum(sent) + update.bytes_sent
    across = [2 * b.shard(b.gradient_dtype) * (replicas - 1) // replicas for b in trained]
    collectives = (len(sent) + update.collectives) * (ranks > 1) + len(across) * (replicas > 1)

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
        buffers += _window_bytes(update.state_bytes + masters, trained) * (offload == "disk")
    # Each ring that spans hosts leaves a host once, and carries what one rank sends.
    leaving = sum(across) * (ranks if within_host else 1) + within * (not within_host)
    leaving = leaving * work.tensor_parallel
    leaving += work.tensor_bytes_sent * (work.tensor_parallel > job.ranks // job.hosts)
    strategy = Strategy(
        stage=stage,
        offload=offload,
        replicas=replicas if stage else 1,
        tensor_parallel=work.tensor_parallel,
        weight_bytes=sum(b.shard(b.dtype) if stage == 3 else b.whole(b.dtype) for b in buckets)
        + sum(param.nbytes for param in work.model.parameters() if not is_shardable(param)),
        gradient_bytes=sum((b.shard if stage > 1 else b.whole)(b.gradient_dtype) for b in trained),
        master_bytes=0 if offload else masters,
        state_bytes=0 if offload else update.state_bytes,
        buffer_bytes=buffers,
        activation_bytes=work.trace.activation_bytes if work.trace else None,
        offloaded_bytes=masters + update.state_bytes if offload else 0,
        bytes_sent=within + sum(across) + work.tensor_bytes_sent,
        bytes_leaving_host=leaving if job.hosts > 1 else 0,
        collectives=collectives + work.tensor_collectives if work.trace else None,
        fits=None,
    )
    return replace(strategy, fits=strategy.total_bytes <= job.memory) if job.memory else strategy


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
    offload = _offload(job)
    found = [estimate(job, work, stage) for stage in range(4)]
    found += [estimate(job, work, stage, offload) for stage in (2, 3)]
    groups_on_host, rest = divmod(job.ranks // job.hosts, work.tensor_parallel)
    if job.hosts > 1 and groups_on_host > 1 and not rest:
        found += [estimate(job, work, stage, replicas=job.hosts) for stage in (2, 3)]
    return found


def split_strategies(
    job: Job, usual: list[Strategy], split: Callable[[int], Workload | None]
) -> list[Strategy]:
    """Tensor parallelism divides activations. It is tried where only that can improve things."""
    found: list[Strategy] = []
    for size in _TENSOR_SIZES:
        best = cheapest([*usual, *found])
        if job.memory is None or (best and not best.offload) or (job.ranks // job.hosts) % size:
            break
        rivals = [each for each in usual if not (best and each.offload)]
        least = min(
            each.model_state_bytes + (each.activation_bytes or 0) // size for each in rivals
        )
        if least <= job.memory:
            if (work := split(size)) is None:
                break
            found += [estimate(job, work, stage) for stage in (2, 3)]
            if not cheapest([*usual, *found]):
                found.append(estimate(job, work, 3, _offload(job)))
    return found


def _offload(job: Job) -> str:
    return "disk" if job.on_cpu else "cpu"


def cheapest(strategies: list[Strategy]) -> Strategy | None:
    return min(
        (each for each in strategies if each.stage and each.fits is not False),
        key=lambda each: (
            bool(each.offload),
            each.tensor_parallel,
            each.bytes_leaving_host,
            each.bytes_sent,
            each.total_bytes,
        ),
        default=None,
    )


def how_to_run(job: Job, best: Strategy, options: dict[str, object], built: int) -> Iterator[str]:
    """`options` are those of `shard`, and `built` is the whole model's size as it is built."""
    world = {"replicas": best.replicas, "tensor_parallel": best.tensor_parallel}
    given = [f"{name}={value}" for name, value in world.items() if value > 1]
    given += ["shared_memory=False"] * (not job.shared_memory)
    if given:
        yield f"  sw.init({', '.join(given)})"
    if best.tensor_parallel > 1:
        yield "  sw.tensor_parallel(model)"
    arguments = [f"stage={best.stage}", *(f"{k}={v}" for k, v in options.items() if v)]
    arguments += [f'offload="{best.offload}"'] * bool(best.offload)
    arguments += ["offload_dir=..."] * (best.offload == "disk")
    yield f"  sw.shard(model, optimizer, {', '.join(arguments)})"
    if best.offload:
        place = "disk" if best.offload == "disk" else 'host memory, or of disk with offload="disk"'
        yield f"Each rank also needs {in_words(best.offloaded_bytes, 'B')} of {place}."
    if job.memory is None:
        yield "No memory limit was given, so this is the strategy with the least traffic."
        return
    if best.stage == 3 and built > job.memory:
        yield (
            f"The whole model takes {in_words(built, 'B')}. Build it inside "
            "`with sw.sharded_init():`, and no rank ever holds that."
        )
    if job.on_cpu and best.total_bytes + (best.activation_bytes or 0) > job.memory:
        yield (
            "On Linux the heap can keep as much again as the activations, which would not fit. "
            "Start the ranks with MALLOC_MMAP_THRESHOLD_=131072 to prevent that."
        )
    if best.total_bytes > _TIGHT * job.memory:
        yield (
            f"It leaves only {in_words(job.memory - best.total_bytes, 'B')} for the runtime and "
            "for fragmentation. Plan with less memory to see the next choice."
        )


def what_would_help(
    job: Job, work: Workload, strategies: list[Strategy], checkpointing: bool
) -> Iterator[str]:
    assert job.memory is not None
    least = min((each for each in strategies if each.stage), key=lambda each: each.total_bytes)
    yield f"The least is {in_words(least.total_bytes, 'B')} a rank, with {least.name}."
    for offload in None, _offload(job):
        ranks = job.ranks
        while (ranks := 2 * ranks) <= _MOST_RANKS:
            larger = replace(job, ranks=ranks, hosts=job.hosts * ranks // job.ranks)
            if (strategy := estimate(larger, work, 3, offload)).fits:
                yield f"On {ranks:,} ranks it fits, with {strategy.name}."
                break
        else:
            if offload:
                yield "More ranks alone would not help."
    if (activations := least.activation_bytes or 0) > (least.total_bytes - job.memory) / 2:
        other = "shorter sequences" if checkpointing else "activation checkpointing"
        yield (
            f"Activations take {in_words(activations, 'B')}: try {other}, or a smaller batch "
            "with gradient accumulation."
        )
    if job.reduce_dtype is None:
        yield "reduce_dtype=torch.bfloat16 would halve the gradients."
