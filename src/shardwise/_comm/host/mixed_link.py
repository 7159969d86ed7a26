"""A link between several hosts: tensors cross the network only between hosts."""

from collections.abc import Sequence

from torch import Tensor

from shardwise._comm.host.gloo_link import GlooLink
from shardwise._comm.host.link import Link
from shardwise._comm.host.shared_link import SharedLink
from shardwise._comm.replies import Replies


class MixedLink:
    def __init__(self, near: SharedLink, far: GlooLink) -> None:
        self.rank, self.size, self.chunk_bytes = near.rank, near.size, near.chunk_bytes
        self._near, self._far = near, far
        self._in_use: Link = near
        far.peers = [peer for peer in far.peers if peer not in near.peers]

    @property
    def awaited(self) -> int | None:
        return self._in_use.awaited

    def share(self, message: bytes) -> Replies:
        return self._use(self._far).share(message)

    def gather(self, message: bytes, to: int) -> list[bytes]:
        return self._use(self._far).gather(message, to)

    def swap(self, sends: Sequence[Tensor], landings: Sequence[Tensor]) -> list[Tensor]:
        near = self._use(self._near).swap(sends, landings)
        far = self._use(self._far).swap(sends, landings)
        return [(near if rank in self._near.peers else far)[rank] for rank in range(self.size)]

    def _use(self, link: Link) -> Link:
        self._in_use = link
        return link

    def interrupt(self) -> None:
        self._near.interrupt()
        self._far.interrupt()

    def close(self) -> None:
        self._near.close()
        self._far.close()
