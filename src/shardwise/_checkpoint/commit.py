"""Writes a checkpoint: each rank one file, which the group's first rank then commits together.

Note [The manifest commits]
Every file of a save has that save's id in its name and is written once, from front to back. The
manifest comes last, and of the saves in a folder that are complete, the one with the greatest time
counts. So there is no rename and no lock, and a kill leaves the old save or the new one.

Torch's tools need the index under the fixed name `.metadata`. A save first writes it under its own
id, as a backup, and copies it to `.metadata` after the commit. The backup goes only if no marker
shows another job at work, who might still overwrite `.metadata`. One that comes later sees this
save, and replaces `.metadata` only with the index of a greater one that is complete.

A marker stands beside a save for as long as it is written or removed. Incomplete files without one
are damage, which is set aside and never deleted. A save takes a time after all that it sees, so of
jobs that overlap, the last to begin wins. Files are deleted only for a greater, complete save.
"""

import contextlib
import dataclasses
import secrets
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from shardwise._checkpoint import runs
from shardwise._checkpoint.archives import write_archive
from shardwise._checkpoint.chunks import Item, Key
from shardwise._checkpoint.folder import (
    MANIFEST,
    SET_ASIDE,
    WRITING,
    Folder,
    Marker,
    Save,
    Stamp,
    facts_of,
    own_file,
    removing,
    survey,
)
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.manifest import Manifest, excess, parse_manifest
from shardwise._checkpoint.metadata import (
    METADATA,
    Entry,
    Extent,
    encode_metadata,
    parse_metadata,
    read_index,
)
from shardwise._checkpoint.recipe import Recipe
from shardwise._checkpoint.runs import found_altered as found_altered
from shardwise._checkpoint.stages import stage, without_collections
from shardwise._checkpoint.storage import locate
from shardwise._comm.agreement import gather_values
from shardwise._comm.group import Group
from shardwise._errors import CheckpointError
from shardwise._layout.boxes import Box
from shardwise._log import warn
from shardwise._offload.disk import page_out

# Bounds what a reader holds at once, and what it reads in vain on another layout.
_CHUNK_BYTES = 8 << 20
_VISIBLE_WITHIN_SECONDS: float = 10  # a mount may lag
_MISS_CACHED_SECONDS = 65  # NFS's longest, by default
_ATTEMPTS = 5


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
        with without_collections():
            report = _as_tuples(entries), name, {"bytes": file.size, "crc32": file.checksum}
            reports = gather_values(self._group, "report what was saved", report, 0)
        with self._stage("commit"):
            if self._group.rank == 0:
                self._commit(reports, manifest)
                try:
                    if keep:
                        runs.prune(self._path, manifest, keep)
                except OSError as error:
                    warn(f"{self._path} is saved, but older ones could not be removed: {error}")

    @without_collections()
    def _commit(self, reports: list[Any], manifest: Manifest) -> None:
        merged: dict[Key, Entry] = {}
        for entries, name, _ in reports:
            for key, shape, dtype, chunks in entries:
                entry = merged.get(key) or merged.setdefault(key, Entry(shape, dtype))
                entry.chunks += [(Box(*box), Extent(name, *span)) for box, span in chunks]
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
            start = file.size
            write_archive(chunk.values, file)
            entry.chunks.append((chunk.box, Extent(file.name, start, file.size - start)))
            page_out(chunk.values)
        entries.update(dict.fromkeys(item.keys, entry))
    for key, encoded in values.items():
        entries[key] = Entry(chunks=[(Box((), ()), Extent(file.name, file.size, len(encoded)))])
        file.write(encoded)
    return entries


def _as_tuples(entries: dict[Key, Entry]) -> list[tuple[Any, ...]]:
    """Pickle calls Python for each object of a class."""
    return [
        (key, entry.shape, entry.dtype, [(box[:], extent[1:]) for box, extent in entry.chunks])
        for key, entry in entries.items()
    ]


