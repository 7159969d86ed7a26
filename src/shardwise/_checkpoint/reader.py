"""Reads a checkpoint folder, ours or another library's, in one process."""

import functools
import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from shardwise._checkpoint.archives import SMALL_BYTES, find_elements, memory_of
from shardwise._checkpoint.chunks import Chunk, Key, chunks_of
from shardwise._checkpoint.folder import lost_manifest, survey
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.manifest import damaged
from shardwise._checkpoint.metadata import (
    METADATA,
    Entry,
    Extent,
    name_of,
    parse_metadata,
    read_index,
)
from shardwise._checkpoint.storage import PathLike, locate
from shardwise._checkpoint.values import decode
from shardwise._errors import CheckpointError
from shardwise._layout.boxes import Box
from shardwise._offload.disk import page_out
from shardwise._torch.checkpoint import without_compile_wrappers

_READ_AHEAD_BYTES = 8 << 20  # of all files together


class AlteredError(CheckpointError):
    """A file has its size, but not its checksum."""


class _Window(io.RawIOBase):
    """A byte range of a file, as a file."""

    def __init__(self, folder: Location, extent: Extent) -> None:
        self._file = (folder / extent.file).open_range(extent.offset, extent.length)
        self._start, self._length, self._at = self._file.tell(), extent.length, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, self._length)[whence] + offset)
        return self._at

    def readinto(self, buffer: Any) -> int:
        target, filled = memoryview(buffer).cast("B")[: max(0, self._length - self._at)], 0
        self._file.seek(self._start + self._at)
        while count := self._file.readinto(target[filled:]):  # one call stops at 2 GiB
            filled += count
        self._at += filled
        return filled

    def close(self) -> None:
        if hasattr(self, "_file"):  # or opening it has failed
            self._file.close()
        super().close()


