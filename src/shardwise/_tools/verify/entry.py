"""`verify`: the entry point, and the checks of its arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardwise._engine.shard import shard
from shardwise._errors import ArgumentError
from shardwise._settings import Settings
from shardwise._tools.verify.batches import Batches, take
from shardwise._tools.verify.check import check
from shardwise._tools.verify.isolation import supervised
from shardwise._tools.verify.job import Job
from shardwise._tools.verify.report import Report
from shardwise._torch.random_state import seeded

_DEFAULT_STEPS = 4


def verify(
    make_model: Callable[[], nn.Module],
    make_optimizer: Callable[[Any], Any],
    step: Callable[..., object],
    batches: Batches,
    *,
    ranks: int = 2,
    steps: int | None = None,
    tensor_parallel: int = 1,
    plan: Mapping[str, int] | None = None,
    example_inputs: object = None,
    replicas: int = 1,
    timeout: float = 120,
    **options: Any,
) -> Report:
    """Train a job on CPU ranks and in one process, and report whether the two agree.

    The functions run in other processes, several times. The report is true on agreement.

    Args:
        make_model: `make_model()` returns the model.
        make_optimizer: `make_optimizer(model)` returns a plain optimizer or a list of them, or a
            tuple of that and whatever else the step needs, such as a scheduler. If its argument is
            named `params` or `parameters`, it gets the model's parameters.
        step: `step(model, optimizer, batch, *whatever_else)` is the body of the training loop.
        batches: A list or loader of whole batches, which are cut into the ranks' parts along their
            first dimension; or `batches(rank, step)`, which returns one data rank's part.
        ranks: How many processes train the sharded model.
        steps: By default 4, or as many as there are batches if those are fewer.
        tensor_parallel, replicas: As for `init`.
        plan, example_inputs: As for `tensor_parallel`, unless `make_model` splits the model itself.
        timeout: Seconds after which a step counts as hung.
        options: For `shard`, such as `stage` and `compute_dtype`.
    """
    _require_function("make_model", make_model)
    _require_function("make_optimizer", make_optimizer, "model")
    _require_function("step", step, "model", "optimizer", "batch")
    wanted = _DEFAULT_STEPS if steps is None else steps
    _require_counts(ranks=ranks, steps=wanted, tensor_parallel=tensor_parallel, replicas=replicas)
    if ranks % (tensor_parallel * replicas):
        raise ArgumentError(
            f"ranks={ranks} must be a multiple of tensor_parallel * replicas, which is "
            f"{tensor_parallel * replicas}."
        )
    if tensor_parallel == 1 and (plan is not None or example_inputs is not None):
        raise ArgumentError("plan= and example_inputs= need tensor_parallel= of 2 or more.")
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
        raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    _require_shard_options(options)
    with seeded(torch.device("cpu"), 0):  # a loader shuffles with the caller's generator
        parts, wholes = take(batches, wanted, ranks // tensor_parallel)
    if steps is not None and len(parts) < steps:
        raise ArgumentError(f"steps={steps} needs as many batches, but there are {len(parts)}.")
    job = Job(
        make_model,
        make_optimizer,
        step,
        parts,
        wholes,
        ranks,
        tensor_parallel,
        replicas,
        timeout,
        split_options={"plan": plan, "example_inputs": example_inputs},
        shard_options=options,
        default_dtype=torch.get_default_dtype(),
    )
    report: Report = supervised(check, job)
    return report


def _require_function(name: str, function: object, *arguments: str) -> None:
    call = f"{name}({', '.join(arguments)})"
    if not callable(function) or isinstance(function, nn.Module):
        raise ArgumentError(
            f"verify() calls {call}, so it needs a function, not a {type(function).__name__}."
        )
    try:
        inspect.signature(function).bind_partial(*arguments)
    except TypeError as error:
        raise ArgumentError(f"verify() calls {call}, which yours does not take: {error}.") from None
    except ValueError:  # some built-in functions have no signature
        pass


def _require_counts(**counts: object) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ArgumentError(f"{name} must be a positive integer, not {count!r}.")


def _require_shard_options(options: dict[str, Any]) -> None:
    known = list(inspect.signature(shard).parameters)[2:]
    if unknown := sorted(options.keys() - known):
        raise ArgumentError(
            f"verify() has no option {unknown[0]!r}. It passes these on to shard(): "
            f"{', '.join(known)}."
        )
    checked: dict[str, Any] = {"stage": 3}
    for name in options.keys() & {"stage", "compute_dtype", "reduce_dtype", "bucket_mb"}:
        checked[name] = options[name]
    Settings(**checked).check()
