"""What `verify` returns, and why ranks that divide a batch may differ from one process."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise._tools.verify.job import BATCH_NORM, DROPOUT, RANDOM, Job, rows_of, values_in
from shardwise._tools.verify.reference import GRADIENT, NORM, Gap

SUMMED, UNEQUAL, OTHER = "summed loss", "unequal counts", "batch dependence"
UNAVOIDABLE = {BATCH_NORM, DROPOUT, RANDOM}
_IGNORED_LABEL = -100

EXPLANATIONS = {
    BATCH_NORM: "each rank normalises by the statistics of its own part of the batch.",
    DROPOUT: "each rank draws its own masks, which are not those of one process.",
    RANDOM: "the step draws some, and a sample gets other ones on a rank than in one process. "
    "They would hide another dependence on the batch; put them into the batch to rule that out.",
    SUMMED: "gradients are averaged over the ranks, so a loss that sums over samples gives a "
    "smaller gradient than in one process. Take the mean, or multiply by world.data_size.",
    UNEQUAL: "the ranks have different numbers of samples or of tokens that count, so the mean "
    "of their means is not the mean over all. Call backward() on shardwise.weighted(loss, count).",
    OTHER: "the step on a whole batch is not the mean of the steps on its parts. Look for a loss "
    "that compares samples, a mean over a count that varies, micro-batches that are weighted "
    "unequally, an fp16 overflow, or code that depends on the rank.",
}


@dataclass(frozen=True, repr=False)
class Report:
    """True if the job agrees with plain PyTorch. It prints what was found.

    Attributes:
        verdict: "agrees"; "explained", if only the division of the batch makes it differ from one
            process; "differs"; or "failed", if a run raised, died, hung or could show nothing.
        step: The first step that differs or fails, from 0.
        parameter: The name of the first parameter that differs in it.
        transport: "shared memory" or "network", if a sharded run differs or fails.
        causes: For "explained", the names of the reasons.
    """

    verdict: str
    _text: str
    step: int | None = None
    parameter: str | None = None
    transport: str | None = None
    causes: tuple[str, ...] = ()
    _unavoidable: bool = False

    def __bool__(self) -> bool:
        return self.verdict == "agrees" or self._unavoidable

    def __repr__(self) -> str:
        return self._text


def describe(gap: Gap) -> str:
    what = f"the {gap.kind} of {gap.parameter}"
    what = "the gradient's norm before clipping" if gap.kind == NORM else what
    if not math.isfinite(gap.distance):
        return f"at step {gap.step}, {what} has another shape, or is not finite in one run"
    if not gap.size:
        return f"at step {gap.step}, {what} has norm {gap.distance:.2g} and should be zero"
    how = f"is off by {gap.distance / gap.size:.2g} of its norm"
    how = how if gap.factor is None else f"is {gap.factor:.4g} times what it should be"
    allowed = gap.tolerance / gap.size
    return f"at step {gap.step}, {what} {how}, where rounding explains {allowed:.1g}"


def cause_in_the_loss(job: Job, gap: Gap, draws: bool) -> str:
    """Name what makes plain replicas differ from one process without dropout and batch norm."""
    scaled = gap.factor is not None and gap.kind in (GRADIENT, NORM)
    if scaled and math.isclose((gap.factor or 0) * job.data_size, 1, rel_tol=0.05):
        return SUMMED
    if draws:
        return RANDOM
    counts = [_counts(batch) for batch in job.local_batches[gap.step]]
    return UNEQUAL if any(each != counts[0] for each in counts) else OTHER


def _counts(batch: object) -> list[int | None]:
    """Its rows, the labels that are not ignored, and what its masks let through."""
    counts = [rows_of(batch)]
    for value in values_in(batch):
        if isinstance(value, Tensor) and not value.is_complex():
            is_mask = (value.ndim > 1 or value.dtype == torch.bool) and (
                value * value == value
            ).all()
            counts.append(int((value if is_mask else value.double() != _IGNORED_LABEL).sum()))
    return counts
