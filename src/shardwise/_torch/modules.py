"""What surrounds a running operator: modules and custom autograd functions."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

_MODULE_CALL = nn.Module._call_impl.__code__
# From torch 2.14 on it is written in C and has no frame, so what it calls must give it away.
_FUNCTION_CALL = getattr(torch.autograd.Function.apply, "__code__", None)

# Runs the body of a torch function that is written in Python. Older versions of torch lack it.
look_inside: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)


def _frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_calls() -> Iterator[FrameType]:
    return (frame for frame in _frames() if frame.f_code is _MODULE_CALL)


@functools.lru_cache(maxsize=4096)
def _function_with_forward(code: CodeType) -> type | None:
    kinds = torch.autograd.Function.__subclasses__()
    for kind in kinds:
        forward = kind.forward
        if any(getattr(f, "__code__", None) is code for f in (forward, inspect.unwrap(forward))):
            return kind
        kinds += kind.__subclasses__()
    return None


def keywords_of_running_call() -> dict[str, Any]:
    """A global forward pre-hook is given only the positional arguments."""
    return next((dict(frame.f_locals["kwargs"]) for frame in _module_calls()), {})


def running_call_is_outermost() -> bool:
    frames = _module_calls()
    next(frames, None)
    return next(frames, None) is None


def directly_in_custom_function() -> bool:
    """With no module in between. Activation checkpointing only wraps ordinary code."""
    for frame in _frames():
        code = frame.f_code
        if code is _MODULE_CALL:
            break
        if code.co_name == "pack_hook" and frame.f_globals is vars(checkpoint):
            return True  # operators save only ordinary tensors, so a function is saving this one
        kind = frame.f_locals["cls"] if code is _FUNCTION_CALL else _function_with_forward(code)
        if kind:
            return "checkpoint" not in repr(kind).lower()
    return False
