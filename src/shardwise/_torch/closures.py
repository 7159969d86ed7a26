"""Intercepts a decorated function of torch's without replacing it.

Programs import such functions by name, and the compiler knows them by identity. But a decorator's
closure holds the real body, and we swap that.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Nesting(threading.local):
    """For a family of wrapped functions that call each other. Only the outermost call counts."""

    inside = False


def wrap_body(function: Function, wrapping: Callable[[Function], Function]) -> Callable[[], None]:
    """Has `function` call `wrapping(body)` in place of its body. Returns the undo."""
    body, wrapper = inspect.unwrap(function), function
    while getattr(wrapper, "__wrapped__", body) is not body:  # another library has wrapped it too
        wrapper = wrapper.__wrapped__  # type: ignore[attr-defined]
    _swap(wrapper, body, wrapped := wrapping(body))
    return functools.partial(_swap, wrapper, wrapped, body)


def _swap(function: object, old: object, new: object) -> None:
    for cell in getattr(function, "__closure__", None) or ():
        if cell.cell_contents is old:
            cell.cell_contents = new
