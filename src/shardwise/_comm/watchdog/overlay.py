"""Carries the watchdogs' messages from neighbour to neighbour. It has no centre to lose.

Nothing is sent while training goes well. Messages are lines of JSON.
"""

import contextlib
import json
import math
import selectors
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwise._comm.watchdog.status import Status, StatusSnapshot

ACKNOWLEDGE_SECONDS = 0.5
CLOSED = "closed"  # the kind of a message that stands for the end of its origin's process

_REMEMBERED = 1 << 16
ROUND_SECONDS = 2.0  # for the answers to come, and between questions

QUESTION, ANSWER = "question", "answer"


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
                is_reply = message.replies_to is not None
                if self._send_back(message) if is_reply else self._spread(message, link.rank):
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


class StatusPoll:
    """While the job stalls, one of the waiting ranks at a time asks all others for their status.

    Any rank can. It waits the longer the higher its number, and holds back while another one asks,
    so a round costs about N log N small messages however many ranks wait.
    """

    def __init__(
        self, overlay: Overlay, size: int, status: Callable[[dict[str, int]], Status]
    ) -> None:
        self._overlay, self._size, self._status = overlay, size, status
        self._rounds = 0
        self._answers: dict[int, Status] | None = None
        self._asked = self._other_asked = -math.inf
        self._wanted_since: float | None = None
        self._latest: StatusSnapshot | None = None

    @property
    def _name(self) -> str:
        return f"{self._overlay.rank}/{self._rounds}"

    def recent(self) -> StatusSnapshot | None:
        """The result of this rank's last round, unless it has stopped asking."""
        return self._latest if time.monotonic() - self._asked < 2 * ROUND_SECONDS else None

    def handle(self, message: Message) -> None:
        if message.kind == QUESTION:
            self._overlay.reply(message, ANSWER, self._status(message.body))
            if self._answers is None or message.origin < self._overlay.rank:
                self._answers, self._other_asked = None, time.monotonic()
        elif self._answers is not None and message.name == self._name:
            self._answers[message.origin] = Status.from_json(message.body)

    def advance(self, stalled: bool, ended: Collection[int]) -> StatusSnapshot | None:
        """Call it often. It returns the result of a round of this rank's when there is one."""
        now, rank = time.monotonic(), self._overlay.rank
        if not stalled:
            self._wanted_since = self._answers = self._latest = None
            return None
        if (answers := self._answers) is not None:
            if len(answers.keys() | ended) < self._size and now - self._asked < ROUND_SECONDS:
                return None
            answers[rank] = answers[rank]._replace(unreachable=self._overlay.unreachable())
            self._answers, self._latest = None, StatusSnapshot(self._size, answers)
            return self._latest
        self._wanted_since = self._wanted_since or now
        turn = max(self._wanted_since, self._other_asked + 1.5 * ROUND_SECONDS)
        turn += ROUND_SECONDS / 2 * rank / self._size
        if now >= max(turn, self._asked + ROUND_SECONDS):
            marks = self._latest.marks_to_compare() if self._latest else {}
            self._rounds += 1
            self._asked, self._answers = now, {rank: self._status(marks)}
            self._overlay.broadcast(QUESTION, self._name, marks)
        return None
