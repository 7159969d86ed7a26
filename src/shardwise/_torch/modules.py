"""What surrounds a running operator: modules and custom autograd functions."""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

_MODULE_CALL = nn.Module._call_impl.__code__
_FUNCTION_CALL = vars(torch.autograd.Function)["apply"].__func__.__code__

# Runs the body of a torch function that is written in Python. Older versions of torch lack it.
look_inside: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)


def _calls() -> Iterator[FrameType]:
    """Of modules and custom functions, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL or frame.f_code is _FUNCTION_CALL:
            yield frame
        frame = frame.f_back


def _module_calls() -> Iterator[FrameType]:
    return (frame for frame in _calls() if frame.f_code is _MODULE_CALL)


def keywords_of_running_call() -> dict[str, Any]:
    """A global forward pre-hook is given only the positional arguments."""
    return next((dict(frame.f_locals["kwargs"]) for frame in _module_calls()), {})


def running_call_is_outermost() -> bool:
    frames = _module_calls()
    next(frames, None)
    return next(frames, None) is None


def directly_in_custom_function() -> bool:
    """With no module in between. Activation checkpointing only wraps ordinary code."""
    frame = next(_calls(), None)
    if frame is None or frame.f_code is _MODULE_CALL:
        return False
    return "checkpoint" not in repr(frame.f_locals["cls"]).lower()
