"""Named ranges in `torch.profiler`."""

import contextlib

import torch
from torch.autograd import profiler

_NOTHING = contextlib.nullcontext()


def named_range(kind: str) -> contextlib.AbstractContextManager[object]:
    """Torch's own takes microseconds even while nobody profiles."""
    if not profiler._is_profiler_enabled:
        return _NOTHING
    return torch.profiler.record_function(f"shardwise::{kind}")
