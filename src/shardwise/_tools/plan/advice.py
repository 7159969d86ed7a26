"""What to tell the user: a recipe for the best strategy, or what would help if none fits."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardwise._tools.plan import lora, quantised
from shardwise._tools.plan.job import Job
from shardwise._tools.plan.report import CODE, HEADROOM, Strategy, in_words
from shardwise._tools.plan.strategies import Workload, estimate
from shardwise._tools.plan.workloads import Workloads

_MOST_RANKS = 1 << 14


def recipe(job: Job, best: Strategy, workloads: Workloads, lora_rank: int | None) -> list[str]:
    """Code that sets the job up as it was planned, given the `model`."""
    world = {
        "device": "cpu" if job.on_cpu else None,
        "replicas": best.replicas if best.replicas > 1 else None,
        "tensor_parallel": best.tensor_parallel if best.tensor_parallel > 1 else None,
        "context_parallel": best.context_parallel if best.context_parallel > 1 else None,
        "expert_parallel": best.expert_parallel if best.expert_parallel > 1 else None,
        "shared_memory": None if job.shared_memory else False,
    }
    options = {
        "stage": best.stage,
        "compute_dtype": workloads.dtype,
        "reduce_dtype": job.reduce_dtype,
        "chunked_loss": best.chunked_loss or None,
        "recompute": best.recompute or None,
        "offload": best.offload,
        "offload_dir": ... if best.offload == "disk" else None,
    }
    lines = _call("sw.init", [], world)
    if lora_rank:
        lines.append(lora.as_code(lora_rank))
    inputs = {"example_inputs": ... if workloads.has_own_inputs else None}
    experts = {"experts": None if workloads.expert_choice is None else ...}
    for name in "tensor_parallel", "context_parallel", "expert_parallel":
        if world[name]:
            lines += _call(
                f"sw.{name}", ["model"], experts if name == "expert_parallel" else inputs
            )
    params = "model.parameters()"
    if not all(param.requires_grad for param in workloads.model.parameters()):
        # A frozen weight in the optimizer would keep its fp32 master.
        params = f"[p for p in {params} if p.requires_grad]"
    lines.append(f"optimizer = {job.update.as_code(params)}")
    lines += _call("optimizer = sw.shard", ["model", "optimizer"], options)
    lines += [f"# {setting}" for setting in _other_settings(job, best, workloads)]
    return [CODE + line for line in lines]


def _call(function: str, arguments: list[str], options: Mapping[str, object]) -> list[str]:
    def written(value: object) -> str:
        return f'"{value}"' if isinstance(value, str) else "..." if value is ... else str(value)

    given = [f"{name}={written(value)}" for name, value in options.items() if value is not None]
    text = ", ".join([*arguments, *given])
    return (
        [f"{function}({text})"]
        if len(function + text) < 96
        else [f"{function}(", f"    {text}", ")"]
    )


def _other_settings(job: Job, best: Strategy, workloads: Workloads) -> Iterator[str]:
    assumed = workloads.assumptions
    ranks = f"{job.ranks:,} rank{'s' * (job.ranks > 1)}" + f" on {job.hosts} hosts" * (
        job.hosts > 1
    )
    batch = "a batch like example_inputs"
    if "batch_size" in assumed:
        batch = f"a batch of {assumed['batch_size']:,}"
    if "sequence_length" in assumed:
        batch += f" x {assumed['sequence_length']:,} tokens"
    each = "group" if best.tensor_parallel * best.context_parallel > 1 else "rank"
    traced = best.activation_bytes is not None
    yield f"Launch {ranks}." + f" Each {each} takes {batch} at a time." * traced
    if workloads.dtype is None:
        params = [each for each in workloads.model.parameters() if not quantised.parts(each)]
        dtypes = dict.fromkeys(str(param.dtype) for param in params)
        yield f"The model's weights are {' and '.join(dtypes)}."
    if any(map(quantised.parts, workloads.model.parameters())):
        yield "The base model is loaded quantised, and stays frozen."
    if best.context_parallel > 1 and hasattr(workloads.model, "config"):
        yield 'A split sequence needs attn_implementation="sdpa" or "eager".'
    if best.expert_parallel > 1:
        yield "The router spreads the tokens evenly. A rank that gets more needs more memory."
    if workloads.checkpoints_itself:
        yield "The model's own checkpointing stays on."
    if job.update.leaves_rest_to_adam:
        yield f"Give {job.update.name} only the matrices, and the other parameters to AdamW."


def remarks(job: Job, best: Strategy, built: int) -> Iterator[str]:
    """`built` is the whole model's size as it is built."""
    if best.offload:
        place = "disk" if best.offload == "disk" else 'host memory, or of disk with offload="disk"'
        yield f"Each rank also needs {in_words(best.offloaded_bytes, 'B')} of {place}."
    if job.memory is None:
        kind = "fastest strategy" if best.estimated_seconds else "strategy with the least traffic"
        yield f"No memory limit was given, so this is the {kind}."
        return
    if best.stage == 3 and built > job.usable_bytes:
        yield (
            f"The whole model takes {in_words(built, 'B')}. Build it inside "
            "`with sw.sharded_init():`, and no rank ever holds that."
        )


def headroom(job: Job) -> Iterator[str]:
    if job.memory:
        yield (
            f"A strategy fits if it takes at most {in_words(job.usable_bytes, 'B')}. The other "
            f"{HEADROOM:.0%} is left for the error of this prediction."
        )


def rates(job: Job, are_given: bool) -> str:
    origin = "these" if are_given else "one CPU core's" if job.on_cpu else "an H100's"
    return (
        f"The times are estimates, not measurements, from {origin} assumed rates: {job.rates}."
        + " Give your hardware's with --rates, or rates=." * (not are_given)
    )


def what_would_help(job: Job, leanest: Workload, strategies: list[Strategy]) -> Iterator[str]:
    least = min((each for each in strategies if each.stage), key=lambda each: each.total_bytes)
    yield f"The least is {in_words(least.total_bytes, 'B')} a rank, with {least.name}."
    for offload in None, job.offload:
        ranks = job.ranks
        while (ranks := 2 * ranks) <= _MOST_RANKS:
            larger = replace(job, ranks=ranks, hosts=job.hosts * ranks // job.ranks)
            if (strategy := estimate(larger, leanest, 3, offload)).fits:
                yield f"On {ranks:,} ranks it fits, with {strategy.name}."
                break
        else:
            if offload:
                yield "More ranks alone would not help."
    if (activations := least.activation_bytes or 0) > (least.total_bytes - job.usable_bytes) / 2:
        yield (
            f"Activations take {in_words(activations, 'B')}: try shorter sequences, or a smaller "
            "batch with gradient accumulation."
        )
        if not job.on_cpu:
            yield "shard(memory=...) can also move them to host memory, which is not planned here."
    if job.reduce_dtype is None:
        yield "reduce_dtype=torch.bfloat16 would halve the gradients."
