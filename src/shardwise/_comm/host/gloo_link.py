"""A link over Gloo's sends and receives. Its own reduce-scatter moves twice the bytes.

In a host exchange a rank talks only to those a power of two away, over about 2 log N connections.
Any other connection is made when host tensors first travel on it.

Note [Doubling]
A rank starts with its own message. In each round it passes what it knows to the rank as far below
as it knows ranks, and so learns of as many again above. After ceil(log2 N) rounds every rank has
every message, for any N. Equal messages travel once, with a count, so ranks that agree send the
same few bytes in each round. Nothing is summarised: a rank that differs is known to all by number.
"""

import functools
import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor

from shardwise._comm.handshake import distances, neighbours_of
from shardwise._comm.host.link import BrokenLinkError, byte_tensor, framed, unframed
from shardwise._comm.launcher import explaining_gloo
from shardwise._comm.replies import Replies, Run
from shardwise._torch import gloo
from shardwise._torch.distributed import Store

_ROUND_BYTES = 16 << 20
_FRAME_BYTES = 1024  # with Gloo's header, one packet
_EXTRA_SECONDS = 10  # Gloo's timeout closes every connection, so ours must come first
_UNTIL_INTERRUPTED = timedelta(days=365)  # whoever waits for the channel has the timeout

# Sends a message to one rank while receiving one from another. None leaves out that half.
Pass = Callable[[bytes, int | None, int | None], bytes]


class GlooLink:
    most_bytes = 1 << 28  # nothing is staged, and each round makes the ranks wait for each other

    def __init__(self, rank: int, size: int, keys: Store | None, timeout: float) -> None:
        """A single rank needs no `keys`."""
        self.rank, self.size = rank, size
        self.chunk_bytes = max(_ROUND_BYTES >> (size - 1).bit_length(), 1 << 18)
        self.awaited: int | None = None
        self.peers = [(rank + shift) % size for shift in range(1, size)]  # that `swap` reaches
        self._connected = neighbours_of(rank, size)
        self._connecting = False
        self._gloo: Any = None
        if keys is not None:
            with explaining_gloo():
                self._gloo = gloo.private_gloo_group(keys, rank, size, timeout + _EXTRA_SECONDS)
                gloo.connect(self._gloo, self._connected, timeout)

    def share(self, message: bytes) -> Replies:
        return share_by_doubling(self.rank, self.size, message, self._pass_on)

    def gather(self, message: bytes, to: int) -> list[bytes]:
        return gather_by_tree(self.rank, self.size, message, to, self._pass_on)

    def _pass_on(self, message: bytes, to: int | None, source: int | None) -> bytes:
        """A frame of a fixed length goes first, and says how much follows."""
        frame, sends = bytearray(_FRAME_BYTES), []
        # Later a neighbour may only be waiting for another rank, so a timeout must not name it.
        is_first_round = to is not None and source == (self.rank + 1) % self.size
        wait = functools.partial(self._wait, blame=is_first_round)
        arrival = None if source is None else self._start("recv", byte_tensor(frame), source)
        if to is not None:
            parts = filter(None, framed(message, _FRAME_BYTES))
            sends = [self._start("send", byte_tensor(bytearray(part)), to) for part in parts]
        received = b""
        if arrival:
            wait(*arrival)
            received, missing = unframed(bytes(frame))
            if missing:
                wait(*self._start("recv", byte_tensor(rest := bytearray(missing)), arrival[0]))
                received += rest
        for send in sends:
            wait(*send)
        return received

    def swap(self, sends: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        works = [
            self._start(verb, tensor, peer)
            for peer in self.peers
            for verb, tensor in (("recv", outputs[peer]), ("send", sends[peer]))
            if tensor.numel()
        ]
        for work in works:
            self._wait(*work, blame=True)
        return [*outputs[: self.rank], sends[self.rank], *outputs[self.rank + 1 :]]

    def _start(self, verb: str, tensor: Tensor, peer: int) -> tuple[int, Any]:
        if peer not in self._connected:  # see Note [Lazy connections]
            self.awaited, self._connecting = peer, True
        try:
            work = getattr(self._gloo, verb)([tensor], peer, 0)
        except RuntimeError as error:
            raise BrokenLinkError(peer) from error
        finally:
            self._connecting = False
        self._connected.add(peer)
        return peer, work

    def _wait(self, peer: int, work: Any, blame: bool) -> None:
        self.awaited = peer if blame else None
        try:
            work.wait(_UNTIL_INTERRUPTED)
        except RuntimeError as error:
            raise BrokenLinkError(peer) from error

    def interrupt(self) -> None:
        if (group := self._gloo) is not None:
            gloo.interrupt(group, list(self._connected))
            if self._connecting:
                gloo.interrupt_connecting(group)

    def close(self) -> None:
        self._gloo = None


def share_by_doubling(rank: int, size: int, message: bytes, pass_on: Pass) -> Replies:
    """Every rank's message. See Note [Doubling]."""
    known: list[Run] = [(message, 1)]  # of this rank and the next ones, around the end
    for distance in distances(size):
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


def gather_by_tree(rank: int, size: int, message: bytes, to: int, pass_on: Pass) -> list[bytes]:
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
