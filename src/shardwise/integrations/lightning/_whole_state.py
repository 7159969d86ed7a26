"""Weights and optimizer state as one process would hold them, for Lightning's usual file."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise._comm.signal_handlers import minding_signal_handlers
from shardwise._comm.world import current_mesh
from shardwise._engine.optimizer import sharded_form
from shardwise._optim.state_dict import load_whole, whole_state_dict
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.access import full_state_dict

StateDict = dict[str, Any]


def whole_weights(model: nn.Module) -> StateDict:
    """On rank 0. The others get their own state dict, so that hooks find the same keys."""
    with minding_signal_handlers():
        return full_state_dict(model, main_only=True) or model.state_dict(keep_vars=True)


def _adapter_of(optimizer: Optimizer) -> OptimizerAdapter | None:
    if (sharded := sharded_form(optimizer)) is None:
        return None
    sharded._engine.require_current()
    return next(a for a in sharded._engine.adapters if optimizer in (sharded, a.optimizer))


def whole_optimizer_state(optimizer: Optimizer) -> StateDict:
    """What the plain optimizer's `state_dict` would be, on rank 0. Every rank calls it."""
    if (adapter := _adapter_of(optimizer)) is None:
        return optimizer.state_dict()
    return whole_state_dict(current_mesh().all, adapter)


def load_optimizer_state(optimizer: Optimizer, saved: StateDict) -> None:
    if adapter := _adapter_of(optimizer):
        load_whole(adapter, saved)
    else:
        optimizer.load_state_dict(saved)