class _SmallChunks:
    """Reads neighbours in a file together, since each read opens it or is a request to a store."""

    def __init__(self, folder: Location, files: dict[str, set[Extent]]) -> None:
        def read(run: Extent) -> bytes:
            return (folder / run.file).read(run.offset, run.length)

        # One tensor may have a chunk in every file, and its optimizer state elsewhere in each.
        kept = max(8, 2 * len(files))
        self._runs = functools.cache(lambda name: _runs_of(files[name], _READ_AHEAD_BYTES // kept))
        self._read, self._cached = read, functools.lru_cache(kept)(read)

    def read(self, extent: Extent) -> bytes:
        if (run := self._runs(extent.file)[extent]) == extent:
            return self._read(extent)
        start = extent.offset - run.offset
        return self._cached(run)[start : start + extent.length]


def _runs_of(extents: Collection[Extent], most_bytes: int) -> dict[Extent, Extent]:
    """For each small one, a range of adjacent small ones around it."""
    groups: list[list[Extent]] = []
    start = stop = -1
    for extent in sorted(each for each in extents if each.length <= SMALL_BYTES):
        if extent.offset != stop or stop + extent.length - start > most_bytes:
            groups.append([])
            start = extent.offset
        groups[-1].append(extent)
        stop = extent.offset + extent.length
    runs: dict[Extent, Extent] = {}
    for group in groups:
        runs |= dict.fromkeys(group, group[0]._replace(length=sum(each.length for each in group)))
    return runs


class Reader:
    def __init__(self, path: PathLike | Location) -> None:
        """Checks the metadata, and that every file is there and has its size."""
        self.path = locate(path, resolve=False)
        folder = survey(self.path)
        if not folder.listing and not self.path.is_folder():
            raise CheckpointError(
                f"There is no checkpoint folder at {self.path}. Pass the path that save() was "
                "given, on a file system that every rank shares."
            )
        save = folder.require_current()
        if not save and METADATA not in folder.listing:
            raise CheckpointError(
                f"{self.path} is not a checkpoint: it has no {METADATA}. For a folder of "
                "checkpoints, use shardwise.latest_checkpoint(folder)."
            )
        self.manifest, self.save_id = (save.manifest, save.id) if save else (None, "")
        index = save.index if save else read_index(self.path / METADATA)
        self.identity = zlib.crc32(index)
        self.entries, is_ours = parse_metadata(index, self.path / METADATA)
        if is_ours and self.manifest is None:
            raise lost_manifest(self.path)
        self.files: dict[str, set[Extent]] = {
            name: set() for name in (self.manifest.files if self.manifest else ())
        }
        self._children: dict[Key, dict[str | int, None]] = {}
        for key, entry in self.entries.items():
            self._add_to_parent(key)
            for _, extent in entry.chunks:
                self.files.setdefault(extent.file, set()).add(extent)
        self._small = _SmallChunks(self.path, self.files)
        self._heads: dict[tuple[object, ...], bytes] = {}  # what precedes the elements, by form
        self.sizes = {
            name: len(index) if name == METADATA else folder.size_of(name) for name in self.files
        }
        for name, extents in self.files.items():
            if self.manifest and name not in self.manifest.files:
                raise damaged(self.path / name, "is not in the manifest")
            if any(extent.offset + extent.length > self.sizes[name] for extent in extents):
                raise damaged(self.path / name, "is truncated")

    def _add_to_parent(self, key: Key) -> None:
        while key:
            parent = key[:-1]
            if (siblings := self._children.get(parent)) is not None:
                siblings[key[-1]] = None
                return
            self._children[parent], key = {key[-1]: None}, parent

    def _open(self, extent: Extent) -> Any:
        if extent.length > SMALL_BYTES:
            return _Window(self.path, extent)
        return io.BytesIO(self._small.read(extent))

    def verify(self, name: str, advance: Callable[[int], None] = lambda _: None) -> None:
        """Without a manifest, the checksums that `torch.save` puts into each chunk serve."""
        if self.manifest and name == METADATA:  # checked when it was read
            return advance(self.sizes[name])
        if self.manifest:
            checksum = 0
            for block in (self.path / name).blocks(self.sizes[name]):
                checksum = zlib.crc32(block, checksum)
                advance(len(block))
            intact = checksum == self.manifest.files[name]["crc32"]
        else:
            intact = all(self._is_intact(extent, advance) for extent in sorted(self.files[name]))
        if not intact:
            problem = damaged(self.path / name, "has been altered: its checksum does not match")
            raise AlteredError(str(problem))
        if not self.manifest:
            self._try_tensors_in(name)
        return None

    def _is_intact(self, extent: Extent, advance: Callable[[int], None]) -> bool:
        advance(extent.length)
        with self._open(extent) as window:  # failing to fetch it is no damage
            try:
                with zipfile.ZipFile(window) as archive:
                    # Torch can leave the checksums out.
                    summed = any(member.CRC for member in archive.infolist())
                    return not summed or archive.testzip() is None
            except Exception:
                return False

    def _decode(self, key: Key, extent: Extent, device: str = "cpu") -> Any:
        with self._open(extent) as window:
            try:
                return decode(window, device)
            except Exception as error:
                problem = f"holds {name_of(key)} in a form that is damaged or would run code"
                raise damaged(self.path / extent.file, problem) from error

    def _chunk(self, key: Key, box: Box, extent: Extent, device: str = "cpu") -> Tensor:
        chunk = self._decode(key, extent, device)
        if not isinstance(chunk, Tensor) or chunk.shape != box.sizes:
            problem = f"does not hold {name_of(key)} where {METADATA} says"
            raise damaged(self.path / extent.file, problem)
        return chunk

    def _try_tensors_in(self, name: str) -> None:
        """Decodes them without data, so that a bad one is found before the model is changed."""
        for key, entry in self.entries.items():
            for box, extent in entry.chunks if entry.dtype else ():
                if extent.file == name:
                    self._chunk(key, box, extent, "meta")

    def fill(self, key: Key, chunks: list[Chunk]) -> None:
        """No chunk may require a gradient."""
        entry = self.entries[key]
        for box, extent in entry.chunks if chunks else ():
            if chunks[0].box == box and self._read_in_place(entry, extent, chunks[0].values):
                page_out(chunks[0].values)
                continue
            wanted = [(own, overlap) for own in chunks if (overlap := own.box.overlap(box))]
            targets = [(own.values[each.within(own.box)], each) for own, each in wanted]
            if not targets:
                continue
            if targets[0][1] != box or not self._read_in_place(entry, extent, targets[0][0]):
                chunk = self._read_copy(key, box, extent)
                for target, overlap in targets:
                    target.copy_(chunk[overlap.within(box)])
            page_out(*(target for target, _ in targets))

    def _read_copy(self, key: Key, box: Box, extent: Extent) -> Tensor:
        if self.manifest:
            chunk = torch.empty(box.sizes, dtype=self.entries[key].dtype, device="cpu")
            if self._read_in_place(self.entries[key], extent, chunk):
                return chunk
        return self._chunk(key, box, extent)

    def _read_in_place(self, entry: Entry, extent: Extent, target: Tensor) -> bool:
        """A whole chunk. Only our own are known to hold just their elements, in order."""
        is_plain = type(target) is Tensor and not (target.is_conj() or target.is_neg())
        is_alike = is_plain and target.is_cpu and target.dtype == entry.dtype
        if not (self.manifest and is_alike and target.is_contiguous()):
            return False
        form = extent.file, extent.length, target.dtype, target.shape
        with self._open(extent) as window:
            if (head := self._heads.get(form)) is None or window.read(len(head)) != head:
                if (found := find_elements(window, target.nbytes)) is None:
                    return False
                window.seek(0)
                self._heads[form] = window.read(found[1])
            count: int = window.readinto(memory_of(target))
        torch.autograd.graph.increment_version(target)
        return count == target.nbytes

    def read(self, key: Key) -> Any:
        """A value, a whole tensor on the CPU, or nested dicts and lists of those under `key`."""
        if (entry := self.entries.get(key)) is None:
            below = self.children(key)
            is_list = bool(below) and set(below) == set(range(len(below)))
            values = {step: self.read((*key, step)) for step in below}
            return [values[index] for index in range(len(below))] if is_list else values
        if entry.dtype is None:
            return self._decode(key, entry.chunks[0][1])
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self.fill(key, chunks_of(tensor))
        return tensor

    def children(self, key: Key) -> list[Any]:
        return list(self._children.get(key, ()))

    def find(self, is_wanted: Callable[[Key], bool]) -> Key | None:
        """The outermost dict that is wanted. Other libraries nest and name theirs as they like."""
        level: list[Key] = [()]
        while level:
            if (found := next(filter(is_wanted, level), None)) is not None:
                return found
            level = [(*key, step) for key in level for step in self.children(key)]
        return None

    def model_key(self, names: Collection[str] = ()) -> Key:
        """The dict called "model", or else the one with the most of these names."""
        named = self.find(lambda key: key[-1:] == ("model",) and key not in self.entries)
        if named is not None:
            return named
        counts = Counter(
            key[:-1] for key in self.entries if without_compile_wrappers(str(key[-1])) in names
        )
        most = max(counts.values(), default=0)
        best = [key for key, count in counts.items() if count == most]
        if len(best) > 1:
            raise CheckpointError(
                f"{self.path} holds weights both under {name_of(best[0])!r} and under "
                f"{name_of(best[1])!r}. Save the ones to load under the key 'model'."
            )
        return best[0] if best else ()
