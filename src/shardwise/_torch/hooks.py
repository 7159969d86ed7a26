"""Forward hooks that have the same key on every module.

Torch numbers its hooks, and compiled code is valid only for the numbers that it was traced with.
Blocks whose hooks had different numbers could not share it.
"""

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

_PREPARE = "__prepare_scriptable__"


@dataclass(frozen=True)
class Hooks:
    """`after` also runs if forward raises. Adding them twice is the same as adding them once."""

    key: str
    before: Callable[..., Any]
    after: Callable[..., Any] | None = None
    outermost: bool = False  # around the module's other hooks; otherwise inside them
    with_kwargs: bool = False  # for `before`
    dispensable: bool = False  # they only save time or memory, so `torch.jit.script` drops them

    def add_to(self, module: nn.Module) -> None:
        state, key = vars(module), self.key
        state["_forward_pre_hooks"][key] = self.before
        state["_forward_pre_hooks"].move_to_end(key, last=not self.outermost)
        if self.dispensable:
            keys = {key, *getattr(state.get(_PREPARE), "args", ())}
            state[_PREPARE] = functools.partial(_before_scripting, *keys)
        if self.with_kwargs:
            state["_forward_pre_hooks_with_kwargs"][key] = True
        if self.after:
            state["_forward_hooks"][key] = self.after
            state["_forward_hooks"].move_to_end(key, last=self.outermost)
            state["_forward_hooks_always_called"][key] = True

    def are_on(self, module: nn.Module) -> bool:
        return self.key in vars(module)["_forward_pre_hooks"]

    def found_on(self, module: nn.Module) -> Any:
        """The pre-hook that the module has under this key, or None."""
        return vars(module)["_forward_pre_hooks"].get(self.key)

    def take_over(self, module: nn.Module, others: "Hooks") -> bool:
        """Replace `others`, which have the same key, if they are there."""
        state, key = vars(module), self.key
        if state["_forward_pre_hooks"].get(key) is not others.before:
            return False
        state["_forward_pre_hooks"][key] = self.before
        state["_forward_hooks"][key] = self.after
        return True

    def remove_from(self, module: nn.Module) -> None:
        _remove(module, self.key)


def parameter_and_buffer_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Writing to these calls no registration hook."""
    return module._parameters, module._buffers


def has_foreign_hooks(module: nn.Module) -> bool:
    """Ours have names, and torch numbers all others."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return any(isinstance(key, int) for kind in kinds for key in vars(module)[f"_{kind}_hooks"])


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def _before_scripting(*keys: str) -> nn.Module:
    """`torch.jit.script` calls this first. It would try to compile the hooks, and fail."""
    # It may have found this on a copy of the module, or through a wrapper's `__getattr__`.
    module: nn.Module = sys._getframe(1).f_locals["obj"]
    for key in keys:
        _remove(module, key)
    own = getattr(type(module), _PREPARE, None)
    return own(module) if own else module


def _remove(module: nn.Module, key: str) -> None:
    for kind in "pre_hooks", "pre_hooks_with_kwargs", "hooks", "hooks_always_called":
        vars(module)[f"_forward_{kind}"].pop(key, None)


class ModeStack(threading.local):
    """Function modes that last from a module's pre-hook to its hook. Torch's are per thread too."""

    def __init__(self) -> None:
        self._modes: list[tuple[nn.Module, TorchFunctionMode]] = []

    def enter(self, module: nn.Module, mode: TorchFunctionMode) -> None:
        self._modes.append((module, mode.__enter__()))

    def leave(self, module: nn.Module) -> None:
        """It does nothing if the pre-hook entered no mode."""
        if self._modes and self._modes[-1][0] is module:
            self._modes.pop()[1].__exit__(None, None, None)
