"""Flat buffers, and tensors seen as runs of memory."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._spares import new_mapping, spares
from shardwise._torch.fake import faking

_HUGE_PAGE = 2 << 20
ROOM_BYTES = 64 << 20  # below this, a reused buffer costs little memory and no page faults
_CHECKSUM_CHUNK = 1 << 16
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised flat tensor that may be written in any autograd mode."""
    nbytes = numel * dtype.itemsize
    with torch.inference_mode(False):
        if not _is_mapped(nbytes, device):
            return torch.empty(numel, dtype=dtype, device=device)
        return torch.frombuffer(spares.lease(nbytes), dtype=dtype)


def _is_mapped(nbytes: int, device: torch.device) -> bool:
    """Large host buffers avoid malloc, whose heap they would fragment and never leave."""
    large = device.type == "cpu" and nbytes >= _HUGE_PAGE
    return large and hasattr(mmap, "MADV_HUGEPAGE") and not faking()


def return_to_system(freed_bytes: int) -> None:
    """After a tensor of torch's own was freed: glibc would keep its hole in the heap resident."""
    if freed_bytes >= _HUGE_PAGE:
        spares.release()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)


class SliceWithRoom:
    """One of `count` equal slices, with room around it for the others if they are large.

    On the host the room is address space, which takes memory only from its use until `shrink`.
    """

    def __init__(
        self, numel: int, index: int, count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._count, self._mapping = count, None
        self._start, self._stop = (
            index * numel * dtype.itemsize,
            (index + 1) * numel * dtype.itemsize,
        )
        nbytes = count * numel * dtype.itemsize
        if count > 1 and nbytes >= ROOM_BYTES and _is_mapped(nbytes, device):
            self._mapping = new_mapping(nbytes)
            with torch.inference_mode(False):
                self.part = torch.frombuffer(
                    self._mapping, dtype=dtype, count=numel, offset=self._start
                )
        else:
            self.part = allocate(numel, dtype, device)

    def whole(self) -> Tensor | None:
        """All the slices, of which `part` is one; None if there is no room."""
        if self._mapping is None:
            return self.part if self._count == 1 else None
        with torch.inference_mode(False):
            return torch.frombuffer(self._mapping, dtype=self.part.dtype)

    def shrink(self) -> None:
        if self._mapping is not None:
            after = self._stop + -self._stop % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, 0, self._start - self._start % mmap.PAGESIZE)
            if after < len(self._mapping):
                self._mapping.madvise(mmap.MADV_DONTNEED, after)


def as_bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's own strides, unless they leave gaps or overlap."""
    return torch.empty_like(tensor, device="meta").stride()


def in_memory_order(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The elements in the order in which `strides` stores them; a view where that is possible."""
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return tensor.permute(order).contiguous().view(-1)


def with_own_storage(
    flat: Tensor, start: int, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """Part of `flat` as a tensor that savers take for an independent one."""
    if faking():
        return flat.as_strided(shape, strides, flat.storage_offset() + start).data
    first = (flat.storage_offset() + start) * flat.itemsize
    storage = flat.untyped_storage()[first : first + torch.Size(shape).numel() * flat.itemsize]
    return flat.new_empty(0).set_(storage, 0, shape, strides)


def checksum(tensor: Tensor) -> int:
    """Differs if any bit or the order of the elements does. Waits for the device."""
    if faking():
        return hash(tensor.shape)
    flat = as_bytes(tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1))
    words = flat.view(_INTEGER_OF_SIZE[min(tensor.itemsize, 4)]) if flat.numel() else flat
    weights = torch.arange(min(len(words), _CHECKSUM_CHUNK), device=tensor.device)
    weights = (weights * 0x9E3779B97F4A7C1) ^ (weights * weights * 0x2545F491) | 1
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHECKSUM_CHUNK)]
    return hash((*tensor.shape, *torch.stack(sums).tolist()))
