"""Autocast for code that computes in an autograd function, whose backward it does not cover."""

import contextlib

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def as_autocast_would(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which a matrix product or attention takes such an operand."""
    casts = dtype.is_floating_point and dtype != torch.float64
    return (autocast_dtype(device) if casts else None) or dtype


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)
