"""What an engine holds, under the names by which DeepSpeed scripts ask for it."""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shardwise._comm.world import init
from shardwise._engine.optimizer import ShardedOptimizer
from shardwise._errors import ArgumentError
from shardwise.compat.deepspeed._config import Config
from shardwise.compat.deepspeed._scaler import LossScaler

_LOADING_PROCESSES = 2  # DeepSpeed's number, on which random transforms depend


class Job(nn.Module):
    def __init__(
        self,
        module: nn.Module,
        config: Config,
        optimizer: ShardedOptimizer | None,
        basic_optimizer: Optimizer | None,
        lr_scheduler: Any,
    ) -> None:
        super().__init__()
        world = init()
        self.module, self.training = module, module.training
        self.optimizer, self.basic_optimizer = optimizer, basic_optimizer
        self.lr_scheduler = lr_scheduler
        self.training_dataloader: DataLoader[Any] | None = None
        self.collate_fn: Callable[..., Any] | None = None
        self.config, self._config = config.tree, config
        self.device, self.global_rank, self.world_size = world.device, world.rank, world.size
        self.local_rank, self.dp_world_size = local_rank(), world.data_size
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._accumulated = 0  # micro-steps since the last boundary
        self._batch = config.batch_sizes(world.data_size)
        self._scaler = LossScaler(config) if optimizer and config["fp16.enabled"] else None

    def __getattr__(self, name: str) -> Any:
        with_module = name != "module" and not name.startswith("__")
        try:
            return super().__getattr__(name)
        except AttributeError:
            if with_module and hasattr(self.module, name):
                return getattr(self.module, name)
            raise

    def _show_scale(self, overflow: bool = False) -> None:
        """Scripts read these from the optimizer."""
        if self.optimizer is not None:
            scale = self._scaler.cur_scale if self._scaler else 1.0
            vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=overflow)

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


def require_dataset(dataset: object) -> None:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, IterableDataset):
        raise ArgumentError(
            f"A {type(dataset).__name__} cannot be divided among the ranks by index. Pass a "
            "dataset with __getitem__ and __len__, or make the DataLoader yourself."
        )


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", init().device.index or 0))
