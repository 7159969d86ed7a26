"""The bytes of all live storages, as `torch.cuda.memory_allocated` would count them."""

import contextlib
import weakref
from collections.abc import Iterator
from unittest import mock

from torch import UntypedStorage


class Memory:
    def __init__(self) -> None:
        self.held = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._on_host: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def note_on_host(self, storage: UntypedStorage) -> None:
        self._on_host.add(storage)

    def is_on_host(self, storage: UntypedStorage) -> bool:
        return storage in self._on_host

    def note(self, storage: UntypedStorage) -> None:
        if storage in self._on_host:
            return
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key).atexit = False
        self.held += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.held)

    def _free(self, key: int) -> None:
        self.held -= self._sizes.pop(key)

    @contextlib.contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP2 frees gathered weights by resizing their storage, which no dispatch mode sees."""
        resize = UntypedStorage.resize_

        def noted(storage: UntypedStorage, size: int) -> UntypedStorage:
            resize(storage, size)
            self.note(storage)
            return storage

        with mock.patch.object(UntypedStorage, "resize_", noted):
            yield
