"""Every use of a private name of `transformers.Trainer` and `TrainingArguments`."""

import contextlib
import functools
import inspect
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import trainer as stock

from shardwise._checkpoint.randomness import random_states, set_random_states
from shardwise._comm.world import init, world_group
from shardwise._errors import ShardwiseError
from shardwise.integrations.transformers import _folders
from shardwise.integrations.transformers._loader import RankLoader
from shardwise.integrations.transformers._patching import replaced
from shardwise.integrations.transformers._position import Position
from shardwise.integrations.transformers._shares import Shares

TESTED_VERSION = "5.27"
# Methods of the stock Trainer, each with the parameters that we go by.
_NEEDED = {
    "_get_num_items_in_batch": "batch_samples device",
    "_get_output_dir": "trial",
    "_init_training_state": "",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_move_model_to_device": "model device",
    "_push_from_checkpoint": "",
    "_run_epoch": "epoch train_dataloader steps_in_epoch num_update_steps_per_epoch "
    "epochs_trained steps_trained_in_current_epoch",
    "_save": "output_dir",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "",
    "_save_rng_state": "",
    "_track_num_input_tokens": "inputs",
    "_wrap_model": "model training",
    "get_batch_samples": "",
    "get_resumed_dataloader": "dataloader num_batches",
    "get_total_train_batch_size": "args",
    "set_initial_training_values": "args dataloader",
}


def require_known_version() -> None:
    def fits(name: str, wanted: str) -> bool:
        method = getattr(transformers.Trainer, name, None)
        return callable(method) and {*wanted.split()} <= {*inspect.signature(method).parameters}

    missing = [f"Trainer.{name}" for name, wanted in _NEEDED.items() if not fits(name, wanted)]
    missing += [name for name in ["rotate_checkpoints"] if not hasattr(stock, name)]
    if missing:
        raise ShardwiseError(
            f"transformers {transformers.__version__} lacks or has changed {', '.join(missing)}, "
            f"which Shardwise's Trainer relies on. Install 'transformers=={TESTED_VERSION}.*'."
        )


def set_up_devices_again(args: Any) -> None:
    vars(args).pop("_setup_devices", None)
    with replaced(args, deepspeed=None):
        args.device  # noqa: B018


def _nothing(*_: object, **__: object) -> None:
    pass


