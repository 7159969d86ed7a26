"""A caching allocator for the tensors of CPU ranks, as accelerators have one.

Note [The host's allocator]
Torch asks glibc for aligned memory. Such a tensor does not fit the hole that another as large has
left, so the heap grows to twice the activations. Tensors above 32 MB bypass the heap, and fault
every page in again at every step. `allocator.cpp` therefore serves all tensors from 64 KiB on,
out of huge pages that it keeps. Activations, gathered weights and gradients then take turns in the
same memory. It holds at most a sixteenth more than the recent peak of use, and returns what the
latest steps did not touch. When it stops, it passes every request on to torch's own.
"""

import ctypes
import functools
import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._torch.native import compile_for_c10

SMALLEST_MODEL_BYTES = 8 << 20  # a smaller job would not win back the time to compile

_library: ctypes.CDLL | None = None  # once it has been torch's allocator


class Counts(NamedTuple):
    """In bytes of whole pages."""

    used: int
    resident: int
    faulted: int  # since the process began


@functools.cache
def build() -> ctypes.CDLL:
    library = compile_for_c10(Path(__file__).with_suffix(".cpp"))
    library.start_caching.argtypes = [ctypes.c_size_t]
    library.start_caching.restype = library.is_caching.restype = ctypes.c_bool
    return library


def install() -> Callable[[], object]:
    """Returns what stops it."""
    global _library
    if sys.platform != "linux":  # other systems have other heaps
        return lambda: None
    try:
        _library = _start()
    except ShardwiseError as problem:
        warn_once(
            "CPU tensors use torch's own allocator, with which a step takes more time and memory: "
            f"{problem}"
        )
        return lambda: None
    return _library.stop_caching


def _start() -> ctypes.CDLL:
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        raise ShardwiseError("the caching one reserves addresses, and `ulimit -v` limits them.")
    try:
        library = build()
    except ShardwiseError as error:
        raise ShardwiseError(
            f"the caching one needs a C++20 compiler, as c++ or named by CXX ({error})."
        ) from error
    if not library.start_caching(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ShardwiseError("the program has replaced it, or the system refused the addresses.")
    return library


def is_caching() -> bool:
    return _library is not None and _library.is_caching()


def end_step() -> None:
    if _library:
        _library.end_step()


def release() -> None:
    """Return every cached page to the system."""
    if _library:
        _library.release()


def counts() -> Counts:
    values = (ctypes.c_size_t * len(Counts._fields))()
    if _library:
        _library.count(values)
    return Counts(*values)
