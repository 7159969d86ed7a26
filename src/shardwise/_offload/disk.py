"""Offload to disk: master weights and optimizer state in memory-mapped files without a name.

Note [State as mappings]
A tensor on disk is a shared mapping of a file, so any code may read or write it at any time and
the kernel fetches what is missing. Code that walks over much of it says when it is done with a
range, which is then written and dropped from RAM. That bounds memory, and cannot change a value.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.agreement import failing_together
from shardwise._comm.group import Group
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._log import warn_once
from shardwise._memory.buffers import allocate
from shardwise._offload.store import HOST, Store

_POPULATE_WRITE = 23  # Linux 5.14's advice, which Python does not name
_WRITE_AND_WAIT = 7  # all flags of sync_file_range
# The kernel maps and drops whole runs of pages, so `drop` rounds its start down to one.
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


class Extent(NamedTuple):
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


def extents(tensors: Iterable[Tensor]) -> list[Extent]:
    """The file ranges of those tensors that are on disk, with neighbours merged."""
    found = []
    for tensor in tensors:
        if tensor.numel() and (file := file_of(tensor)):
            start = tensor.data_ptr() - file.address
            last = sum((tensor.size(dim) - 1) * step for dim, step in enumerate(tensor.stride()))
            found.append(Extent(file, start, start + (last + 1) * tensor.itemsize))
    merged: list[Extent] = []
    for each in sorted(found, key=lambda each: each.file.address + each.start):
        if merged and merged[-1].file is each.file and each.start < merged[-1].stop + mmap.PAGESIZE:
            merged[-1] = merged[-1]._replace(stop=max(each.stop, merged[-1].stop))
        else:
            merged.append(each)
    return merged


def page_out(*tensors: Tensor) -> None:
    """Take those of the tensors that are on disk out of RAM; see Note [State as mappings]."""
    for file, start, stop in extents(tensors) if _files else ():
        file.drop(start, stop)


_stores: "weakref.WeakSet[DiskStore]" = weakref.WeakSet()


class _IOThread:
    """A thread that works on one list of extents at a time."""

    def __init__(self, name: str, action: Callable[[DiskFile, int, int], None]) -> None:
        self._thread, self._action = ThreadPoolExecutor(1, f"shardwise-{name}"), action
        self._running: Future[None] | None = None

    def start(self, work: list[Extent]) -> None:
        self.wait()
        if work:
            self._running = self._thread.submit(self._run, work)

    def _run(self, work: list[Extent]) -> None:
        for each in work:
            self._action(*each)

    def wait(self) -> None:
        running, self._running = self._running, None
        if running:
            running.result()


class DiskStore(Store):
    window_elements = 1 << 21

    def __init__(self, device: torch.device, folder: str | os.PathLike[str], peers: Group) -> None:
        """`peers` are the ranks that raise when this one's disk is full."""
        super().__init__(device)
        self._folder, self._peers = _usable_folder(folder), peers
        self._files: list[DiskFile] = []
        self._used = 0  # of the last file
        self._freed: defaultdict[int, list[Extent]] = defaultdict(list)  # by size
        self._shortage: ShardwiseError | None = None
        self._reads, self._writes = (
            _IOThread("read", DiskFile.fetch),
            _IOThread("write", DiskFile.drop),
        )
        _stores.add(self)

    def reserve(self, nbytes: int) -> None:
        nbytes = _in_pages(max(1, nbytes))
        try:
            self._files.append(DiskFile(self._folder, nbytes))
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = "Free some space, or pass" if is_full else "Pass"
            raise ShardwiseError(
                f"Cannot reserve {nbytes:,} bytes for this rank's offloaded state in "
                f"{self._folder}: {error.strerror}. {remedy} a writable "
                "offload_dir on a larger disk."
            ) from error
        self._used = 0
        self.disk_bytes += nbytes

    def new(self, numel: int, dtype: torch.dtype) -> Tensor:
        """On a full disk it uses RAM, so that collectives can finish; `flush` then raises."""
        try:
            return self._on_disk(numel, dtype)
        except ShardwiseError as error:
            self._shortage = ShardwiseError(
                f"{error} The step or load has finished and nothing is lost: what did not fit is "
                "in RAM, and can be saved."
            )
            return allocate(numel, dtype, HOST)

    def snapshot(self, tensor: Tensor) -> Tensor:
        return self._filled(self._on_disk(tensor.numel(), tensor.dtype), tensor)

    def _on_disk(self, numel: int, dtype: torch.dtype) -> Tensor:
        if not numel:
            return allocate(0, dtype, HOST)
        size = _in_pages(numel * dtype.itemsize)
        freed = self._freed[size]
        place = freed.pop() if freed else self._unused(size)
        lease = memoryview(place.file.memory)[place.start : place.start + numel * dtype.itemsize]
        weakref.finalize(lease, freed.append, place).atexit = False
        with torch.inference_mode(False):
            return torch.frombuffer(lease, dtype=dtype)

    def _unused(self, size: int) -> Extent:
        if not self._files or self._used + size > self._files[-1].nbytes:
            try:
                self.reserve(max(size, self.disk_bytes // 8))  # so that the files stay few
            except ShardwiseError:
                self.reserve(size)
        self._used += size
        return Extent(self._files[-1], self._used - size, self._used)

    def holds(self, tensor: Tensor) -> bool:
        return file_of(tensor) in self._files

    def prefetch(self, tensors: Iterable[Tensor]) -> None:
        self._reads.start(extents(tensors))

    def write_behind(self, tensors: Iterable[Tensor]) -> None:
        self._writes.start(extents(tensors))

    def evict(self, tensor: Tensor) -> None:
        page_out(tensor)

    def flush(self) -> None:
        shortage, self._shortage = self._shortage, None
        with failing_together(self._peers, "offload"):
            self._reads.wait()
            self._writes.wait()
            for file in self._files:  # also what the user's own code has touched
                file.drop(0, file.nbytes)
            if shortage:
                raise shortage


def disk_store_of(tensor: Tensor) -> DiskStore | None:
    return next((store for store in _stores if store.holds(tensor)), None)


def _in_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


def _usable_folder(given: str | os.PathLike[str]) -> Path:
    if sys.platform != "linux":
        raise ArgumentError('offload="disk" needs Linux. Use offload="cpu", or no offload.')
    try:
        folder = Path(given).expanduser().resolve()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError, ValueError) as error:  # RuntimeError: `~name`, a loop of links
        reason = "it is a file" if isinstance(error, FileExistsError) else error
        raise ArgumentError(
            f"offload_dir={os.fspath(given)!r} is no folder and cannot be made one: {reason}. "
            "Pass a writable folder on a local disk."
        ) from error
    if _is_in_memory(folder):
        warn_once(
            f"offload_dir {folder} is on a file system in RAM (tmpfs), so offloading to it saves "
            "no memory. Pass a folder on a disk."
        )
    return folder


def _is_in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].startswith(("tmpfs", "ramfs", "devtmpfs"))
    return False
