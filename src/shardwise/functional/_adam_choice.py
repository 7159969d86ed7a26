"""Which Adam kernel serves a device. The Triton kernel must first agree with torch's there."""

import importlib
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from shardwise._log import warn_once
from shardwise.functional._adam_batch import AdamBatch, AdamOptions
from shardwise.functional._adam_chunked import chunked_update

Kernel = Callable[[AdamBatch, AdamOptions, Tensor | None], None]

# Large updates, and between them every branch of the kernel.
_TRIALS = (
    (AdamOptions(0.1, 0.8, 0.9, 1e-3, 0.2, decoupled=True), None),
    (AdamOptions(0.1, 0.7, 0.95, 1e-2, 0.3, False, bias_correction=False, maximize=True), 0.37),
)
# (offset, size): whole blocks and a tail, the same off alignment, and a single element.
_TRIAL_TENSORS = ((0, 5000), (1, 2500), (0, 1))


def choose_kernel(batch: AdamBatch) -> Kernel:
    """The fastest kernel that is right for this batch's device and dtypes."""
    master = batch.masters[0]
    if not master.is_cuda or master.dtype != torch.float32:
        return chunked_update
    copy_dtype = None if batch.copies is None else batch.copies[0].dtype
    return checked_triton_kernel(master.device, batch.grads[0].dtype, copy_dtype)


@cache
def checked_triton_kernel(
    device: torch.device, grad_dtype: torch.dtype, copy_dtype: torch.dtype | None
) -> Kernel:
    """The Triton kernel if it passes a trial on this device, and otherwise torch's."""
    try:
        kernel: Kernel = importlib.import_module("shardwise.functional._adam_triton").triton_update
        if _agrees(kernel, device, grad_dtype, copy_dtype):
            return kernel
        problem = "disagrees with torch's"
    except Exception as error:  # Triton's import, compiler and driver share no error class.
        problem = f"cannot run ({type(error).__name__}: {error})"
    warn_once(
        f"The Triton Adam kernel {problem} on {device}. Using torch's fused operator, with "
        "separate passes for scaling and casts. Install the Triton version that torch requires."
    )
    return chunked_update


def _agrees(
    kernel: Kernel, device: torch.device, grad_dtype: torch.dtype, copy_dtype: torch.dtype | None
) -> bool:
    for options, factor in _TRIALS:
        actual, expected = (_trial_batch(device, grad_dtype, copy_dtype) for _ in range(2))
        grad_factor = None if factor is None else actual.steps[0].new_full((), factor)
        kernel(actual, options, grad_factor)
        chunked_update(expected, options, grad_factor)
        for ours, theirs in zip(actual[:4], expected[:4], strict=True):
            if not torch.allclose(torch.cat([*ours]), torch.cat([*theirs]), rtol=1e-5, atol=1e-6):
                return False
        for copy, master in zip(actual.copies or (), actual.masters, strict=False):
            if not torch.equal(copy, master.to(copy.dtype)):
                return False
    return True


def _trial_batch(
    device: torch.device, grad_dtype: torch.dtype, copy_dtype: torch.dtype | None
) -> AdamBatch:
    # A generator of its own leaves the job's random numbers alone.
    generator = torch.Generator().manual_seed(0)

    def column(dtype: torch.dtype, low: float = -1.0) -> list[Tensor]:
        tensors = []
        for offset, size in _TRIAL_TENSORS:
            values = torch.empty(offset + size, dtype=torch.float32, device="cpu")
            tensors.append(values.uniform_(low, 1, generator=generator).to(device, dtype)[offset:])
        return tensors

    return AdamBatch(
        masters=column(torch.float32),
        grads=column(grad_dtype),
        exp_avgs=column(torch.float32),
        exp_avg_sqs=column(torch.float32, low=0.1),
        steps=torch.tensor([1, 7, 1000], dtype=torch.float32, device=device).unbind(),
        copies=None if copy_dtype is None else column(copy_dtype),
    )
