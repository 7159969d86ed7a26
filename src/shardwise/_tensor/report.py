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
        if self.collectives is None:
            return "\n".join([*lines, "Collectives and gathers: not counted; pass example_inputs."])
        lines.append("Collectives a block:")
        for block, counts in self.collectives.items():
            listed = ", ".join(f"{counts[kind]} {kind}" for kind in sorted(counts, reverse=True))
            lines.append(f"  {block}: {listed}")
        lines.append("Operators that fell back to a gather:")
        lines += [f"  {operator} in {module}" for operator, module in self.gathers] or ["  none"]
        return "\n".join(lines)

    __repr__ = __str__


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
    report: TensorPlan, names: Mapping[nn.Module, str], blocks: set[nn.Module]
) -> Iterator[None]:
    """A collective of the backward pass is counted where forward gives rise to it."""
    counts = report.collectives = {}

    def on_collective(direction: str, kind: str) -> None:
        block = next((names[module] for module in calls.running() if module in blocks), _OUTSIDE)
        counts.setdefault(block, Counter())[f"{direction} {kind}"] += 1

    def on_gather(operator: str) -> None:
        module = next((names[each] for each in reversed(calls.running()) if each in names), "")
        if (place := (operator, module or "the model")) not in report.gathers:
            report.gathers.append(place)

    collectives.observers.append(on_collective)
    dispatch.observers.append(on_gather)
    try:
        yield
    finally:
        collectives.observers.remove(on_collective)
        dispatch.observers.remove(on_gather)
