"""Which units are gathered: those in use, the one before, and the one expected next.

One more may stay if the same pass will come back to it, as it does to a tied embedding.

Keeps a module's units whole for as long as its forward runs.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from shardwise._params.stage3 import managed
from shardwise._params.stage3.prefetch import cache
from shardwise._params.stage3.saved import BackwardProgress, Trace, WeightHooks
from shardwise._params.stage3.unit import Unit
from shardwise._torch.autograd import in_backward, innermost_saved_tensor_hooks
from shardwise._torch.compiler import break_graph, compiled_only_inline, on_wrapping
from shardwise._torch.hooks import Hooks
from shardwise._torch.tensors import saved_tensor_hooks_allowed

_NOT_IN_ONE_GRAPH = (
    "At stage 3 a unit's weights are gathered outside of compiled code, so fullgraph=True cannot "
    "cover code that calls a unit. Compile each block instead, with `block.compile(fullgraph=True)`"
    "; leave out fullgraph=True; or make the compiled module one unit, with shard(units=...)."
)


@dataclass
class _Scope:
    owner: object
    trace: Trace | None
    pinned: list[Unit] = field(default_factory=list)
    hooks: WeightHooks | None = None
    covered: list[nn.Module] = field(default_factory=list)  # see Note [Opening at the edge]


_open: list[_Scope] = []


def watch(module: nn.Module) -> None:
    """The hooks hold no state, so a copy of the module can keep them."""
    managed.forget()
    if not _HOOKS.are_on(module):
        _HOOKS.add_to(module)
    elif not _open:
        _HOOKS.take_over(module, _INSIDE)  # it was copied during a forward pass


def unwatch(module: nn.Module) -> None:
    managed.forget()
    _HOOKS.remove_from(module)


def add_needs(module: nn.Module, params: Iterable[nn.Parameter]) -> None:
    """Keep the units of `params` whole throughout the module's forward."""
    watch(module)
    on_wrapping(_watch_wrapper)
    managed.declare(module, params)
    for scope in _open:
        if scope.owner is module:  # asked for by the forward pass itself
            _pin(scope, managed.units_of(module))


def _watch_wrapper(wrapper: nn.Module, module: nn.Module) -> None:
    if _HOOKS.are_on(module):
        watch(wrapper)


def in_forward() -> bool:
    return bool(_open)


@contextlib.contextmanager
def using(units: Iterable[Unit]) -> Iterator[None]:
    """A scope around one operator, for a parameter that is used away from its module."""
    owner = object()
    try:
        _enter(owner, units)
        yield
    finally:
        _leave(owner)


def close_all() -> None:
    """Torch calls no forward hook after a KeyboardInterrupt, so scopes can be left over."""
    while _open:
        _leave(_open[-1].owner)
    cache.clear()


@compiled_only_inline
def _before_forward(module: nn.Module, _args: object) -> None:
    if torch.compiler.is_compiling():
        break_graph(_NOT_IN_ONE_GRAPH)
    scope = _enter(module, managed.units_of(module))
    for reference in managed.reach_of(module).submodules:
        if (submodule := reference()) is not None and _INSIDE.take_over(submodule, _HOOKS):
            scope.covered.append(submodule)


@compiled_only_inline
def _after_forward(module: nn.Module, _args: object, _output: object) -> None:
    if torch.compiler.is_compiling():
        break_graph(_NOT_IN_ONE_GRAPH)
    _leave(module)


@compiled_only_inline
def _before_inside(module: nn.Module, _args: object) -> None:
    # Activation checkpointing may have put its saved-tensor hooks on top of ours.
    if not torch.compiler.is_compiling() and not WeightHooks.made(innermost_saved_tensor_hooks()):
        _enter(module, managed.units_of(module))


@compiled_only_inline
def _after_inside(module: nn.Module, _args: object, _output: object) -> None:
    if not torch.compiler.is_compiling():
        _leave(module)


_HOOKS = Hooks("shardwise.scope", _before_forward, _after_forward, outermost=True)
_INSIDE = Hooks(_HOOKS.key, _before_inside, _after_inside, outermost=True)


def _enter(owner: object, units: Iterable[Unit]) -> _Scope:
    if in_backward():
        BackwardProgress.current()
        trace = None
    elif _open:
        trace = _open[-1].trace
    else:
        trace = Trace()
        cache.restart()
    scope = _Scope(owner, trace)
    _open.append(scope)
    _pin(scope, units)
    if saved_tensor_hooks_allowed() and not WeightHooks.made(
        outer := innermost_saved_tensor_hooks()
    ):
        hooks = WeightHooks(trace, outer)
        hooks.__enter__()
        scope.hooks = hooks
    return scope


def _pin(scope: _Scope, units: Iterable[Unit]) -> None:
    trace, nested = scope.trace, scope is not _open[0]
    for unit in units:
        if unit.pins:
            unit.pins += 1
        elif unit.in_gathered_block:
            continue
        else:
            cache.need(unit)
            unit.open(for_module=isinstance(scope.owner, nn.Module))
            if trace:
                trace.add(unit)
                unit.last_use = trace.now() if nested else None
        scope.pinned.append(unit)


def _leave(owner: object) -> None:
    if not _open or _open[-1].owner is not owner:
        return  # an earlier hook raised before the scope was entered
    scope = _open.pop()
    for submodule in scope.covered:
        _HOOKS.take_over(submodule, _INSIDE)
    with contextlib.ExitStack() as closing:  # all of it, even if a part raises
        # With gradients on, backward comes next and starts with the units that ran last.
        if not _open and not in_backward():
            closing.callback(cache.await_backward if torch.is_grad_enabled() else cache.clear)
        if scope.hooks:
            closing.push(scope.hooks)
        for unit in scope.pinned:
            unit.pins -= 1
            if not unit.pins:
                closing.callback(unit.close)
