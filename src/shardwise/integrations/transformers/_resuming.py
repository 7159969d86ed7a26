"""Which checkpoint a run resumes from, and where it goes on in its data and random numbers."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import trainer as stock
from transformers.trainer_utils import has_length

from shardwise._checkpoint.randomness import random_states, set_random_states
from shardwise._comm.world import current_mesh, init
from shardwise._log import warn
from shardwise.integrations.transformers import _folders
from shardwise.integrations.transformers._loader import RankLoader
from shardwise.integrations.transformers._position import Position


def back_to_these_random_states() -> Callable[[], None]:
    device = init().device
    return functools.partial(set_random_states, random_states(device), device)


class Resuming(transformers.Trainer):
    accelerator: Any
    optimizer: Any
    model: Any
    _resumed: Position | None = None  # if it says where to go on in the data
    _restore_random: Callable[[], None] | None = None
    _epoch_now: tuple[int, Any, str] | None = None  # its number, loader and generator
    _stock_optimizer: Path | None = None  # the stock Trainer's file, to load before sharding
    _stock_groups: list[dict[str, Any]]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._resumed = self._stock_optimizer = self._restore_random = self._epoch_now = None
        if not resume_from_checkpoint:
            return super().train(None, *args, **kwargs)
        chosen = resume_from_checkpoint
        with _folders.together("find the checkpoint to resume from"):
            if chosen is True and init().is_main:
                chosen = _folders.newest_complete(Path(str(self.args.output_dir)))
        folder = Path(current_mesh().all.all_gather_object("resume", str(chosen))[0])
        with _folders.together(f"resume from {folder}"):
            is_sharded, self._resumed = _folders.has_sharded_state(folder), Position.read(folder)
        if not is_sharded and (folder / stock.OPTIMIZER_NAME).exists():
            self._stock_optimizer = folder / stock.OPTIMIZER_NAME
        elif not is_sharded:
            warn(f"{folder} has no optimizer state, so the optimizer and its schedule start anew.")
        return super().train(str(folder), *args, **kwargs)

    def _restore_random_once(self) -> None:
        restore, self._restore_random = self._restore_random, None
        if restore:
            restore()

    def _load_stock_optimizer(self) -> None:
        """Before sharding."""
        if self._stock_optimizer:
            saved = torch.load(self._stock_optimizer, map_location="cpu", weights_only=True)
            self.optimizer.load_state_dict(saved)
            self._stock_groups = saved["param_groups"]

    def _load_stock_schedule(self, folder: Path) -> None:
        """After sharding, when a new scheduler has set the rates."""
        if self._stock_optimizer and self.lr_scheduler:
            for group, saved in zip(self.optimizer.param_groups, self._stock_groups, strict=True):
                group["lr"] = saved["lr"]
            state = torch.load(folder / stock.SCHEDULER_NAME, weights_only=True)
            self.lr_scheduler.load_state_dict(state)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        epochs, steps_per_epoch, *others, max_steps = super().set_initial_training_values(
            args, dataloader
        )
        position, batch = self._resumed, self.get_total_train_batch_size(args)
        if position and (position.epoch is None or not isinstance(dataloader, RankLoader)):
            self._resumed = None
        if position and position.global_batch != batch:
            warn(
                f"The global batch was {position.global_batch} samples and is now {batch}. "
                + (
                    "Training goes on with the next sample, in steps of the new size."
                    if self._resumed
                    else "This data loader resumes by steps, so samples are skipped or repeated."
                )
            )
        if self._resumed and bool(has_length(dataloader)):
            turns = dataloader.turns_after(self._resumed.samples)
            left = math.ceil(turns / args.gradient_accumulation_steps)
            epochs, max_steps = self._resumed.totals(
                left, steps_per_epoch, max_steps, fixed_steps=args.max_steps > 0
            )
        return epochs, steps_per_epoch, *others, max_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, RankLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        if not self._resumed:  # the stock Trainer's checkpoints count only steps
            size = dataloader.batch_size or self.args.train_batch_size
            dataloader.start_next_pass(num_batches * size * init().data_size)
        return dataloader

    def _start_epoch(self, loader: RankLoader, loop: dict[str, Any]) -> str:
        """Has all ranks draw one order, and that of the earlier run. Returns its generator."""
        self._restore_random_once()
        own = torch.get_rng_state()
        first = current_mesh().all.all_gather_object(
            "start an epoch", own.numpy().tobytes() if init().is_main else 0
        )
        generator, skip, resumed = first[0].hex(), 0, self._resumed
        if resumed and resumed.epoch == loop["epoch"] and not self.args.ignore_data_skip:
            generator, skip = resumed.generator or generator, resumed.samples
        wanted = torch.frombuffer(bytearray.fromhex(generator), dtype=torch.uint8)
        restore = back_to_these_random_states()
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
