"""What this process is doing: its step, the operations it has issued, and what it waits for.

The training thread only writes here. The watchdog reads it, from a thread of its own.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple, TypeVar

import torch

from shardwise import _source_line as source_line
from shardwise._source_line import Lines

Result = TypeVar("Result")

_RECENT = 4096  # more collectives than a host can be ahead of its device


class Process:
    """What outlasts a world."""

    def __init__(self) -> None:
        self.steps = 0
        self.seconds_waited = 0.0
        self.waits: dict[int, Wait] = {}  # by thread
        self.training_thread = threading.main_thread()  # the user's that last issued an operation


process = Process()


def note_step() -> None:
    """An optimizer step has been completed."""
    process.steps += 1


def step() -> int:
    return process.steps


def seconds_waited() -> float:
    """How long training has been blocked on other ranks. Background saves do not count."""
    return process.seconds_waited


def inspect_training(read: Callable[[FrameType | None], Result]) -> Result:
    """What `read` makes of the training thread's innermost frame."""
    with source_line.frame_of(process.training_thread) as frame:
        return read(frame)


def current_line() -> str:
    return source_line.describe(inspect_training(source_line.lines_of))


def in_background() -> bool:
    return threading.current_thread().name.startswith("shardwise")


class Operation(NamedTuple):
    log: "CollectiveLog"
    position: int
    label: str
    step: int
    lines: Lines

    def where(self) -> str:
        # Backward on an accelerator runs on a thread with no user code; its caller is blocked.
        return source_line.describe(self.lines) if self.lines else current_line()


class CollectiveLog:
    """Counts the operations of one queue, which all of `ranks` issue in the same order."""

    def __init__(self, key: str, ranks: Sequence[int], fail: Callable[[Exception], None]) -> None:
        """`ranks` are global. `fail` makes present and future operations raise an error."""
        self.key, self.ranks, self.fail = key, tuple(ranks), fail
        self.issued = 0
        self.in_background = False
        self.excuse: Callable[[], None] = lambda: None  # see Note [A pause needs no partner]
        # On an accelerator: the latest operations with their digests, the last one that the
        # stream was told to wait for, and an event behind that wait.
        self.recent: deque[tuple[Operation, int]] = deque(maxlen=_RECENT)
        self.device_wait: Wait | None = None
        self.marker: torch.Event | None = None
        self._passed: Wait | None = None

    def issue(self, label: str) -> Operation:
        thread = threading.current_thread()
        self.in_background = thread is not process.training_thread and in_background()
        # Python calls threads that it did not start, such as autograd's, dummies.
        if not (self.in_background or thread.name.startswith("Dummy")):
            process.training_thread = thread
        self.issued += 1
        lines = source_line.lines_of(sys._getframe(1))
        return Operation(self, self.issued, label, process.steps, lines)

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
        process.waits[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        process.waits.pop(threading.get_ident(), None)
        if not self.in_background:
            process.seconds_waited += time.monotonic() - self.since
