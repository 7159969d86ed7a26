"""`Module.to_empty`, which reaches each submodule only through a private method."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.calls import frames

Listener = Callable[[nn.Module, torch.device], bool]

_EMPTYING = [each for each in nn.Module.to_empty.__code__.co_consts if hasattr(each, "co_code")]


def intercept_to_empty(module: nn.Module, listener: Listener) -> None:
    """If `listener(module, device)` returns True, the module's own tensors stay as they are."""
    vars(module)["_apply"] = functools.partial(_apply, module, listener)


def stop_intercepting(module: nn.Module) -> None:
    if getattr(vars(module).get("_apply"), "func", None) is _apply:
        del vars(module)["_apply"]


def _apply(
    module: nn.Module, listener: Listener, fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> Any:
    emptying = getattr(fn, "__code__", None) in _EMPTYING
    if not (emptying and listener(module, fn(torch.empty(0)).device)):
        return type(module)._apply(module, fn, *(() if recurse else (False,)))
    for child in module.children() if recurse else ():
        child._apply(fn)
    return module


def called_by_to_empty() -> bool:
    return any(frame.f_code is nn.Module.to_empty.__code__ for frame in frames())
