"""What `nn.Module` does not tell its hooks."""

import inspect
from typing import Any

from torch import nn


def keywords_of_running_call(module: nn.Module) -> dict[str, Any]:
    """A global forward pre-hook is given only the positional arguments."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module:
            return dict(frame.f_locals["kwargs"])
        frame = frame.f_back
    return {}
