"""Autocast for rules that compute inside an autograd function, whose backward it does not cover."""

import contextlib

import torch
from torch import Tensor


def as_autocast_would(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which a matrix product or attention takes such an operand."""
    casts = dtype.is_floating_point and dtype != torch.float64 and _autocasts(device.type)
    return torch.get_autocast_dtype(device.type) if casts else dtype


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if _autocasts(kind) else contextlib.nullcontext()


def _autocasts(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
