"""Rectangular regions of a tensor."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(
            min(a + m, b + n) - start
            for a, m, b, n, start in zip(*self, *other, starts, strict=True)
        )
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index that selects this box from the contents of `outer`."""
        return tuple(
            slice(start - origin, start - origin + size)
            for start, size, origin in zip(*self, outer.offsets, strict=True)
        )


def boxes_of_run(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop`, in row-major order, as few boxes in that order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and (rows := (stop - start) // row):
            yield Box((index, *[0] * len(shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            end = min(row, stop - index * row)
            for offsets, sizes in boxes_of_run(shape[1:], inside, end):
                yield Box((index, *offsets), (1, *sizes))
            start += end - inside
