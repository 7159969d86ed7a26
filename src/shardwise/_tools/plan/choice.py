"""Which strategies are worth listing, which is best, and what to tell the user."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from shardwise._tools.plan.costs import Job, Workload, estimate
from shardwise._tools.plan.quantities import in_words
from shardwise._tools.plan.report import Strategy

_TENSOR_SIZES = (2, 4, 8)
_MOST_RANKS = 1 << 14
_TIGHT = 0.85  # of the memory; beyond it the prediction's own error may decide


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
