"""Each rank writes one file, and the group's first commits all; see Note [The manifest commits]."""

import contextlib
import dataclasses
import secrets
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import torch

from shardwise._checkpoint import runs
from shardwise._checkpoint.commit import Claim
from shardwise._checkpoint.folder import facts_of, own_file
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.manifest import Manifest, excess, parse_manifest
from shardwise._checkpoint.markers import Marker
from shardwise._checkpoint.metadata import METADATA, Entry, Extent, encode_metadata, parse_metadata
from shardwise._checkpoint.parts import Item, Key
from shardwise._checkpoint.recipe import Recipe
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.storage import locate
from shardwise._comm.agreement import gather_values
from shardwise._comm.group import Group
from shardwise._errors import CheckpointError
from shardwise._layout.boxes import Box
from shardwise._log import warn
from shardwise._memory.elements import with_own_storage
from shardwise._offload.disk import page_out

# Bounds what a reader holds at once, and what it reads in vain on another layout.
_CHUNK_BYTES = 8 << 20
_VISIBLE_WITHIN_SECONDS: float = 10  # a mount may lag
_MISS_CACHED_SECONDS = 65  # NFS's longest, by default


class _ChecksummedFile:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._file = file
        self.name, self.size, self.checksum = name, 0, 0

    def write(self, data: Any) -> int:
        count = self._file.write(data)
        self.size += count
        self.checksum = zlib.crc32(data, self.checksum)
        return count

    def flush(self) -> None:
        """Torch flushes after each tensor; once at the end is enough."""


class Writer:
    """Every rank calls `write`. A failure on one is raised on all, and the save is undone."""

    def __init__(self, group: Group, path: Location, was_empty: bool = False) -> None:
        """`was_empty`: when `save` was called. What users have added since is no obstacle."""
        self._group, self._path, self._was_empty = group, path, was_empty
        self._id = secrets.token_hex(8)
        self._claim = Claim(path, self._id)  # only the group's first rank uses it

    def _begin(self) -> Marker:
        own = None
        with self._stage("make the folder"):
            if self._group.rank == 0:
                earliest_ns = runs.after_siblings(self._path, time.time_ns())
                own = self._claim.begin(earliest_ns, self._was_empty).name
        marker = Marker.parse(self._group.all_gather_object("save", own)[0])
        assert marker
        runs.note_time(marker.stamp.time_ns)
        with self._stage("find the folder"):
            if self._group.rank:
                self._path = locate(str(self._path))
                self._await(marker.name)
        return marker

    def _await(self, marker_name: str) -> None:
        """Wait to see the marker. Its name is new, so no host has cached it as missing."""
        start, patience, made = time.monotonic(), _VISIBLE_WITHIN_SECONDS, False
        while (self._path / marker_name).size() is None:
            try:  # the folder's name may be cached as missing, but making it asks the server
                made |= self._path.make_folder()
            except FileExistsError:
                patience = _MISS_CACHED_SECONDS
            if time.monotonic() - start > patience:
                if made:
                    self._path.remove_if_empty()
                raise CheckpointError(
                    f"The ranks do not share the folder {self._path}: this rank cannot see what "
                    "rank 0 wrote there. Pass the same path on every rank, on a file system that "
                    "all hosts mount."
                )
            time.sleep(0.1)

    def write(
        self, items: Iterable[Item], values: dict[Key, bytes], manifest: Manifest, keep: int | None
    ) -> None:
        marker = self._begin()
        manifest = dataclasses.replace(manifest, created_ns=marker.stamp.time_ns)
        name = own_file(marker.save_id, f"-{self._group.rank}.distcp")
        with self._stage("write"), (self._path / name).creating() as stream:
            file = _ChecksummedFile(name, stream)
            entries = _write_entries(file, items, values)
        report = entries, name, {"bytes": file.size, "crc32": file.checksum}
        reports = gather_values(self._group, "report what was saved", report, 0)
        with self._stage("commit"):
            if self._group.rank == 0:
                self._commit(reports, manifest)
                try:
                    if keep:
                        runs.prune(self._path, manifest, keep)
                except OSError as error:
                    warn(f"{self._path} is saved, but older ones could not be removed: {error}")

    def _commit(self, reports: list[Any], manifest: Manifest) -> None:
        merged: dict[Key, Entry] = {}
        for entries, _, _ in reports:
            for key, entry in entries.items():
                merged.setdefault(key, Entry(entry.shape, entry.dtype)).chunks += entry.chunks
        index = encode_metadata(merged, self._id)
        files = {name: facts for _, name, facts in reports} | {METADATA: facts_of(index)}
        manifest = dataclasses.replace(manifest, files=files)
        if excess(text := manifest.encode()):
            reason = "its names and configuration were too large for the checkpoint's manifest"
            warn(f"{self._path} will load, but `shardwise export` will refuse it: {reason}.")
            text = dataclasses.replace(manifest, export=vars(Recipe({}, obstacle=reason))).encode()
        # Refuse now what would not load.
        parse_manifest(text, f"The manifest for {self._path}")
        if parse_metadata(index, self._path / METADATA)[0].keys() != merged.keys():
            raise CheckpointError("Two entries have the same dotted name. Rename one of them.")
        self._claim.commit(index, text)

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        remedy = "Check the path, and that its storage can be reached and written to."
        try:
            with stage(self._group, f"save: {name}", f"save {self._path}", remedy):
                yield
        except CheckpointError:
            if self._group.rank == 0:
                self._claim.undo()
            self._group.all_gather_object("save: undo")
            raise


def _write_entries(file: Any, items: Iterable[Item], values: dict[Key, bytes]) -> dict[Key, Entry]:
    entries = {}
    for item in items:
        entry = Entry(item.shape, item.dtype)
        for chunk in (each for large in item.parts for each in large.at_most(_CHUNK_BYTES)):
            data, start = chunk.values.cpu().resolve_conj().resolve_neg().contiguous(), file.size
            # Saving a view would write all of the storage behind it.
            strides = torch.empty(data.shape, device="meta").stride()
            torch.save(with_own_storage(data, 0, data.shape, strides), file)
            entry.chunks.append((chunk.box, Extent(file.name, start, file.size - start)))
            page_out(chunk.values)
        entries.update(dict.fromkeys(item.keys, entry))
    for key, encoded in values.items():
        entries[key] = Entry(chunks=[(Box((), ()), Extent(file.name, file.size, len(encoded)))])
        file.write(encoded)
    return entries
