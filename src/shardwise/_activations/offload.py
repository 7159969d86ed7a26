"""Moves a storage to pinned host memory and back, on a stream of its own. The host never waits.

Device memory is allocated and freed on the compute stream, which first waits for the copy. So the
allocator can hand it out again at once, however far the host runs ahead.
"""

import torch
from torch import Tensor


class HostCopy:
    """Of a tensor's whole storage. The copy to the host starts when this is made."""

    def __init__(self, tensor: Tensor, stream: torch.Stream) -> None:
        self._stream, self._device = stream, tensor.device
        self._event: torch.Event | None = None
        source = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._host = torch.empty(len(source), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._on_device: Tensor | None = source
        self._copy(self._host, source)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream:
            target.copy_(source, non_blocking=True)
        self._event = self._stream.record_event()

    def _order_after_copy(self) -> None:
        if (event := self._event) is not None:
            self._event = None
            torch.accelerator.current_stream(self._device).wait_event(event)

    def free_device(self) -> None:
        self._order_after_copy()
        self._on_device = None

    def prefetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._host, device=self._device, pin_memory=False)
            self._copy(self._on_device, self._host)

    def fetch(self) -> Tensor:
        self.prefetch()
        self._order_after_copy()
        assert self._on_device is not None
        return self._on_device

    def __del__(self) -> None:
        self._order_after_copy()  # a graph may be discarded while a copy is on its way
