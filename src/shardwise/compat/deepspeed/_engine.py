"""The object that a DeepSpeed script trains through. It only calls the sharded optimizer."""

import contextlib
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shardwise import ShardedOptimizer, ShardwiseError, init, load, save
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh, ignore, warn, warn_once
from shardwise.compat.deepspeed import _checkpoints as files
from shardwise.compat.deepspeed._config import BatchSizes, Config
from shardwise.compat.deepspeed._scaler import LossScaler

_OURS = "deepspeed_engine"  # in `extra`, beside the client's state
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_GATHER = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
_LOADING_PROCESSES = 2  # DeepSpeed's number, on which random transforms depend


class _ModuleWrapper(nn.Module):
    """Attributes that it lacks are those of `module`."""

    def __getattr__(self, name: str) -> Any:
        with_module = name != "module" and not name.startswith("__")
        try:
            return super().__getattr__(name)
        except AttributeError:
            if with_module and hasattr(self.module, name):
                return getattr(self.module, name)
            raise


class DeepSpeedEngine(_ModuleWrapper):
    """What `initialize` returns first. Attributes that it lacks are those of `module`."""

    def __init__(self, *_parts: Any) -> None:
        super().__init__()
        module, config, optimizer, basic_optimizer, lr_scheduler = _parts
        world = init()
        self.module, self.training = module, module.training
        self.optimizer: ShardedOptimizer | None = optimizer
        self.basic_optimizer: Optimizer | None = basic_optimizer
        self.lr_scheduler = lr_scheduler
        self.training_dataloader: DataLoader[Any] | None = None
        self.collate_fn: Callable[..., Any] | None = None
        self._config: Config = config
        self.config = config.tree
        self.device, self.global_rank, self.world_size = world.device, world.rank, world.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", world.device.index or 0))
        self.dp_world_size = world.data_size
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._accumulated = 0  # micro-steps since the last boundary
        self._batch: BatchSizes = config.batch_sizes(world.data_size)
        self._scaler = LossScaler(config) if optimizer and config["fp16.enabled"] else None
        self._boundary: bool | None = None  # set by the script, in place of counting
        self._step_applied = False
        self._norm: Tensor | None = None
        self._backward_called = self._outputs_reached = False  # in this micro-step
        self._skips_overflow = self._scaler is None and (
            config["zero_optimization.stage"] == 3
            or (config["bf16.enabled"] and config["bf16.check_grad_overflow"])
        )
        self._show_scale()
        self._with_gradient: list[Tensor] = []  # one parameter that had one at the last `step`
        if self.optimizer is not None and self.zero_optimization_stage() == 2:
            vars(self.optimizer)["zero_grad"] = self.zero_grad

    def _show_scale(self, overflow: bool = False) -> None:
        """Scripts read these from the optimizer."""
        if self.optimizer is not None:
            scale = self._scaler.cur_scale if self._scaler else 1.0
            vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=overflow)

    # Training.

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        outputs = self.module(*inputs, **kwargs)
        if self._scaler or self._batch.accumulation > 1:
            for output in api.leaves(outputs):
                if isinstance(output, Tensor) and output.grad_fn is not None:
                    output.register_hook(self._note_gradient)
        return outputs

    def _note_gradient(self, _gradient: Tensor) -> None:
        self._outputs_reached = True

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Add the gradients of `loss` divided by the accumulation steps, and return that loss."""
        optimizer = self._trained("backward")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise ArgumentError(f"backward() takes the loss, a tensor of one element, not {found}.")
        if self._keeps_gradients and any(param.grad is None for param in self._with_gradient):
            raise ShardwiseError(
                "The gradients of an unfinished accumulation were cleared. Remove that call of "
                "zero_grad(): engine.step() clears them after each update."
            )
        if scale_wrt_gas:
            loss = loss / self._batch.accumulation
        # Only stage 1 holds whole gradients anyway, and so can put off sending them for free.
        defer = self.zero_optimization_stage() < 2 and not self.is_gradient_accumulation_boundary()
        self._backward_called = True
        with optimizer.no_sync() if defer else contextlib.nullcontext():
            (self._scaler.scale(loss) if self._scaler else loss).backward(retain_graph=retain_graph)
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call it after every `backward`. At a boundary it clips, updates and schedules."""
        optimizer = self._trained("step")
        bypassed = self._outputs_reached and not self._backward_called
        self._backward_called = self._outputs_reached = self._step_applied = False
        if bypassed:
            raise ShardwiseError(
                "These gradients come from loss.backward(), which neither divides by "
                "gradient_accumulation_steps nor scales an fp16 loss. Call engine.backward(loss)."
            )
        self._accumulated += 1
        if self.is_gradient_accumulation_boundary() or not self._counts_micro_steps:
            self._step_applied = self._update(optimizer)
            self._accumulated = 0
            self.zero_grad()
            self._show_scale(overflow=not self._step_applied)
            if not self._step_applied:
                self.skipped_steps += 1
            elif self.lr_scheduler is not None:
                self.lr_scheduler.step(**(lr_kwargs or {}))
            self.global_steps += 1
            self.global_samples += self._batch.total
        elif self._keeps_gradients:
            reached = (param for param in api.parameters(optimizer) if param.grad is not None)
            self._with_gradient = list(itertools.islice(reached, 1))
        self.micro_steps += 1

    def _update(self, optimizer: ShardedOptimizer) -> bool:
        """Returns False if the gradients overflowed."""
        limit, scaler = self.gradient_clipping(), self._scaler
        if scaler:
            scaler.unscale_(optimizer)
        if limit or self._skips_overflow or self._config["zero_optimization.compute_grad_norm"]:
            self._norm = optimizer.clip_grad_norm_(limit or math.inf)
            if self._skips_overflow and not self._norm.isfinite():
                warn("The gradients are not finite; skipping this step.")
                return False
        if not scaler:
            optimizer.step()
            return True
        scaler.step(optimizer)
        scaler.update()
        return not scaler.overflow

    def _trained(self, call: str) -> ShardedOptimizer:
        if self.optimizer is None:
            raise ShardwiseError(
                f'{call}() needs an optimizer. Add an "optimizer" section to the configuration, '
                "or pass initialize(optimizer=...)."
            )
        return self.optimizer

    @property
    def _keeps_gradients(self) -> bool:
        """From stage 2 on, a script's `zero_grad` does not clear DeepSpeed's accumulation."""
        return self._accumulated > 0 and self.zero_optimization_stage() >= 2

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._keeps_gradients:
            return
        self.module.zero_grad(set_to_none)
        if self.optimizer is not None:
            ShardedOptimizer.zero_grad(self.optimizer, set_to_none)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._trained("no_sync").no_sync()

    @property
    def _counts_micro_steps(self) -> bool:
        return bool(self._config["managed_gradient_accumulation"])

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the coming `step` ends an accumulation."""
        if self._boundary is not None:
            return self._boundary
        return self._counts_micro_steps and (self.micro_steps + 1) % self._batch.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Holds until the next call. None goes back to counting."""
        self._boundary = None if is_boundary is None else bool(is_boundary)

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> Tensor | None:
        """The norm before clipping, at the last boundary."""
        return self._norm

    # The configuration and the data.

    def train_batch_size(self) -> int:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the accumulation steps; the micro-batch stays."""
        sizes = {
            "train_batch_size": train_batch_size,
            "train_micro_batch_size_per_gpu": self._batch.micro,
        }
        self._batch = Config(sizes).batch_sizes(self.dp_world_size)

    def gradient_clipping(self) -> float:
        return float(self._config["gradient_clipping"])

    def zero_optimization_stage(self) -> int:
        return int(self._config["zero_optimization.stage"])

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def fp16_enabled(self) -> bool:
        return bool(self._config["fp16.enabled"])

    def bfloat16_enabled(self) -> bool:
        return bool(self._config["bf16.enabled"])

    def steps_per_print(self) -> Any:
        return self.config.get("steps_per_print")

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """This rank's micro-batches; shuffled for training, by `data_sampler.set_epoch`."""
        require_dataset(dataset)
        world = init()
        if data_sampler is None:
            shuffle = route not in ("eval", "predict")
            data_sampler = DistributedSampler(dataset, world.data_size, world.data_rank, shuffle)
        if num_local_io_workers is None:
            may_fork = not multiprocessing.current_process().daemon
            num_local_io_workers = _LOADING_PROCESSES if may_fork else 0
        loader = DataLoader(
            dataset,
            batch_size or self._batch.micro,
            sampler=data_sampler,
            num_workers=num_local_io_workers,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and world.device.type != "cpu",
            drop_last=self._config["dataloader_drop_last"],
        )
        vars(loader)["data_sampler"] = data_sampler
        return loader

    # Checkpoints. Every rank calls these.

    def save_checkpoint(
        self,
        save_dir: api.PathLike,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the checkpoint `save_dir/tag`, and then the tag into `save_dir/latest`."""
        ignore("save_checkpoint", exclude_frozen_parameters=exclude_frozen_parameters)
        group = current_mesh().all
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        facts, remedy = [("the tag", name)], "Pass a folder, and a dict as client_state."
        api.require_same(group, "save_checkpoint", facts, "Use one tag on every rank.")
        with api.io_step(group, "save_checkpoint", "save", remedy):
            folder, extra = api.locate(save_dir), dict(client_state or {})
            if name == files.LATEST and save_latest:
                raise ArgumentError(
                    '"latest" is the file that holds the last tag. Choose another tag, or '
                    "pass save_latest=False."
                )
        if self._accumulated:
            warn_once(
                "A checkpoint holds no gradients, and this one falls inside an accumulation. A run "
                "that resumes from it starts that accumulation anew."
            )
        own = {counter: getattr(self, counter) for counter in _COUNTERS}
        own["micro_steps"] -= self._accumulated
        for key, holder in self._stateful().items():
            own[key] = holder.state_dict()
        save(str(folder / name), self.module, self.optimizer, extra=extra | {_OURS: own})
        if save_latest:
            files.write_on_main(
                group, folder / files.LATEST, lambda file: file.write(name.encode())
            )
        return True

    def _stateful(self) -> dict[str, Any]:
        holders = {"lr_scheduler": self.lr_scheduler, "scaler": self._scaler}
        return {key: holder for key, holder in holders.items() if hasattr(holder, "state_dict")}

    def load_checkpoint(
        self,
        load_dir: api.PathLike,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Return the path and the client's state; two Nones with no `tag` and no `latest` file."""
        group = current_mesh().all
        if (path := files.find(group, load_dir, tag)) is None:
            warn(f"Nothing was loaded: {load_dir} has no file `latest`, and no tag was given.")
            return None, None
        wanted = {
            "scaler": load_optimizer_states and not load_module_only,
            "lr_scheduler": load_lr_scheduler_states and not load_module_only,
        }
        optimizer = self.optimizer if wanted["scaler"] else None
        extra = load(str(path), self.module, optimizer, strict=load_module_strict)
        client_state = dict(extra) if isinstance(extra, Mapping) else {}
        own = client_state.pop(_OURS, {})
        if not load_module_only:
            self._accumulated = 0
            self.zero_grad()
            for counter in _COUNTERS:
                setattr(self, counter, own.get(counter, 0))
            self.micro_steps -= self.micro_steps % self._batch.accumulation  # that may have changed
        for key, holder in self._stateful().items():
            if wanted[key] and key in own:
                remedy = "Use the one that was saved, or pass load_lr_scheduler_states=False."
                with api.io_step(group, f"load {key}", f"restore the {key} from {path}", remedy):
                    holder.load_state_dict(own[key])
            elif wanted[key]:
                warn(f"{path} holds no state of a {key}, so it starts anew.")
        self._show_scale()
        return str(path), client_state

    def save_16bit_model(
        self,
        save_dir: api.PathLike,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the module's whole state dict, in the dtypes that it computes in."""
        if self.zero_optimization_stage() == 3 and self._config[_GATHER] is False:
            warn(f"The model was not saved, because {_GATHER} is false.")
            return False
        group = current_mesh().all
        files.save_weights(group, self.module, save_dir, save_filename, exclude_frozen_parameters)
        return True


def require_dataset(dataset: object) -> None:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, IterableDataset):
        raise ArgumentError(
            f"A {type(dataset).__name__} cannot be divided among the ranks by index. Pass a "
            "dataset with __getitem__ and __len__, or make the DataLoader yourself."
        )
