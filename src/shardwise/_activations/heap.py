"""Gives the system back the holes that recomputed blocks leave in glibc's heap.

An aligned tensor does not fit the hole of one as large, so the heap grows in the first steps, and
the loss's buffers are too large for its holes. Later steps touch much the same pages again. To
trim in each of those would fault all the blocks' working memory in again, and save little.
"""

import contextlib
import mmap
from pathlib import Path

from shardwise._memory.buffers import trim_heap

_SLACK = 12  # times a block's output; about half of what a transformer's block saves


class Heap:
    def __init__(self) -> None:
        self._needed = 0  # the process's bytes, a pass after the latest trim
        self._was_trimmed = False

    def trim_if_grown(self, output_bytes: int) -> None:
        resident = _resident_bytes() if output_bytes else 0
        has_grown = resident > self._needed + _SLACK * output_bytes
        if self._was_trimmed:
            self._needed = resident
        if has_grown:
            trim_heap(output_bytes)
        self._was_trimmed = has_grown


def _resident_bytes() -> int:
    """Without mapped files and shared memory. Zero on systems other than Linux."""
    with contextlib.suppress(OSError):
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - shared) * mmap.PAGESIZE
    return 0
