"""The supervisor's work: which runs to make, and what to conclude from them.

Note [Two references]
One process runs the user's step on whole batches, so nothing in the step needs to be understood.
If the ranks differ from that, plain replicas run it on the ranks' own parts and average their
gradients. Only a difference from those is a fault. Then dropout and batch norm are switched off in
both references, to learn whether they explain all that lies between the two.
"""

import dataclasses
import functools
import textwrap
from multiprocessing.connection import Connection
from typing import Any

import torch

from shardwise._tools.verify import ranks
from shardwise._tools.verify.causes import EXPLANATIONS, UNAVOIDABLE, cause_in_the_loss
from shardwise._tools.verify.job import Job, RunFailed, Trace
from shardwise._tools.verify.layers import BATCH_NORM, DROPOUT, RANDOM
from shardwise._tools.verify.reference import Gap, Reference
from shardwise._tools.verify.report import Report, describe
from shardwise._tools.verify.training import train_plain, train_sharded

SHARED, NETWORK = "shared memory", "network"
_ONE_PROCESS = "one process"
_REPLICAS = "plain PyTorch on the ranks' own batches"
_COARSE = 0.3  # a relative tolerance that would let a wrong gradient through


def check(job: Job, caller: Connection) -> Report:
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
        first = self._reference(job, whole=job.wholes is not None)
        _require_training(first.trace)
        runs = self._sharded_runs(first.trace)
        found = _first_difference(first, runs)
        if found is None:
            return self._agreement(first, runs)
        reference = first
        if job.wholes is not None and job.data_size > 1:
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
        if job.tensor_parallel > 1 and DROPOUT in first.trace.used:
            self._notes.append("Dropout was switched off: split attention draws other masks.")
            self._job = dataclasses.replace(job, without=frozenset([DROPOUT]))
            return self._compare()
        return self._difference(reference, *found, whole=reference is first and bool(job.wholes))

    def _reference(self, job: Job, whole: bool) -> Reference:
        name = "the plain run" + (" in one process" if whole else " on the ranks' batches")

        def run(variant: int) -> Trace:
            work = functools.partial(train_plain, job, variant)
            size = 1 if whole else job.data_size
            trace: Trace = ranks.run(name, size, work, job.timeout, self._caller)[0]
            return trace

        return Reference(run)

    def _sharded_runs(self, plain: Trace) -> dict[str, list[Trace]]:
        job, runs = self._job, {}
        for transport in SHARED, NETWORK:
            self._transport = transport
            work = functools.partial(train_sharded, job, transport == SHARED, plain.edits_gradients)
            name = f"the sharded run ({transport})"
            runs[transport] = ranks.run(name, job.ranks, work, job.timeout, self._caller)
        self._transport = None
        if not runs[SHARED][0].shared_memory:
            del runs[SHARED]
        return runs

    def _agreement(self, reference: Reference, runs: dict[str, list[Trace]]) -> Report:
        if self._job.wholes is None:
            self._notes.append(
                "The ranks' batches cannot be joined into one, so the reference took the mean of "
                "their gradients. That does not show a summed loss."
            )
        against = _REPLICAS if self._job.wholes is None else _ONE_PROCESS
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
        other = dataclasses.replace(job, first_seed=job.first_seed + len(job.parts))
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
        options = {"ranks": job.ranks, "steps": len(job.parts), "stage": 3} | job.shard_options
        for name in "tensor_parallel", "replicas":
            if getattr(job, name) > 1:
                options[name] = getattr(job, name)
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
