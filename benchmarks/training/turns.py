"""Lets several jobs stay alive and work one at a time, so that their steps can be paired."""

import contextlib
import select
import socket
from collections.abc import Callable
from pathlib import Path

_NAME = "turns"


class Turns:
    """The benchmark's end. A rank sends a byte when it is idle, and gets one to go on."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / _NAME))
        self._listener.listen(ranks)
        self._ranks, self._connections = ranks, []
        self._idle: set[socket.socket] = set()

    def all_idle(self, timeout: float) -> bool:
        busy = [each for each in self._connections if each not in self._idle]
        for ready in select.select([self._listener, *busy], [], [], timeout)[0]:
            if ready is self._listener:
                self._connections.append(ready.accept()[0])
            elif ready.recv(1):
                self._idle.add(ready)
            else:  # the rank has died, and its launcher will say why
                self._connections.remove(ready)
                ready.close()
        return len(self._idle) == self._ranks

    def give(self) -> None:
        self._idle.clear()
        for connection in self._connections:
            with contextlib.suppress(ConnectionError):
                connection.sendall(b".")

    def close(self) -> None:
        for each in self._listener, *self._connections:
            each.close()


def waiter(folder: Path) -> Callable[[], None]:
    """A rank's end. It does not wait if the job runs alone."""
    if not (folder / _NAME).exists():
        return lambda: None
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(folder / _NAME))

    def wait() -> None:
        connection.sendall(b".")
        if not connection.recv(1):
            raise SystemExit("The benchmark has ended.")

    return wait
