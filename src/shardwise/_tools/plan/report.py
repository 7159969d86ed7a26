"""What `plan` returns, as numbers, as a table and as JSON."""

import dataclasses
import textwrap
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

_WIDTH = 100
# The share of the memory that a plan leaves free. `benchmarks.plan` fails if a real peak is further
# from the prediction than this.
HEADROOM = 0.15
CODE = "  "  # starts a note that is a line of the recipe


@dataclass(frozen=True)
class Strategy:
    """Bytes on one rank, and its traffic in one step. None where the model could not be traced."""

    name: str
    stage: int  # 0 is plain data parallelism, which is listed for comparison
    offload: str | None
    replicas: int
    tensor_parallel: int
    weight_bytes: int
    gradient_bytes: int
    master_bytes: int
    state_bytes: int
    buffer_bytes: int | None
    activation_bytes: int | None
    offloaded_bytes: int
    bytes_sent: int
    bytes_leaving_host: int
    collectives: int | None
    fits: bool | None  # with `HEADROOM` to spare; None without a limit
    logit_bytes: int | None  # the part of `activation_bytes` that the logits add
    chunked_loss: bool
    recompute: bool | float
    context_parallel: int = 1
    expert_parallel: int = 1
    heap_bytes: int = 0  # on a CPU: what the allocator caches, less the memory that it reuses
    estimated_seconds: float | None = None  # of a step

    @property
    def model_state_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.master_bytes + self.state_bytes

    @property
    def total_bytes(self) -> int:
        passing = (self.buffer_bytes or 0) + (self.activation_bytes or 0)
        return self.model_state_bytes + passing + self.heap_bytes

    def to_dict(self) -> dict[str, Any]:
        sums = {"model_state_bytes": self.model_state_bytes, "total_bytes": self.total_bytes}
        return dataclasses.asdict(self) | sums


def speed(strategy: Strategy | None) -> float:
    """Batches a second for each rank, of which several may share one. Zero if it is not known."""
    if strategy is None or not strategy.estimated_seconds:
        return 0.0
    return 1 / (strategy.estimated_seconds * strategy.tensor_parallel * strategy.context_parallel)


@dataclass(frozen=True)
class Plan:
    """What each strategy costs, and the fastest that fits. Print it."""

    model: str
    parameters: int
    ranks: int
    memory_bytes: int | None
    assumptions: dict[str, Any]
    strategies: list[Strategy]
    recommended: Strategy | None  # None if nothing fits
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "strategies": [strategy.to_dict() for strategy in self.strategies],
            "recommended": self.recommended and self.recommended.to_dict(),
        }

    def __str__(self) -> str:
        limit = f" of {in_words(self.memory_bytes, 'B')}" if self.memory_bytes else ""
        ranks = f"{self.ranks:,} rank{'s' * (self.ranks > 1)}{limit}"
        count = in_words(self.parameters, prefixes="KMBT")
        verdict = f"Recommended: {self.recommended.name}" if self.recommended else "Nothing fits."
        lines = [
            f"{self.model}: {count} parameters on {ranks}",
            textwrap.fill(", ".join(f"{k}={v}" for k, v in self.assumptions.items()), _WIDTH),
            "",
            *self._table(),
            "",
            verdict,
            *(
                note if note.startswith(CODE) else textwrap.fill(note, _WIDTH)
                for note in self.notes
            ),
        ]
        return "\n".join(lines)

    __repr__ = __str__

    def _table(self) -> list[str]:
        rows = self.strategies
        largest = max(row.total_bytes for row in rows)
        unit, size = (
            ("GB", 1e9) if largest >= 2e9 else ("MB", 1e6) if largest >= 2e6 else ("kB", 1e3)
        )
        places = 1 if largest >= 20 * size else 2
        numbers: dict[str, list[int | None]] = {
            "weights": [row.weight_bytes for row in rows],
            "gradients": [row.gradient_bytes for row in rows],
            "state": [row.master_bytes + row.state_bytes for row in rows],
            "model state": [row.model_state_bytes for row in rows],
            "buffers": [row.buffer_bytes for row in rows],
            "activations": [
                row.activation_bytes and row.activation_bytes - (row.logit_bytes or 0)
                for row in rows
            ],
            "logits": [row.logit_bytes for row in rows],
            "heap": [row.heap_bytes for row in rows],
            "total": [row.total_bytes for row in rows],
            "traffic": [row.bytes_sent for row in rows],
        }
        for title in "logits", "heap":
            if not any(numbers[title]):
                del numbers[title]
        if any(row.bytes_leaving_host for row in rows):
            numbers["from host"] = [row.bytes_leaving_host for row in rows]
        columns = [
            [title, *("?" if each is None else f"{each / size:,.{places}f}" for each in values)]
            for title, values in numbers.items()
        ]
        speeds = {"est. s/step": [row.estimated_seconds or 0 for row in rows]}
        if len({row.tensor_parallel * row.context_parallel for row in rows}) > 1:
            speeds["est. batches/s"] = [self.ranks * speed(row) for row in rows]
        for title, values in speeds.items():
            if all(values):
                columns.append([title, *(f"{Decimal(f'{each:#.3g}'):f}" for each in values)])
        if self.memory_bytes:
            columns.append(["fits", *("yes" if row.fits else "no" for row in rows)])
        names = [f"{unit} a rank", *(row.name for row in rows)]
        padded = [[name.ljust(max(map(len, names))) for name in names]]
        padded += [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return ["  ".join(line) for line in zip(*padded, strict=True)]


def in_words(count: int, ending: str = "", prefixes: str = "kMGT") -> str:
    """Three digits and a decimal prefix."""
    power = min(len(prefixes), (len(str(count)) - 1) // 3)
    digits = Decimal(f"{count / 1000**power:.3g}")
    return f"{digits:f}{' ' * bool(ending)}{prefixes[power - 1] if power else ''}{ending}"
