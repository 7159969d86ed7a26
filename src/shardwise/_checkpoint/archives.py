"""A chunk in a file is the zip archive that `torch.save` makes of one tensor.

Making or parsing an archive takes as long as copying a megabyte. But those of equal shape and dtype
differ only in their elements and the checksum of these, so it is done once for each such form.
"""

import ctypes
import functools
import io
import struct
import sys
import zipfile
import zlib
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from shardwise._memory.elements import with_own_storage

SMALL_BYTES = 256 << 10
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and the padding that follow it
_DESCRIPTOR, _DIRECTORY_ENTRY = b"PK\7\10", b"PK\1\2"
_CHECKSUM_IN_DIRECTORY, _NAME_IN_DIRECTORY = 16, 46


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous CPU tensor, for as long as the caller keeps that."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return memoryview(memory).cast("B")


def dense_on_host(tensor: Tensor) -> Tensor:
    """With the elements in its memory as they read, and in order."""
    return tensor.cpu().resolve_conj().resolve_neg().contiguous()


def find_elements(file: IO[bytes], nbytes: int) -> tuple[zipfile.ZipInfo, int] | None:
    """Their record and their offset, if the archive has that many in this host's byte order."""
    with zipfile.ZipFile(file) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        record, byte_order = members["data/0"], archive.read(members["byteorder"]).decode()
    if (record.file_size, byte_order) != (nbytes, sys.byteorder):
        return None
    file.seek(record.header_offset)
    skipped: int = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return record, record.header_offset + _LOCAL_HEADER.size + skipped


class _Frame(NamedTuple):
    """An archive without its elements, and without the two copies of their checksum."""

    head: bytes
    middle: bytes
    tail: bytes


@functools.lru_cache(1024)
def _frame(shape: torch.Size, dtype: torch.dtype) -> _Frame | None:
    """None if torch lays its archives out in another way."""
    blank = torch.empty(shape, dtype=dtype, device="cpu")
    torch.save(blank, stream := io.BytesIO())
    if (found := find_elements(stream, blank.nbytes)) is None:
        return None
    (record, start), saved = found, stream.getvalue()
    rest, checksum = saved[start + blank.nbytes :], struct.pack("<I", record.CRC)
    entry = rest.rfind(record.filename.encode()) - _NAME_IN_DIRECTORY
    if not (rest.startswith(_DESCRIPTOR + checksum) and rest.startswith(_DIRECTORY_ENTRY, entry)):
        return None
    second = entry + _CHECKSUM_IN_DIRECTORY
    return _Frame(saved[:start], rest[len(_DESCRIPTOR + checksum) : second], rest[second + 4 :])


def write_archive(values: Tensor, file: Any) -> None:
    data = dense_on_host(values)
    is_small = data.nbytes <= SMALL_BYTES and type(data) is Tensor
    if is_small and (frame := _frame(data.shape, data.dtype)):
        elements = memory_of(data)
        checksum = struct.pack("<I", zlib.crc32(elements))
        parts = frame.head, elements, _DESCRIPTOR, checksum, frame.middle, checksum, frame.tail
        file.write(b"".join(parts))
    else:  # saving a view would write all of the storage behind it
        strides = torch.empty(data.shape, device="meta").stride()
        torch.save(with_own_storage(data, 0, data.shape, strides), file)
