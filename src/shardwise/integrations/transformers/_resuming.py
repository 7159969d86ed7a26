"""Which checkpoint a run resumes from, and where it goes on in its data and random numbers."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import trainer as stock
from transformers.trainer_utils import has_length

from shardwise import _adapter_api as api
from shardwise._adapter_api import current_mesh, warn
from shardwise.integrations.transformers import _folders
from shardwise.integrations.transformers._folders import Position
from shardwise.integrations.transformers._loader import RankLoader, warn_if_undivided


class Resumption:
    """The state of one call of `train`, from the checkpoint that it resumes to those it saves."""

    def __init__(self) -> None:
        self.resumed: Position | None = None  # if the checkpoint says where to go on in the data
        self.restore_random: Callable[[], None] | None = None
        self.stock_optimizer: Path | None = None  # the stock Trainer's file
        self._epoch_now: tuple[int, Any, str] = 0, None, ""  # its number, loader and generator

    def find(self, chosen: object, output_dir: Path) -> Path:
        """`chosen` is a folder, or True for the newest. Rank 0's choice holds for all."""
        mesh = current_mesh()
        with _folders.together("find the checkpoint to resume from"):
            if chosen is True and mesh.world.is_main:
                chosen = _folders.newest_complete(output_dir)
        folder = Path(mesh.all.all_gather_object("resume", str(chosen))[0])
        with _folders.together(f"resume from {folder}"):
            is_sharded, self.resumed = _folders.has_sharded_state(folder), Position.read(folder)
        if not is_sharded and (folder / stock.OPTIMIZER_NAME).exists():
            self.stock_optimizer = folder / stock.OPTIMIZER_NAME
        elif not is_sharded:
            warn(f"{folder} has no optimizer state, so the optimizer and its schedule start anew.")
        return folder

    def restore_random_once(self) -> None:
        restore, self.restore_random = self.restore_random, None
        if restore:
            restore()

    def load_stock_optimizer(self, folder: Path, optimizer: Any, scheduler: Any) -> None:
        if self.stock_optimizer:
            saved = torch.load(self.stock_optimizer, map_location="cpu", weights_only=True)
            api.load_optimizer_state(getattr(optimizer, "optimizer", optimizer), saved)
        if self.stock_optimizer and scheduler:
            state = torch.load(folder / stock.SCHEDULER_NAME, weights_only=True)
            scheduler.load_state_dict(state)

    def training_values(self, values: Any, args: Any, dataloader: Any, batch: int) -> Any:
        """The stock Trainer's epochs and steps, corrected for an earlier global batch size."""
        epochs, steps_per_epoch, *others, max_steps = values
        position = self.resumed
        if position and (position.epoch is None or not isinstance(dataloader, RankLoader)):
            self.resumed = None
        if position and position.global_batch != batch:
            warn(
                f"The global batch was {position.global_batch} samples and is now {batch}. "
                + (
                    "Training goes on with the next sample, in steps of the new size."
                    if self.resumed
                    else "This data loader resumes by steps, so samples are skipped or repeated."
                )
            )
        if self.resumed and bool(has_length(dataloader)):
            turns = dataloader.turns_after(self.resumed.samples)
            left = math.ceil(turns / args.gradient_accumulation_steps)
            epochs, max_steps = self.resumed.totals(
                left, steps_per_epoch, max_steps, fixed_steps=args.max_steps > 0
            )
        return epochs, steps_per_epoch, *others, max_steps

    def start_epoch(self, trainer: Any, loop: dict[str, Any]) -> None:
        """`loop` holds the arguments of the stock `_run_epoch`, and is changed to skip samples."""
        loader, generator = loop["train_dataloader"], ""
        if isinstance(loader, RankLoader):
            generator = self._order_samples(trainer, loader, loop)
        else:
            warn_if_undivided(loader)
        self._epoch_now = loop["epoch"], loader, generator

    def _order_samples(self, trainer: Any, loader: RankLoader, loop: dict[str, Any]) -> str:
        """Make all ranks shuffle alike, and as the earlier run did. Returns the generator state."""
        self.restore_random_once()
        mesh, own = current_mesh(), torch.get_rng_state()
        sent = own.numpy().tobytes() if mesh.world.is_main else 0
        first = mesh.all.all_gather_object("start an epoch", sent)
        generator, skip, resumed = first[0].hex(), 0, self.resumed
        if resumed and resumed.epoch == loop["epoch"] and not trainer.args.ignore_data_skip:
            generator, skip = resumed.generator or generator, resumed.samples
        wanted = torch.frombuffer(bytearray.fromhex(generator), dtype=torch.uint8)
        restore = api.random_state_restorer()

        def go_on_with_own_numbers() -> None:
            restore()
            if not skip:  # as a stock loader draws its workers' seed
                torch.empty((), dtype=torch.int64).random_()

        is_own = not skip and wanted.equal(own)
        loader.start_next_pass(skip, None if is_own else go_on_with_own_numbers)
        torch.set_rng_state(wanted)
        if skip:
            accumulated = trainer.args.gradient_accumulation_steps
            batch = trainer.get_total_train_batch_size(trainer.args)
            done = round(skip / (accumulated * (loader.total_batch_size or 0) or batch))
            done = accumulated * max(1, min(done, trainer.state.global_step))
            loop["steps_trained_in_current_epoch"] = done
            with contextlib.suppress(TypeError):  # a stream has no length
                loop["steps_in_epoch"] = done + loader.turns_after(skip)
                loop["num_update_steps_per_epoch"] = math.ceil(loop["steps_in_epoch"] / accumulated)
        return str(generator)

    def position(self, trainer: Any) -> Position:
        batch = trainer.get_total_train_batch_size(trainer.args)
        position = Position(trainer.state.global_step, batch, not trainer.args.save_only_model)
        epoch, loader, generator = self._epoch_now
        if isinstance(loader, RankLoader) and loader.end_of_dataloader:
            position.epoch = epoch + 1
        elif isinstance(loader, RankLoader):
            position.epoch, position.samples = epoch, loader.samples_done
            position.generator = generator
        return position
