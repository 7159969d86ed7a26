"""What a checkpoint folder holds: complete saves, saves in progress, and damaged ones.

Note [The manifest commits] says how a folder gets into each state.
"""

import contextlib
import hashlib
import os
import re
import socket
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardwise._checkpoint.location import Listed, Location
from shardwise._checkpoint.manifest import Manifest, NewerFormatError, damaged, read_manifest
from shardwise._checkpoint.metadata import METADATA
from shardwise._errors import CheckpointError

WRITING, REMOVING = "writing", "removing"
ABANDONED_AFTER_NS = 24 * 3600 * 10**9  # of another host's process, only the age can be known

_STAMP = re.compile(r"(\d{1,19})-([0-9a-f]{8})-(\d{1,9})")
_MARKER = re.compile(rf"shardwise-([0-9a-f]{{16}})\.({_STAMP.pattern})\.({WRITING}|{REMOVING})")
MANIFEST = ".json"
SET_ASIDE = "damaged-"

_OWN_FILE = re.compile(r"shardwise-([0-9a-f]{16})(\.json|\.metadata|-\d+\.distcp)")
_SET_ASIDE = re.compile(rf"{SET_ASIDE}[0-9a-f]{{16}}")

Order = tuple[int, str]


class Stamp(NamedTuple):
    """When some work began, and in which process."""

    time_ns: int
    host: str
    pid: int

    @classmethod
    def here(cls, time_ns: int) -> "Stamp":
        return cls(time_ns, _this_host(), os.getpid())

    @classmethod
    def parse(cls, text: str) -> "Stamp | None":
        match = _STAMP.fullmatch(text)
        return cls(int(match[1]), match[2], int(match[3])) if match else None

    def __str__(self) -> str:
        return f"{self.time_ns}-{self.host}-{self.pid}"

    def is_abandoned(self) -> bool:
        if self.host == _this_host() and os.name == "posix":
            try:
                os.kill(self.pid, 0)  # sends nothing
            except ProcessLookupError:
                return True
            except PermissionError:
                pass
        return time.time_ns() - self.time_ns > ABANDONED_AFTER_NS


class Marker(NamedTuple):
    """An empty file whose name says who is writing or removing a save."""

    save_id: str
    stamp: Stamp
    action: str

    @classmethod
    def parse(cls, name: str) -> "Marker | None":
        match = _MARKER.fullmatch(name)
        stamp = Stamp.parse(match[2]) if match else None
        return cls(match[1], stamp, match[6]) if match and stamp else None

    @property
    def name(self) -> str:
        return f"shardwise-{self.save_id}.{self.stamp}.{self.action}"


