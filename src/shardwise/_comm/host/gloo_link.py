"""A link over Gloo's sends and receives. Its own reduce-scatter moves twice the bytes.

Meetings need about 2 log N connections. Any other is made when host tensors first travel on it.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise._comm.host import relay
from shardwise._comm.host.link import BrokenLinkError, byte_tensor, framed, unframed
from shardwise._comm.launcher import explaining_gloo
from shardwise._comm.replies import Replies
from shardwise._torch import gloo
from shardwise._torch.distributed import Store

_ROUND_BYTES = 8 << 20
_FRAME_BYTES = 1024  # with Gloo's header, one packet
_SPARE_SECONDS = 10  # Gloo's timeout closes every connection, so ours must come first


class GlooLink:
    def __init__(self, rank: int, size: int, keys: Store | None, timeout: float) -> None:
        """A single rank needs no `keys`."""
        self.rank, self.size = rank, size
        self.chunk_bytes = max(_ROUND_BYTES >> (size - 1).bit_length(), 1 << 18)
        self.awaited: int | None = None
        self.peers = [(rank + shift) % size for shift in range(1, size)]  # that `swap` reaches
        self._connected = relay.neighbours_of(rank, size)
        self._connecting = False
        self._gloo: Any = None
        if keys is not None:
            with explaining_gloo():
                self._gloo = gloo.private_gloo_group(keys, rank, size, timeout + _SPARE_SECONDS)
                gloo.connect(self._gloo, self._connected, timeout)

    def share(self, message: bytes) -> Replies:
        return relay.share(self.rank, self.size, message, self._pass_on)

    def gather(self, message: bytes, to: int) -> list[bytes]:
        return relay.gather(self.rank, self.size, message, to, self._pass_on)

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

    def swap(self, sends: Sequence[Tensor], landings: Sequence[Tensor]) -> list[Tensor]:
        works = [
            self._start(verb, tensor, peer)
            for peer in self.peers
            for verb, tensor in (("recv", landings[peer]), ("send", sends[peer]))
            if tensor.numel()
        ]
        for work in works:
            self._wait(*work, blame=True)
        return [*landings[: self.rank], sends[self.rank], *landings[self.rank + 1 :]]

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
            work.wait()
        except RuntimeError as error:
            raise BrokenLinkError(peer) from error

    def interrupt(self) -> None:
        if (group := self._gloo) is not None:
            gloo.interrupt(group, list(self._connected))
            if self._connecting:
                gloo.interrupt_connecting(group)

    def close(self) -> None:
        self._gloo = None
