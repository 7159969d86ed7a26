"""Chooses the Adam kernel for a device. Ours is used only after it has matched torch's there."""

import importlib
from functools import cache

import torch
from torch import Tensor

from shardwise._log import warn_once
from shardwise._torch.fake import is_fake
from shardwise.functional._adam_batch import AdamBatch, AdamOptions, Kernel
from shardwise.functional._adam_chunked import chunked_update

# For each kind of device, the module whose `build` makes our kernel, and what that needs.
_OWN_KERNELS = {
    "cpu": ("shardwise.functional._adam_native", "a C compiler, as cc or named by CC"),
    "cuda": ("shardwise.functional._adam_triton", "the version of Triton that torch requires"),
}
# Large updates, and between them every branch of the kernel.
_TRIALS = (
    (AdamOptions(0.1, 0.8, 0.9, 1e-3, 0.2, decoupled=True), None),
    (AdamOptions(0.1, 0.3, 0.95, 1e-2, 0.3, decoupled=False, maximize=True), 0.37),
)
# (offset, size): whole blocks and a tail, the same off alignment, and less than one vector.
_TRIAL_TENSORS = ((0, 5000), (1, 2500), (0, 3))


def choose_kernel(batch: AdamBatch) -> Kernel:
    """The fastest kernel that is right for this batch's device and dtypes."""
    master = batch.masters[0]
    if master.device.type not in _OWN_KERNELS or master.dtype != torch.float32 or is_fake(master):
        return chunked_update
    copy_dtype = None if batch.copies is None else batch.copies[0].dtype
    return checked_kernel(master.device, batch.grads[0].dtype, copy_dtype)


@cache
def checked_kernel(
    device: torch.device, grad_dtype: torch.dtype, copy_dtype: torch.dtype | None
) -> Kernel:
    """Our kernel for this device if it passes a trial there, and otherwise torch's."""
    module, requirement = _OWN_KERNELS[device.type]
    try:
        kernel: Kernel = importlib.import_module(module).build(grad_dtype, copy_dtype)
        if _agrees(kernel, device, grad_dtype, copy_dtype):
            return kernel
        problem = "disagrees with torch's"
    except Exception as error:  # imports, compilers and drivers share no error class
        problem = f"cannot run ({type(error).__name__}: {error})"
    warn_once(
        f"The one-pass Adam kernel for {device} {problem}. Using torch's fused operator, with "
        f"separate passes for scaling and casts. The faster kernel needs {requirement}."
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
        steps=torch.tensor([1, 7, torch.inf], dtype=torch.float32, device=device).unbind(),
        copies=None if copy_dtype is None else column(copy_dtype),
    )
