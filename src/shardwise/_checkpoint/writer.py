"""Writes one file a rank, and commits them together; see Note [One rename commits]."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from shardwise._checkpoint import folder as folders
from shardwise._checkpoint.manifest import Manifest
from shardwise._checkpoint.metadata import METADATA, Entry, Extent, encode_metadata, read_metadata
from shardwise._checkpoint.parts import Item, Key, in_chunks
from shardwise._checkpoint.stages import stage
from shardwise._comm.agreement import gather_values
from shardwise._comm.group import Group
from shardwise._errors import CheckpointError
from shardwise._layout.boxes import Box
from shardwise._log import warn
from shardwise._memory.elements import with_own_storage
from shardwise._params.disk_file import page_out

# Bounds what a reader holds at once, and what it reads in vain on another layout.
_CHUNK_BYTES = 8 << 20
_VISIBLE_WITHIN_SECONDS = 3  # a network file system may lag


class _SummedFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self.name, self.size, self.checksum = path.name, 0, 0

    def write(self, data: Any) -> int:
        count = self._file.write(data)
        self.size += count
        self.checksum = zlib.crc32(data, self.checksum)
        return count

    def flush(self) -> None:
        """Torch flushes after each tensor; once at the end is enough."""

    def __enter__(self) -> "_SummedFile":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._file:
            if failure is None:
                self._file.flush()
                os.fsync(self._file.fileno())

    @property
    def facts(self) -> dict[str, int]:
        return {"bytes": self.size, "crc32": self.checksum}


class Writer:
    """Every rank calls each method. A failure on one is raised on all, and the save is undone."""

    def __init__(self, group: Group, path: Path) -> None:
        self._group, self._path = group, path
        self._id: str = group.meet("save", secrets.token_hex(8))[0]
        self._folder: Path | None = None
        self._committed = False
        with self._stage("make the folder"):
            if group.rank == 0:
                self._claim_folder()
        with self._stage("find the folder"):
            self._folder = self._find_folder()

    def _file(self, folder: Path, rank: int) -> Path:
        return folder / folders.own_file(self._id, f"-{rank}.distcp")

    def _claim_folder(self) -> None:
        if self._path.exists():
            folders.require_replaceable(self._path)
            self._folder = self._path
        else:
            self._folder = folders.unfinished_folder(self._path, self._id)
            self._folder.mkdir(parents=True)
        self._file(self._folder, 0).touch()

    def _find_folder(self) -> Path:
        deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while time.monotonic() < deadline:
            for folder in self._path, folders.unfinished_folder(self._path, self._id):
                if self._file(folder, 0).exists():
                    return folder
            time.sleep(0.1)
        raise CheckpointError(
            f"The ranks do not share the folder {self._path}: this rank cannot see what rank 0 "
            "wrote there. Pass the same path on every rank, on a file system that all hosts mount."
        )

    def write(
        self, items: Iterable[Item], values: dict[Key, bytes], manifest: Manifest, keep: int | None
    ) -> None:
        folder = self._folder
        assert folder is not None
        with self._stage("write"), _SummedFile(self._file(folder, self._group.rank)) as file:
            entries = _write_entries(file, items, values)
        reports = gather_values(
            self._group, "report what was saved", (entries, file.name, file.facts), 0
        )
        with self._stage("commit"):
            if self._group.rank == 0:
                self._commit(folder, reports, manifest)
                try:
                    folders.tidy_after_save(self._path, self._id, keep)
                except OSError as error:
                    warn(f"{self._path} is saved, but older files could not be removed: {error}")

    def _commit(self, folder: Path, reports: list[Any], manifest: Manifest) -> None:
        merged: dict[Key, Entry] = {}
        for entries, _, _ in reports:
            for key, entry in entries.items():
                merged.setdefault(key, Entry(entry.shape, entry.dtype)).chunks += entry.chunks
        files = {name: facts for _, name, facts in reports}
        pending = folder / folders.own_file(self._id, METADATA)
        with _SummedFile(pending) as file:
            file.write(encode_metadata(merged, self._id))
        if read_metadata(pending)[0].keys() != merged.keys():  # refuse now what would not load
            raise CheckpointError("Two entries have the same dotted name. Rename one of them.")
        manifest = dataclasses.replace(
            manifest,
            files=files | {METADATA: file.facts},
            created_ns=folders.after_siblings(self._path, manifest.created_ns),
        )
        with _SummedFile(folder / folders.own_file(self._id, ".json")) as file:
            file.write(manifest.encode())
        if folder != self._path and self._path.is_dir() and not (self._path / METADATA).exists():
            folder = self._move_in(folder)
        folders.make_durable(folder)
        self._committed = folder == self._path  # too early leaves litter; too late would lose both
        (folder / pending.name).replace(folder / METADATA)
        folders.make_durable(folder)
        if folder != self._path:
            folder.rename(self._path)
            self._committed = True
        folders.make_durable(self._path.parent)

    def _move_in(self, unfinished: Path) -> Path:
        """The folder was made during a background save, to put a tokenizer there for example."""
        for file in list(unfinished.iterdir()):
            file.rename(self._path / file.name)
        unfinished.rmdir()
        self._folder = self._path
        return self._path

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        remedy = "Free some space or choose a writable folder; earlier checkpoints are untouched."
        try:
            with stage(self._group, f"save: {name}", f"save {self._path}", remedy):
                yield
        except CheckpointError:
            self._undo()
            self._group.meet("save: undo")
            raise

    def _undo(self) -> None:
        if self._group.rank == 0 and self._folder is not None and not self._committed:
            with contextlib.suppress(OSError):
                if self._folder == self._path:
                    folders.remove_own_files(self._path, self._id.__eq__)
                else:
                    shutil.rmtree(self._folder)


def _write_entries(file: Any, items: Iterable[Item], values: dict[Key, bytes]) -> dict[Key, Entry]:
    entries = {}
    for item in items:
        entry = Entry(item.shape, item.dtype)
        for chunk in (each for part in item.parts for each in in_chunks(part, _CHUNK_BYTES)):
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
