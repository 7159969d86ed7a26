"""Brings an error to a training thread that is not in a Shardwise call, by rising force.

First it is left time to make such a call. Then the error is printed and raised from a signal
handler, which ends sleeps and Python loops, and torch's process groups are aborted, which ends
collectives and waits for a device. If even that is not enough, the process exits.
"""

import contextlib
import os
import signal
import sys
import threading

from shardwise._comm.watchdog import activity, exits
from shardwise._log import logger
from shardwise._torch.collectives import abort_process_groups

GRACE_SECONDS = 2.0
ABORT_SECONDS = 3.0
LAST_ABORT_SECONDS = 10.0

# Ignored by default and all but unused, so it disturbs neither the program nor its children.
_SIGNAL = getattr(signal, "SIGURG", None)
_signalled: "Interruption | None" = None


def prepare() -> None:
    """Only the main thread can set a handler. One that the program has set stays."""
    if _SIGNAL and signal.getsignal(_SIGNAL) == signal.SIG_DFL:
        with contextlib.suppress(ValueError):
            signal.signal(_SIGNAL, _raise)


def _raise(*_: object) -> None:
    if _signalled and not _signalled.needless.is_set():
        _signalled.needless.set()
        raise _signalled.error


def abort_or_exit() -> None:
    """For a process that is ending with a failure."""
    if not abort_process_groups(LAST_ABORT_SECONDS):
        _exit_now("The process groups cannot be aborted")


def _exit_now(reason: str) -> None:
    logger.error("%s, so the process exits now.", reason)
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


class Interruption:
    def __init__(self, error: Exception, needless: threading.Event, has_device: bool) -> None:
        """`needless` is set once the training thread has the error or is ending anyway."""
        self.error, self.needless, self._has_device = error, needless, has_device
        self._thread = threading.Thread(target=self._run, name="shardwise-stop", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self.needless.set()
        self._thread.join(ABORT_SECONDS)

    def _run(self) -> None:
        global _signalled
        # In torch's collective it would only see a closed connection, once the others have exited.
        if self.needless.wait(0 if activity.current_collective() else GRACE_SECONDS):
            if self._has_device:  # or collectives that can never end would block the exit
                self._print()
                if not abort_process_groups(LAST_ABORT_SECONDS) and activity.is_destroying_groups():
                    exits.print_pending(activity.training_thread())
                    _exit_now("destroy_process_group() cannot be aborted")
            return
        self._print()
        main = threading.main_thread()
        if _SIGNAL and signal.getsignal(_SIGNAL) is _raise and activity.training_thread() is main:
            _signalled = self
            signal.pthread_kill(main.ident or 0, _SIGNAL)
        abort_process_groups(ABORT_SECONDS / 3)
        if not self.needless.wait(ABORT_SECONDS * 2 / 3):
            _exit_now("The training thread cannot be interrupted")

    def _print(self) -> None:
        logger.error("%s: %s", type(self.error).__name__, self.error)
