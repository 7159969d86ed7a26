"""Which rank owns each index of a tensor's split dimension."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

# Beyond this, walking the runs in Python costs more than gathering the tensor.
_MOST_REPEATS = 1024


@dataclass(frozen=True)
class Ownership:
    """Runs of (rank, length). A rank stores its indices in increasing order."""

    runs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, runs: Iterable[tuple[int, int]]) -> "Ownership":
        """Drops empty runs and merges neighbours, so that equal ownerships compare equal."""
        by_rank = groupby((run for run in runs if run[1]), key=lambda run: run[0])
        return cls(tuple((rank, sum(length for _, length in same)) for rank, same in by_rank))

    @classmethod
    def balanced(cls, size: int, ranks: int) -> "Ownership":
        return cls.of((rank, size // ranks + (rank < size % ranks)) for rank in range(ranks))

    @classmethod
    def chunked(cls, size: int, ranks: int) -> "Ownership":
        """As `torch.chunk` cuts."""
        chunk = -(-size // ranks)
        return cls.of((rank, max(0, min(chunk, size - rank * chunk))) for rank in range(ranks))

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def zigzag(cls, size: int, ranks: int) -> "Ownership":
        """An early and a late run for each rank, so that all have equal work under a causal mask.

        Counts differ by one at most, and the first ranks have the greater.
        """
        counts = [size // ranks + (rank < size % ranks) for rank in range(ranks)]
        early = [(rank, count - count // 2) for rank, count in enumerate(counts)]
        late = [(rank, count // 2) for rank, count in enumerate(counts)]
        return cls.of(early + late[::-1])

    @functools.cached_property
    def size(self) -> int:
        return sum(length for _, length in self.runs)

    def count(self, rank: int) -> int:
        return sum(length for owner, length in self.runs if owner == rank)

    def placed(self) -> Iterator[tuple[int, int, int, int]]:
        """Each run as its rank, its starts in the whole and in the local tensor, and its length."""
        start, stored = 0, dict.fromkeys((rank for rank, _ in self.runs), 0)
        for rank, length in self.runs:
            yield rank, start, stored[rank], length
            start += length
            stored[rank] += length

    def handed_to(self, other: "Ownership") -> Iterator[tuple[int, int, int]]:
        """In order, the runs that have one owner here and one there: those two, and the length."""
        theirs, target, left = iter(other.runs), 0, 0
        for source, length in self.runs:
            while length:
                if not left:
                    target, left = next(theirs)
                moved = min(length, left)
                yield source, target, moved
                length, left = length - moved, left - moved

    def between(self, first: int, stop: int) -> "Ownership":
        return Ownership.of(
            (rank, max(0, min(stop, start + length) - max(first, start)))
            for rank, start, _, length in self.placed()
        )

    def stretched(self, factor: int) -> "Ownership":
        """After each index has been repeated `factor` times in place."""
        return Ownership.of((rank, length * factor) for rank, length in self.runs)

    def __add__(self, other: "Ownership") -> "Ownership":
        return Ownership.of(self.runs + other.runs)


@functools.lru_cache(maxsize=4096)
def after_reshape(
    shape: Sequence[int], dim: int, ownership: Ownership, new_shape: Sequence[int]
) -> tuple[int, Ownership] | None:
    """A dimension of the new shape whose indices each have one owner, if there is one."""
    if not math.prod(shape):
        return None
    pattern = ownership.stretched(math.prod(shape[dim + 1 :]))  # repeats through flat memory

    def likeness(new_dim: int) -> tuple[bool, ...]:
        same_start = math.prod(new_shape[new_dim:]) == pattern.size
        return same_start and new_shape[new_dim] == shape[dim], new_shape[new_dim] > 1, same_start

    for new_dim in sorted(range(len(new_shape)), key=likeness, reverse=True):
        period, inner = math.prod(new_shape[new_dim:]), math.prod(new_shape[new_dim + 1 :])
        if len(pattern.runs) > 1 and inner >= pattern.size:
            continue
        if period % pattern.size == 0:
            if len(pattern.runs) > 1 and period // pattern.size > _MOST_REPEATS:
                continue
            runs = Ownership.of(pattern.runs * (period // pattern.size)).runs
        elif pattern.size % period == 0:
            runs = pattern.between(0, period).runs
            if Ownership.of(runs * (pattern.size // period)) != pattern:
                continue
        else:
            continue
        if all(length % inner == 0 for _, length in runs):
            return new_dim, Ownership.of((rank, length // inner) for rank, length in runs)
    return None