class PrivateOverrides(transformers.Trainer):
    accelerator: Any
    optimizer: Any
    model: Any
    _resumed: Position | None = None  # if it says where to go on in the data
    _restore_random: Callable[[], None] | None = None
    _shares: Shares | None = None
    _epoch_now: tuple[int, Any, str] | None = None  # its number, loader and generator

    def _shard(self, training: bool) -> None:
        raise NotImplementedError

    def _load_stock_optimizer(self, folder: Path) -> None:
        raise NotImplementedError

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`shard` moves it, a unit at a time."""

    def _wrap_model(self, model: nn.Module, training: bool = True, *_: Any, **__: Any) -> nn.Module:
        """Called once the optimizer exists, and before each evaluation."""
        self._shard(training)
        return model

    # Batches.

    def _new_shares(self) -> Shares:
        def count_items(batches: list[Any]) -> Any:
            return self._get_num_items_in_batch(batches, self.args.device)

        return Shares(self, count_items, getattr(self, "_loss_shifts_labels", False))

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if self._shares and (share := self._shares.in_evaluation):
            return share.items
        return super()._get_num_items_in_batch(batch_samples, device)

    def _track_num_input_tokens(self, inputs: Mapping[str, Any]) -> None:
        if self._shares and self._shares.is_repeat:
            inputs = {
                name: value[:0] if isinstance(value, Tensor) and value.dim() else value
                for name, value in inputs.items()
            }
        super()._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        by_steps = super()._init_training_state(*args, **kwargs)
        return (self._resumed.epoch or 0, 0) if self._resumed else by_steps

    def _run_epoch(self, **loop: Any) -> None:  # type: ignore[override]
        if self.state.global_step >= self.state.max_steps:  # resumed from the last checkpoint
            self.control.should_training_stop = True
            return
        loader, generator = loop["train_dataloader"], ""
        if isinstance(loader, RankLoader):
            generator = self._start_epoch(loader, loop)
        self._epoch_now = loop["epoch"], loader, generator
        shares = self._new_shares()
        with replaced(self, _shares=shares), shares.training(), self.accelerator.scaling_steps():
            super()._run_epoch(**loop)  # type: ignore[no-untyped-call]

    def _start_epoch(self, loader: RankLoader, loop: dict[str, Any]) -> str:
        """Has all ranks draw one order, and that of the earlier run. Returns its generator."""
        self._load_rng_state(None)
        own = torch.get_rng_state()
        first = world_group().meet("start an epoch", own.numpy().tobytes() if init().is_main else 0)
        generator, skip, resumed = first[0].hex(), 0, self._resumed
        if resumed and resumed.epoch == loop["epoch"] and not self.args.ignore_data_skip:
            generator, skip = resumed.generator or generator, resumed.samples
        wanted = torch.frombuffer(bytearray.fromhex(generator), dtype=torch.uint8)
        restore = functools.partial(set_random_states, random_states(init().device), init().device)
        loader.start_next_pass(skip, restore if skip or not wanted.equal(own) else None)
        torch.set_rng_state(wanted)
        if skip:
            accumulated = self.args.gradient_accumulation_steps
            done = round(skip / self.get_total_train_batch_size(self.args))
            done = accumulated * max(1, min(done, self.state.global_step))
            loop["steps_trained_in_current_epoch"] = done
            with contextlib.suppress(TypeError):  # a stream has no length
                loop["steps_in_epoch"] = done + loader.turns_after(skip)
                loop["num_update_steps_per_epoch"] = math.ceil(loop["steps_in_epoch"] / accumulated)
        return str(generator)

    def _position(self) -> Position:
        batch = self.get_total_train_batch_size(self.args)
        position = Position(self.state.global_step, batch, not self.args.save_only_model)
        epoch, loader, generator = self._epoch_now or (0, None, "")
        if isinstance(loader, RankLoader) and loader.end_of_dataloader:
            position.epoch = epoch + 1
        elif isinstance(loader, RankLoader):
            position.epoch, position.samples = epoch, loader.samples_done
            position.generator = generator
        return position

    # Saving.

    def _has_own_way_to_save(self) -> bool:
        return type(self)._save is not transformers.Trainer._save

    def _without_writing_the_model(self) -> contextlib.AbstractContextManager[None]:
        return replaced(self, _save=_nothing)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run, name = Path(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        staging, is_main = run / _folders.STAGING, init().is_main
        with _folders.together(f"clear {staging}"):
            if is_main and staging.exists():
                shutil.rmtree(staging)
        if not self.args.save_only_model:
            extra = {"scheduler": self.lr_scheduler}
            _folders.save_sharded_state(staging / name, self.model, self.optimizer, extra)
        best = self.state.best_model_checkpoint
        with replaced(
            self,
            _get_output_dir=lambda trial: str(staging),
            _save_optimizer_and_scheduler=_nothing,
            _save_rng_state=_nothing,
            _push_from_checkpoint=_nothing,
        ):
            super()._save_checkpoint(model, trial)
        best_folder = run / f"checkpoint-{self.state.best_global_step}"
        if best_folder.name == name or best_folder.exists():
            best = str(best_folder)
        self.state.best_model_checkpoint = best
        world_group().meet("written the checkpoint")
        with _folders.together(f"finish {run / name}"):
            if is_main:
                self.state.save_to_json(str(staging / name / stock.TRAINER_STATE_NAME))
                self._position().write(staging / name)
                _folders.commit(staging / name, run / name)
                if self.args.push_to_hub:
                    self._push_from_checkpoint(str(run / name))
                rotate = stock.rotate_checkpoints  # type: ignore[attr-defined]
                rotate(str(run), self.args.save_total_limit, best, use_mtime=True)

    # Loading.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """Sharded state is loaded later, once the model is sharded."""
        if not _folders.has_sharded_state(Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if not _folders.has_sharded_state(folder := Path(checkpoint)):
            self._load_stock_optimizer(folder)
            return
        extra = {"scheduler": self.lr_scheduler}
        _folders.load_sharded_state(folder, self.model, self.optimizer, extra)
        device = init().device
        self._restore_random = functools.partial(set_random_states, random_states(device), device)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        restore, self._restore_random = self._restore_random, None
        if restore:
            restore()
        elif checkpoint and not Position.read(Path(checkpoint)):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        folder, device = Path(str(self.state.best_model_checkpoint)), init().device
        if _folders.has_sharded_state(folder):
            states = random_states(device)
            _folders.load_sharded_state(folder, self.model)
            set_random_states(states, device)
        else:
            super()._load_best_model()
