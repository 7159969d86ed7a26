"""A link between several hosts: shared memory within each, and the network between them."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from shardwise._comm.gloo_link import GlooLink
from shardwise._comm.link import Link
from shardwise._comm.shared_link import SharedLink

Item = TypeVar("Item")


class MixedLink:
    def __init__(self, near: SharedLink, far: GlooLink) -> None:
        self.rank, self.size, self.chunk_bytes = near.rank, near.size, near.chunk_bytes
        self._near, self._far = near, far
        self._in_use: Link = near
        far.peers = [peer for peer in far.peers if peer not in near.peers]

    @property
    def awaited(self) -> int | None:
        return self._in_use.awaited

    def signal(self, frame: bytes) -> list[bytes]:
        return self._merge(self._use(self._near).signal(frame), self._use(self._far).signal(frame))

    def swap(self, sends: Sequence[Tensor], landings: Sequence[Tensor]) -> list[Tensor]:
        near = self._use(self._near).swap(sends, landings)
        return self._merge(near, self._use(self._far).swap(sends, landings))

    def _use(self, link: Link) -> Link:
        self._in_use = link
        return link

    def _merge(self, near: list[Item], far: list[Item]) -> list[Item]:
        return [(near if rank in self._near.peers else far)[rank] for rank in range(self.size)]

    def interrupt(self) -> None:
        self._near.interrupt()
        self._far.interrupt()

    def close(self) -> None:
        self._near.close()
        self._far.close()
