"""A link between ranks of one host: data through shared memory, signals through local sockets.

A socket orders the memory accesses on both sides of it, lets a waiting rank sleep, and closes
when its process dies. The memory has no name, so it vanishes with the last rank.
"""

import contextlib
import mmap
import os
import socket
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._comm.host.gloo_link import GlooLink
from shardwise._comm.host.link import BrokenLinkError, Link, byte_tensor, framed, move, unframed
from shardwise._comm.replies import Replies

_ROUND_BYTES = 4 << 20
_FRAME_BYTES = 512


class SharedLink:
    def __init__(self, rank: int, size: int, peers: dict[int, socket.socket]) -> None:
        """Of the `size` ranks, it reaches `peers`. What it returns for others means nothing."""
        self.rank, self.size = rank, size
        self.chunk_bytes = max(_ROUND_BYTES >> (size - 1).bit_length(), 1 << 16)
        self.most_bytes = self.chunk_bytes
        self._first = min([rank, *peers])
        self._places = {each: place for place, each in enumerate(sorted([rank, *peers]))}
        self.awaited: int | None = None
        self.peers = peers
        self._round = 0
        # Two halves take turns: a peer has read a round's data by the time it signals the next.
        staging_bytes = 2 * len(self._places) ** 2 * self.chunk_bytes
        descriptor = self.new_memory(staging_bytes)
        self._staging = mmap.mmap(descriptor, staging_bytes)
        os.close(descriptor)

    def new_memory(self, nbytes: int) -> int:
        """A descriptor of the same zeroed memory on every rank."""
        rank = self._first
        try:
            if self.rank != self._first:
                _, descriptors, _, _ = socket.recv_fds(self.peers[rank], 1, 1)
                if not descriptors:
                    raise ConnectionResetError
                return descriptors[0]
            descriptor = os.memfd_create("shardwise")
            os.ftruncate(descriptor, nbytes)
            for rank in self.peers:
                socket.send_fds(self.peers[rank], [b"m"], [descriptor])
        except ConnectionError as error:
            raise BrokenLinkError(rank) from error
        return descriptor

    def share(self, message: bytes) -> Replies:
        """Within a host, one round with every rank is quicker than passing messages on."""
        return Replies.merging((each, 1) for each in self._send(message, to=None))

    def gather(self, message: bytes, to: int) -> list[bytes]:
        messages = self._send(message, to)
        return messages if self.rank == to else []

    def _send(self, message: bytes, to: int | None) -> list[bytes]:
        """To one rank, or to all."""
        frame, rest = framed(message, _FRAME_BYTES)
        starts, missing = zip(*map(unframed, self._signal(frame)), strict=True)
        if not any(missing):
            return list(starts)
        rests = [bytearray(length if to in (None, self.rank) else 0) for length in missing]
        rests[self.rank] = bytearray(rest)
        outputs = [byte_tensor(each) for each in rests]
        own = outputs[self.rank]
        sends = [own if to is None or r in (to, self.rank) else own[:0] for r in range(self.size)]
        move(self, sends, outputs, max(missing))
        return [start + each for start, each in zip(starts, rests, strict=True)]

    def _signal(self, frame: bytes) -> list[bytes]:
        """Every rank's frame. All have the same small length."""
        frames = [frame] * self.size
        try:
            for rank, peer in self.peers.items():  # noqa: B007  (the error names the rank)
                peer.sendall(frame)
            for rank, peer in self.peers.items():
                self.awaited = rank
                frames[rank] = b""
                while missing := len(frame) - len(frames[rank]):
                    if not (received := peer.recv(missing)):
                        raise ConnectionResetError
                    frames[rank] += received
        except OSError as error:
            raise BrokenLinkError(rank) from error
        return frames

    def swap(self, sends: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        self._round += 1
        same_for_all = all(send is sends[0] for send in sends)
        for target in [self._first] if same_for_all and self.peers else self.peers:
            self._mailbox(self.rank, target, len(sends[target])).copy_(sends[target])
        flags = self._signal(bytes([same_for_all]))
        received = list(sends)
        for peer in self.peers:
            target = self._first if flags[peer][0] else self.rank
            received[peer] = self._mailbox(peer, target, len(outputs[peer]))
        return received

    def _mailbox(self, sender: int, target: int, nbytes: int) -> Tensor:
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        count = len(self._places)
        index = (self._round % 2 * count + self._places[sender]) * count + self._places[target]
        offset = index * self.chunk_bytes
        return torch.frombuffer(self._staging, dtype=torch.uint8, count=nbytes, offset=offset)

    def interrupt(self) -> None:
        for peer in self.peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for peer in self.peers.values():
            peer.close()


class MixedLink:
    """For several hosts: tensors cross the network only between hosts."""

    def __init__(self, near: SharedLink, far: GlooLink) -> None:
        self.rank, self.size = near.rank, near.size
        self.most_bytes = self.chunk_bytes = near.chunk_bytes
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

    def swap(self, sends: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        near = self._use(self._near).swap(sends, outputs)
        far = self._use(self._far).swap(sends, outputs)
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
