"""The Trainer's options, and its public methods that change."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import trainer as stock
from transformers.dynamic_module_utils import custom_object_save
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from shardwise._checkpoint.export import export
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.recipe import recipe_for
from shardwise._checkpoint.storage import LocalPath, locate
from shardwise._comm.world import init
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.scaler import GradScaler
from shardwise._engine.shard import shard
from shardwise._errors import ArgumentError
from shardwise._log import warn_once
from shardwise._params.access import gathered
from shardwise._settings import Settings
from shardwise._torch.checkpoint import without_wrappers
from shardwise.compat.deepspeed._config import Config
from shardwise.compat.deepspeed._scaler import LossScaler
from shardwise.integrations._forwarding import options_of, take
from shardwise.integrations.transformers import _deepspeed, _folders, _private
from shardwise.integrations.transformers._accelerator import ShardedAccelerator
from shardwise.integrations.transformers._arguments import (
    find_other_tasks,
    join_world,
    refuse_conflicts,
)
from shardwise.integrations.transformers._patching import replaced
from shardwise.integrations.transformers._stopping import StopOnSignal


class TrainerMixin(_private.PrivateOverrides):
    """Shards a subclass of `transformers.Trainer`: `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    Besides that class's arguments it takes, by keyword, the options of `shard` (`stage`,
    `compute_dtype`, `offload`, ...) and of `init` (`tensor_parallel`, `replicas`, ...).

    Args:
        deepspeed: A DeepSpeed configuration, as a path or a dict; by default `args.deepspeed`.
    """

    def __init__(
        self,
        *args: Any,
        deepspeed: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _private.require_known_version()
        self._shard_options = self._given_options = take(options_of(shard), kwargs)
        self._init_options = take(options_of(init), kwargs)
        Settings(self._shard_options.get("stage", 3)).check()
        self._deepspeed_source = deepspeed
        self._config: Config | None = None
        self._configured_scheduler: Any = None
        super().__init__(*args, **kwargs)
        if self.args.enable_jit_checkpoint:
            self._stopping = StopOnSignal()
            self._stopping.replace_stock_callback(self)
        self._refuse_settings_given_twice()

    def _refuse_settings_given_twice(self) -> None:
        if sharded_form(self.optimizer) and self._shard_options:
            raise ArgumentError(
                f"The optimizer is sharded already, so {', '.join(self._shard_options)} cannot "
                "apply. Leave out the call of shard(), or the Trainer's options."
            )
        given = {
            "optimizer": self.optimizer or self.optimizer_cls_and_kwargs,
            "scheduler": self.lr_scheduler,
        }
        for section, own in given.items():
            if own and self._config and f"{section}.type" in self._config:
                raise ArgumentError(
                    f"The Trainer got its own {section}, and the DeepSpeed configuration has one "
                    "too. Remove one of them."
                )

    def create_accelerator_and_postprocess(self) -> None:
        args: Any = self.args
        find_other_tasks(args)
        refuse_conflicts(args, self.model, self._given_options)
        world = join_world(args, self._init_options)
        if args.deepspeed_plugin:  # DeepSpeed is installed, and the stock arguments engaged it
            args.deepspeed_plugin = None
            unset_hf_deepspeed_config()  # type: ignore[no-untyped-call]
            _private.set_up_devices_again(args)
        if args.world_size != world.size:  # transformers joins CPU ranks only if it is told to
            args.use_cpu, args.dataloader_pin_memory = True, False
            _private.set_up_devices_again(args)
        if source := self._deepspeed_source or args.deepspeed:
            self._config = _deepspeed.filled_from(args, Config(source), world.data_size)
            self._shard_options = _deepspeed.merged_options(self._config, self._given_options)
            self._config.report_ignored()
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = ShardedAccelerator
        self.gather_function = self._gather_for_metrics
        if self._config and self._config["fp16.enabled"]:
            self.accelerator.scaler = LossScaler(self._config)
        elif self.accelerator.scaler or self._shard_options.get("compute_dtype") == torch.float16:
            self.accelerator.scaler = GradScaler()
        elif args.fp16:
            warn_once(
                "As in the stock Trainer, fp16=True does nothing on a CPU. Pass "
                "compute_dtype=torch.float16 to the Trainer, or use bf16."
            )

    def _gather_for_metrics(self, values: Any) -> Any:
        return self.accelerator.gather_for_metrics(values, self.args.eval_use_gather_object)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self._config and "optimizer.type" in self._config and self.optimizer is None:
            trained = [param for param in self.model.parameters() if param.requires_grad]
            self.optimizer = self._config.optimizer(trained)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        is_open = self.lr_scheduler in (None, self._configured_scheduler)
        if self._config and "scheduler.type" in self._config and is_open:
            config = _deepspeed.with_step_counts(self.args, self._config, num_training_steps)
            self._configured_scheduler = config.scheduler(optimizer or self.optimizer)
            self.lr_scheduler = self._configured_scheduler
        return super().create_scheduler(num_training_steps, optimizer)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // init().tensor_size

    def floating_point_ops(self, inputs: Any) -> int:
        return 0 if self._shares and self._shares.is_repeat else super().floating_point_ops(inputs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        shares = self._new_shares()
        try:
            with replaced(self, _shares=shares), shares.evaluating():
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self.gather_function = self._gather_for_metrics

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Write a folder for `from_pretrained`. Every rank calls it."""
        given = self.args.output_dir if output_dir is None else output_dir
        folder = str(place := locate(str(given), resolve=False))
        model = without_wrappers(self.model)
        if (
            self._has_own_way_to_save()
            or (recipe := recipe_for(ModelState(model))).obstacle
            or recipe.caveat
        ):
            if not isinstance(place, LocalPath):
                raise ArgumentError(
                    f"This model or Trainer saves in its own way, which cannot write to {place}. "
                    "Pass a local folder."
                )
            warn_once("This model or Trainer saves in its own way, so each rank gathers the model.")
            with gathered(model):
                super().save_model(folder, *args, **kwargs)
            return
        with _folders.together(f"save to {folder}"):
            if self.args.should_save and isinstance(place, LocalPath):
                self._save_all_but_weights(model, place.path)
            elif self.args.should_save:
                with tempfile.TemporaryDirectory() as local:
                    self._save_all_but_weights(model, Path(local))
                    _upload(Path(local), place)
        export(folder, model, dtype=self._saved_dtype)
        with self._without_writing_the_model():
            super().save_model(folder, *args, **kwargs)  # for the Hub, and for subclasses

    def _save_all_but_weights(self, model: nn.Module, folder: Path) -> None:
        """Before the export, since saving a model's code adds to its configuration."""
        folder.mkdir(parents=True, exist_ok=True)
        config = getattr(model, "config", None)
        if not hasattr(model, "peft_config"):
            for owner in filter(_private.has_own_code, (model, config)):
                custom_object_save(owner, folder, config)
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, folder / stock.TRAINING_ARGS_NAME)


def _upload(folder: Path, place: Location) -> None:
    place.make_folder()
    for path in folder.iterdir():
        if path.is_dir():
            _upload(path, place / path.name)
        else:
            with (place / path.name).replacing() as file:
                file.write(path.read_bytes())


class Trainer(TrainerMixin):
    """`transformers.Trainer` with the options of `shard` and `init`; see `TrainerMixin`."""
