"""For frameworks that take any folder with a checkpoint's name for complete, and resume from it.

Their checkpoints are written in a staging folder, and get their names afterwards.
"""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from shardwise._checkpoint.folder import Stamp
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.storage import LocalPath, make_durable
from shardwise._comm.group import Group
from shardwise._errors import CheckpointError
from shardwise._log import warn_once

_PREFIX = "_unfinished-"  # uploads to the Hub leave out names that start like this


def new_staging_folder(group: Group, run: Path) -> Path:
    """A new name for each save: no other job uses it, and no host has cached it as missing."""
    with stage(group, "clear staging", f"list {run}", "Choose a folder that can be read."):
        for each in run.glob(f"{_PREFIX}*") if group.rank == 0 else ():
            if (stamp := Stamp.parse(each.name.removeprefix(_PREFIX))) and stamp.is_abandoned():
                shutil.rmtree(each, ignore_errors=True)
    names = group.all_gather_object("stage a checkpoint", f"{_PREFIX}{Stamp.here(time.time_ns())}")
    return run / str(names[0])


def publish(staged: Path, final: Path, marks: Sequence[str] = ()) -> None:
    """Moves it, and removes the staging folder. `marks`: files that a framework knows it by."""
    if not _renamed(staged, final):
        for file in _marks_last(staged, marks):
            LocalPath(file).move(_place(final / file.relative_to(staged)))
        make_durable(final)
    make_durable(final.parent)
    shutil.rmtree(staged.parent, ignore_errors=True)


def withdraw(folder: Path, target: Path, marks: Sequence[str]) -> None:
    """Moves a checkpoint away. At every moment it is complete in one of the two places."""
    if not _renamed(folder, target):
        files = _marks_last(folder, marks)
        for file in files:
            LocalPath(file).copy(_place(target / file.relative_to(folder)))
        make_durable(target if files else target.parent)
        for file in reversed(files):
            file.unlink()
        shutil.rmtree(folder, ignore_errors=True)


def _renamed(folder: Path, target: Path) -> bool:
    try:
        folder.rename(target)
    except FileNotFoundError:
        raise
    except OSError as error:
        if target.exists():
            raise CheckpointError(
                f"Another job has saved to {target} during this save, and its checkpoint stays. "
                "Give each job its own folder."
            ) from error
        warn_once(f"Checkpoints are moved file by file, as renaming fails ({error.strerror}).")
        return False
    return True


def _marks_last(folder: Path, marks: Sequence[str]) -> list[Path]:
    last = [*(folder / name for name in marks), *folder.glob("shardwise-*.json")]
    files = [each for each in folder.rglob("*") if each.is_file()]
    return sorted(files, key=lambda each: last.index(each) if each in last else -1)


def _place(file: Path) -> LocalPath:
    LocalPath(file.parent).make_folder()
    return LocalPath(file)