def _this_host() -> str:
    """The same for processes that share their process ids, which containers of a host do not."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += (
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            os.readlink("/proc/self/ns/pid"),
        )
    return hashlib.blake2b(repr(facts).encode(), digest_size=4).hexdigest()


def own_file(save_id: str, ending: str) -> str:
    return f"shardwise-{save_id}{ending}"


def is_set_aside(name: str) -> bool:
    return bool(_SET_ASIDE.fullmatch(name))


def facts_of(data: bytes) -> dict[str, int]:
    return {"bytes": len(data), "crc32": zlib.crc32(data)}


def lost_manifest(folder: object) -> CheckpointError:
    return damaged(folder, "lacks its manifest, shardwise-*.json")


@dataclass
class Save:
    """The files that have one id in their names."""

    id: str
    files: list[str] = field(default_factory=list)
    markers: list[Marker] = field(default_factory=list)
    manifest: Manifest | None = None
    index: bytes = b""  # what its `.metadata` holds
    owns_index: bool = False  # whether the folder's `.metadata` is its own
    problem: CheckpointError | None = None  # why it is not complete

    @property
    def order(self) -> Order:
        """Of two saves in a folder, the greater replaces the other."""
        times = [each.stamp.time_ns for each in self.markers if each.action == WRITING]
        return self.manifest.created_ns if self.manifest else max(times, default=0), self.id

    @property
    def is_being_written(self) -> bool:
        return any(m.action == WRITING and not m.stamp.is_abandoned() for m in self.markers)

    @property
    def is_damaged(self) -> bool:
        return self.problem is not None and not self.markers

    def remove_files(self, folder: Location) -> None:
        for name in sorted(self.files, key=lambda name: not name.endswith(MANIFEST)):
            (folder / name).remove()


class Folder:
    """One listing of a folder, and the manifests in it."""

    def __init__(self, path: Location) -> None:
        self.path, self.listing = path, path.listing()
        self.saves: dict[str, Save] = {}
        self.others: list[str] = []  # what users have put there
        for name in sorted(self.listing):
            if match := _OWN_FILE.fullmatch(name):
                self.saves.setdefault(match[1], Save(match[1])).files.append(name)
            elif marker := Marker.parse(name):
                self.saves.setdefault(marker.save_id, Save(marker.save_id)).markers.append(marker)
            elif name != METADATA and not is_set_aside(name):
                self.others.append(name)
        for save in self.saves.values():
            try:
                if (name := own_file(save.id, MANIFEST)) not in save.files:
                    raise lost_manifest(path)
                save.manifest = read_manifest(path / name, self.size_of(name))
            except CheckpointError as error:
                save.problem = error

    def size_of(self, name: str) -> int:
        """A listing can lag behind other hosts' writes, so a file that it lacks is looked up."""
        listed = self.listing.get(name, Listed(False))
        is_known = listed.size is not None and not (listed.is_folder or listed.is_link)
        if (size := listed.size if is_known else (self.path / name).size()) is None:
            raise damaged(self.path / name, "is missing")
        return size

    def _check(self, save: Save, manifest: Manifest) -> None:
        for name, expected in manifest.files.items():
            if name != METADATA and (size := self.size_of(name)) != expected["bytes"]:
                raise damaged(self.path / name, f"has {size} bytes instead of {expected['bytes']}")
        if not save.index:
            self.size_of(METADATA)
            raise damaged(
                self.path / METADATA, "has been altered or truncated, or is another save's"
            )

    def _read_index(self, name: str, expected: dict[str, int] | None) -> bytes:
        try:
            if not expected or self.size_of(name) != expected["bytes"]:
                return b""
            data = (self.path / name).read()
        except (CheckpointError, FileNotFoundError):
            return b""
        return data if facts_of(data) == expected else b""

    def examined(self) -> "Folder":
        """Finds each save's index, and checks that its files have their sizes."""
        for save in self.saves.values():
            if save.manifest:
                expected, backup = save.manifest.files.get(METADATA), own_file(save.id, METADATA)
                save.index = self._read_index(METADATA, expected)
                save.owns_index = bool(save.index)
                if not save.index and backup in save.files:
                    save.index = self._read_index(backup, expected)
                try:
                    self._check(save, save.manifest)
                except CheckpointError as error:
                    save.problem = error
        return self

    @property
    def current(self) -> Save | None:
        """The one that `load` reads."""
        complete = [save for save in self.saves.values() if save.problem is None]
        return max(complete, key=lambda save: save.order, default=None)

    def require_current(self) -> Save | None:
        """None if the folder holds nothing of ours."""
        problems = [save.problem for save in self.saves.values() if save.is_damaged]
        for problem in problems:
            if problem and (isinstance(problem, NewerFormatError) or not self.current):
                raise problem
        if self.saves and not self.current:
            raise UnfinishedError(
                f"{self.path} holds only a save that is in progress or was interrupted. Use "
                "shardwise.latest_checkpoint() on its parent folder for the last complete one."
            )
        return self.current

    def _suspect_files(self) -> list[object]:
        if self.saves and not self.current:
            return list(self.listing.keys() - set(self.others))
        return [name for save in self.saves.values() if save.is_damaged for name in save.files]


class UnfinishedError(CheckpointError):
    """Not damaged, so nothing to warn of."""


def survey(path: Location, first_listing: Folder | None = None) -> Folder:
    """Lists the folder until two listings show the same faults, as another job may be at work."""
    folder, before = (first_listing or Folder(path)).examined(), set[object]()
    while (suspects := set(folder._suspect_files())) and suspects != before:
        folder, before = Folder(path).examined(), suspects
    return folder


@contextlib.contextmanager
def removing(path: Location, saves: list[Save]) -> Iterator[None]:
    """Marks the saves before the block, and removes them after it."""
    stamp = Stamp.here(time.time_ns())
    markers = [Marker(save.id, stamp, REMOVING) for save in saves if save.files]
    for marker in markers:
        (path / marker.name).create()
    yield
    for save in saves:
        save.remove_files(path)
        markers += [marker for marker in save.markers if marker.stamp.is_abandoned()]
    for marker in markers:
        (path / marker.name).remove()
