"""Flat buffers: where their memory comes from, and how it goes back."""

import contextlib
import ctypes
import mmap
import sys

import torch
from torch import Tensor

from shardwise._memory import allocator
from shardwise._torch.fake import faking

_HUGE_PAGE = 2 << 20
ROOM_BYTES = 64 << 20  # below this, a reused buffer costs little memory and no page faults


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised flat tensor that may be written in any autograd mode."""
    nbytes = numel * dtype.itemsize
    with torch.inference_mode(False):
        if not _is_mapped(nbytes, device):
            return torch.empty(numel, dtype=dtype, device=device)
        return torch.frombuffer(_new_mapping(nbytes), dtype=dtype)


def _is_mapped(nbytes: int, device: torch.device) -> bool:
    """Large host buffers avoid malloc, whose heap they would fragment and never leave."""
    large = device.type == "cpu" and nbytes >= _HUGE_PAGE and not allocator.is_caching()
    return large and hasattr(mmap, "MADV_HUGEPAGE") and not faking()


def _new_mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)  # they are filled several times faster
    return mapping


def return_to_system(freed_bytes: int) -> None:
    """Call after freeing a tensor that torch allocated, whose memory would stay resident."""
    if freed_bytes >= _HUGE_PAGE and sys.platform == "linux":
        allocator.release()
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


class ShardWithRoom:
    """One of `count` equal shards. A large one has room around it for an in-place collective.

    On the host the room is address space, which takes memory only from its use until `shrink`.
    """

    def __init__(
        self, numel: int, index: int, count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._count, self._mapping = count, None
        size = numel * dtype.itemsize
        self._start, self._stop, nbytes = index * size, (index + 1) * size, count * size
        if count > 1 and nbytes >= ROOM_BYTES and _is_mapped(nbytes, device):
            self._mapping = _new_mapping(nbytes)
            with torch.inference_mode(False):
                self.shard = torch.frombuffer(
                    self._mapping, dtype=dtype, count=numel, offset=self._start
                )
        else:
            self.shard = allocate(numel, dtype, device)

    def whole(self) -> Tensor | None:
        """All the shards, including this rank's; None if there is no room."""
        if self._mapping is None:
            return self.shard if self._count == 1 else None
        with torch.inference_mode(False):
            return torch.frombuffer(self._mapping, dtype=self.shard.dtype)

    def shrink(self) -> None:
        if self._mapping is not None:
            after = self._stop + -self._stop % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, 0, self._start - self._start % mmap.PAGESIZE)
            if after < len(self._mapping):
                self._mapping.madvise(mmap.MADV_DONTNEED, after)
