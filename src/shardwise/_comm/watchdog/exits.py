"""Notices that the program is over, and why, before the process is gone."""

import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType

from shardwise import _source_line as source_line

_LONGEST_MESSAGE = 1000

_watched_process: int | None = None
_earlier_error: BaseException | None = None


def watch(on_end: Callable[[BaseException | None], None]) -> None:
    """An exception is reported at once, however long threads and exit handlers then take."""
    global _watched_process, _earlier_error
    if _watched_process == os.getpid():
        return
    _watched_process, _earlier_error = os.getpid(), sys.exception()  # a fork inherits it
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier_hook(kind, error, trace)  # first, since a launcher may soon kill every rank
        if _is_fatal(error):
            on_end(error)

    sys.excepthook = hook
    if multiprocessing.parent_process():  # its children run neither that hook nor exit handlers
        multiprocessing.util.Finalize(None, lambda: on_end(fatal_error()), exitpriority=100)


def fatal_error() -> BaseException | None:
    """For exit handlers: the exception that ended the program, if one did."""
    error = sys.exception()
    if error is None:
        last: BaseException | None = getattr(sys, "last_value", None)
        return last if last is not None and _is_fatal(last) else None
    if isinstance(error, SystemExit):  # as torch.multiprocessing.spawn raises for any other
        error = error.__context__ if error.code else None
    return None if error is _earlier_error else error


def _is_fatal(error: BaseException) -> bool:
    """Programs also print what they have caught through the hook, and pytest sets `last_value`."""
    trace, interactive = error.__traceback__, hasattr(sys, "ps1") or sys.flags.inspect
    reached_the_top = trace is not None and trace.tb_frame.f_back is None
    return reached_the_top and error is not sys.exception() and not interactive


def print_pending(thread: threading.Thread) -> None:
    """The exception whose `finally` block the thread will never leave, if there is one."""
    pending: object = sys._current_exceptions().get(thread.ident or 0)
    error = pending[1] if isinstance(pending, tuple) else pending  # a tuple before Python 3.12
    if isinstance(error, BaseException):
        traceback.print_exception(error)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:_LONGEST_MESSAGE]


def origin(error: BaseException) -> str:
    frames, trace = [], error.__traceback__
    while trace is not None:
        frames.append((trace.tb_frame.f_code.co_filename, trace.tb_lineno))
        trace = trace.tb_next
    return source_line.describe(source_line.lines_among(reversed(frames)))
