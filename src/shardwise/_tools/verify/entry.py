"""`verify`: checks its arguments, makes the runs in a supervisor, and draws the conclusion.

Note [Two references]
One process runs the user's step on whole batches, so nothing in the step needs to be understood.
If the ranks differ from that, plain replicas run it on the ranks' own batches and average their
gradients. Only a difference from those is a fault. Then dropout and batch norm are switched off in
both references, to learn whether they explain all that lies between the two.
"""

import dataclasses
import functools
import inspect
import math
import textwrap
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

from shardwise._engine.shard import shard
from shardwise._errors import ArgumentError
from shardwise._settings import Settings
from shardwise._tools.verify.job import (
    BATCH_NORM,
    DROPOUT,
    RANDOM,
    Batches,
    Job,
    RunFailed,
    Trace,
    ranks_to_a_batch,
    take,
)
from shardwise._tools.verify.processes import run_ranks, supervised
from shardwise._tools.verify.reference import Gap, Reference
from shardwise._tools.verify.report import (
    EXPLANATIONS,
    UNAVOIDABLE,
    Report,
    cause_in_the_loss,
    describe,
)
from shardwise._tools.verify.training import train_plain, train_sharded
from shardwise._torch.random_state import seeded

_DEFAULT_STEPS = 4
SHARED, NETWORK = "shared memory", "network"
_ONE_PROCESS = "one process"
_REPLICAS = "plain PyTorch on the ranks' own batches"
_COARSE = 0.3  # a relative tolerance that would let a wrong gradient through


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
    context_parallel: int = 1,
    expert_parallel: int = 1,
    experts: object = None,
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
        batches: A list or loader of whole batches, which are divided among the ranks along their
            first dimension; or `batches(rank, step)`, which returns one data rank's batch.
        ranks: How many processes train the sharded model.
        steps: By default 4, or as many as there are batches if those are fewer.
        tensor_parallel, context_parallel, expert_parallel, replicas: As for `init`.
        plan, example_inputs, experts: As for the three functions of those names, which are called
            unless `make_model` does so itself. Give experts by their names or classes.
        timeout: Seconds after which a step counts as hung.
        options: For `shard`, such as `stage`, `compute_dtype` and `memory`.
    """
    _require_function("make_model", make_model)
    _require_function("make_optimizer", make_optimizer, "model")
    _require_function("step", step, "model", "optimizer", "batch")
    wanted = _DEFAULT_STEPS if steps is None else steps
    world = {
        "tensor_parallel": tensor_parallel,
        "context_parallel": context_parallel,
        "expert_parallel": expert_parallel,
        "replicas": replicas,
    }
    _require_counts(ranks=ranks, steps=wanted, **world)
    if ranks % math.prod(world.values()):
        raise ArgumentError(
            f"ranks={ranks} must be a multiple of {' * '.join(world)}, which is "
            f"{math.prod(world.values())}."
        )
    for name, value, size, needed in [
        ("plan", plan, tensor_parallel, "tensor_parallel="),
        (
            "example_inputs",
            example_inputs,
            ranks_to_a_batch(world),
            "context_parallel= or tensor_parallel=",
        ),
        ("experts", experts, expert_parallel, "expert_parallel="),
    ]:
        if value is not None and size == 1:
            raise ArgumentError(f"{name}= needs {needed} of 2 or more.")
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
        raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    _require_shard_options(options)
    with seeded(torch.device("cpu"), 0):  # a loader shuffles with the caller's generator
        local_batches, global_batches = take(batches, wanted, ranks // ranks_to_a_batch(world))
    if steps is not None and len(local_batches) < steps:
        raise ArgumentError(
            f"steps={steps} needs as many batches, but there are {len(local_batches)}."
        )
    job = Job(
        make_model,
        make_optimizer,
        step,
        local_batches,
        global_batches,
        ranks,
        world,
        timeout,
        split_options={"plan": plan, "example_inputs": example_inputs, "experts": experts},
        shard_options=options,
        default_dtype=torch.get_default_dtype(),
    )
    return supervised(_check, job)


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
    names = options.keys() & {"stage", "compute_dtype", "reduce_dtype", "bucket_mb", "memory"}
    checked: dict[str, Any] = {"stage": 3, "recompute": options.get("recompute") or False}
    Settings(**checked | {name: options[name] for name in names}).check()


def _check(job: Job, caller: Connection) -> Report:
    return _Check(job, caller).report()


class _Check:
    def __init__(self, job: Job, caller: Connection) -> None:
        self._job, self._caller = job, caller
        self._transport: str | None = None  # of the sharded run in progress
        self._notes: list[str] = []

    def report(self) -> Report:
        try:
            return self._compare()
        except RunFailed as failure:
            text = f"Failed. {failure}"
            return Report("failed", text, failure.step, transport=self._transport)

    def _compare(self) -> Report:
        job = self._job
        first = self._reference(job, whole=job.global_batches is not None)
        _require_training(first.trace)
        runs = self._sharded_runs(first.trace)
        found = _first_difference(first, runs)
        if found is None:
            return self._agreement(first, runs)
        reference = first
        if job.global_batches is not None and job.data_size > 1:
            try:
                reference = self._reference(job, whole=False)
                fault = _first_difference(reference, runs)
            except RunFailed as failure:
                reference = first
                reason = str(failure).partition("\n")[0]
                self._notes.append(f"Dividing the batch may be the cause. To test that: {reason}")
            else:
                if fault is None:
                    return self._explanation(first, reference, runs, found[2])
                found = fault
        is_split = job.data_size < job.ranks or job.world_options["expert_parallel"] > 1
        if is_split and DROPOUT in first.trace.used:
            self._notes.append("Dropout was switched off: split layers draw other masks.")
            self._job = dataclasses.replace(job, without=frozenset([DROPOUT]))
            return self._compare()
        return self._difference(
            reference, *found, whole=reference is first and bool(job.global_batches)
        )

    def _reference(self, job: Job, whole: bool) -> Reference:
        name = "the plain run" + (" in one process" if whole else " on the ranks' batches")

        def run(variant: int) -> Trace:
            work = functools.partial(train_plain, job, variant)
            size = 1 if whole else job.data_size
            trace: Trace = run_ranks(name, size, work, job.timeout, self._caller)[0]
            return trace

        return Reference(run)

    def _sharded_runs(self, plain: Trace) -> dict[str, list[Trace]]:
        job, runs = self._job, {}
        for transport in SHARED, NETWORK:
            self._transport = transport
            work = functools.partial(train_sharded, job, transport == SHARED, plain.edits_gradients)
            name = f"the sharded run ({transport})"
            runs[transport] = run_ranks(name, job.ranks, work, job.timeout, self._caller)
        self._transport = None
        if not runs[SHARED][0].shared_memory:
            del runs[SHARED]
        return runs

    def _agreement(self, reference: Reference, runs: dict[str, list[Trace]]) -> Report:
        if self._job.global_batches is None:
            self._notes.append(
                "The ranks' batches cannot be joined into one, so the reference took the mean of "
                "their gradients. That does not show a summed loss."
            )
        against = _REPLICAS if self._job.global_batches is None else _ONE_PROCESS
        lines = [f"Agrees with {against}: {self._setting(runs)}.", self._margin(reference, runs)]
        return self._report("agrees", lines)

    def _explanation(
        self, whole: Reference, replicas: Reference, runs: dict[str, list[Trace]], gap: Gap
    ) -> Report:
        causes = sorted(whole.trace.used & {DROPOUT, BATCH_NORM})
        bare = dataclasses.replace(self._job, without=self._job.without | set(causes))
        bare_whole = self._reference(bare, whole=True) if causes else whole
        bare_replicas = self._reference(bare, whole=False) if causes else replicas
        if (rest := bare_whole.first_difference([bare_replicas.trace])) or not causes:
            draws = RANDOM in bare_whole.trace.used and self._seed_matters(bare, bare_whole)
            causes.append(cause_in_the_loss(bare, rest[1] if rest else gap, draws))
        lines = [
            f"Differs from one process through {' and '.join(causes)}, which is no fault of "
            f"sharding: {describe(gap)}.",
            *(f"- {cause.capitalize()}: {EXPLANATIONS[cause]}" for cause in causes),
            f"Agrees with {_REPLICAS}: {self._setting(runs)}.",
            self._margin(replicas, runs),
        ]
        unavoidable = UNAVOIDABLE.issuperset(causes)
        return self._report("explained", lines, gap, causes=tuple(causes), _unavoidable=unavoidable)

    def _seed_matters(self, job: Job, whole: Reference) -> bool:
        """Layer drop draws numbers even where its probability is zero."""
        other = dataclasses.replace(job, first_seed=job.first_seed + len(job.local_batches))
        return whole.first_difference([self._reference(other, whole=True).trace]) is not None

    def _difference(
        self, reference: Reference, transport: str, rank: int, gap: Gap, whole: bool
    ) -> Report:
        if reference.trace.optimizer_draws:
            self._notes.append(
                "The optimizer draws random numbers, and other ones when it is sharded. That is "
                "no fault, but hides any that there is. Verify with its noise switched off."
            )
        lines = [
            f"Differs from {_ONE_PROCESS if whole else 'plain PyTorch'}: {describe(gap)}.",
            f"Seen on rank {rank} of the sharded run ({transport}): {self._setting(None)}.",
        ]
        if not whole:
            lines.append(
                "The reference averaged the gradients of the ranks' own batches, so batch norm, "
                "dropout or a summed loss is not the reason."
            )
        return self._report("differs", lines, gap, transport=transport)

    def _setting(self, runs: dict[str, list[Trace]] | None) -> str:
        job = self._job
        options = {
            "ranks": job.ranks,
            "steps": len(job.local_batches),
            "stage": 3,
        } | job.shard_options
        options |= {name: size for name, size in job.world_options.items() if size > 1}
        text = ", ".join(f"{name}={value}" for name, value in options.items())
        return f"{text}; over {' and '.join(runs)}" if runs else text

    def _margin(self, reference: Reference, runs: dict[str, list[Trace]]) -> str:
        traces = [trace for each in runs.values() for trace in each]
        distance, tolerance = reference.closeness(traces)
        kind = "gradient" if any(step.gradients for step in traces[0].steps) else "update"
        if kind == "update":
            self._notes.append("No gradients were kept, so only the weights were compared.")
        if tolerance > _COARSE:
            self._notes.append(
                "This job amplifies rounding so much that a fault could hide in it. Verify it "
                "also in fp32, or with a lower learning rate."
            )
        return (
            f"A typical {kind} is off by {distance:.1g} of its norm, where rounding explains "
            f"{tolerance:.1g}."
        )

    def _report(
        self, verdict: str, lines: list[str], gap: Gap | None = None, **more: Any
    ) -> Report:
        text = "\n".join(
            textwrap.fill(line, 100, subsequent_indent="  ", break_long_words=False)
            for line in [*lines, *self._notes]
        )
        step, parameter = (gap.step, gap.parameter) if gap else (None, None)
        return Report(verdict, text, step, parameter, **more)


def _first_difference(
    reference: Reference, runs: dict[str, list[Trace]]
) -> tuple[str, int, Gap] | None:
    places = [(transport, rank) for transport, each in runs.items() for rank in range(len(each))]
    found = reference.first_difference([runs[transport][rank] for transport, rank in places])
    return (*places[found[0]], found[1]) if found else None


def _require_training(trace: Trace) -> None:
    """Two runs that do nothing, or that both blow up, would agree."""
    for index, step in enumerate(trace.steps):
        for name, weight in step.weights.items():
            if name in trace.start and (trace.start[name].isfinite() & ~weight.isfinite()).any():
                raise RunFailed(
                    f"Without any sharding, {name} is not finite after step {index}. Fix that "
                    "first, for example with a lower learning rate.",
                    index,
                )
    last = trace.steps[-1].weights
    if all(torch.equal(last.get(name, start), start) for name, start in trace.start.items()):
        raise RunFailed(
            "Without any sharding, no weight changed, so there is nothing to compare. The step "
            "must call backward() and optimizer.step(); with warm-up, accumulation or loss "
            "scaling, run more steps."
        )
