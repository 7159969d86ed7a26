"""Memory that the ranks of a host hold once."""

import mmap

import torch
from torch import Tensor


class SharedRegion:
    """Seen twice: writes through `writable` reach every rank, writes through `readable` none.

    A model that edits a weight in its forward pass would otherwise do so once for each rank, on
    the same memory.
    """

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._shared = mmap.mmap(descriptor, nbytes)
        self._private = mmap.mmap(descriptor, nbytes, flags=mmap.MAP_PRIVATE)

    def writable(self, offset: int, numel: int, dtype: torch.dtype) -> Tensor:
        return _tensor(self._shared, offset, numel, dtype)

    def readable(self, offset: int, numel: int, dtype: torch.dtype) -> Tensor:
        return _tensor(self._private, offset, numel, dtype)

    def forget_private_writes(self, offset: int, nbytes: int) -> None:
        """`offset` is a multiple of the page size."""
        self._private.madvise(mmap.MADV_DONTNEED, offset, nbytes)


def _tensor(memory: mmap.mmap, offset: int, numel: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=dtype, count=numel, offset=offset)
