"""Keeps a module's units whole for as long as its forward runs."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from shardwise._params.cache import cache
from shardwise._params.saved import BackwardProgress, Trace, WeightHooks
from shardwise._params.unit import Unit, unit_of
from shardwise._tensor.parameter import inner
from shardwise._torch.autograd import in_backward, innermost_saved_tensor_hooks, never_compiled
from shardwise._torch.tensors import (
    has_pre_hook,
    own_parameters,
    remove_forward_hooks,
    saved_tensor_hooks_allowed,
)

# What a module needs besides its own parameters.
_needs: weakref.WeakKeyDictionary[nn.Module, dict[int, weakref.ref[nn.Parameter]]] = (
    weakref.WeakKeyDictionary()
)


@dataclass
class _Scope:
    owner: object
    trace: Trace | None
    pinned: list[Unit] = field(default_factory=list)
    hooks: WeightHooks | None = None


_open: list[_Scope] = []


def watch(module: nn.Module) -> None:
    """The hooks hold no state, so a copy of the module can keep them."""
    if not has_pre_hook(module, _before_forward):
        module.register_forward_pre_hook(_before_forward, prepend=True)
        module.register_forward_hook(_after_forward, always_call=True)


def unwatch(module: nn.Module) -> None:
    remove_forward_hooks(module, _before_forward, _after_forward)


def add_needs(module: nn.Module, params: Iterable[nn.Parameter]) -> None:
    """Keep the units of `params` whole throughout the module's forward."""
    watch(module)
    _needs.setdefault(module, {}).update({id(param): weakref.ref(param) for param in params})
    for scope in _open:
        if scope.owner is module:  # asked for by the forward pass itself
            _pin(scope, _units_of(module))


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


@never_compiled
def _before_forward(module: nn.Module, _args: object) -> None:
    _enter(module, _units_of(module))


@never_compiled
def _after_forward(module: nn.Module, _args: object, _output: object) -> None:
    _leave(module)


def _units_of(module: nn.Module) -> list[Unit]:
    params = [*(ref() for ref in _needs.get(module, {}).values()), *own_parameters(module)]
    return [unit for param in params if param is not None and (unit := unit_of(inner(param)))]


def _enter(owner: object, units: Iterable[Unit]) -> None:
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


def _pin(scope: _Scope, units: Iterable[Unit]) -> None:
    trace, nested = scope.trace, scope is not _open[0]
    for unit in units:
        if unit.pins:
            unit.pins += 1
        elif unit.in_gathered_block:
            continue
        else:
            cache.need(unit)
            unit.open()
            if trace:
                trace.add(unit)
                unit.last_use = trace.now() if nested else None
        scope.pinned.append(unit)


def _leave(owner: object) -> None:
    if not _open or _open[-1].owner is not owner:
        return  # an earlier hook raised before the scope was entered
    scope = _open.pop()
    with contextlib.ExitStack() as closing:  # all of it, even if a part raises
        # With gradients on, backward comes next and starts with the units that ran last.
        if not _open and not torch.is_grad_enabled() and not in_backward():
            closing.callback(cache.clear)
        if scope.hooks:
            closing.push(scope.hooks)
        for unit in scope.pinned:
            unit.pins -= 1
            if not unit.pins:
                closing.callback(unit.close)
