"""Keeps a DataLoader's workers alive through a signal that their rank answers by stopping.

torchrun and SLURM signal a rank's children too, and a worker's death raises in its rank wherever
that is, even in the middle of a save. Workers usually start before the first `should_stop()`, so
every one reads a shared flag when the signal comes. Without the flag it exits, as it always did.
"""

import functools
import multiprocessing.util
import os
import signal
import socket
import threading
from collections.abc import Callable
from multiprocessing.sharedctypes import RawValue
from typing import Any

from shardwise._torch.loader import after_worker_sets_signals

STOP_SIGNALS = [signal.Signals[name] for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def install() -> Callable[[], None]:
    """Workers that start from now on can be sheltered. Returns what removes the hook."""
    return after_worker_sets_signals(functools.partial(_start_in_worker, _flag(os.getpid())))


def shelter(sheltered: bool = True) -> None:
    _flag(os.getpid()).value = sheltered


@functools.cache
def _flag(_process: int) -> Any:
    flag = RawValue("b", False)
    # At exit `multiprocessing` terminates the workers that are left, and waits for them.
    multiprocessing.util.Finalize(None, setattr, (flag, "value", False), exitpriority=0)
    return flag


def _start_in_worker(sheltered: Any) -> None:
    """A thread decides, since a handler would not run while the worker is stuck in native code."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)

    def decide(number: int, _frame: object = None) -> None:
        if signal.getsignal(number) is decide and not sheltered.value:
            os._exit(0)  # as torch does, or a rank that has terminated its worker would raise

    def watch() -> None:
        while number := reader.recv(1):
            decide(number[0])

    for number in STOP_SIGNALS:
        if number == signal.SIGTERM or signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, decide)
    threading.Thread(target=watch, name="shardwise-signals", daemon=True).start()
