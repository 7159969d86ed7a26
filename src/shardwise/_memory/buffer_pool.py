"""Large host buffers, kept for their next use: filling fresh memory takes several times as long."""

import contextlib
import mmap
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

_MOST_SPARES = 8  # bounds what is kept of a model that is gone, when no step follows


def new_mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)  # they are filled several times faster
    return mapping


@dataclass(eq=False)
class _Pages:
    mapping: mmap.mmap
    start: int
    size: int

    def cut_off(self, size: int) -> "_Pages":
        self.start, self.size = self.start + size, self.size - size
        return _Pages(self.mapping, self.start - size, size)

    def give_up(self) -> None:
        """Other pages may keep the mapping alive."""
        if self.size < len(self.mapping):
            self.mapping.madvise(mmap.MADV_DONTNEED, self.start, self.size)


class BufferPool:
    """Buffers in use and spare ones together never exceed the most that was lately in use at once.

    A large spare is lent in parts, which join again: an embedding's buffer then serves the blocks.
    """

    def __init__(self) -> None:
        self._leased: set[_Pages] = set()
        self._returned: deque[_Pages] = deque()
        self._spare: list[_Pages] = []
        self._peak = self._last_peak = 0  # of this step, and of the one before
        self._lock = threading.RLock()

    def lease(self, nbytes: int) -> memoryview:
        """The memory becomes spare when the view is collected."""
        size = nbytes + -nbytes % mmap.PAGESIZE
        with self._lock:
            self._gather()
            fit = next((each for each in self._spare if each.size >= size), None)
            pages = fit.cut_off(size) if fit else _Pages(new_mapping(size), 0, size)
            self._leased.add(pages)
            self._peak = max(self._peak, self._in_use())
            self._keep_within(max(self._peak, self._last_peak))
        view = memoryview(pages.mapping)[pages.start : pages.start + nbytes]
        weakref.finalize(view, self._take_back, pages).atexit = False
        return view

    def _take_back(self, pages: _Pages) -> None:
        """Any thread calls it, at any time, so it takes no lock."""
        self._leased.discard(pages)
        self._returned.append(pages)
        with contextlib.suppress(IndexError):
            while len({each.mapping for each in self._returned.copy()}) > _MOST_SPARES:
                self._returned.popleft().give_up()

    def _in_use(self) -> int:
        return sum(each.size for each in self._leased.copy())

    def _gather(self) -> None:
        """Joins what has come back to its neighbours, and puts the smallest first."""
        with contextlib.suppress(IndexError):
            while True:
                self._spare.append(self._returned.popleft())
        # Should an interrupt come now, spares are lost and never listed twice.
        apart, self._spare = self._spare, []
        joined: list[_Pages] = []
        for pages in sorted(apart, key=lambda each: (id(each.mapping), each.start)):
            last = joined[-1] if joined else None
            if last and last.mapping is pages.mapping and last.start + last.size == pages.start:
                last.size += pages.size
            elif pages.size:
                joined.append(pages)
        self._spare = sorted(joined, key=attrgetter("size"))

    def _keep_within(self, nbytes: int) -> None:
        self._gather()
        excess = self._in_use() + sum(each.size for each in self._spare) - nbytes
        while self._spare and (excess > 0 or len(self._spare) > _MOST_SPARES):
            excess -= self._spare[0].size
            self._spare.pop(0).give_up()

    def end_step(self) -> None:
        """Let go of what a whole step has had no use for."""
        with self._lock:
            self._keep_within(self._peak)
            self._last_peak, self._peak = self._peak, self._in_use()

    def release(self) -> None:
        with self._lock:
            self._peak = self._last_peak = 0
            self._keep_within(0)


buffer_pool = BufferPool()
