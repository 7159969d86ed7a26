"""The result of a host exchange, run-length encoded so that ranks that agree cost nothing."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Run = tuple[Any, int]  # a value, and how many ranks in a row sent it


class Replies(Sequence[Any]):
    """Each rank's payload, by rank. Ranks that sent the same bytes share one object."""

    def __init__(self, values: Sequence[Any], runs: Sequence[tuple[int, int]]) -> None:
        """Here a run holds an index into `values`, which are in the order of their first rank."""
        self._values, self._runs = values, runs

    @functools.cached_property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(count for _, count in self._runs))

    @classmethod
    def merging(cls, runs: Iterable[Run]) -> "Replies":
        indices: dict[bytes, int] = {}
        merged: list[tuple[int, int]] = []
        for message, count in runs:
            index = indices.setdefault(message, len(indices))
            earlier = merged.pop()[1] if merged and merged[-1][0] == index else 0
            merged.append((index, earlier + count))
        return cls(list(indices), merged)

    def runs(self) -> list[Run]:
        """Equal values are one object, which a pickle holds once."""
        return [(self._values[index], count) for index, count in self._runs]

    @property
    def is_unanimous(self) -> bool:
        """Whether all ranks sent the same bytes."""
        return len(self._values) == 1

    @property
    def distinct(self) -> list[Any]:
        """The different payloads, in the order of their first rank."""
        values = self._values  # equal ones need not have had the same pickle
        if self.is_unanimous:
            return list(values)
        try:
            return list(dict.fromkeys(values))
        except TypeError:
            return [each for index, each in enumerate(values) if values.index(each) == index]

    def map(self, function: Callable[[Any], Any]) -> "Replies":
        return Replies([function(each) for each in self._values], self._runs)

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, rank: int | slice) -> Any:
        if isinstance(rank, slice):
            return list(self)[rank]
        index, _ = self._runs[bisect.bisect(self._ends, range(len(self))[rank])]
        return self._values[index]

    def __iter__(self) -> Iterator[Any]:
        for index, count in self._runs:
            yield from itertools.repeat(self._values[index], count)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Replies) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
