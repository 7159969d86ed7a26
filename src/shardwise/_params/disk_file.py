"""A mapped file without a name, and control over which of its pages are in RAM.

Note [State as mappings]
A tensor on disk is a shared mapping of a file, so any code may read or write it at any time and
the kernel fetches what is missing. Code that walks over much of it says when it is done with a
stretch, which is then written and dropped. That bounds the memory, and cannot change a value.
"""

import ctypes
import errno
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from shardwise._errors import ShardwiseError

_POPULATE_WRITE = 23  # Linux 5.14's advice, which Python does not name
_WRITE_AND_WAIT = 7  # all flags of sync_file_range
# The kernel maps and drops whole runs of pages, so a stretch takes the rest of the last with it.
_LONGEST_RUN = 2 << 20

_files: "weakref.WeakValueDictionary[int, DiskFile]" = weakref.WeakValueDictionary()


@functools.cache
def _libc() -> ctypes.CDLL:
    """Python's own `madvise` keeps the interpreter lock while it waits for the disk."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return libc


class DiskFile:
    """No other process can open it, and it ends with this one, however that ends."""

    def __init__(self, folder: Path, nbytes: int) -> None:
        self.folder, self.nbytes = folder, nbytes
        space = os.statvfs(folder)
        if space.f_blocks and space.f_bavail * space.f_frsize < nbytes:
            # A failing reservation would first fill the disk, for other programs too.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with tempfile.TemporaryFile(dir=folder, prefix="shardwise-", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # a write to a hole could be a SIGBUS
            self.memory = mmap.mmap(file.fileno(), nbytes)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        _files[self.address] = self

    def fetch(self, start: int, stop: int) -> None:
        start -= start % mmap.PAGESIZE
        if _libc().madvise(self.address + start, stop - start, _POPULATE_WRITE):
            if ctypes.get_errno() in (errno.EFAULT, errno.EIO):
                raise self._failure("read")
            self.memory.madvise(mmap.MADV_WILLNEED, start, stop - start)

    def drop(self, start: int, stop: int) -> None:
        start -= start % _LONGEST_RUN
        length = stop + -stop % mmap.PAGESIZE - start
        _libc().madvise(self.address + start, length, mmap.MADV_DONTNEED)
        failed = _libc().sync_file_range(self._descriptor, start, length, _WRITE_AND_WAIT)
        if failed and ctypes.get_errno() != errno.ENOSYS:
            raise self._failure("write")
        os.posix_fadvise(self._descriptor, start, length, os.POSIX_FADV_DONTNEED)

    def _failure(self, verb: str) -> ShardwiseError:
        return ShardwiseError(
            f"Cannot {verb} the offloaded state in {self.folder}: "
            f"{os.strerror(ctypes.get_errno())}. Check the disk, and resume from a checkpoint."
        )


class Stretch(NamedTuple):
    file: DiskFile
    start: int
    stop: int


def file_of(tensor: Tensor) -> DiskFile | None:
    if _files and type(tensor) is Tensor and tensor.is_cpu and not tensor.is_sparse:
        address = tensor.data_ptr()
        for reference in _files.valuerefs():  # a copy, since a background save asks too
            if (file := reference()) and 0 <= address - file.address < file.nbytes:
                return file
    return None


def stretches(tensors: Iterable[Tensor]) -> list[Stretch]:
    """Where those of the tensors that are on disk lie, with neighbours joined."""
    found = []
    for tensor in tensors:
        if tensor.numel() and (file := file_of(tensor)):
            start = tensor.data_ptr() - file.address
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            found.append(Stretch(file, start, start + (last + 1) * tensor.itemsize))
    joined: list[Stretch] = []
    for each in sorted(found, key=lambda each: each.file.address + each.start):
        if joined and joined[-1].file is each.file and each.start < joined[-1].stop + mmap.PAGESIZE:
            joined[-1] = joined[-1]._replace(stop=max(each.stop, joined[-1].stop))
        else:
            joined.append(each)
    return joined


def page_out(*tensors: Tensor) -> None:
    """Take those of the tensors that are on disk out of RAM; see Note [State as mappings]."""
    for file, start, stop in stretches(tensors) if _files else ():
        file.drop(start, stop)
