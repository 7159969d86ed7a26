"""A pool of large host buffers: page faults make fresh memory several times slower to fill."""

import contextlib
import mmap
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

_MOST_FREE = 8  # bounds what is kept of a model that is gone, when no step follows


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

    def release_to_system(self) -> None:
        """Dropping this object is not enough while other pages keep the mapping alive."""
        if self.size < len(self.mapping):
            self.mapping.madvise(mmap.MADV_DONTNEED, self.start, self.size)


class BufferPool:
    """A caching allocator. Used and free buffers together never exceed the recent peak of use.

    Free buffers are cut up and merged again, so an embedding's buffer can then serve the blocks.
    """

    def __init__(self) -> None:
        self._leased: set[_Pages] = set()
        self._returned: deque[_Pages] = deque()
        self._free: list[_Pages] = []
        self._peak = self._last_peak = 0  # of this step, and of the one before
        self._lock = threading.RLock()

    def lease(self, nbytes: int) -> memoryview:
        """The memory returns to the pool when the view is collected."""
        size = nbytes + -nbytes % mmap.PAGESIZE
        with self._lock:
            self._merge()
            fit = next((each for each in self._free if each.size >= size), None)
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
            while len({each.mapping for each in self._returned.copy()}) > _MOST_FREE:
                self._returned.popleft().release_to_system()

    def _in_use(self) -> int:
        return sum(each.size for each in self._leased.copy())

    def _merge(self) -> None:
        """Merge returned buffers with their free neighbours, and sort by size."""
        with contextlib.suppress(IndexError):
            while True:
                self._free.append(self._returned.popleft())
        # Should an interrupt come now, free buffers are lost rather than listed twice.
        apart, self._free = self._free, []
        merged: list[_Pages] = []
        for pages in sorted(apart, key=lambda each: (id(each.mapping), each.start)):
            last = merged[-1] if merged else None
            if last and last.mapping is pages.mapping and last.start + last.size == pages.start:
                last.size += pages.size
            elif pages.size:
                merged.append(pages)
        self._free = sorted(merged, key=attrgetter("size"))

    def _keep_within(self, nbytes: int) -> None:
        self._merge()
        excess = self._in_use() + sum(each.size for each in self._free) - nbytes
        while self._free and (excess > 0 or len(self._free) > _MOST_FREE):
            excess -= self._free[0].size
            self._free.pop(0).release_to_system()

    def end_step(self) -> None:
        """Release the memory that a whole step did not need."""
        with self._lock:
            self._keep_within(self._peak)
            self._last_peak, self._peak = self._peak, self._in_use()

    def release(self) -> None:
        with self._lock:
            self._peak = self._last_peak = 0
            self._keep_within(0)


buffer_pool = BufferPool()
