"""Finds the line of the user's program that led to a call. Its text is read only to report it."""

import contextlib
import functools
import gc
import linecache
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from types import FrameType

import torch

# File and line, innermost first: perhaps one in a library, then one of the program itself.
Lines = tuple[tuple[str, int], ...]

_LONGEST_QUOTE = 60


class _Author(Enum):
    PLUMBING = auto()
    LIBRARY = auto()
    USER = auto()


@functools.lru_cache(maxsize=4096)
def _author(filename: str) -> _Author:
    path = Path(filename)
    if path.is_relative_to(Path(__file__).parent) or filename.startswith("<frozen"):
        return _Author.PLUMBING
    if path.is_relative_to(Path(torch.__file__).parent):
        return _Author.PLUMBING
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        return _Author.LIBRARY
    return _Author.PLUMBING if path.is_relative_to(sysconfig.get_path("stdlib")) else _Author.USER


def lines_of(frame: FrameType | None) -> Lines:
    return lines_among(_outside_plumbing(frame))


def _outside_plumbing(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    plumbing = _Author.PLUMBING
    while frame is not None:
        if _author(filename := frame.f_code.co_filename) is not plumbing:
            yield filename, frame.f_lineno
        frame = frame.f_back


def lines_among(stack: Iterable[tuple[str, int]]) -> Lines:
    """`stack` begins with the innermost call."""
    found: Lines = ()
    for line in stack:
        author = _author(line[0])
        if author is _Author.USER:
            return (*found, line)
        if author is _Author.LIBRARY and not found:
            found = (line,)
    return found


@contextlib.contextmanager
def frame_of(thread: threading.Thread) -> Iterator[FrameType | None]:
    """Where another thread is now. The block must be short, and wait for nothing.

    Python 3.11 may collect garbage while it makes a frame object. Freeing a tensor then lets that
    thread run on and leave the frame, which deadlocks or crashes the interpreter.
    """
    pause = sys.version_info < (3, 12) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        yield sys._current_frames().get(thread.ident or 0)
    finally:
        if pause:
            gc.enable()


def describe(lines: Lines) -> str:
    if not lines:
        return ""
    *inner, (filename, number) = lines
    quote = linecache.getline(filename, number).strip()
    if len(quote) > _LONGEST_QUOTE:
        quote = quote[: _LONGEST_QUOTE - 3] + "..."
    through = "".join(f" (through {Path(name).name}:{line})" for name, line in inner)
    return f"{filename}:{number}{through}  {quote}".rstrip()


def user_line() -> str:
    """The user's line that led to this call, described."""
    lines = lines_of(sys._getframe(1))
    if not lines or _author(lines[-1][0]) is not _Author.USER:
        # Backward on an accelerator runs on a thread with no user code; its caller is blocked.
        with frame_of(threading.main_thread()) as frame:
            lines = lines_of(frame) or lines
    return describe(lines)
