"""Notices that the program is over and why, and ends it when the job has failed.

Note [Abort or destroy]
Destroying an NCCL communicator waits for its collectives, and so for ranks that may never issue
theirs. Aborting it waits for nobody, and spoils collectives that others still need. So a rank that
has failed aborts, as soon as its exception is printed: another library's exit handler may destroy
the groups before ours runs. Any other rank destroys, while its watchdog is still there to abort if
that turns out to be in vain. Exit handlers cannot see the status given to `sys.exit`, and a
`finally` block that destroys the groups runs before the exception is seen; both go that way.
Torch's NCCL group holds a lock while it finalizes, which its abort needs too. If the destroy is
stuck there, all that the watchdog can do is to end the process.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize
from types import TracebackType

from shardwise import _source_line as source_line
from shardwise._comm.watchdog import activity
from shardwise._log import logger
from shardwise._torch import collectives

_LONGEST_MESSAGE = 1000
GRACE_SECONDS = 2.0
ABORT_SECONDS = 3.0
LAST_ABORT_SECONDS = 10.0

# Ignored by default and all but unused, so it disturbs neither the program nor its children.
_SIGNAL = getattr(signal, "SIGURG", 0)


def install_hooks(
    on_end: Callable[[BaseException | None], None], inherited: BaseException | None
) -> Callable[[], None]:
    """Reports an exception at once, however long threads and exit handlers then take.

    Returns what removes the hooks. For `inherited`, see `fatal_error`.
    """
    earlier_hook, finalizer, listeners = sys.excepthook, None, [on_end]

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier_hook(kind, error, trace)  # first, since a launcher may soon kill every rank
        if listeners and _is_fatal(error):
            listeners[0](error)

    def remove() -> None:
        listeners.clear()  # a later hook may go on calling ours, which would keep the old sockets
        if sys.excepthook is hook:
            sys.excepthook = earlier_hook
        if finalizer:
            finalizer.cancel()

    sys.excepthook = hook
    if multiprocessing.parent_process():  # its children run neither that hook nor exit handlers
        finalizer = Finalize(None, lambda: on_end(fatal_error(inherited)), exitpriority=100)
    return remove


def fatal_error(inherited: BaseException | None = None) -> BaseException | None:
    """For exit handlers: the exception that ended the program, if one did.

    `inherited` is one that was being handled when the world began. A fork keeps its parent's.
    """
    error = sys.exception()
    if error is None:
        last: BaseException | None = getattr(sys, "last_value", None)
        return last if last is not None and _is_fatal(last) else None
    if isinstance(error, SystemExit):  # as torch.multiprocessing.spawn raises for any other
        error = error.__context__ if error.code else None
    return None if error is inherited else error


def _is_fatal(error: BaseException) -> bool:
    """Programs also print what they have caught through the hook, and pytest sets `last_value`."""
    trace, interactive = error.__traceback__, hasattr(sys, "ps1") or sys.flags.inspect
    reached_the_top = trace is not None and trace.tb_frame.f_back is None
    return reached_the_top and error is not sys.exception() and not interactive


def _print_pending(thread: threading.Thread) -> None:
    """The exception whose `finally` block the thread will never leave, if there is one."""
    pending: object = sys._current_exceptions().get(thread.ident or 0)
    error = pending[1] if isinstance(pending, tuple) else pending  # a tuple before Python 3.12
    if isinstance(error, BaseException):
        traceback.print_exception(error)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:_LONGEST_MESSAGE]


def origin(error: BaseException) -> str:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return source_line.describe(source_line.lines_among(reversed(frames)))


def abort_or_exit() -> None:
    """For a process that is ending with a failure."""
    if not collectives.abort_process_groups(LAST_ABORT_SECONDS):
        _exit_now("The process groups cannot be aborted")


def _exit_now(reason: str) -> None:
    logger.error("%s, so the process exits now.", reason)
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


class Interruption:
    """Brings an error to a training thread that is not in a Shardwise call, by rising force.

    First it is left time to make such a call. Then the error is printed and raised from a signal
    handler, which ends sleeps and Python loops, and torch's process groups are aborted, which ends
    collectives and waits for a device. If even that is not enough, the process exits.
    """

    def __init__(self, has_device: bool) -> None:
        self.needless = threading.Event()  # the training thread has the error, or is ending anyway
        self._has_device = has_device
        self._thread: threading.Thread | None = None
        self._to_raise: Exception | None = None

    def install_handler(self) -> Callable[[], None]:
        """Returns what removes it. A handler that the program has set stays."""
        earlier = signal.getsignal(_SIGNAL)
        if earlier == signal.SIG_DFL or isinstance(earlier, Interruption):
            _set_handler(self)
        return lambda: _set_handler(signal.SIG_DFL) if self._is_handler() else None

    def _is_handler(self) -> bool:
        return signal.getsignal(_SIGNAL) is self

    def __call__(self, *_: object) -> None:
        if self._to_raise and not self.needless.is_set():
            self.needless.set()
            raise self._to_raise

    def start(self, error: Exception) -> None:
        self._thread = threading.Thread(None, self._run, "shardwise-stop", [error], daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self.needless.set()
        if self._thread:
            self._thread.join(ABORT_SECONDS)

    def _run(self, error: Exception) -> None:
        # In torch's collective it would only see a closed connection, once the others have exited.
        in_torch = activity.inspect_training(collectives.blocking_collective)
        if self.needless.wait(0 if in_torch else GRACE_SECONDS):
            if self._has_device:  # or collectives that can never end would block the exit
                log_error(error)
                aborted = collectives.abort_process_groups(LAST_ABORT_SECONDS)
                if not aborted and activity.inspect_training(collectives.is_destroying_world):
                    _print_pending(activity.process.training_thread)
                    _exit_now("destroy_process_group() cannot be aborted")
            return
        log_error(error)
        main = threading.main_thread()
        if self._is_handler() and activity.process.training_thread is main:
            self._to_raise = error
            signal.pthread_kill(main.ident or 0, _SIGNAL)
        collectives.abort_process_groups(ABORT_SECONDS / 3)
        if not self.needless.wait(ABORT_SECONDS * 2 / 3):
            _exit_now("The training thread cannot be interrupted")


def _set_handler(handler: "Interruption | signal.Handlers") -> None:
    with contextlib.suppress(ValueError):  # only the main thread can
        signal.signal(_SIGNAL, handler)


def log_error(error: Exception) -> None:
    logger.error("%s: %s", type(error).__name__, error)
