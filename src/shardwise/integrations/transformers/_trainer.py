"""The Trainer's options, and its public methods that change."""

import inspect
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from torch import nn
from transformers import trainer as stock
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import has_length

from shardwise._checkpoint.export import export
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.recipe import recipe_for
from shardwise._comm.world import init, world_group
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.scaler import GradScaler
from shardwise._engine.settings import Settings
from shardwise._engine.shard import shard
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._log import warn, warn_once
from shardwise._params.gathered import gathered
from shardwise._params.splitting import tensor_parallel
from shardwise._tensor.example import example_call
from shardwise._tensor.parameter import split_of
from shardwise._tensor.randomness import same_random_state_after
from shardwise._torch.checkpoint import without_wrappers
from shardwise.compat.deepspeed._config import Config
from shardwise.compat.deepspeed._scaler import LossScaler
from shardwise.integrations.transformers import _deepspeed, _folders, _private
from shardwise.integrations.transformers._accelerator import ShardedAccelerator, has_engine
from shardwise.integrations.transformers._arguments import join_world, refuse_conflicts
from shardwise.integrations.transformers._loader import RankLoader
from shardwise.integrations.transformers._patching import replaced
from shardwise.integrations.transformers._position import Position


def _take_options(function: Any, given: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    return {name: given.pop(name) for name in names if name in given}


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
        self._shard_options = self._given_options = _take_options(shard, kwargs)
        self._init_options = _take_options(init, kwargs)
        Settings(self._shard_options.get("stage", 3)).check()
        self._deepspeed_source = deepspeed
        self._config: Config | None = None
        self._configured_scheduler: Any = None
        self._stock_optimizer: Path | None = None  # a file to load before sharding
        self._stock_groups: list[dict[str, Any]] = []
        self._saved_dtype: torch.dtype | None = None
        super().__init__(*args, **kwargs)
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

    def _shard(self, training: bool) -> None:
        model, optimizer = without_wrappers(self.model), self.optimizer
        if sharded := sharded_form(optimizer):
            if training and self._stock_optimizer:
                raise CheckpointError(
                    f"{self._stock_optimizer} cannot be loaded into an optimizer that is sharded "
                    "already. Resume with a new Trainer, before anything else."
                )
            self.optimizer = self.accelerator.sharded = sharded
            return
        if has_engine(model) and not training:
            return
        if not has_engine(model):
            tensors = filter(torch.is_tensor, model.state_dict(keep_vars=True).values())
            dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
            self._saved_dtype = dtypes.pop() if len(dtypes) == 1 else None
        if training and self._stock_optimizer:
            saved = torch.load(self._stock_optimizer, map_location="cpu", weights_only=True)
            optimizer.load_state_dict(saved)
            self._stock_groups = saved["param_groups"]
        if init().tensor_size > 1 and not any(map(split_of, model.parameters())):
            tensor_parallel(model, example_inputs=self._example_inputs(model))
        if training:
            self.optimizer = self.accelerator.sharded = shard(
                model, optimizer, **self._shard_options
            )
        else:
            self._shard_for_evaluation(model)

    def _example_inputs(self, model: nn.Module) -> Any:
        """A batch to trace, for a model that does not say what inputs it takes."""
        if example_call(model, None) is not None or not has_length(self.train_dataset):
            return None
        with same_random_state_after():
            batch = next(iter(self.get_train_dataloader()))
        return send_to_device(batch, next(model.parameters()).device)

    def _shard_for_evaluation(self, model: nn.Module) -> None:
        """`train` shards it again, with the optimizer."""
        options = self._shard_options | {"step_in_backward": False}
        trained = [param for param in model.parameters() if param.requires_grad]
        # Only weights that an optimizer holds keep their fp32 values under a `compute_dtype`.
        holder = torch.optim.SGD(trained) if trained and options.get("compute_dtype") else None
        if holder is None:
            options = {name: value for name, value in options.items() if "offload" not in name}
        shard(model, holder, **options)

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

    # Resuming.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._resumed = self._stock_optimizer = self._restore_random = self._epoch_now = None
        if not resume_from_checkpoint:
            return super().train(None, *args, **kwargs)
        chosen = resume_from_checkpoint
        with _folders.together("find the checkpoint to resume from"):
            if chosen is True and init().is_main:
                chosen = _folders.newest_complete(Path(str(self.args.output_dir)))
        folder = Path(world_group().meet("resume", str(chosen))[0])
        with _folders.together(f"resume from {folder}"):
            is_sharded, self._resumed = _folders.has_sharded_state(folder), Position.read(folder)
        if not is_sharded and (folder / stock.OPTIMIZER_NAME).exists():
            self._stock_optimizer = folder / stock.OPTIMIZER_NAME
        elif not is_sharded:
            warn(f"{folder} has no optimizer state, so the optimizer and its schedule start anew.")
        return super().train(str(folder), *args, **kwargs)

    def _load_stock_optimizer(self, folder: Path) -> None:
        """The rest of it: its state was loaded before sharding, and a new scheduler set rates."""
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

    # Saving.

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Write a folder for `from_pretrained`. Every rank calls it."""
        folder = str(self.args.output_dir if output_dir is None else output_dir)
        model = without_wrappers(self.model)
        library = getattr(getattr(model, "save_pretrained", None), "__module__", "transformers")
        if (
            self._has_own_way_to_save()
            or library.partition(".")[0] not in ("transformers", "peft")
            or recipe_for(ModelState(model)).obstacle
        ):
            warn_once("This model or Trainer saves in its own way, so each rank gathers the model.")
            with gathered(model):
                super().save_model(folder, *args, **kwargs)
            return
        export(folder, model, dtype=self._saved_dtype)
        with _folders.together(f"save to {folder}"):
            if self.args.should_save:
                collators_own = getattr(self.data_collator, "tokenizer", None)
                processor = (
                    collators_own if self.processing_class is None else self.processing_class
                )
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, Path(folder, stock.TRAINING_ARGS_NAME))
        with self._without_writing_the_model():
            super().save_model(folder, *args, **kwargs)  # for the Hub, and for subclasses


class Trainer(TrainerMixin):
    """`transformers.Trainer` with the options of `shard` and `init`; see `TrainerMixin`."""
