"""Exchanges among N ranks in which each talks only to those a power of two away.

Note [Doubling]
A rank starts with its own message. In each round it passes what it knows to the rank as far below
as it knows ranks, and so learns of as many again above. After ceil(log2 N) rounds every rank has
every message, for any N. Equal messages travel once, with a count, so ranks that agree send the
same few bytes in each round. Nothing is summarised: a rank that differs is known to all by number.
"""

import pickle
from collections.abc import Callable
from typing import Protocol

from shardwise._comm.replies import Replies, Run


class Pass(Protocol):
    def __call__(self, message: bytes, to: int | None, source: int | None) -> bytes:
        """Send a message to one rank while receiving one from another. None leaves a half out."""


def _distances(limit: int) -> list[int]:
    return [1 << power for power in range((limit - 1).bit_length())]


def neighbours_of(rank: int, size: int) -> set[int]:
    """Those a power of two away: the rest stay connected when a rank or a whole host is lost."""
    return {(rank + sign * distance) % size for distance in _distances(size) for sign in (1, -1)}


def share(rank: int, size: int, message: bytes, pass_on: Pass) -> Replies:
    """Every rank's message. See Note [Doubling]."""
    known: list[Run] = [(message, 1)]  # of this rank and the next ones, around the end
    for distance in _distances(size):
        wanted, _ = _split(known, size - distance)
        received = pass_on(pickle.dumps(wanted), (rank - distance) % size, (rank + distance) % size)
        known = Replies.merging(known + pickle.loads(received)).runs()
    from_here, below = _split(known, size - rank)
    return Replies.merging(below + from_here)


def _split(runs: list[Run], count: int) -> tuple[list[Run], list[Run]]:
    """The first `count` ranks, and the rest."""
    for index, (message, length) in enumerate(runs):
        if count < length:
            head = [(message, count)] if count else []
            return runs[:index] + head, [(message, length - count), *runs[index + 1 :]]
        count -= length
    return runs, []


def gather(rank: int, size: int, message: bytes, to: int, pass_on: Pass) -> list[bytes]:
    """Every rank's message on rank `to`, up a binomial tree. The others hold one at a time."""
    place = (rank - to) % size
    reach = place & -place or size  # the subtree of this rank, unless the end cuts it short
    messages: list[bytes] = []
    deliver: Callable[[bytes], object] = messages.append
    if place:
        deliver = lambda each: pass_on(each, (rank - reach) % size, None)  # noqa: E731
    deliver(message)
    for offset in range(1, min(reach, size - place)):
        child = 1 << offset.bit_length() - 1
        deliver(pass_on(b"", None, (rank + child) % size))
    return messages[size - to :] + messages[: size - to]
