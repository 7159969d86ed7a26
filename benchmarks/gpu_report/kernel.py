"""Check every element that the Triton Adam kernel writes, past 2^31 of them, and time it."""

import argparse
import functools
import sys

import torch
from torch import Tensor

from benchmarks.gpu_report.timer import seconds
from benchmarks.training.report import table
from shardwise.functional import _adam_choice
from shardwise.functional._adam_batch import AdamBatch, AdamOptions
from shardwise.functional._adam_chunked import chunked_update

OPTIONS = AdamOptions(0.1, 0.9, 0.999, 1e-3, 0.1, decoupled=True)
DTYPES = (*[torch.float32] * 4, torch.bfloat16)  # as in training with bf16 weights
BYTES_MOVED = 30  # an element: master and moments twice, gradient and copy once
REPEATS = 3


def pattern(length: int, device: torch.device) -> list[Tensor]:
    """A master, its gradient, both moments and its copy."""
    values = torch.rand(len(DTYPES), length, generator=torch.Generator().manual_seed(0)) + 0.1
    return [row.to(device, dtype) for row, dtype in zip(values, DTYPES, strict=True)]


def expected(start: list[Tensor]) -> list[Tensor]:
    """What torch's plain AdamW makes of the first four."""
    master, grad, exp_avg, exp_avg_sq = (each.clone() for each in start[:4])
    master.grad = grad
    betas = OPTIONS.beta1, OPTIONS.beta2
    optimizer = torch.optim.AdamW([master], OPTIONS.lr, betas, OPTIONS.eps, OPTIONS.weight_decay)
    optimizer.state[master].update(step=torch.tensor(0.0), exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    optimizer.step()
    return [master, grad, exp_avg, exp_avg_sq]


def repeated(start: list[Tensor], elements: int) -> AdamBatch:
    """A weight that repeats the pattern, then a short one that starts beyond all its blocks."""
    period = len(start[0])
    columns = []
    for values in start:
        large = values.new_empty(elements)
        for chunk in large.split(period):
            chunk.copy_(values[: len(chunk)])
        columns.append([large, values.clone()])
    steps = [start[0].new_ones(()) for _ in range(2)]
    return AdamBatch(*columns[:4], steps, columns[4])


def wrong_values(batch: AdamBatch, right: list[Tensor]) -> int:
    period, wrong = len(right[0]), right[0].new_zeros((), dtype=torch.int64)
    for tensors in zip(*batch[:4], batch.copies, strict=True):
        for *chunks, copy in zip(*(each.split(period) for each in tensors), strict=True):
            for chunk, values in zip(chunks, right, strict=True):
                close = torch.isclose(chunk, values[: len(chunk)], rtol=1e-5, atol=1e-6)
                wrong += (~close).sum()
            wrong += (copy != chunks[0].to(copy.dtype)).sum()
    return int(wrong)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, required=True)
    elements = parser.parse_args().elements
    device = torch.device(torch.accelerator.current_accelerator().type, 0)
    kernels = _adam_choice._OWN_KERNELS
    kernels.setdefault(device.type, kernels["cuda"])  # a rehearsal interprets it
    kernel = _adam_choice.checked_kernel(device, DTYPES[1], DTYPES[4])
    if kernel is chunked_update:
        sys.exit("The Triton kernel failed its trial, so training would use torch's.")

    # An odd period, so that an offset which wraps at a power of two reads other values.
    start = pattern(elements // 256 | 1, device)
    batch = repeated(start, elements)
    kernel(batch, OPTIONS, None)
    if wrong := wrong_values(batch, expected(start)):
        sys.exit(f"{wrong:,} values differ from torch's AdamW, in a weight of {elements:,}.")
    print(f"All {elements:,} elements of one weight, and the next weight, equal torch's AdamW.\n")

    rows, moved = [], BYTES_MOVED * sum(batch.sizes())
    for name, each in ("Triton", kernel), ("torch's fused, with casts", chunked_update):
        taken = seconds(functools.partial(each, batch, OPTIONS, None), REPEATS).finished
        rows.append([name, f"{1e3 * taken:.1f}", f"{moved / taken / 1e9:.4g}"])
    print(table(["kernel", "ms", f"GB/s at {BYTES_MOVED} bytes an element"], rows))


if __name__ == "__main__":
    main()
