"""Where offloaded masters and optimizer state live: host memory here, files in a subclass."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardwise._memory.buffers import allocate
from shardwise._memory.elements import dense_strides, in_memory_order

HOST = torch.device("cpu")
_COPY_ELEMENTS = 1 << 21


def is_apart(device: torch.device) -> bool:
    """Whether this device's memory is separate from the host's."""
    return device.type != "cpu"


class Store:
    """Hands out ordinary CPU tensors, so that other code need not know where they lie."""

    window_elements = 1 << 23  # of the weights that are updated at a time
    disk_bytes = 0

    def __init__(self, device: torch.device) -> None:
        self.device, self.apart = device, is_apart(device)
        self._pins = device.type != "cpu"

    def new(self, numel: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised flat tensor."""
        return self.staging(numel, dtype) if self._pins else allocate(numel, dtype, HOST)

    def staging(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Pinned memory for a copy to or from the device. Torch reuses it only after the copy."""
        with torch.inference_mode(False):
            return torch.empty(numel, dtype=dtype, device=HOST, pin_memory=self._pins)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and (not self._pins or tensor.is_pinned())

    def copy_of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._filled(self.new(tensor.numel(), dtype or tensor.dtype), tensor)

    def snapshot(self, tensor: Tensor) -> Tensor:
        """Like `copy_of`, but a lack of room is an error at once, and on this rank alone."""
        return self.copy_of(tensor)

    def _filled(self, flat: Tensor, tensor: Tensor) -> Tensor:
        strides = dense_strides(tensor)
        self.copy(flat, in_memory_order(tensor.detach(), strides))
        return flat if tensor.dim() == 1 else flat.as_strided(tensor.shape, strides)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copy flat tensors in chunks, so that little of one that is on disk is in RAM at once."""
        for pair in zip(target.split(_COPY_ELEMENTS), source.split(_COPY_ELEMENTS), strict=True):
            pair[0].copy_(pair[1])
            self.write_behind(pair)

    # What only files need. Skipping a call costs memory or time, and never correctness.

    def reserve(self, nbytes: int) -> None:
        """Make sure that `new` will find this much."""

    def prefetch(self, tensors: Iterable[Tensor]) -> None:
        """Wait for the previous prefetch, and start this one."""

    def write_behind(self, tensors: Iterable[Tensor]) -> None:
        """Wait for the previous write, and start taking these out of RAM."""

    def evict(self, tensor: Tensor) -> None:
        """Take it out of RAM now."""

    def flush(self) -> None:
        """End a step or a load. Every rank calls it."""
