"""Checkpoints side by side in a folder: the latest, a model's own, and what `keep` removes."""

import contextlib
import math
import os
import re
import secrets
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from shardwise._checkpoint.folder import (
    Folder,
    Save,
    UnfinishedError,
    is_set_aside,
    removing,
    survey,
)
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.manifest import Manifest, NewerFormatError
from shardwise._checkpoint.metadata import METADATA
from shardwise._checkpoint.stages import explaining_os_errors
from shardwise._checkpoint.storage import LocalPath, PathLike, locate
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._log import warn

Ancestors = dict[str, int]  # a run, and the time of the last of its checkpoints that counts
_UNFINISHED_IN_FORMAT_1 = re.compile(r"\..*\.shardwise-[0-9a-f]{16}")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")

_newest_ns = 0  # of the checkpoints that this process has saved or seen
_seen: set[Location] = set()
# Saves whose checksums `load` found wrong, which their files' sizes do not show.
found_altered: set[tuple[Location, str]] = set()


@dataclass
class History:
    """A model's own checkpoints: its run, which is what it saves in one process, and ancestors."""

    run: str = field(default_factory=lambda: secrets.token_hex(8))
    _ancestors: Ancestors = field(default_factory=dict)
    _loaded: Ancestors = field(default_factory=dict)

    def note_load(self, manifest: Manifest | None) -> None:
        """It becomes an ancestor only at the next save, since it may be loaded just to evaluate."""
        self._loaded = manifest.ancestors | {manifest.run: manifest.created_ns} if manifest else {}

    def note_save(self) -> Ancestors:
        for run, time_ns in self._loaded.items():
            self._ancestors[run] = max(time_ns, self._ancestors.get(run, 0))
        return dict(self._ancestors)


def descends_from(newer: Manifest, older: Manifest) -> bool:
    return older.run == newer.run or older.created_ns <= newer.ancestors.get(older.run, -1)


_Histories = dict[tuple[weakref.ref[nn.Module], ...], History]
_histories = weakref.WeakKeyDictionary[nn.Module, _Histories]()


def history_of(model: nn.Module) -> History:
    """A `ModuleDict` of models is often made anew for each save, so its members count."""
    is_container = type(model) in (nn.ModuleDict, nn.ModuleList)
    first, *others = (list(model.children()) if is_container else []) or [model]
    return _histories.setdefault(first, {}).setdefault(tuple(map(weakref.ref, others)), History())


def pass_over(error: CheckpointError) -> None:
    """Warn of a damaged checkpoint, for which an older one will stand in."""
    if isinstance(error, NewerFormatError):
        raise error
    if not isinstance(error, UnfinishedError):
        warn(f"Passing over an incomplete checkpoint: {error}")


def _subfolders(run: Location) -> list[Location]:
    return [
        run / name
        for name, listed in sorted(run.listing().items())
        if listed.is_folder and not _UNFINISHED_IN_FORMAT_1.fullmatch(name)
    ]


def _with_saves(paths: Iterable[Location]) -> Iterator[Folder]:
    """Those that hold files of ours. One that may not even be listed is someone else's."""
    for path in paths:
        try:
            folder = Folder(path)
        except PermissionError as error:
            with contextlib.suppress(PermissionError):
                path.listing()
                warn(f"Passing over a checkpoint that cannot be read: {error}")
        else:
            if folder.saves:
                yield folder


def _newest_possible(folder: Folder) -> float:
    saves = folder.saves.values()
    return max(math.inf if save.is_damaged else save.order[0] for save in saves)


def latest_checkpoint(folder: PathLike) -> Path | str | None:
    """The newest complete checkpoint: a subfolder, the folder itself, or None.

    It is a `Path`, or for a URL a string. It needs no other rank.
    """
    run = locate(folder, resolve=False)
    newest: tuple[int, Location] | None = None
    with explaining_os_errors(f"look for checkpoints in {run}", "Pass a folder that can be read."):
        if not (paths := _subfolders(run)) and run.size() is not None:
            raise CheckpointError(f"{run} is a file. Pass the folder that holds the checkpoints.")
        paths = [path for path in paths if not is_set_aside(path.name)]
        for listed in sorted(_with_saves([run, *paths]), key=_newest_possible, reverse=True):
            if newest and newest[0] >= _newest_possible(listed):
                break
            try:
                save = survey(listed.path, listed).require_current()
            except CheckpointError as error:
                pass_over(error)
                continue
            if save and (not newest or save.order[0] > newest[0]):
                newest = save.order[0], listed.path
    if newest is None:
        return None
    return newest[1].path if isinstance(newest[1], LocalPath) else str(newest[1])


