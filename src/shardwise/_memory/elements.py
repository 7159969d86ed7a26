"""A tensor's elements as they lie in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._torch.fake import faking

_CHECKSUM_CHUNK = 1 << 16
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    """A view of `flat` with a storage object of its own, so that saving it saves no more."""
    if faking():
        return flat.as_strided(shape, strides, flat.storage_offset() + start).data
    first = (flat.storage_offset() + start) * flat.itemsize
    storage = flat.untyped_storage()[first : first + torch.Size(shape).numel() * flat.itemsize]
    return flat.new_empty(0).set_(storage, 0, shape, strides)


def checksum(tensor: Tensor) -> int:
    """Differs if any bit or the order of the elements does. Waits for the device."""
    if faking():
        return hash(tensor.shape)
    return hash((*tensor.shape, *chunk_sums(tensor).tolist()))


def chunk_sums(tensor: Tensor) -> Tensor:
    """What the checksum is made of, still on the tensor's device."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    flat = as_bytes(tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1))
    words = flat.view(_INTEGER_OF_SIZE[min(tensor.itemsize, 4)]) if flat.numel() else flat
    weights = torch.arange(min(len(words), _CHECKSUM_CHUNK), device=tensor.device)
    weights = (weights * 0x9E3779B97F4A7C1) ^ (weights * weights * 0x2545F491) | 1
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHECKSUM_CHUNK)]
    return torch.stack(sums)


class HostCopy:
    """A tensor on its way to the host, which does not wait. Read `values` once it has arrived."""

    def __init__(self, tensor: Tensor) -> None:
        self.values, self._event = tensor.to("cpu", non_blocking=True), None
        if not tensor.is_cpu:
            self._event = torch.get_device_module(tensor.device).Event()
            self._event.record()

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which small updates still add up."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def sum_dtype(dtype: torch.dtype, reduce_dtype: torch.dtype | None) -> torch.dtype:
    """The dtype in which the gradients of such weights are reduced and kept."""
    usual = master_dtype(dtype)
    return reduce_dtype or usual if usual.is_floating_point else usual
