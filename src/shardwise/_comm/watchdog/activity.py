"""What this process is doing: its step, the operations it has issued, and what it waits for.

The training thread only writes here. The watchdog reads it, from a thread of its own.
"""

import contextlib
import sys
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch.distributed import ProcessGroup

from shardwise import _source_line as source_line
from shardwise._source_line import Lines
from shardwise._torch.collectives import blocking_collective, is_destroying_world

_TRAIL = 4096  # more collectives than a host can be ahead of its device

ledgers: list["Ledger"] = []
waits: dict[int, "Wait"] = {}  # by thread

_steps = 0
_seconds_waited = 0.0
_training_thread = threading.main_thread()


def note_step() -> None:
    """An optimizer step has been completed."""
    global _steps
    _steps += 1


def step() -> int:
    return _steps


def seconds_waited() -> float:
    """How long training has been blocked on other ranks. Background saves do not count."""
    return _seconds_waited


def training_thread() -> threading.Thread:
    """The user's thread that last issued an operation."""
    return _training_thread


def current_lines() -> Lines:
    with source_line.frame_of(_training_thread) as frame:
        return source_line.lines_of(frame)


def current_collective() -> tuple[str, ProcessGroup] | None:
    """The user's own collective in which the training thread is blocked, and its group."""
    with source_line.frame_of(_training_thread) as frame:
        return blocking_collective(frame)


def is_destroying_groups() -> bool:
    with source_line.frame_of(_training_thread) as frame:
        return is_destroying_world(frame)


def forget_world() -> None:
    """Ranks name their ledgers by counting them, so each world starts from none."""
    ledgers.clear()


def in_background() -> bool:
    return threading.current_thread().name.startswith("shardwise")


class Marker(Protocol):
    """An event in a device's stream."""

    def record(self) -> None: ...

    def query(self) -> bool: ...


class Operation(NamedTuple):
    ledger: "Ledger"
    position: int
    label: str
    step: int
    lines: Lines

    def where(self) -> str:
        # Backward on an accelerator runs on a thread with no user code; its caller is blocked.
        return source_line.describe(self.lines or current_lines())


class Ledger:
    """Counts the operations of one queue, which all of `ranks` issue in the same order."""

    def __init__(self, ranks: Sequence[int], fail: Callable[[Exception], None]) -> None:
        """`ranks` are global. `fail` makes present and future operations raise an error."""
        self.ranks, self.fail = tuple(ranks), fail
        earlier = sum(ledger.ranks == self.ranks for ledger in ledgers)
        self.key = f"{zlib.crc32(repr(self.ranks).encode()):x}/{earlier}"
        self.issued = 0
        self.in_background = False
        # On an accelerator: the latest operations with their digests, the last one that the
        # stream was told to wait for, and an event behind that wait.
        self.trail: deque[tuple[Operation, int]] = deque(maxlen=_TRAIL)
        self.device_wait: Wait | None = None
        self.marker: Marker | None = None
        self._passed: Wait | None = None
        ledgers.append(self)

    def issue(self, label: str) -> Operation:
        global _training_thread
        thread = threading.current_thread()
        self.in_background = thread is not _training_thread and in_background()
        # Python calls threads that it did not start, such as autograd's, dummies.
        if not (self.in_background or thread.name.startswith("Dummy")):
            _training_thread = thread
        self.issued += 1
        return Operation(self, self.issued, label, _steps, source_line.lines_of(sys._getframe(1)))

    def device_is_behind(self, wait: "Wait") -> bool:
        """It stops asking once it has been told no, since a query can spoil a graph's capture."""
        if wait is not self._passed and self.marker is not None:
            with contextlib.suppress(RuntimeError):  # recorded into a graph, or the device failed
                if not self.marker.query():
                    return True
            self._passed = wait
        return False


class Wait:
    """A context in which a thread is blocked until all ranks have issued an operation."""

    def __init__(self, operation: Operation) -> None:
        self.operation, self.since = operation, time.monotonic()
        self.in_background = in_background()

    def __enter__(self) -> None:
        waits[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        global _seconds_waited
        waits.pop(threading.get_ident(), None)
        if not self.in_background:
            _seconds_waited += time.monotonic() - self.since
