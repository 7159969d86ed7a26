"""Lets a sampler see which of its indices a DataLoader has handed to the loop."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, dataloader

from shardwise._torch.calls import frames


class Deliveries:
    """Follows one pass of a DataLoader, without keeping it or its workers alive."""

    def __init__(self, iterator: Any, on_end: Callable[[], None]) -> None:
        batches = iterator._index_sampler
        is_batched = isinstance(batches, BatchSampler)
        self.batch_size: int | None = batches.batch_size if is_batched else None
        self.drops_last: bool = is_batched and batches.drop_last
        self.batch_sampler = batches if iterator._auto_collation else None
        self.sampler = batches.sampler if is_batched else batches
        self._prefetches = isinstance(iterator, dataloader._MultiProcessingDataLoaderIter)
        self.in_order: bool = not self._prefetches or iterator._in_order
        self._iterator, self._on_end = weakref.ref(iterator), on_end
        self._waiting: deque[int] = deque()  # for each undelivered index, its batch's number
        self._is_outdated = False
        iterator._next_data = self._next_data

    @classmethod
    def of_caller(cls, on_end: Callable[[], None]) -> "Deliveries | None":
        """For the DataLoader that is now drawing an index, if one is."""
        for frame in frames():
            if frame.f_code is dataloader._BaseDataLoaderIter._next_index.__code__:
                return cls(frame.f_locals["self"], on_end)
        return None

    @property
    def undelivered(self) -> int:
        return len(self._waiting)

    def note_index(self) -> None:
        if self._prefetches and (iterator := self._iterator()):
            self._waiting.append(iterator._send_idx)

    def start_again(self) -> None:
        """Restart with a new pass of the sampler, dropping the batches that workers prefetched."""
        self._is_outdated = self._prefetches and self.in_order

    def _next_data(self) -> Any:
        iterator: Any = self._iterator()
        if self._is_outdated:
            self._is_outdated, first = False, iterator._send_idx
            iterator._sampler_iter = iter(iterator._index_sampler)
            while iterator._rcvd_idx < first:
                type(iterator)._next_data(iterator)
            return iterator._next_data()  # of the new pass
        try:
            return type(iterator)._next_data(iterator)
        except StopIteration:
            self._on_end()
            raise
        finally:
            while self._waiting and self._waiting[0] < iterator._rcvd_idx:
                self._waiting.popleft()
