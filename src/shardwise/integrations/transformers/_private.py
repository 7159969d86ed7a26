"""Every use of a private name of `transformers.Trainer` and `TrainingArguments`."""

import contextlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import trainer as stock

from shardwise._checkpoint.export_reading import load_converted
from shardwise._checkpoint.staging import new_staging_folder
from shardwise._comm.world import current_mesh, init, should_stop
from shardwise._errors import ShardwiseError
from shardwise.integrations.transformers import _folders
from shardwise.integrations.transformers._division import warn_if_undivided
from shardwise.integrations.transformers._loader import RankLoader
from shardwise.integrations.transformers._patching import replaced
from shardwise.integrations.transformers._position import Position
from shardwise.integrations.transformers._resuming import back_to_these_random_states
from shardwise.integrations.transformers._sharding import Sharding
from shardwise.integrations.transformers._shares import Shares
from shardwise.integrations.transformers._stopping import StopOnSignal

TESTED_VERSION = "5.27"
# Methods of the stock Trainer, each with the parameters that we go by.
_NEEDED = {
    "_finalize_training": "",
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
_NEEDED_FUNCTIONS = "compare_trainer_and_checkpoint_args", "rotate_checkpoints"


def require_known_version() -> None:
    def fits(name: str, wanted: str) -> bool:
        method = getattr(transformers.Trainer, name, None)
        return callable(method) and {*wanted.split()} <= {*inspect.signature(method).parameters}

    missing = [f"Trainer.{name}" for name, wanted in _NEEDED.items() if not fits(name, wanted)]
    missing += [name for name in _NEEDED_FUNCTIONS if not hasattr(stock, name)]
    if missing:
        raise ShardwiseError(
            f"transformers {transformers.__version__} lacks or has changed {', '.join(missing)}, "
            f"which Shardwise's Trainer relies on. Install 'transformers=={TESTED_VERSION}.*'."
        )


def set_up_devices_again(args: Any) -> None:
    vars(args).pop("_setup_devices", None)
    with replaced(args, deepspeed=None):
        args.device  # noqa: B018


def has_own_code(model_or_config: object) -> bool:
    """Whether `from_pretrained` needs its Python files, as with `trust_remote_code`."""
    return getattr(type(model_or_config), "_auto_class", None) is not None


def _nothing(*_: object, **__: object) -> None:
    pass


class PrivateOverrides(Sharding):
    _shares: Shares | None = None
    _stopping: StopOnSignal | None = None

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`shard` moves the trained model, a unit at a time. Subclasses also move a teacher."""
        if self.model is not None and model is not self.model:
            is_beside_model = device == getattr(self.model, "device", None)
            super()._move_model_to_device(model, self.args.device if is_beside_model else device)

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
        compare = stock.compare_trainer_and_checkpoint_args  # type: ignore[attr-defined]

        def compare_all_but_batch_size(arguments: Any, state: Any) -> None:
            if self._resumed:  # only the global batch matters, and that has been compared
                state.train_batch_size = arguments.train_batch_size
            compare(arguments, state)  # type: ignore[no-untyped-call]

        with replaced(stock, compare_trainer_and_checkpoint_args=compare_all_but_batch_size):
            by_steps = super()._init_training_state(*args, **kwargs)
        return (self._resumed.epoch or 0, 0) if self._resumed else by_steps

    def _run_epoch(self, **loop: Any) -> None:  # type: ignore[override]
        if self.state.global_step >= self.state.max_steps:  # resumed from the last checkpoint
            self.control.should_training_stop = True
            return
        loader, generator = loop["train_dataloader"], ""
        if isinstance(loader, RankLoader):
            generator = self._start_epoch(loader, loop)
        else:
            warn_if_undivided(loader)
        self._epoch_now = loop["epoch"], loader, generator
        shares = self._new_shares()
        with replaced(self, _shares=shares), shares.training(), self.accelerator.scaling_steps():
            super()._run_epoch(**loop)  # type: ignore[no-untyped-call]
        if self._stopping and should_stop():
            self._stopping.has_stopped = self.control.should_training_stop = True
            if not self._stopping.is_saved:
                self._save_checkpoint(loop["model"], loop["trial"])
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # The stock method takes the steps since the last log from this rank alone.
        self._tr_loss = self.accelerator.gather(self._tr_loss).mean()
        # With a limit of one it would keep the best checkpoint, and not that to resume from.
        limit = (
            None if self._stopping and self._stopping.has_stopped else self.args.save_total_limit
        )
        with replaced(self.args, save_total_limit=limit):
            return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    # Saving.

    def _has_own_way_to_save(self) -> bool:
        return type(self)._save is not transformers.Trainer._save

    def _without_writing_the_model(self) -> contextlib.AbstractContextManager[None]:
        return replaced(self, _save=_nothing)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run, name = Path(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        staging, is_main = new_staging_folder(current_mesh().all, run), init().is_main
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
        current_mesh().all.all_gather_object("written the checkpoint")
        with _folders.together(f"finish {run / name}"):
            if is_main:
                self.state.save_to_json(str(staging / name / stock.TRAINER_STATE_NAME))
                self._position().write(staging / name)
                _folders.commit(staging / name, run / name)
                if self.args.push_to_hub:
                    self._push_from_checkpoint(str(run / name))
                if self.args.save_total_limit:
                    _folders.spare_damaged(run)
                rotate = stock.rotate_checkpoints  # type: ignore[attr-defined]
                rotate(str(run), self.args.save_total_limit, best, use_mtime=True)

    # Loading.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """Sharded state is loaded later, once the model is sharded."""
        folder, model = Path(resume_from_checkpoint), args[0] if args else kwargs.get("model")
        if not _folders.has_sharded_state(folder) and not load_converted(
            folder, self.model if model is None else model
        ):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if not _folders.has_sharded_state(folder := Path(checkpoint)):
            self._load_stock_schedule(folder)
            return
        extra = {"scheduler": self.lr_scheduler}
        _folders.load_sharded_state(folder, self.model, self.optimizer, extra)
        self._restore_random = back_to_these_random_states()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        self._restore_random_once()
        if checkpoint and not Position.read(Path(checkpoint)):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        folder = Path(str(self.state.best_model_checkpoint))
        if _folders.has_sharded_state(folder):
            restore = back_to_these_random_states()
            _folders.load_sharded_state(folder, self.model)
            restore()
        elif not load_converted(folder, self.model):  # the stock method would skip such weights
            super()._load_best_model()
