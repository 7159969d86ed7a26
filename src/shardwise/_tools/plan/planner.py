"""`plan`: parses and checks its arguments, traces the model, and compares the strategies."""

import math
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import torch
from torch import nn

from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._memory.elements import master_dtype
from shardwise._tools.plan import configuration, strategies
from shardwise._tools.plan.report import Plan
from shardwise._tools.plan.update import Update
from shardwise._tools.plan.workloads import Batch, Workloads
from shardwise._torch.compiler import wrapped_by

_ACCELERATORS = ("gpu", "accelerator", "cuda", "xpu")
_MOST_PARAMETERS = 10**17
_QUANTITY = re.compile(
    r"(?P<number>(\d{1,3}(,\d{3})+|\d+(_\d+)*|(?=\.\d))(\.\d*)?(e\+?\d{1,2})?)\s*(?P<unit>[a-z]*)"
)
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending, base in [("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024)]
}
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
# A smaller number of bytes has surely lost its unit. `nvidia-smi` counts in MiB.
_LEAST_MEMORY, _LEAST_WITHOUT_UNIT = 4096, 10**6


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
) -> Plan:
    """Predict memory and traffic under each strategy, and choose the cheapest that fits.

    It needs no weights, ranks or accelerator, and leaves the model as it is.

    Args:
        model: An `nn.Module`; a Hugging Face configuration, or its hub name, folder or file; or a
            number of parameters, such as "7.5B".
        ranks: How many, on all hosts together.
        memory: What one rank may use: bytes, or a size such as "80GB".
        batch_size, sequence_length: Of one forward pass on one rank. By default one sequence of
            2,048 tokens, or the longest that the model takes if that is less.
        example_inputs: In their place, a tensor, a tuple of arguments or a dict of keywords.
        checkpointing: Whether each block recomputes its activations in backward.
        compute_dtype, reduce_dtype: As for `shard`, but the default is mixed precision.
        optimizer: A name in `torch.optim`, a class, or a function of the parameters.
        device: "gpu" or "cpu".
        shared_memory: As for `init`.
        hosts: How many hold the ranks. With several, replicas are considered.
        tensor_parallel: As for `init`. By default it is tried where nothing simpler fits.
    """
    compute = _floating_dtype("compute_dtype", compute_dtype)
    job = strategies.Job(
        _positive("ranks", ranks),
        _divisor("hosts", hosts, ranks),
        None if memory is None else memory_bytes(memory),
        _is_cpu(device),
        bool(shared_memory),
        _floating_dtype("reduce_dtype", reduce_dtype),
        Update(optimizer),
    )
    if not (job.shared_memory or job.on_cpu):
        raise ArgumentError("Only CPU ranks use shared memory. Set device to cpu, or leave it on.")
    split = 1 if tensor_parallel is None else _divisor("tensor_parallel", tensor_parallel, ranks)
    for option, value in ("batch_size", batch_size), ("sequence_length", sequence_length):
        if value is not None and _positive(option, value) and example_inputs is not None:
            raise ArgumentError(f"example_inputs already say what {option} is. Leave it out.")
    batch = Batch(batch_size, sequence_length, example_inputs, bool(checkpointing))
    module, is_count = _as_module(model)
    if is_count and not job.update.elementwise:
        raise ArgumentError(
            f"The state of {job.update.name} depends on the parameters' shapes. Give a model or "
            "its configuration in place of a count."
        )
    workloads = Workloads(module, batch, compute, job.on_cpu, is_count)
    work = workloads.split_among(split)
    found = strategies.usual_strategies(job, work)
    if tensor_parallel is None and work.trace:
        found += strategies.split_strategies(job, found, workloads.split_if_possible)

    sizes = [(param.shape.numel(), param.dtype.itemsize) for param in module.parameters()]
    if best := strategies.cheapest(found):
        options: dict[str, object] = {"compute_dtype": compute, "reduce_dtype": job.reduce_dtype}
        advice = strategies.how_to_run(
            job, best, options, sum(n * itemsize for n, itemsize in sizes)
        )
    else:
        advice = strategies.what_would_help(job, work, found, workloads.checkpointing)
    dtype = compute or next(param.dtype for param in module.parameters() if param.requires_grad)
    assumptions = workloads.assumptions | {
        "compute_dtype": _name(dtype),
        "reduce_dtype": _name(job.reduce_dtype or master_dtype(dtype)),
        "optimizer": job.update.name,
        "device": "cpu" if job.on_cpu else "gpu",
        "hosts": hosts,
    }
    name = "A model" if is_count else type(module).__name__
    count = sum(numel for numel, _ in sizes)
    notes = [*advice, *dict.fromkeys(workloads.notes)]
    if not is_count and not isinstance(model, nn.Module):
        notes += configuration.substitution(module)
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
    if not any(param.requires_grad for param in module.parameters()):
        raise ShardwiseError("The model has no trainable parameters, so there is nothing to plan.")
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


def _quantity(value: object, units: dict[str, int]) -> int | None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if math.isfinite(value) else None
    match = _QUANTITY.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None or match["unit"] not in units:
        return None
    return int(Decimal(match["number"].replace(",", "")) * units[match["unit"]])


def parameter_count(value: object) -> int | None:
    """None if it is no count."""
    return _quantity(value, _COUNTS)


def memory_bytes(value: object) -> int:
    nbytes = _quantity(value, _BYTES)
    bare = isinstance(value, str) and not value.strip()[-1:].isalpha()
    if nbytes is None or nbytes < (_LEAST_WITHOUT_UNIT if bare else _LEAST_MEMORY):
        raise ArgumentError(
            f"memory must be a size with a unit, such as 80GB or 22.5GiB, not {value!r}."
        )
    return nbytes


def _floating_dtype(option: str, value: object) -> torch.dtype | None:
    dtype = _DTYPES.get(str(value).strip().lower())
    if dtype is None and value is not None:
        raise ArgumentError(f"{option} must be bfloat16, float16 or float32, not {value!r}.")
    return dtype


def _positive(option: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ArgumentError(f"{option} must be a whole number of at least 1, not {value!r}.")
    return value
