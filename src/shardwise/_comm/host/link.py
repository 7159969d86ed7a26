"""The interface of a connection between ranks, which host collectives and exchanges run on."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from shardwise._comm.replies import Replies

_LENGTH_BYTES = 8


class Link(Protocol):
    """Blocking exchanges in which every rank takes part. One thread uses it at a time."""

    rank: int
    size: int
    most_bytes: int  # that one `swap` can move between two ranks
    chunk_bytes: int  # of a `swap` whose outputs are scratch memory

    @property
    def awaited(self) -> int | None:
        """The rank that was last waited for, unless it may itself be waiting for another."""

    def share(self, message: bytes) -> Replies:
        """Every rank's message."""

    def gather(self, message: bytes, to: int) -> list[bytes]:
        """Every rank's message on rank `to`; an empty list on the others."""

    def swap(self, sends: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """Send bytes to each rank, and return what each sent here.

        A result is the matching output, or memory of the link that is valid until its next use.
        """

    def interrupt(self) -> None:
        """From another thread: make the exchange under way fail. The link is then unusable."""

    def close(self) -> None: ...


class BrokenLinkError(Exception):
    """The connection to the link's rank `peer` failed. The channel finds out why."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


def move(link: Link, sends: Sequence[Tensor], outputs: Sequence[Tensor], longest: int) -> None:
    """Send bytes to each rank and fill the outputs. `longest` is the same on all ranks."""
    for start in range(0, longest, link.most_bytes):
        chunk = slice(start, start + link.most_bytes)
        # Equal sends stay one object, which a link may then stage once.
        cuts = {id(send): send[chunk] for send in sends}
        targets = [output[chunk] for output in outputs]
        received = link.swap([cuts[id(send)] for send in sends], targets)
        for target, data in zip(targets, received, strict=True):
            if len(target) and target.data_ptr() != data.data_ptr():
                target.copy_(data)


def framed(message: bytes, nbytes: int) -> tuple[bytes, memoryview]:
    """A frame of `nbytes` with the message's length and its start, and what did not fit."""
    room = nbytes - _LENGTH_BYTES
    frame = len(message).to_bytes(_LENGTH_BYTES) + message[:room].ljust(room)
    return frame, memoryview(message)[room:]


def unframed(frame: bytes) -> tuple[bytes, int]:
    """The start of a message, and how many of its bytes are missing."""
    length = int.from_bytes(frame[:_LENGTH_BYTES])
    start = frame[_LENGTH_BYTES : _LENGTH_BYTES + length]
    return start, length - len(start)


def byte_tensor(data: bytearray) -> Tensor:
    """Over the same memory."""
    if not data:  # torch cannot wrap an empty buffer
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8)


class EchoLink:
    """For torch's fake process group: every other rank sends what this one sends."""

    most_bytes = chunk_bytes = 1 << 40  # nothing is staged
    awaited = None

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def share(self, message: bytes) -> Replies:
        return Replies.merging([(message, self.size)])

    def gather(self, message: bytes, to: int) -> list[bytes]:
        return [message] * self.size if self.rank == to else []

    def swap(self, sends: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        return list(sends)

    def interrupt(self) -> None:
        """It never waits, and holds nothing."""

    close = interrupt
