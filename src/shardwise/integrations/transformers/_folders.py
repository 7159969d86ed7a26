"""The Trainer's `checkpoint-N` folders.

Each holds what the stock Trainer's `save_model` writes and, beside that, the files of a Shardwise
checkpoint. It is written in a staging folder and is renamed once it is complete.
"""

import contextlib
import dataclasses
import json
import math
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import trainer as stock
from transformers.dynamic_module_utils import custom_object_save
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from shardwise import CheckpointError, load, save
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh
from shardwise.integrations.transformers._private import replaced

_REPLACED = "-replaced-"  # a sound checkpoint, until the new one of its step is in place
_POSITION = "data_position.json"
_MARKS = [TRAINER_STATE_NAME]  # the files by which the stock Trainer knows a checkpoint
_NAME = re.compile(rf"checkpoint-(\d+)({_REPLACED}[0-9a-f]{{16}})?")


@dataclasses.dataclass
class Position:
    """How far a run has come in its data, in samples, so that it fits any number of ranks."""

    step: int
    global_batch: int
    has_optimizer: bool
    epoch: int | None = None  # None if the loader was not ours
    samples: int = 0  # of that epoch
    generator: str = ""  # torch's state when the epoch's order was drawn, in hex

    def write(self, folder: Path) -> None:
        (folder / _POSITION).write_text(json.dumps(vars(self), indent=2), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Position | None":
        """None for a checkpoint of the stock Trainer."""
        path = folder / _POSITION
        try:
            return cls(**json.loads(path.read_text("utf-8"))) if path.exists() else None
        except (OSError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is damaged ({error}). Resume from an earlier checkpoint."
            ) from error

    def totals(
        self, steps_left: int, steps_per_epoch: int, max_steps: int, fixed_steps: bool
    ) -> tuple[int, int]:
        """The epochs and steps of the whole run, whose earlier steps may have had another size.

        `steps_left` are those of the current epoch. `max_steps` is that of an unbroken run.
        """
        assert self.epoch is not None
        extra_steps = self.step - ((self.epoch + 1) * steps_per_epoch - steps_left)
        if not fixed_steps:
            max_steps += extra_steps
        return math.ceil((max_steps - extra_steps) / steps_per_epoch), max_steps


def together(doing: str) -> contextlib.AbstractContextManager[None]:
    """All ranks leave the block at once, and all raise if one does."""
    remedy = "Check that the folder can be read and written; earlier checkpoints are untouched."
    return api.io_step(current_mesh().all, "trainer files", doing, remedy)


def has_sharded_state(folder: Path) -> bool:
    """False with `save_only_model`, and for the stock Trainer's. Raises if it is incomplete."""
    return api.has_checkpoint(folder, lambda: _expects_sharded_state(folder))


def _expects_sharded_state(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{folder} is not a complete checkpoint of a Trainer ({error}). Pass an earlier one, "
            "or resume_from_checkpoint=True for the newest that is."
        ) from error
    position = Position.read(folder)
    return bool(position and position.has_optimizer)


def newest_complete(run: Path) -> Path:
    matches = {each: _NAME.fullmatch(each.name) for each in run.glob("*")}
    found = [(int(match[1]), not match[2], each) for each, match in matches.items() if match]
    for *_, folder in sorted(found, reverse=True):
        try:
            has_sharded_state(folder)
        except CheckpointError as error:
            api.pass_over(error)
        else:
            return folder
    raise ArgumentError(
        f"No valid checkpoint found in {run}. To resume only if there is one, pass "
        "resume_from_checkpoint=shardwise.latest_checkpoint(output_dir)."
    )


def commit(staged: Path, final: Path) -> None:
    for path in (*staged.rglob("*"), staged):
        api.make_durable(path)
    earlier = final.with_name(f"{final.name}{_REPLACED}{secrets.token_hex(8)}")
    if not api.set_aside_if_damaged(final, has_sharded_state, _MARKS) and final.exists():
        api.withdraw(final, earlier, _MARKS)
    api.publish(staged, final, _MARKS)
    shutil.rmtree(earlier, ignore_errors=True)


def set_aside_damaged(run: Path) -> None:
    """Set damaged ones aside: the stock rotation would delete them, or count them as sound."""
    for folder in sorted(run.iterdir()):
        if _NAME.fullmatch(folder.name) and any(folder.glob("shardwise-*.distcp")):
            api.set_aside_if_damaged(folder, has_sharded_state, _MARKS)


def save_sharded_state(folder: Path, model: nn.Module, optimizer: Optimizer, extra: Any) -> None:
    """Of a model with an adapter it leaves out the frozen base, as the stock Trainer does."""
    with api.without_frozen_base(model, optimizer, api.exported_names(model)):
        save(folder, model, optimizer, extra=extra)


def load_sharded_state(
    folder: Path, model: nn.Module, optimizer: Optimizer | None = None, extra: Any = None
) -> None:
    with together(f"read {folder}"):
        saved = api.saved_names(folder)
    with api.without_frozen_base(model, optimizer, saved):
        load(folder, model, optimizer, extra=extra)


def save_all_but_weights(trainer: Any, model: nn.Module, folder: Path) -> None:
    """Before the export, since saving a model's code adds to its configuration."""
    folder.mkdir(parents=True, exist_ok=True)
    config = getattr(model, "config", None)
    if not hasattr(model, "peft_config"):
        for owner in filter(_has_own_code, (model, config)):
            custom_object_save(owner, folder, config)
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(folder)
    torch.save(trainer.args, folder / TRAINING_ARGS_NAME)


def _has_own_code(model_or_config: object) -> bool:
    """Whether `from_pretrained` needs its Python files, as with `trust_remote_code`."""
    return getattr(type(model_or_config), "_auto_class", None) is not None


def upload(folder: Path, place: api.Location) -> None:
    place.make_folder()
    for path in folder.iterdir():
        if path.is_dir():
            upload(path, place / path.name)
        else:
            with (place / path.name).replacing() as file:
                file.write(path.read_bytes())


class _Hub:
    """The stock Trainer's client. Only checkpoints go to a folder within the repository."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def upload_folder(self, **options: Any) -> Any:
        if options.get("path_in_repo"):
            options["delete_patterns"] = ["shardwise-*"]
        return self._client.upload_folder(**options)


def replacing_pushed_checkpoint() -> contextlib.AbstractContextManager[None]:
    """Each save's files have names of their own, so a push must delete the earlier ones."""
    client = stock.hf_api  # type: ignore[attr-defined]
    return replaced(stock, hf_api=lambda: _Hub(client()))
