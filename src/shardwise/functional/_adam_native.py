"""Adam on the CPU as one C loop, built for this processor at first use.

One core is limited by how many loads it keeps in flight. A loop that streams every tensor at once
runs at memory speed, while each separate cast or scaling adds its own time even from the cache.
"""

import ctypes
import platform
from array import array
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from shardwise._torch.native import compile_library
from shardwise.functional._adam_batch import AdamBatch, AdamOptions, Kernel

# Less work than this does not repay starting a thread.
ELEMENTS_PER_THREAD = 1 << 19
_FLAGS = "-O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -lm"


def build(grad_dtype: torch.dtype, copy_dtype: torch.dtype | None) -> Kernel:
    """Compile the loop for these dtypes with `$CC`, or `cc`."""
    loop = _compile(grad_dtype, copy_dtype).adam
    loop.argtypes = (ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p)
    loop.restype = None

    def native_update(batch: AdamBatch, options: AdamOptions, grad_factor: Tensor | None) -> None:
        sizes = batch.sizes()
        table = array("q", chain(sizes, *batch.addresses(), map(Tensor.data_ptr, batch.steps)))
        numbers = _numbers(options, 1.0 if grad_factor is None else float(grad_factor))
        total = sum(sizes)
        threads = max(1, min(torch.get_num_threads(), total // ELEMENTS_PER_THREAD))

        def run(thread: int) -> None:
            start, stop = total * thread // threads, total * (thread + 1) // threads
            loop(table.buffer_info()[0], len(sizes), start, stop, numbers.buffer_info()[0])

        if threads == 1:
            run(0)
        else:
            # No pool outlives the call, so the process stays safe to fork.
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(run, range(threads)))

    return native_update


def _numbers(options: AdamOptions, factor: float) -> "array[float]":
    """The C source's `struct options`."""
    lr, decay = float(options.lr), options.weight_decay
    l2, shrink = (0.0, 1 - lr * decay) if options.decoupled else (decay, 1.0)
    factor = -factor if options.maximize else factor
    return array("d", (lr, options.beta1, options.beta2, options.eps, l2, shrink, factor))


def _compile(grad_dtype: torch.dtype, copy_dtype: torch.dtype | None) -> ctypes.CDLL:
    grad, copy = (str(dtype).lower().removeprefix("torch.") for dtype in (grad_dtype, copy_dtype))
    flags = [*_FLAGS.split(), f"-DGRAD={grad}", f"-DCOPY={copy}"]
    if platform.machine() == "x86_64":
        flags.append("-mprefer-vector-width=512")
    return compile_library(Path(__file__).with_suffix(".c"), flags)
