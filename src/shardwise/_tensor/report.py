"""What a plan splits, and what a forward and backward pass then costs."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

from shardwise._tensor import calls, collectives, dispatch
from shardwise._tensor.parameter import split_of

_OUTSIDE = "outside the blocks"


@dataclass
class TensorPlan:
    """What `tensor_parallel` did. Print it."""

    splits: dict[str, int]  # parameter name: dimension
    bytes_per_rank: list[int]
    # For each block, counts by direction and kind, such as "forward all-reduce".
    # None if the model had no example inputs to run on.
    collectives: dict[str, Counter[str]] | None = None
    gathers: list[tuple[str, str]] = field(default_factory=list)  # operator, module
    _descriptions: dict[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        lines = [f"Tensor-parallel plan for {len(self.bytes_per_rank)} ranks", "Split parameters:"]
        lines += [f"  {name}: {how}" for name, how in self._descriptions.items()] or ["  none"]
        sizes = " + ".join(f"{each:,}" for each in self.bytes_per_rank)
        lines.append(f"Parameter bytes a rank: {sizes}")
        return "\n".join(lines + _costs(self))

    __repr__ = __str__


@dataclass
class ContextPlan:
    """What `context_parallel` did. Print it."""

    ranks: int
    # Module name: the dimension of its input that was cut there. Empty without example inputs.
    cuts: dict[str, int] = field(default_factory=dict)
    # How attention, convolutions and scans reach the other ranks' tokens: kind, then the ways.
    methods: dict[str, list[str]] = field(default_factory=dict)
    collectives: dict[str, Counter[str]] | None = None  # as in `TensorPlan`
    gathers: list[tuple[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Context-parallel plan for {self.ranks} ranks", "The sequence is cut:"]
        cuts = [f"  along {dim} in the input of {name}" for name, dim in self.cuts.items()]
        otherwise = "nowhere" if self.ranks == 1 else "in the first layer that gets it"
        lines += cuts or [f"  {otherwise}"]
        lines += [f"{kind.capitalize()}: {'; '.join(ways)}" for kind, ways in self.methods.items()]
        return "\n".join(lines + (_costs(self) if self.ranks > 1 else []))

    __repr__ = __str__


def _costs(report: TensorPlan | ContextPlan) -> list[str]:
    if report.collectives is None:
        return ["Collectives and gathers: not counted; pass example_inputs."]
    lines = ["Collectives a block:"]
    for block, counts in report.collectives.items():
        listed = ", ".join(f"{counts[kind]} {kind}" for kind in sorted(counts, reverse=True))
        lines.append(f"  {block}: {listed}")
    lines.append("Operators that fell back to a gather:")
    return lines + ([f"  {name} in {module}" for name, module in report.gathers] or ["  none"])


def describe(model: nn.Module, ranks: int) -> TensorPlan:
    report = TensorPlan({}, [0] * ranks)
    for name, param in model.named_parameters():
        split = split_of(param)
        counts = [split.ownership.count(rank) for rank in range(ranks)] if split else []
        for rank in range(ranks):
            report.bytes_per_rank[rank] += (
                param.nbytes * counts[rank] // max(1, sum(counts)) if split else param.nbytes
            )
        if split:
            report.splits[name] = split.dim
            sizes = " + ".join(map(str, counts))
            report._descriptions[name] = f"{tuple(param.shape)} along {split.dim} as {sizes}"
    return report


@contextlib.contextmanager
def counting(
    report: TensorPlan | ContextPlan, names: Mapping[nn.Module, str], blocks: set[nn.Module]
) -> Iterator[None]:
    """A collective of the backward pass is counted where forward gives rise to it."""
    counts = report.collectives = {}

    def on_collective(direction: str, kind: str) -> None:
        block = next((names[module] for module in calls.running() if module in blocks), _OUTSIDE)
        if direction in ("forward", "backward"):
            counts.setdefault(block, Counter())[f"{direction} {kind}"] += 1
        elif isinstance(report, ContextPlan) and direction == "cut":
            report.cuts[innermost_module()] = int(kind)
        elif isinstance(report, ContextPlan) and kind not in report.methods.get(direction, ()):
            report.methods.setdefault(direction, []).append(kind)

    def innermost_module() -> str:
        found = (names[each] for each in reversed(calls.running()) if each in names)
        return next(found, "") or "the model"

    def on_gather(operator: str) -> None:
        if (place := (operator, innermost_module())) not in report.gathers:
            report.gathers.append(place)

    collectives.observers.append(on_collective)
    dispatch.observers.append(on_gather)
    try:
        yield
    finally:
        collectives.observers.remove(on_collective)
        dispatch.observers.remove(on_gather)
