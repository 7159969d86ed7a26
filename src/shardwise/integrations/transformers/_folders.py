"""The Trainer's `checkpoint-N` folders.

Each holds what the stock Trainer's `save_model` writes and, beside that, the files of a Shardwise
checkpoint. It is written in a staging folder and gets its place once it is complete.
"""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers.trainer import TRAINER_STATE_NAME

from shardwise._checkpoint.commit import found_altered
from shardwise._checkpoint.folder import SET_ASIDE, lost_manifest, survey
from shardwise._checkpoint.load import load
from shardwise._checkpoint.model_state import MODEL, ModelState
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.recipe import recipe_for
from shardwise._checkpoint.runs import pass_over
from shardwise._checkpoint.save import save
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.staging import publish, withdraw
from shardwise._checkpoint.storage import locate, make_durable
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._log import warn
from shardwise._optim.swap import parameters
from shardwise._torch.checkpoint import without_compile_wrappers, without_wrappers
from shardwise.integrations.transformers._position import Position

_REPLACED = "-replaced-"  # a sound checkpoint, until the new one of its step is in place
_NAME = re.compile(rf"checkpoint-(\d+)({_REPLACED}[0-9a-f]{{16}})?")


def together(doing: str) -> contextlib.AbstractContextManager[None]:
    """All ranks leave the block at once, and all raise if one does."""
    remedy = "Check that the folder can be read and written; earlier checkpoints are untouched."
    return stage(current_mesh().all, "trainer files", doing, remedy)


def has_sharded_state(folder: Path) -> bool:
    """False with `save_only_model`, and for the stock Trainer's. Raises if it is incomplete."""
    saves = survey(locate(folder))  # first, since it gets past a miss that NFS has cached
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{folder} is not a complete checkpoint of a Trainer ({error}). Pass an earlier one, "
            "or resume_from_checkpoint=True for the newest that is."
        ) from error
    position, current = Position.read(folder), saves.require_current()
    if position and position.has_optimizer and not current:
        raise lost_manifest(folder)
    return current is not None


def newest_complete(run: Path) -> Path:
    matches = {each: _NAME.fullmatch(each.name) for each in run.glob("*")}
    found = [(int(match[1]), not match[2], each) for each, match in matches.items() if match]
    for *_, folder in sorted(found, reverse=True):
        try:
            has_sharded_state(folder)
        except CheckpointError as error:
            pass_over(error)
        else:
            return folder
    raise ArgumentError(
        f"No valid checkpoint found in {run}. To resume only if there is one, pass "
        "resume_from_checkpoint=shardwise.latest_checkpoint(output_dir)."
    )


def commit(staged: Path, final: Path) -> None:
    for path in (*staged.rglob("*"), staged):
        make_durable(path)
    replaced = final.with_name(f"{final.name}{_REPLACED}{secrets.token_hex(8)}")
    if damage := _damage_in(final):
        _set_aside(final, damage)
    elif final.exists():
        withdraw(final, replaced, [TRAINER_STATE_NAME])
    publish(staged, final, [TRAINER_STATE_NAME])
    shutil.rmtree(replaced, ignore_errors=True)


def spare_damaged(run: Path) -> None:
    """From the stock rotation, which would delete them, and count them as ones to resume from."""
    for folder in sorted(run.iterdir()):
        has_data = _NAME.fullmatch(folder.name) and any(folder.glob("shardwise-*.distcp"))
        if has_data and (damage := _damage_in(folder)):
            _set_aside(folder, damage)


def _set_aside(folder: Path, damage: str) -> None:
    aside = folder.with_name(f"{SET_ASIDE}{secrets.token_hex(8)}")
    withdraw(folder, aside, [TRAINER_STATE_NAME])
    warn(f"{folder} held a damaged checkpoint, which is set aside in {aside}. {damage}")


def _damage_in(folder: Path) -> str:
    if not (saves := survey(locate(folder))).listing:
        return ""
    if any((saves.path, save_id) in found_altered for save_id in saves.saves):
        return "Its checksums did not match."
    try:
        has_sharded_state(folder)
    except CheckpointError as error:
        return str(error)
    return ""


def save_sharded_state(folder: Path, model: nn.Module, optimizer: Optimizer, extra: Any) -> None:
    """Of a model with an adapter it leaves out the frozen base, as the stock Trainer does."""
    recipe = recipe_for(ModelState(model))
    with _frozen_only_if_in(set(recipe.names.values()), model, optimizer):
        save(folder, model, optimizer, extra=extra)


def load_sharded_state(
    folder: Path, model: nn.Module, optimizer: Optimizer | None = None, extra: Any = None
) -> None:
    with together(f"read {folder}"):
        saved = set(map(str, Reader(folder).children((MODEL,))))
    with _frozen_only_if_in(saved, model, optimizer):
        load(folder, model, optimizer, extra=extra)


@contextlib.contextmanager
def _frozen_only_if_in(
    names: set[str], model: nn.Module, optimizer: Optimizer | None
) -> Iterator[None]:
    """Hides the other frozen parameters of a model with an adapter from its state dict."""
    model = without_wrappers(model)
    if not recipe_for(ModelState(model)).is_adapter:
        yield
        return
    named = list(model.named_parameters(remove_duplicate=False))
    kept = set(map(id, parameters(optimizer) if optimizer else ()))
    kept |= {
        id(p) for name, p in named if p.requires_grad or without_compile_wrappers(name) in names
    }

    def hide(_module: nn.Module, state: dict[str, Any], *_: object) -> None:
        for name, param in named:
            if id(param) not in kept:
                state.pop(name, None)

    with model.register_state_dict_post_hook(hide):
        yield
