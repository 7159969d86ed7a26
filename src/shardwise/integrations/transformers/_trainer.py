"""The Trainer: its options, and every method of the stock one that it overrides."""

import functools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import trainer as stock
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import shardwise as sw
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh, group_size, warn_once
from shardwise.compat.deepspeed._config import Config
from shardwise.compat.deepspeed._scaler import LossScaler
from shardwise.integrations.accelerate._weights import only_dtype
from shardwise.integrations.transformers import _arguments, _folders, _private
from shardwise.integrations.transformers._accelerator import TrainerAccelerator
from shardwise.integrations.transformers._private import replaced
from shardwise.integrations.transformers._resuming import Resumption
from shardwise.integrations.transformers._shares import Shares
from shardwise.integrations.transformers._stopping import StopOnSignal
from shardwise.integrations.transformers._trl.support import TrlSupport


def _nothing(*_: object, **__: object) -> None:
    pass


class TrainerMixin(TrlSupport):
    """Shards a subclass of `transformers.Trainer`: `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    Besides that class's arguments it takes, by keyword, the options of `shard` (`stage`,
    `compute_dtype`, `offload`, ...) and of `init` (`tensor_parallel`, `context_parallel`,
    `expert_parallel`, ...), and `experts` as for `expert_parallel`.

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
        self._shard_options = self._given_options = api.take(api.SHARD_OPTIONS, kwargs)
        self._init_options = api.take(api.INIT_OPTIONS, kwargs)
        self._experts = kwargs.pop("experts", None)
        api.check_stage(self._shard_options.get("stage", 3))
        self._deepspeed_source = deepspeed
        self._config: Config | None = None
        self._configured_scheduler: Any = None
        self._resumption = Resumption()
        self._shares: Shares | None = None
        self._stopping: StopOnSignal | None = None
        super().__init__(*args, **kwargs)
        if self.args.enable_jit_checkpoint:
            self._stopping = StopOnSignal()
            self._stopping.replace_stock_callback(self)
        _arguments.refuse_given_twice(self, self._shard_options, self._config)

    # Setting up.

    def create_accelerator_and_postprocess(self) -> None:
        args: Any = self.args
        _arguments.find_other_tasks(args)
        _arguments.refuse_conflicts(args, self.model, self._given_options)
        world = _arguments.init_world(args, self._init_options)
        if args.deepspeed_plugin:  # DeepSpeed is installed, and the stock arguments engaged it
            args.deepspeed_plugin = None
            unset_hf_deepspeed_config()  # type: ignore[no-untyped-call]
            _private.set_up_devices_again(args)
        if args.world_size != world.size:  # transformers joins CPU ranks only if it is told to
            args.use_cpu, args.dataloader_pin_memory = True, False
            _private.set_up_devices_again(args)
        if source := self._deepspeed_source or args.deepspeed:
            self._config = _arguments.filled_from(args, Config(source), world.data_size)
            self._shard_options = _arguments.merged_options(self._config, self._given_options)
            self._config.report_ignored()
        options = self._shard_options | {"experts": self._experts}
        ours = functools.partial(TrainerAccelerator, self, **options)
        with replaced(stock, Accelerator=ours):
            super().create_accelerator_and_postprocess()
        self.gather_function = self._gather_for_metrics
        if self._config and self._config["fp16.enabled"]:
            self.accelerator.scaler = LossScaler(self._config)
        elif args.fp16 and not self.accelerator.scaler:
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
            config = _arguments.with_step_counts(self.args, self._config, num_training_steps)
            self._configured_scheduler = config.scheduler(optimizer or self.optimizer)
            self.lr_scheduler = self._configured_scheduler
        return super().create_scheduler(num_training_steps, optimizer)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`shard` moves the trained model, a unit at a time. Subclasses also move a teacher."""
        if self.model is not None and model is not self.model:
            is_beside_model = device == getattr(self.model, "device", None)
            super()._move_model_to_device(model, self.args.device if is_beside_model else device)

    def _shard_model(self) -> None:
        """For inference. Training shards it again, with its optimizer."""
        self.accelerator._shard([self.model], [], for_evaluation=True)

    # The training loop.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._resumption, folder = Resumption(), None
        if chosen := resume_from_checkpoint:
            folder = str(self._resumption.find(chosen, Path(str(self.args.output_dir))))
        return super().train(folder, *args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        batch = self.get_total_train_batch_size(args)
        return self._resumption.training_values(values, args, dataloader, batch)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // group_size(sw.init())

    def floating_point_ops(self, inputs: Any) -> int:
        return 0 if self._shares and self._shares.is_repeat else super().floating_point_ops(inputs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._shard_model()  # the stock loop prepares it only if it has prepared no other model
        shares = Shares(self)
        try:
            with replaced(self, _shares=shares), shares.evaluating():
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self.gather_function = self._gather_for_metrics

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if self._shares and (share := self._shares.in_evaluation):
            return share.items
        return super()._get_num_items_in_batch(batch_samples, device)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        compare = stock.compare_trainer_and_checkpoint_args  # type: ignore[attr-defined]
        resumed = self._resumption.resumed

        def compare_all_but_batch_size(arguments: Any, state: Any) -> None:
            if resumed:  # only the global batch matters, and that has been compared
                state.train_batch_size = arguments.train_batch_size
            compare(arguments, state)  # type: ignore[no-untyped-call]

        with replaced(stock, compare_trainer_and_checkpoint_args=compare_all_but_batch_size):
            by_steps = super()._init_training_state(*args, **kwargs)
        return (resumed.epoch or 0, 0) if resumed else by_steps

    def _run_epoch(self, **loop: Any) -> None:  # type: ignore[override]
        if self.state.global_step >= self.state.max_steps:  # resumed from the last checkpoint
            self.control.should_training_stop = True
            return
        self._resumption.start_epoch(self, loop)
        shares = Shares(self)
        with (
            replaced(self, _shares=shares),
            replaced(stock, skip_first_batches=self._skip_first_batches),
            shares.training(),
            self.accelerator.scaling_steps(),
        ):
            super()._run_epoch(**loop)  # type: ignore[no-untyped-call]
        if self._stopping and sw.should_stop():
            self._stopping.has_stopped = self.control.should_training_stop = True
            if not self._stopping.is_saved:
                self._save_checkpoint(loop["model"], loop["trial"])
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _skip_first_batches(self, dataloader: Any, num_batches: int) -> Any:
        if self._resumption.resumed:  # by samples; the stock Trainer's checkpoints count only steps
            return dataloader
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # The stock method takes the steps since the last log from this rank alone.
        self._tr_loss = self.accelerator.gather(self._tr_loss).mean()
        # With a limit of one it would keep the best checkpoint, and not that to resume from.
        stopped = self._stopping and self._stopping.has_stopped
        with replaced(self.args, save_total_limit=None if stopped else self.args.save_total_limit):
            return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    # Saving.

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Write a folder for `from_pretrained`. Every rank calls it."""
        given = self.args.output_dir if output_dir is None else output_dir
        folder = str(place := api.locate(str(given), resolve=False))
        model = api.without_wrappers(self.model)
        if type(self)._save is not transformers.Trainer._save or not api.can_export(model):
            if not isinstance(place, api.LocalPath):
                raise ArgumentError(
                    f"This model or Trainer saves in its own way, which cannot write to {place}. "
                    "Pass a local folder."
                )
            warn_once("This model or Trainer saves in its own way, so each rank gathers the model.")
            with sw.gathered(model):
                super().save_model(folder, *args, **kwargs)
            return
        with _folders.together(f"save to {folder}"):
            if self.args.should_save and isinstance(place, api.LocalPath):
                _folders.save_all_but_weights(self, model, place.path)
            elif self.args.should_save:
                with tempfile.TemporaryDirectory() as local:
                    _folders.save_all_but_weights(self, model, Path(local))
                    _folders.upload(Path(local), place)
        sw.export(folder, model, dtype=only_dtype(model))
        with replaced(self, _save=_nothing):
            super().save_model(folder, *args, **kwargs)  # for the Hub, and for subclasses

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run, name = Path(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        mesh = current_mesh()
        staging = api.new_staging_folder(mesh.all, run)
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
        mesh.all.all_gather_object("written the checkpoint")
        with _folders.together(f"finish {run / name}"):
            if mesh.world.is_main:
                self.state.save_to_json(str(staging / name / stock.TRAINER_STATE_NAME))
                self._resumption.position(self).write(staging / name)
                _folders.commit(staging / name, run / name)
                if self.args.push_to_hub:
                    with _folders.replacing_pushed_checkpoint():
                        self._push_from_checkpoint(str(run / name))
                if self.args.save_total_limit:
                    _folders.set_aside_damaged(run)
                rotate = stock.rotate_checkpoints  # type: ignore[attr-defined]
                rotate(str(run), self.args.save_total_limit, best, use_mtime=True)

    # Loading.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """Sharded state is loaded later, once the model is sharded."""
        folder, model = Path(resume_from_checkpoint), args[0] if args else kwargs.get("model")
        if not _folders.has_sharded_state(folder) and not api.load_converted(
            folder, self.model if model is None else model
        ):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if not _folders.has_sharded_state(folder := Path(checkpoint)):
            self._resumption.load_stock_optimizer(folder, self.optimizer, self.lr_scheduler)
            return
        extra = {"scheduler": self.lr_scheduler}
        _folders.load_sharded_state(folder, self.model, self.optimizer, extra)
        self._resumption.restore_random = api.random_state_restorer()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        self._resumption.restore_random_once()
        if checkpoint and not _folders.Position.read(Path(checkpoint)):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        folder = Path(str(self.state.best_model_checkpoint))
        if _folders.has_sharded_state(folder):
            restore = api.random_state_restorer()
            _folders.load_sharded_state(folder, self.model)
            restore()
        elif not api.load_converted(folder, self.model):  # the stock method would skip such weights
            super()._load_best_model()


class Trainer(TrainerMixin):
    """`transformers.Trainer` with the options of `shard` and `init`; see `TrainerMixin`."""
