"""Unscaling, clipping, Adam's update and the cast back, in one pass over memory."""

import math
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from shardwise._errors import ArgumentError
from shardwise._torch.kernels import has_fused_adam, increment_each
from shardwise.functional._adam_batch import AdamBatch, AdamOptions
from shardwise.functional._adam_choice import choose_kernel

__all__ = ["AdamOptions", "adam_update", "supports"]

_HALVES = (torch.bfloat16, torch.float16)


def supports(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `adam_update` takes master weights of this dtype on this device."""
    return dtype in (torch.float32, torch.float64) and has_fused_adam(torch.device(device))


@torch.no_grad()
def adam_update(
    masters: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    copies: Sequence[Tensor] | None,
    options: AdamOptions,
    grad_factor: Tensor | None = None,
) -> None:
    """Take one Adam step in place, on lists of contiguous 1-D tensors on one device.

    Args:
        masters: The weights, all fp32 or all fp64.
        grads: All in the masters' dtype, all bf16 or all fp16. They are left unchanged.
        exp_avgs, exp_avg_sqs: The moments, in the masters' dtype.
        steps: Each weight's count before this step, as a 0-dim fp32 tensor. It is incremented.
        copies: Weights of one 16-bit dtype that receive the updated masters, or `None`.
        options: The hyperparameters.
        grad_factor: A 0-dim fp32 tensor that multiplies the gradients, or `None`.
    """
    batch = AdamBatch(masters, grads, exp_avgs, exp_avg_sqs, steps, copies)
    if not any(batch):
        return
    _check(batch)
    kernel = choose_kernel(batch)
    increment_each(steps)
    if not options.bias_correction:
        # Both corrections, 1 - beta ** step, are exactly one after infinitely many steps.
        batch = batch._replace(steps=[steps[0].new_full((), math.inf)] * len(steps))
    kernel(batch, options, grad_factor)


def _check(batch: AdamBatch) -> None:
    """The kernels walk raw memory, and would not notice a tensor of another size or layout."""
    sizes = batch.sizes()
    columns = {name: column for name, column in batch._asdict().items() if column is not None}
    for name, column in columns.items():
        if list(map(Tensor.numel, column)) != ([1] * len(sizes) if name == "steps" else sizes):
            raise ArgumentError(
                f"The {name} do not match the master weights in number or size. "
                "Pass one for each weight, and load only state saved for these weights."
            )
    dtype, device = batch.masters[0].dtype, batch.masters[0].device
    if not supports(device, dtype):
        raise ArgumentError(
            f"Fused Adam cannot update {dtype} weights on {device}. "
            "Keep fp32 master weights, or use functional.Adam."
        )
    allowed = {"grads": (dtype, *_HALVES), "steps": (torch.float32,), "copies": _HALVES}
    for name, column in columns.items():
        dtypes = allowed.get(name, (dtype,))
        if not _readable(column, dtypes, device):
            raise ArgumentError(
                f"Fused Adam cannot read these {name}. Make them contiguous, on {device}, "
                f"and all of one dtype among {dtypes}."
            )


def _readable(
    tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], device: torch.device
) -> bool:
    # There may be thousands of tensors: `map` stays out of Python, and `.device` is slow.
    where, expected = ("is_cpu", True) if device.type == "cpu" else ("device", device)
    found = set(map(attrgetter("dtype"), tensors))
    return (
        len(found) == 1
        and found.pop() in dtypes
        and set(map(attrgetter(where), tensors)) == {expected}
        and all(map(Tensor.is_contiguous, tensors))
    )