class Claim:
    """One save's hold on a folder, from before its first file until after its last."""

    def __init__(self, path: Location, save_id: str) -> None:
        self._path, self._id = path, save_id
        self._made_folder = self._found_index_alone = False
        self.marker: Marker | None = None

    def begin(self, earliest_ns: int, was_empty: bool) -> Marker:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(FileNotFoundError):  # another job has removed the empty folder
                return self._mark(earliest_ns, was_empty)
        return self._mark(earliest_ns, was_empty)

    def _mark(self, earliest_ns: int, was_empty: bool) -> Marker:
        try:
            self._made_folder = self._path.make_folder()
        except FileExistsError as error:
            raise _is_a_file(error.filename or self._path) from None
        folder = Folder(self._path)
        if not folder.listing and self._path.size() is not None:
            raise _is_a_file(self._path)
        if not was_empty:
            _require_replaceable(folder)
        self._found_index_alone = METADATA in folder.listing and not folder.saves
        time_ns = max([earliest_ns, *(save.order[0] + 1 for save in folder.saves.values())])
        self.marker = Marker(self._id, Stamp.here(time_ns), WRITING)
        (self._path / self.marker.name).create()
        return self.marker

    def commit(self, index: bytes, manifest: bytes) -> None:
        """Raises if another job's save replaces this one."""
        (self._path / own_file(self._id, METADATA)).create(index)
        (self._path / own_file(self._id, MANIFEST)).create(manifest)
        self._path.sync_folder()
        if self._made_folder:
            with contextlib.suppress(PermissionError):  # one may write where one cannot read
                self._path.parent.sync_folder()
        folder = survey(self._path)
        try:
            for _ in range(_ATTEMPTS):  # another job may replace `.metadata` at the same moment
                self._keep_only_current(folder)
                folder = survey(self._path)
                if not folder.current or folder.current.owns_index:
                    break
        except OSError as error:
            warn(f"{self._path} is saved, but its older files could not be replaced: {error}")
        self._require_newest(folder)
        markers = [marker for save in folder.saves.values() for marker in save.markers]
        is_alone, own = markers == [self.marker], folder.saves[self._id]
        with contextlib.suppress(OSError):
            self._release()
            if is_alone and own.owns_index:
                (self._path / own_file(self._id, METADATA)).remove()

    def _keep_only_current(self, folder: Folder) -> None:
        """Leaves only the current save, whichever job's, and those that may yet replace it."""
        if not (current := folder.current):
            return
        broken = [
            save
            for save in folder.saves.values()
            if save.is_damaged or (self._path, save.id) in found_altered
        ]
        self._set_aside(folder, broken)
        # A greater one stays even if its process is gone: it may have finished since the listing.
        outdated = [s for s in folder.saves.values() if s.order < current.order and s not in broken]
        with removing(self._path, outdated):
            if not current.owns_index:
                (self._path / METADATA).remove()  # it may be a link
                with contextlib.suppress(FileExistsError):
                    (self._path / METADATA).create(current.index)
                self._path.sync_folder()

    def _set_aside(self, folder: Folder, broken: list[Save]) -> None:
        names = [name for save in broken for name in save.files]
        is_claimed = any(s.owns_index for s in folder.saves.values() if s not in broken)
        if METADATA in folder.listing and not is_claimed and (broken or self._found_index_alone):
            names.insert(0, METADATA)
        if names:
            # Named after the damaged save, so that a move that was interrupted ends in one place.
            target = self._path / f"{SET_ASIDE}{broken[0].id if broken else self._id}"
            if target.listing().keys() & set(names):
                target = self._path / f"{SET_ASIDE}{self._id}"
            target.make_folder()
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # another job has moved it
                    (self._path / name).move(target / name)
            target.sync_folder()
            reason = next((f" {save.problem}" for save in broken if save.problem), "")
            warn(f"{self._path} held a damaged checkpoint, which is set aside in {target}.{reason}")

    def _require_newest(self, folder: Folder) -> None:
        assert self.marker
        order, own = (self.marker.stamp.time_ns, self._id), folder.saves.get(self._id)
        for save in folder.saves.values():
            if save.order > order and (save.problem is None or save.is_being_written):
                raise CheckpointError(
                    f"Another job began to save to {self._path} during this save, and its "
                    "checkpoint replaces this one. Give each job its own path."
                )
        if own is None or own.problem:
            raise CheckpointError(
                f"Files of this save are not in {self._path}: something has removed them, or the "
                f"ranks do not share the folder. Save again. ({own and own.problem})"
            )

    def _release(self) -> None:
        if self.marker:
            (self._path / self.marker.name).remove()

    def undo(self) -> None:
        """A complete save stays, since another job may have removed an older one for its sake."""
        with contextlib.suppress(OSError):
            if self.marker:
                own = survey(self._path).saves.get(self._id)
                if own and own.problem:
                    own.remove_files(self._path)
                self._release()
            if self._made_folder:
                self._path.remove_if_empty()


def _require_replaceable(folder: Folder) -> None:
    """A save may go into an empty folder or one of ours. Files that users added there stay."""
    if folder.saves:
        return
    others = folder.others
    if METADATA in folder.listing:
        with contextlib.suppress(CheckpointError, FileNotFoundError):
            path = folder.path / METADATA
            if parse_metadata(read_index(path), path)[1]:
                return
        others = [METADATA, *others]
    if others and not Folder(folder.path).saves:  # a listing can miss files that come and go
        raise CheckpointError(
            f"{folder.path} holds {others[0]!r} and no Shardwise checkpoint, so it is not "
            "replaced. Save into a new or empty folder."
        )


def _is_a_file(path: object) -> CheckpointError:
    return CheckpointError(f"{path} is a file. A checkpoint is a folder; choose another path.")
