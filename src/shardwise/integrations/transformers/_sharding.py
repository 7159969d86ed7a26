"""Shards the Trainer's model when it is first trained or evaluated."""

from typing import Any

import torch
from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from torch import nn
from transformers.trainer_utils import has_length

from shardwise._comm.world import init
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.shard import shard
from shardwise._errors import CheckpointError
from shardwise._params.splitting import tensor_parallel
from shardwise._tensor.example import example_call
from shardwise._tensor.parameter import split_of
from shardwise._tensor.randomness import same_random_state_after
from shardwise._torch.checkpoint import without_wrappers
from shardwise.integrations._forwarding import shard_for_evaluation
from shardwise.integrations.transformers._accelerator import has_engine
from shardwise.integrations.transformers._resuming import Resuming


class Sharding(Resuming):
    _shard_options: dict[str, Any]
    _saved_dtype: torch.dtype | None = None  # the weights' own, if they came in only one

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
        if training:
            self._load_stock_optimizer()
        if init().tensor_size > 1 and not any(map(split_of, model.parameters())):
            tensor_parallel(model, example_inputs=self._example_inputs(model))
        if training:
            self.optimizer = self.accelerator.sharded = shard(
                model, optimizer, **self._shard_options
            )
        else:
            shard_for_evaluation(model, self._shard_options)

    def _example_inputs(self, model: nn.Module) -> Any:
        """A batch to trace, for a model that does not say what inputs it takes."""
        if example_call(model, None) is not None or not has_length(self.train_dataset):
            return None
        with same_random_state_after():
            batch = next(iter(self.get_train_dataloader()))
        return send_to_device(batch, next(model.parameters()).device)
