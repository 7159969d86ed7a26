"""Torch's private optimizer kernels, and its optimizers' steps without their wrappers."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices


def has_fused_adam(device: torch.device) -> bool:
    """Whether torch has a fused Adam kernel for this kind of device."""
    return device.type in _get_fused_kernels_supported_devices()


def fused_adam(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    decoupled: bool,
    **hyperparameters: Any,
) -> None:
    """Torch's fused Adam or AdamW, on one dtype. `steps` already count this step."""
    kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(params, grads, exp_avgs, exp_avg_sqs, (), steps, amsgrad=False, **hyperparameters)


def increment_each(counts: Sequence[Tensor]) -> None:
    """Add one to each tensor, in one call."""
    if counts[0].is_cpu:
        # The CPU loop would wrap a Python number in a new tensor for every count.
        torch._foreach_add_(tuple(counts), torch.ones_like(counts[0]), alpha=1)
    else:
        torch._foreach_add_(tuple(counts), 1)


def bare_step(
    template: Optimizer,
    options: dict[str, Any],
    state: dict[Tensor, dict[str, Any]],
) -> None:
    """Take the step of `template`'s class on the keys of `state`, leaving `template` as it was.

    The step's wrappers are skipped: global optimizer hooks belong to the step the user called,
    and would otherwise fire again for every shard.
    """
    optimizer = object.__new__(type(template))
    vars(optimizer).update(
        vars(template),
        defaults=options,
        param_groups=[{**options, "params": list(state)}],
        state=state,
    )
    with torch.no_grad():
        _unwrapped(type(template).step)(optimizer)


@cache
def _unwrapped(step: Any) -> Any:
    return inspect.unwrap(step)
