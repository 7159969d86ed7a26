"""The Trainer's `Accelerator`, changed so that it leaves the model and gradients to Shardwise."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator  # type: ignore[import-untyped]
from accelerate.utils import gather_object, recursively_apply  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import ShardedOptimizer, init
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh
from shardwise.integrations.transformers._loader import RankLoader, warn_if_divided_twice
from shardwise.integrations.transformers._private import replaced


class ShardedAccelerator(Accelerator):  # type: ignore[misc]
    sharded: ShardedOptimizer | None = None
    loss_weight = 1.0  # of this rank's batch; see Note [Shares of a batch]
    weighed = False  # whether a backward pass has used that
    _overflowed = False
    _in_step: tuple[Any, int | None] | None = None  # the training loader, and `own_samples`

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if api.went_through_shard(
            model
        ):  # autocast and compilation, but no DDP wrapper and no move
            device_placement, evaluation_mode = False, True
        return super().prepare_model(model, device_placement, evaluation_mode)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        if isinstance(optimizer, ShardedOptimizer):
            return optimizer
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if type(data_loader.batch_sampler).__name__ != "BatchRebalanceSampler":
            warn_if_divided_twice(data_loader)
            return RankLoader(data_loader, init(), self.dataloader_config)
        if init().tensor_size > 1:
            raise ArgumentError(
                "train_sampling_strategy='batch_rebalance' gives every rank its own batch, and "
                "tensor-parallel ranks must share one. Choose another strategy."
            )
        return super().prepare_data_loader(data_loader, *args, **kwargs)  # it divides by itself

    def no_sync(self, model: nn.Module) -> Any:
        """Only stage 1 defers its reductions, since its gradients are whole in any case."""
        if (
            self.sharded
            and api.settings_of(self.sharded).stage > 1
            and api.went_through_shard(model)
        ):
            return contextlib.nullcontext()
        return super().no_sync(model)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.weighed = True
        super().backward(loss * self.loss_weight, **kwargs)

    def clip_grad_norm_(
        self, parameters_to_clip: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor | None:
        sharded, chosen = self.sharded, list(parameters_to_clip)
        if sharded and api.settings_of(sharded).step_in_backward:
            return None
        if sharded and self.scaler:
            self.scaler.unscale_(sharded)
        if sharded and _trained(chosen) == _trained(api.parameters(sharded)):
            return sharded.clip_grad_norm_(max_norm, norm_type)
        return nn.utils.clip_grad_norm_(chosen, max_norm, norm_type)

    @contextlib.contextmanager
    def scaling_steps(self) -> Iterator[None]:
        """In the block the optimizer's `step` goes through the loss scaler, if there is one."""
        sharded, scaler = self.sharded, self.scaler
        if not (sharded and scaler):
            yield
            return
        plain_step = sharded.step

        def taken_step() -> None:
            self._overflowed = False
            plain_step()

        def scaled_step() -> None:
            self._overflowed = True
            with replaced(sharded, step=taken_step):
                scaler.step(sharded)
            scaler.update()

        with replaced(sharded, step=scaled_step):
            yield

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self._overflowed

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
        mesh = current_mesh()
        # Logits of a split vocabulary are built by all ranks together, and below only some read.
        if any(isinstance(each, api.Logits) for each in api.leaves(input_data)):
            input_data = api.map_only(api.Logits, _built, input_data)
        counts = self.own_samples != 0 and mesh.world.tensor_rank == 0
        if use_gather_object or not all(
            isinstance(each, Tensor) for each in api.leaves(input_data)
        ):
            return gather_object(input_data if counts else [])

        def gather(tensor: Tensor) -> Tensor:
            tensor = torch.atleast_1d(tensor)
            own = len(tensor) if counts else 0
            rows = mesh.all.all_gather_object("gather for metrics", own)
            padded = tensor.new_zeros(max(*rows, 1), *tensor.shape[1:])
            if counts:
                padded[: len(tensor)] = tensor
            by_rank = self.gather(padded).chunk(len(rows))
            return torch.cat([each[:count] for each, count in zip(by_rank, rows, strict=True)])

        return input_data if mesh.world.size == 1 else recursively_apply(gather, input_data)


def _built(logits: api.Logits) -> Tensor:
    return logits.copy_of_values("Gathering for metrics")


def _trained(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.requires_grad}
