"""Carries the watchdogs' messages from neighbour to neighbour. It has no centre to lose.

Nothing is sent while training goes well. Messages are lines of JSON.
"""

import contextlib
import json
import selectors
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ACKNOWLEDGE_SECONDS = 0.5
CLOSED = "closed"  # the kind of a message that stands for the end of its origin's process

_REMEMBERED = 1 << 16


class Message(NamedTuple):
    kind: str
    name: str  # of several broadcasts of one kind and name, a rank gets the first only
    origin: int
    body: Any = None
    replies_to: str | None = None  # the kind of broadcast, of the same name, that it answers


@dataclass
class _Link:
    rank: int
    socket: socket.socket
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)
    owed_since: float = 0  # when something was sent after all before had been acknowledged

    def send(self, line: bytes = b"") -> None:
        """Never blocks, so a stopped neighbour holds up nobody."""
        self.unsent += line
        if self.unsent:
            if not self.unacknowledged():
                self.owed_since = time.monotonic()
            with contextlib.suppress(OSError):  # reading will tell what became of it
                del self.unsent[: self.socket.send(self.unsent)]

    def unacknowledged(self) -> int:
        try:
            import fcntl  # not on every system
            import termios

            return int(struct.unpack("i", fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))[0])
        except (ImportError, OSError):
            return 0


class Overlay:
    """One thread calls `wait`; all else must be called under one lock."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket]) -> None:
        self.rank = rank
        self._links = {other: _Link(other, each) for other, each in sockets.items()}
        self._came_from: dict[tuple[str, str], int] = {}
        self._given_up: set[int] = set()
        # Unlike epoll, these hold no descriptor that a forked child would share.
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        for link in self._links.values():
            self._selector.register(link.socket, selectors.EVENT_READ, link)

    def broadcast(self, kind: str, name: str, body: object = None) -> None:
        self._spread(Message(kind, name, self.rank, body), self.rank)

    def reply(self, to: Message, kind: str, body: object) -> None:
        self._send_back(Message(kind, to.name, self.rank, body, to.kind))

    def unreachable(self) -> list[int]:
        """Neighbours whose host takes no packets. That of a stopped process still would."""
        overdue = time.monotonic() - ACKNOWLEDGE_SECONDS
        late = [link for link in self._links.values() if link.owed_since < overdue]
        return sorted(self._given_up.union(link.rank for link in late if link.unacknowledged()))

    def wait(self, seconds: float) -> list[int]:
        """The neighbours from which there is something to `receive`."""
        if not self._links:
            time.sleep(seconds)
            return []
        return [key.data.rank for key, _ in self._selector.select(seconds)]

    def receive(self, neighbours: list[int]) -> Iterator[Message]:
        """What is meant for this rank, after passing on what is meant for others."""
        for link in self._links.values():
            link.send()
        for link in [self._links[rank] for rank in neighbours]:
            try:
                data = link.socket.recv(1 << 20)
            except BlockingIOError:
                continue
            except ConnectionError:
                data = b""
            except OSError:  # the network has given up; the process may be alive
                self._given_up.add(link.rank)
                self._drop(link)
                continue
            if not data:
                self._drop(link)
                yield Message(CLOSED, "", link.rank)
            *lines, link.received = (link.received + data).split(b"\n")
            for line in lines:
                message = Message(*json.loads(line))
                if (
                    self._send_back(message)
                    if message.replies_to
                    else self._spread(message, link.rank)
                ):
                    yield message

    def _spread(self, message: Message, sender: int) -> bool:
        """Whether it is new."""
        if (message.kind, message.name) in self._came_from:
            return False
        self._came_from[message.kind, message.name] = sender
        if len(self._came_from) > _REMEMBERED:
            del self._came_from[next(iter(self._came_from))]
        line = _encode(message)
        for link in self._links.values():
            if link.rank != sender:
                link.send(line)
        return True

    def _send_back(self, message: Message) -> bool:
        """Along the way that the broadcast came. Whether it has arrived."""
        sender = self._came_from.get((message.replies_to or "", message.name))
        if sender in self._links:
            self._links[sender].send(_encode(message))
        return sender == self.rank

    def _drop(self, link: _Link) -> None:
        self._selector.unregister(link.socket)
        self._links.pop(link.rank).socket.close()

    def hang_up(self) -> None:
        """Also wakes the thread in `wait`."""
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for link in self._links.values():
            link.socket.close()


def _encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"
