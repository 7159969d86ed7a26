"""What `verify` returns."""

import math
from dataclasses import dataclass

from shardwise._tools.verify.reference import NORM, Gap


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
