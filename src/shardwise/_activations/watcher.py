"""Tells a budget when a forward pass and its parts begin and end, and what they save."""

import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardwise._activations import ledger
from shardwise._activations.blocks import recomputable_blocks
from shardwise._activations.recompute import NOT_IN_ONE_GRAPH, saves_for_backward
from shardwise._params.stage3.saved import hooks_in_force
from shardwise._torch.autograd import SavedTensorHooks
from shardwise._torch.compiler import break_graph, compiled_only_inline
from shardwise._torch.hooks import Hooks
from shardwise._torch.tensors import own_parameters


class Listener(Protocol):
    def approach(self) -> None: ...
    def begin(self, inputs: Any) -> None: ...
    def enter(
        self, module: nn.Module, params: list[nn.Parameter], inputs: Any, is_block: bool
    ) -> None: ...
    def leave(self, inputs: Any, output: Any, is_last: bool) -> None: ...
    def pack(self, tensor: Tensor, outer: SavedTensorHooks) -> object: ...
    def end(self, output: Any) -> None: ...


@dataclass(slots=True)
class _Packer:
    listener: Listener
    outer: SavedTensorHooks

    @compiled_only_inline
    def __call__(self, tensor: Tensor) -> object:
        return self.listener.pack(tensor, self.outer)


# Not on the modules, so the hooks of a copy find nothing, and do nothing.
_watchers: weakref.WeakValueDictionary[int, "Watcher"] = weakref.WeakValueDictionary()


class Watcher:
    """Any module that holds blocks may be the one that the user calls, and so may a block."""

    def __init__(self, model: nn.Module, listener: Listener) -> None:
        blocks = recomputable_blocks(model)
        self._listener, self._blocks = listener, weakref.WeakSet(blocks)
        self._last = id(blocks[-1]) if blocks else None
        inside = {each for block in self._blocks for each in block.modules() if each is not block}
        inside |= {each for each in model.modules() if isinstance(each, torch.jit.ScriptModule)}
        outside = [each for each in model.modules() if each not in inside]
        self._entries = weakref.WeakSet(
            each
            for each in outside
            if each is model or any(m in self._blocks for m in each.modules())
        )
        self._modules = weakref.WeakSet(
            m for m in outside if m in self._entries or own_parameters(m)
        )
        self._running: list[tuple[nn.Module, Any]] = []
        self._hooks: saved_tensors_hooks | None = None
        self._thread = 0
        for module in self._modules:
            _watchers[id(module)] = self
            _HOOKS.add_to(module)

    def remove(self) -> None:
        for module in self._modules:
            if _watchers.get(id(module)) is self:
                del _watchers[id(module)]
                _HOOKS.remove_from(module)

    def before(self, module: nn.Module, inputs: Any) -> None:
        if self._running and self._running[0][0] is module:
            self._stop()  # torch calls no hook after a KeyboardInterrupt
        if not self._running:
            self._listener.approach()
            if module not in self._entries or not saves_for_backward():
                return
            self._listener.begin(inputs)
            packer = _Packer(self._listener, hooks_in_force())
            self._hooks, self._thread = (
                saved_tensors_hooks(packer, ledger.unpack),
                threading.get_ident(),
            )
            self._hooks.__enter__()
        elif self._thread != threading.get_ident():
            return
        is_block = module in self._blocks
        is_nested = any(each in self._blocks for each, _ in self._running)
        self._running.append((module, inputs if is_block and not is_nested else None))
        if is_block and not is_nested:
            self._listener.enter(module, list(module.parameters()), inputs, is_block=True)
        elif not is_nested and module not in self._entries:
            self._listener.enter(module, own_parameters(module), inputs, is_block=False)

    def after(self, module: nn.Module, output: Any) -> None:
        if not self._running or self._running[-1][0] is not module:
            return
        _, inputs = self._running.pop()
        has_raised = output is None and sys.exc_info()[0] is not None
        if inputs is not None and not has_raised:
            self._listener.leave(inputs, output, is_last=id(module) == self._last)
        if not self._running:
            self._stop()
            if not has_raised:
                self._listener.end(output)

    def _stop(self) -> None:
        hooks, self._hooks, self._running = self._hooks, None, []
        if hooks:
            hooks.__exit__()


def _watcher_of(module: nn.Module) -> Watcher | None:
    watcher = _watchers.get(id(module))
    return watcher if watcher and module in watcher._modules else None


@compiled_only_inline
def _before(module: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        if torch.is_grad_enabled():
            break_graph(NOT_IN_ONE_GRAPH)
    elif watcher := _watcher_of(module):
        watcher.before(module, (args, kwargs))


@compiled_only_inline
def _after(module: nn.Module, _args: object, output: object) -> None:
    if not torch.compiler.is_compiling() and (watcher := _watcher_of(module)):
        watcher.after(module, output)


_HOOKS = Hooks("shardwise.memory", _before, _after, outermost=True, with_kwargs=True)
