"""`plan`: parses and checks its arguments, traces the model, and compares the strategies."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._experts.finding import ExpertChoice, by_name
from shardwise._memory.elements import master_dtype
from shardwise._params.packed import dense_shape
from shardwise._settings import Settings, flag, parse_bytes, parse_quantity
from shardwise._tools.plan import advice, configuration, quantised, strategies
from shardwise._tools.plan.hardware import assumed_rates
from shardwise._tools.plan.job import Job
from shardwise._tools.plan.lora import adapted
from shardwise._tools.plan.report import Plan
from shardwise._tools.plan.search import Search
from shardwise._tools.plan.update import Update
from shardwise._tools.plan.workloads import Batch, Variant, Workloads, without_values
from shardwise._torch.compiler import wrapped_by

_ACCELERATORS = ("gpu", "accelerator", "cuda", "xpu")
_MOST_PARAMETERS = 10**17
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_COUNTS |= {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_DTYPES = {
    name: dtype
    for dtype, short in [
        (torch.bfloat16, "bf16"),
        (torch.float16, "fp16"),
        (torch.float32, "fp32"),
        (torch.float64, "fp64"),
    ]
    for name in (short, str(dtype), str(dtype).removeprefix("torch."))
}


def plan(
    model: Any,
    ranks: int = 1,
    memory: int | float | str | None = None,
    *,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    example_inputs: object = None,
    checkpointing: bool = False,
    compute_dtype: torch.dtype | str | None = torch.bfloat16,
    reduce_dtype: torch.dtype | str | None = None,
    optimizer: str | Callable[..., torch.optim.Optimizer] = "adamw",
    device: torch.device | str = "gpu",
    shared_memory: bool = True,
    hosts: int = 1,
    tensor_parallel: int | None = None,
    chunked_loss: bool | None = None,
    recompute: bool | float | None = None,
    lora: int | None = None,
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    rates: Mapping[str, float] | str | None = None,
    experts: ExpertChoice | None = None,
) -> Plan:
    """Predict memory and traffic, estimate the time, and choose the fastest strategy that fits.

    It needs no weights, ranks or accelerator, and leaves the model as it is.

    Args:
        model: An `nn.Module`; a Hugging Face configuration, or its hub name, folder or file; or a
            number of parameters, such as "7.5B".
        ranks: How many, on all hosts together.
        memory: What one rank may use: bytes, or a size such as "80GB". A strategy fits if it
            leaves 15% of that for the prediction's error.
        batch_size, sequence_length: Of one forward pass on one rank. By default one sequence of
            2,048 tokens, or the longest that the model takes if that is less.
        example_inputs: In their place, a tensor, a tuple of arguments or a dict of keywords.
        checkpointing: The same as `recompute=True`.
        compute_dtype, reduce_dtype: As for `shard`, but the default is mixed precision.
        optimizer: A name in `torch.optim`, "adamw8bit", a class, or a function of the parameters.
        device: "gpu" or "cpu".
        shared_memory: As for `init`.
        hosts: How many hold the ranks. With several, replicas are considered.
        tensor_parallel, context_parallel, expert_parallel: As for `init`. By default they are
            tried where they could be faster, or nothing simpler fits.
        chunked_loss, recompute: As for `shard`. By default they are tried where memory is short.
        lora: Freeze the model, and train PEFT's adapters of this rank on its linear layers.
        rates: Of your hardware, such as {"matmul_tflops": 250, "link_gb_s": 20}, in place of an
            H100's or a CPU core's. The printed plan lists them all.
        experts: As for `expert_parallel`.
    """
    compute = _floating_dtype("compute_dtype", compute_dtype)
    _divisor("hosts", hosts, _positive("ranks", ranks))
    limit, on_cpu = None if memory is None else parse_bytes(memory), _is_cpu(device)
    reduced, update = _floating_dtype("reduce_dtype", reduce_dtype), Update(optimizer)
    if not (shared_memory or on_cpu):
        raise ArgumentError("Only CPU ranks use shared memory. Set device to cpu, or leave it on.")
    splits = {
        "tensor_parallel": tensor_parallel,
        "context_parallel": context_parallel,
        "expert_parallel": expert_parallel,
    }
    sizes = {name: _divisor(name, size, ranks) for name, size in splits.items() if size is not None}
    if ranks % math.prod(sizes.values()):
        raise ArgumentError(
            f"{' * '.join(sizes)} is {math.prod(sizes.values())}, which does not divide {ranks} "
            "ranks. Choose smaller groups."
        )
    for option, value in ("batch_size", batch_size), ("sequence_length", sequence_length):
        if value is not None and _positive(option, value) and example_inputs is not None:
            raise ArgumentError(f"example_inputs already say what {option} is. Leave it out.")
    if checkpointing and recompute not in (None, True):
        raise ArgumentError("checkpointing means recompute=True. Pass only one of the two.")
    recompute = True if checkpointing else recompute
    Settings(3, recompute=False if recompute is None else recompute).check()
    given = Variant(chunked_loss=flag("chunked_loss", chunked_loss), recompute=recompute or False)
    given = given._replace(**sizes)  # type: ignore[arg-type]
    options = splits | {"chunked_loss": chunked_loss, "recompute": recompute}
    open_options = {name for name, value in options.items() if value is None}
    original, is_count = _as_module(model)
    experts = None if experts is None else by_name(original, experts)
    if settings := quantised.settings_to_apply(original):
        quantised.apply(original := without_values(original, None), settings)
    if lora is not None and _positive("lora", lora) and is_count:
        raise ArgumentError("LoRA's size depends on the layers. Give the model's configuration.")
    module = original if lora is None else adapted(original, lora)
    if not any(param.requires_grad for param in module.parameters()):
        raise ShardwiseError("The model has no trainable parameters, so there is nothing to plan.")
    if is_count and not update.elementwise:
        raise ArgumentError(
            f"The state of {update.name} depends on the parameters' shapes. Give a model or "
            "its configuration in place of a count."
        )
    dtype = compute or next(param.dtype for param in module.parameters() if param.requires_grad)
    speeds = assumed_rates(on_cpu, shared_memory, dtype).corrected({} if rates is None else rates)
    job = Job(ranks, hosts, limit, on_cpu, bool(shared_memory), reduced, update, speeds)
    batch = Batch(batch_size, sequence_length, example_inputs)
    workloads = Workloads(module, batch, compute, job, is_count, experts)
    work = workloads.as_given(given, is_timed=bool(rates))
    found, search = strategies.usual_strategies(job, work), Search(job, workloads, work)
    if work.trace:
        found = search.extend(found, given, open_options)

    if best := strategies.fastest(found):
        notes = advice.recipe(job, best, workloads, lora)
        notes += advice.remarks(job, best, sum(map(quantised.stored_bytes, module.parameters())))
    else:
        notes = list(advice.what_would_help(job, search.leanest, found))
    assumptions = workloads.assumptions | {
        "compute_dtype": _name(dtype),
        "reduce_dtype": _name(job.reduce_dtype or master_dtype(dtype)),
        "optimizer": job.update.name,
        "device": "cpu" if job.on_cpu else "gpu",
        "hosts": hosts,
    }
    if lora:
        assumptions["lora"] = lora
    name = "A model" if is_count else type(original).__name__
    count = sum(dense_shape(param).numel() for param in module.parameters())
    notes += advice.headroom(job)
    notes += [advice.rates(job, bool(rates))] if work.trace else []
    notes += dict.fromkeys(workloads.notes)
    if not is_count and not isinstance(model, nn.Module):
        notes += configuration.substitution(original)
    return Plan(name, count, ranks, job.memory, assumptions, found, best, notes)


def _as_module(model: object) -> tuple[nn.Module, bool]:
    """And whether it only stands for a count."""
    is_path = isinstance(model, str) and os.path.exists(model)
    if not is_path and (count := parameter_count(model)) is not None:
        if not 1000 <= count <= _MOST_PARAMETERS:
            raise ArgumentError(
                f"{model!r} is no likely number of parameters. Write it as in 7.5B or 124M."
            )
        data = torch.empty(count, dtype=torch.float32, device="meta")
        return nn.ParameterList([nn.Parameter(data)]), True
    module = model if isinstance(model, nn.Module) else configuration.build(model)
    while (compiled := wrapped_by(module)) is not None:
        module = compiled
    return module, False


def _divisor(option: str, value: object, ranks: int) -> int:
    divisor = _positive(option, value)
    if ranks % divisor:
        raise ArgumentError(f"{option}={value} does not divide {ranks} ranks. Choose a divisor.")
    return divisor


def _is_cpu(device: object) -> bool:
    kind = str(device).lower().partition(":")[0]
    if kind not in ("cpu", *_ACCELERATORS):
        raise ArgumentError(f"device must be gpu or cpu, not {device!r}.")
    return kind == "cpu"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parameter_count(value: object) -> int | None:
    """None if it is no count."""
    return parse_quantity(value, _COUNTS)


def _floating_dtype(option: str, value: object) -> torch.dtype | None:
    dtype = _DTYPES.get(str(value).strip().lower())
    if dtype is None and value is not None:
        raise ArgumentError(f"{option} must be bfloat16, float16 or float32, not {value!r}.")
    return dtype


def _positive(option: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ArgumentError(f"{option} must be a whole number of at least 1, not {value!r}.")
    return value
