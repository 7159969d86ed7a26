"""What every engine is asked to do, and what comes back."""

from dataclasses import dataclass

# DDP rebuilds its buckets in the second step, and DeepSpeed's prefetcher learns from the first.
WARM_UP_STEPS = 3
LONGEST_SEQUENCE = 512  # BERT's limit


@dataclass(frozen=True)
class Job:
    model: str
    ranks: int
    threads: int  # a rank
    tokens: int  # a rank and step
    steps: int  # timed ones, after the warm-up
    bf16: bool
    device: str = "cpu"  # a kind of device; each rank takes one
    tuned_allocator: bool = False
    warm_up: int = WARM_UP_STEPS
    chunk_rows: int = 256  # for `F.linear_cross_entropy`

    @property
    def longest_sequence(self) -> int:
        return self.tokens if self.model == "long" else LONGEST_SEQUENCE


@dataclass(frozen=True)
class Run:
    """One job under one engine."""

    losses: list[list[float]]  # by rank, then by step, warm-up included
    step_seconds: list[float]
    peak_bytes: int
