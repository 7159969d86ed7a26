"""Accumulation, clipping and loss scaling, as both strategies do them."""

import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import GradScaler
from shardwise import _adapter_api as api


def clip_by_norm(
    optimizer: Optimizer, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Over this optimizer's parameters only."""
    sharded = api.sharded_form(optimizer)
    if sharded and len(sharded.param_groups) == len(optimizer.param_groups):
        return sharded.clip_grad_norm_(max_norm, norm_type, error_if_nonfinite)
    params = _with_complete_gradients(optimizer)
    return nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite)


def clip_by_value(optimizer: Optimizer, limit: float) -> None:
    if params := _with_complete_gradients(optimizer):
        nn.utils.clip_grad_value_(params, limit)


def _with_complete_gradients(optimizer: Optimizer) -> list[Tensor]:
    if sharded := api.sharded_form(optimizer):
        # Clips nothing. It reduces what is still local, and refuses step_in_backward.
        sharded.clip_grad_norm_(math.inf)
    return [param for param in api.parameters(optimizer) if param.grad is not None]


def use_our_scaler(precision: object, device: torch.device) -> None:
    """Ours unscales inside the update, and skips a step on all ranks or on none."""
    theirs = getattr(precision, "scaler", None)
    if type(theirs) is torch.amp.GradScaler and theirs.is_enabled():
        ours = vars(precision)["scaler"] = GradScaler(device)
        ours.load_state_dict(theirs.state_dict())
