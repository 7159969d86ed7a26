"""Unscaling, clipping, Adam's update and the cast back, in one pass over memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._errors import ArgumentError
from shardwise._torch.kernels import has_fused_adam, increment_each
from shardwise.functional._adam_batch import AdamBatch, AdamOptions
from shardwise.functional._adam_choice import choose_kernel

__all__ = ["AdamOptions", "adam_update", "supports"]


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
    _check(batch)
    if masters:
        kernel = choose_kernel(batch)
        increment_each(steps)
        kernel(batch, options, grad_factor)


def _check(batch: AdamBatch) -> None:
    """The kernels walk raw memory, so a tensor that is too short would not raise by itself."""
    sizes = list(map(Tensor.numel, batch.masters))
    for name, column in batch._asdict().items():
        expected = [1] * len(sizes) if name == "steps" else sizes
        if column is not None and list(map(Tensor.numel, column)) != expected:
            raise ArgumentError(
                f"The {name} do not match the master weights in number or size. "
                "Pass one for each weight, and load only state saved for these weights."
            )
    if sizes and not supports(batch.masters[0].device, batch.masters[0].dtype):
        raise ArgumentError(
            f"Fused Adam cannot update {batch.masters[0].dtype} weights on "
            f"{batch.masters[0].device}. Keep fp32 master weights, or use functional.Adam."
        )
