"""Large host buffers, kept for their next use: filling fresh memory takes several times as long."""

import contextlib
import mmap
import threading
import weakref
from collections import deque

_MOST_SPARES = 8


def new_mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)  # they are filled several times faster
    return mapping


class Spares:
    """Buffers in use and spare ones together never exceed the most that was in use at once."""

    def __init__(self) -> None:
        self._mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._returned: deque[mmap.mmap] = deque(maxlen=_MOST_SPARES)  # by any thread, at any time
        self._spare: list[mmap.mmap] = []
        self._idle: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()  # throughout this step
        self._peak = 0
        self._lock = threading.RLock()

    def lease(self, nbytes: int) -> memoryview:
        """The memory becomes spare when the view is collected."""
        with self._lock:
            mapping = self._reuse(nbytes) or self._map(nbytes)
            self._idle.discard(mapping)
        view = memoryview(mapping)
        weakref.finalize(view, self._returned.append, mapping).atexit = False
        return view

    def _gather(self) -> list[mmap.mmap]:
        while self._returned:
            self._spare.append(self._returned.popleft())
        del self._spare[:-_MOST_SPARES]
        return self._spare

    def _reuse(self, nbytes: int) -> mmap.mmap | None:
        for index, mapping in reversed(list(enumerate(self._gather()))):
            if len(mapping) == nbytes:
                return self._spare.pop(index)
        return None

    def _map(self, nbytes: int) -> mmap.mmap:
        total = sum(map(len, self._mappings)) + nbytes
        self._peak = max(self._peak, total - sum(map(len, self._spare)))
        while total > self._peak:
            total -= len(self._spare.pop(0))
        self._mappings.add(mapping := new_mapping(nbytes))
        return mapping

    def end_step(self) -> None:
        """Let go of what a whole step has had no use for."""
        with self._lock:
            self._spare = [mapping for mapping in self._gather() if mapping not in self._idle]
            self._idle = weakref.WeakSet(self._spare)

    def release(self) -> None:
        with self._lock:
            self._gather().clear()
            self._peak = 0


spares = Spares()
