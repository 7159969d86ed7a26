"""What a call into torch may write, and which module or custom autograd function makes it."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from shardwise._torch.tensors import leaves

_CONVERSION = nn.Module._apply.__code__
_MODULE_CALL = nn.Module._call_impl.__code__
# From torch 2.14 on it is written in C and has no frame, so we look for the `forward` it calls.
_FUNCTION_CALL = getattr(torch.autograd.Function.apply, "__code__", None)

# Runs the body of a torch function that is written in Python. Older versions of torch lack it.
look_inside: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)


def run_body(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`look_inside`, or else a copy of the function that sees no tensor subclass."""
    if look_inside:
        return look_inside(func, types, args, kwargs)
    names = func.__globals__ | {"has_torch_function": lambda _tensors: False}
    return FunctionType(func.__code__, names, argdefs=func.__defaults__)(*args, **kwargs)


def written_by_schema(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator of `torch.ops` says it writes. Not all count their writes."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        schemas = [getattr(func, name)._schema for name in func.overloads()]
    else:
        schemas = [func._schema] if isinstance(func, torch._ops.OpOverload) else []
    written = [
        args[index] if index < len(args) and not each.kwarg_only else kwargs.get(each.name)
        for schema in schemas
        if schema.is_mutable
        for index, each in enumerate(schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]
    return leaves(written)


def is_collective(func: Callable[..., Any]) -> bool:
    """Those of `torch.distributed` write after they have returned, and no schema says so."""
    home = getattr(func, "__module__", None) or ""
    return home.startswith("torch.distributed") or getattr(func, "namespace", None) == "c10d"


def frames() -> Iterator[FrameType]:
    """The call stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def converting_a_module() -> bool:
    """Whether `Module.to`, `half` or the like is among the callers."""
    return any(frame.f_code is _CONVERSION for frame in frames())


def _module_calls() -> Iterator[FrameType]:
    return (frame for frame in frames() if frame.f_code is _MODULE_CALL)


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


def in_module_call(kind: type[nn.Module] = nn.Module) -> bool:
    return any(isinstance(frame.f_locals["self"], kind) for frame in _module_calls())


def running_call_is_outermost() -> bool:
    calls = _module_calls()
    next(calls, None)
    return next(calls, None) is None


def directly_in_custom_function() -> bool:
    """Whether a custom function, other than checkpointing, is a caller with no module between."""
    for frame in frames():
        code = frame.f_code
        if code is _MODULE_CALL:
            break
        if code.co_name == "pack_hook" and frame.f_globals is vars(checkpoint):
            return True  # operators save only ordinary tensors, so a function is saving this one
        kind = frame.f_locals["cls"] if code is _FUNCTION_CALL else _function_with_forward(code)
        if kind:
            return "checkpoint" not in repr(kind).lower()
    return False
