"""Makes this process cheap to fork. The suite starts thousands of ranks."""

import contextlib
import ctypes
import sys
from pathlib import Path

import torch

from shardwise import ShardwiseError
from shardwise._memory import allocator
from shardwise._torch import unreadable
from shardwise.functional._adam_choice import checked_kernel

HUGE_PAGE = 2 << 20
MADV_COLLAPSE = 25


def do_what_each_rank_would():
    with contextlib.suppress(ShardwiseError):  # the ranks then log that it is missing
        allocator.build()
    for weights in None, torch.bfloat16, torch.float16:
        checked_kernel(torch.device("cpu"), torch.float32, weights)  # it starts a C compiler
    unreadable._register()  # it writes to the table of every operator
    if conversions := sys.modules.get("transformers.conversion_mapping"):
        conversions.get_checkpoint_conversion_mapping("llama")  # it compiles those of all models


def use_huge_pages():
    """A fork copies the page tables, and an exit frees them. This takes a second, and saves a
    quarter of the time of a short rank. Where Linux refuses, the pages stay as they are."""
    if sys.platform != "linux":
        return
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
                advise(page, HUGE_PAGE, MADV_COLLAPSE)
