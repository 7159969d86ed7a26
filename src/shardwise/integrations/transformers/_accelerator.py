"""The Trainer's `Accelerator`: ours, with batches that the ranks share without repeats."""

import contextlib
import weakref
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply, send_to_device  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.trainer_utils import has_length

from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh, group_size, leads_group
from shardwise.integrations.accelerate import Accelerator
from shardwise.integrations.accelerate._sharding import Sharding
from shardwise.integrations.transformers._loader import RankLoader, warn_if_divided_twice
from shardwise.integrations.transformers._private import replaced


class _TrainerSharding(Sharding):
    """A Trainer knows which model it trains, and what that takes."""

    def __init__(self, options: dict[str, Any], trainer: Any) -> None:
        super().__init__(options)
        self._trainer = trainer

    def _is_auxiliary(self, model: nn.Module, for_evaluation: bool) -> bool:
        is_frozen = for_evaluation or not any(p.requires_grad for p in model.parameters())
        return is_frozen and not self._are_main([model])

    def _are_main(self, models: list[nn.Module]) -> bool:
        own = self._trainer.model
        return own is not None and api.without_wrappers(own) in models

    def _example_inputs(self, model: nn.Module) -> object:
        if not self._are_main([model]) or not has_length(self._trainer.train_dataset):
            return None
        with api.same_random_state_after():
            batch = next(iter(self._trainer.get_train_dataloader()))
        return send_to_device(batch, next(model.parameters()).device)


class TrainerAccelerator(Accelerator):
    loss_weight = 1.0  # of this rank's batch; see Note [Shares of a batch]
    weighed = False  # whether a backward pass has used that
    _in_step: tuple[Any, int | None] | None = None  # the training loader, and `own_samples`
    _serves_lone_ranks = False  # a Trainer makes its calls on every rank

    def __init__(self, trainer: Any, **options: Any) -> None:
        self._trainer = weakref.proxy(trainer)
        super().__init__(**options)

    def _new_sharding(self, options: dict[str, Any]) -> Sharding:
        return _TrainerSharding(options, self._trainer)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        """Programs know `trainer.optimizer` as a `ShardedOptimizer`, so it gets no wrapper."""
        self._shard([], [optimizer])
        sharded = api.sharded_form(optimizer) if optimizer is self._trainer.optimizer else None
        if sharded is None or len(sharded.param_groups) != len(optimizer.param_groups):
            return super().prepare_optimizer(optimizer, device_placement)
        self._optimizers[:] = [o for o in self._optimizers if api.sharded_form(o) is not sharded]
        super().prepare_optimizer(sharded)
        return sharded

    def scaling_steps(self) -> contextlib.AbstractContextManager[None]:
        """In the block that optimizer steps through its wrapper, and so through the loss scaler."""
        sharded = self._trainer.optimizer
        wrapper = next((each for each in self._optimizers if each.optimizer is sharded), None)
        if not (wrapper and self.scaler):
            return contextlib.nullcontext()
        plain = sharded.step

        def step(closure: Any = None) -> Any:
            with replaced(sharded, step=plain):
                return wrapper.step(closure)

        return replaced(sharded, step=step)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if type(data_loader.batch_sampler).__name__ != "BatchRebalanceSampler":
            warn_if_divided_twice(data_loader)
            return RankLoader(data_loader, self._world, self.dataloader_config)
        if group_size(self._world) > 1:
            raise ArgumentError(
                "train_sampling_strategy='batch_rebalance' gives every rank its own batch, and "
                "tensor- and context-parallel ranks must share one. Choose another strategy."
            )
        return super().prepare_data_loader(data_loader, *args, **kwargs)  # it divides by itself

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, RankLoader):
            return super().skip_first_batches(dataloader, num_batches)
        dataloader.skip_turns(num_batches)
        return dataloader

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.weighed = True
        super().backward(loss * self.loss_weight, **kwargs)

    @property
    def own_samples(self) -> int | None:
        """In the current batch of a loader of ours: 0 in a filler."""
        loader = self.gradient_state.active_dataloader
        if self._in_step and self._in_step[0] is loader:
            return self._in_step[1]
        return getattr(loader, "own_samples", None)

    def training_on(self, own_samples: int | None) -> contextlib.AbstractContextManager[None]:
        """For a micro-batch, since the loader has by then given the later ones of its step."""
        return replaced(self, _in_step=(self.gradient_state.active_dataloader, own_samples))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Every sample once, though the ranks' batches differ in size or are the same batch."""
        input_data, world = api.materialized(input_data), self._world
        counts = self.own_samples != 0 and leads_group(world)
        if use_gather_object or not all(
            isinstance(each, Tensor) for each in api.leaves(input_data)
        ):
            return gather_object(input_data if counts else [])

        def gather(tensor: Tensor) -> Tensor:
            tensor = torch.atleast_1d(tensor)
            own = len(tensor) if counts else 0
            by_rank = current_mesh().all.all_gather_object("gather for metrics", own)
            rows = by_rank[:: group_size(world)]
            padded = tensor.new_zeros(max(*rows, 1), *tensor.shape[1:])
            if counts:
                padded[: len(tensor)] = tensor
            parts = self.gather(padded).chunk(len(rows))
            return torch.cat([each[:count] for each, count in zip(parts, rows, strict=True)])

        return input_data if world.size == 1 else recursively_apply(gather, input_data)
