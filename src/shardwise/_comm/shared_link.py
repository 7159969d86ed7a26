"""A link between ranks of one host: data through shared memory, signals through local sockets.

A socket orders the memory accesses on both sides of it, lets a waiting rank sleep, and closes
when its process dies. The memory has no name, so it vanishes with the last rank.
"""

import mmap
import os
import socket
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._comm.link import lost

_ROUND_BYTES = 4 << 20


class SharedLink:
    def __init__(self, rank: int, peers: dict[int, socket.socket]) -> None:
        self.rank, self.size = rank, len(peers) + 1
        self.chunk_bytes = max(_ROUND_BYTES >> len(peers).bit_length(), 1 << 16)
        self.awaited: int | None = None
        self._peers = peers
        self._round = 0
        # Two halves take turns: a peer has read a round's data by the time it signals the next.
        staging_bytes = 2 * self.size * self.size * self.chunk_bytes
        descriptor = self.new_memory(staging_bytes)
        self._staging = mmap.mmap(descriptor, staging_bytes)
        os.close(descriptor)

    def new_memory(self, nbytes: int) -> int:
        """A descriptor of the same zeroed memory on every rank."""
        if self.rank == 0:
            descriptor = os.memfd_create("shardwise")
            os.ftruncate(descriptor, nbytes)
            for peer in self._peers.values():
                socket.send_fds(peer, [b"m"], [descriptor])
            return descriptor
        _, descriptors, _, _ = socket.recv_fds(self._peers[0], 1, 1)
        if not descriptors:
            raise lost(0)
        return descriptors[0]

    def signal(self, frame: bytes) -> list[bytes]:
        frames = [frame] * self.size
        try:
            for rank, peer in self._peers.items():  # noqa: B007  (the error names the rank)
                peer.sendall(frame)
            for rank, peer in self._peers.items():
                self.awaited = rank
                frames[rank] = b""
                while missing := len(frame) - len(frames[rank]):
                    if not (received := peer.recv(missing)):
                        raise ConnectionResetError
                    frames[rank] += received
        except OSError as error:
            raise lost(rank) from error
        return frames

    def swap(self, sends: Sequence[Tensor], landings: Sequence[Tensor]) -> list[Tensor]:
        self._round += 1
        same_for_all = all(send is sends[0] for send in sends)
        for target in [0] if same_for_all else self._peers:
            self._mailbox(self.rank, target, len(sends[target])).copy_(sends[target])
        flags = self.signal(bytes([same_for_all]))
        received = list(sends)
        for peer in self._peers:
            target = 0 if flags[peer][0] else self.rank
            received[peer] = self._mailbox(peer, target, len(landings[peer]))
        return received

    def _mailbox(self, sender: int, target: int, nbytes: int) -> Tensor:
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        index = (self._round % 2 * self.size + sender) * self.size + target
        offset = index * self.chunk_bytes
        return torch.frombuffer(self._staging, dtype=torch.uint8, count=nbytes, offset=offset)

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()