def after_siblings(path: Location, time_ns: int) -> int:
    """A time that makes this checkpoint the newest, even if an earlier host's clock was ahead."""
    siblings = []
    with contextlib.suppress(OSError):  # one may write where one cannot list
        siblings = [each for each in _subfolders(path.parent) if each not in _seen]
    for sibling in siblings:
        # Listing a data set that lies beside it in a bucket would take thousands of requests.
        if isinstance(path, LocalPath) or _series(sibling.name) == _series(path.name):
            with contextlib.suppress(OSError):
                for save in Folder(sibling).saves.values():
                    note_time(save.order[0])
                _seen.add(sibling)
    return max(time_ns, _newest_ns + 1)


def note_time(time_ns: int) -> None:
    global _newest_ns
    _newest_ns = max(_newest_ns, time_ns)


def require_count(keep: object) -> None:
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ArgumentError(
            f"keep must be None or a number of checkpoints from 1 up, not {keep!r}."
        )


def _series(name: str) -> list[str]:
    """The same for "step-10" and "step-9", and another for "best"."""
    return _NUMBER.split(name)


def prune(path: Location, manifest: Manifest, keep: int) -> None:
    """Remove all but the last `keep` of the new checkpoint's series and history."""
    run = path.parent
    siblings = [
        run / name
        for name, listed in run.listing().items()
        if listed.is_folder and not listed.is_link and name != path.name
        if _series(name) == _series(path.name)
    ]
    older: list[tuple[Save, Folder]] = []
    for listed in _with_saves(siblings):
        folder = survey(listed.path, listed)
        _remove_abandoned(folder)
        save = folder.current
        is_own = save and save.manifest and descends_from(manifest, save.manifest)
        if save and is_own and (folder.path, save.id) not in found_altered:
            older.append((save, folder))
    older.sort(key=lambda pair: pair[0].order, reverse=True)
    linked = set(_link_targets(run)) if older[keep - 1 :] else set()
    for save, folder in older[keep - 1 :]:
        if folder.path in linked:
            continue
        if folder.others:
            warn(f"Keeping the older checkpoint {folder.path}, which holds other files too.")
        else:
            _remove(folder, [save])


def _remove_abandoned(folder: Folder) -> None:
    """What killed jobs have left of the saves that they were writing or removing."""
    markers = [marker for save in folder.saves.values() for marker in save.markers]
    if abandoned := {marker for marker in markers if marker.stamp.is_abandoned()}:
        folder = survey(folder.path)  # a process may have finished its save, and then ended
        saves = [save for save in folder.saves.values() if save.problem and save.markers]
        _remove(folder, [save for save in saves if abandoned.issuperset(save.markers)])


def _remove(folder: Folder, saves: list[Save]) -> None:
    with removing(folder.path, saves):
        # Looked at again under the marker, since another job may have saved here meanwhile.
        now = survey(folder.path).saves
        if any(save.id in now and now[save.id].owns_index for save in saves):
            (folder.path / METADATA).remove()
    folder.path.remove_if_empty()


def _link_targets(run: Location) -> Iterator[Location]:
    """The folders that links in `run` or its subfolders lead to, into or through."""
    if not isinstance(run, LocalPath):
        return
    for folder in run, *_subfolders(run):
        with contextlib.suppress(OSError):
            for name in (name for name, listed in folder.listing().items() if listed.is_link):
                link = Path(str(folder), name)
                first_hop = link.parent / link.readlink()
                for target in map(Path, map(os.path.realpath, (link, first_hop.parent))):
                    yield from map(LocalPath, (target, *target.parents))
