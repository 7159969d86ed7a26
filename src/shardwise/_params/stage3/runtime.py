"""When units are unsharded and resharded: around forward, ahead of use, and again in backward."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.turns import Turns
from shardwise._comm.weight_use import announce
from shardwise._params.param import ShardedParam, sharded_params
from shardwise._params.stage3.managed import ManagedParams
from shardwise._params.stage3.prefetcher import Prefetcher
from shardwise._params.stage3.saved import WeightHooks
from shardwise._params.stage3.unit import ForwardOrder, Position, ShardedBucket, Unit
from shardwise._torch.autograd import AfterBackward, in_backward, innermost_saved_tensor_hooks
from shardwise._torch.compiler import break_graph, compiled_only_inline, on_wrapping
from shardwise._torch.hooks import Hooks
from shardwise._torch.tensors import saved_tensor_hooks_allowed, storage_id

_NOT_IN_ONE_GRAPH = (
    "At stage 3 a unit's weights are gathered outside of compiled code, so fullgraph=True cannot "
    "cover code that calls a unit. Compile each block instead, with `block.compile(fullgraph=True)`"
    "; leave out fullgraph=True; or make the compiled module one unit, with shard(units=...)."
)


class _BackwardProgress:
    """Tells reducers which units backward has left behind, so that they reduce-scatter them.

    Autograd runs later operations first. Once it asks for a weight saved at some position, the
    units first used after that position have their gradients. Ranks on one path find that out
    between the same two gathers, which the arrival of gradients does not promise.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.end = AfterBackward(on_end)
        self._remaining: dict[ForwardOrder, int] = {}
        self._latest: Position | None = None
        self.turns: dict[Turns, None] = {}  # of the units that it has used

    def reach(self, position: Position) -> None:
        if position == self._latest:  # as for all but the first weight of a block
            return
        if self._latest is not None and self._latest.order is not position.order:
            self._pass(self._latest.order, 0)
        self._latest = position
        self._pass(*position)

    def _pass(self, order: ForwardOrder, used: int) -> None:
        remaining = self._remaining.get(order, len(order.units))
        self._remaining[order] = min(remaining, used)
        for unit in reversed(order.units[used:remaining]):
            if unit.communicates and (reducer := unit.buckets[0].listener()):
                reducer.backward_passed(unit.buckets[::-1])


@dataclass(eq=False)
class _Scope:
    """One module's forward, or one operator, with the units that it keeps unsharded."""

    owner: object
    order: ForwardOrder | None  # None while backward recomputes
    thread: int = field(default_factory=threading.get_ident)
    handling: BaseException | None = field(default_factory=sys.exception)
    units: list[Unit] = field(default_factory=list)
    hooks: WeightHooks | None = None
    covered: list[nn.Module] = field(default_factory=list)  # see Note [Unsharding at the edge]


class Runtime:
    """Threads share its units and their order, and each has its own scopes."""

    def __init__(self) -> None:
        self.prefetcher, self.managed = Prefetcher(), ManagedParams()
        self.gathered: dict[int, Any] = {}  # what `gathered` blocks hold, by `id`
        self._scopes: list[_Scope] = []
        self._in_use: dict[Unit, None] = {}
        self._backward: _BackwardProgress | None = None
        self._forward_turns: dict[Turns, None] = {}  # of the units that this pass has used

    def watch(self, module: nn.Module) -> None:
        """The hooks hold no state, so a copy of the module can keep them."""
        self.managed.forget()
        if not _HOOKS.are_on(module):
            _HOOKS.add_to(module)
        elif not self._scopes:
            _HOOKS.take_over(module, _INSIDE)  # it was copied during a forward pass

    def unwatch(self, module: nn.Module) -> None:
        self.managed.forget()
        _HOOKS.remove_from(module)

    def add_needs(self, module: nn.Module, params: list[nn.Parameter]) -> None:
        """Keep the units of `params` unsharded throughout the module's forward."""
        self.watch(module)
        for sparam in sharded_params(params):
            sparam.bucket.mesh.install_once(_watch_wrapper, lambda: on_wrapping(_watch_wrapper))
        self.managed.declare(module, params)
        for scope in self._scopes:
            if scope.owner is module:  # asked for by the forward pass itself
                self._unshard(scope, self.managed.units_of(module))

    def _innermost(self) -> _Scope | None:
        thread = threading.get_ident()
        return next((scope for scope in reversed(self._scopes) if scope.thread == thread), None)

    def in_forward(self) -> bool:
        """On this thread."""
        return self._innermost() is not None

    @contextlib.contextmanager
    def using(self, units: Iterable[Unit]) -> Iterator[None]:
        """A scope around one operator, for a parameter that is used away from its module."""
        owner = object()
        try:
            self.enter(owner, units)
            yield
        finally:
            self.leave(owner)

    def reshard_all(self) -> None:
        """Torch calls no forward hook after a KeyboardInterrupt, so scopes can be left over."""
        self._forward_turns = {}
        while scope := self._innermost():
            self.leave(scope.owner)
        self.prefetcher.clear()

    def enter(self, owner: object, units: Iterable[Unit]) -> _Scope:
        if in_backward():
            self._progress()
            order = None
        elif self._scopes:
            order = self._scopes[-1].order
        else:
            order = ForwardOrder()
            self.prefetcher.restart()
        self._scopes.append(scope := _Scope(owner, order))
        self._unshard(scope, units)
        outer = innermost_saved_tensor_hooks()
        if saved_tensor_hooks_allowed() and not WeightHooks.made(outer):
            hooks = WeightHooks(self._param_under, functools.partial(self._regather, order), outer)
            hooks.__enter__()
            scope.hooks = hooks
        return scope

    def _unshard(self, scope: _Scope, units: Iterable[Unit]) -> None:
        for unit in units:
            if unit.use_count:
                unit.use_count += 1
            elif unit.in_gathered_block:
                continue
            else:
                self._visit(unit)
                self.prefetcher.need(unit)
                unit.unshard(for_module=isinstance(scope.owner, nn.Module))
                self._in_use[unit] = None
                if scope.order:
                    scope.order.add(unit)
                    unit.last_use = None if scope is self._scopes[0] else scope.order.now()
            scope.units.append(unit)

    def _visit(self, unit: Unit) -> None:
        """The pass must then end together with those of the unit's other ranks."""
        if unit.turns and self.visit(unit.turns) and not in_backward():
            unit.turns.note_use(unit.gather)

    def visit(self, turns: Turns) -> bool:
        """Ends the running pass together with these ranks. False if it knows of no pass."""
        if in_backward():
            self._progress().turns[turns], turns.owes_end = None, True
        elif self._scopes:
            self._forward_turns[turns] = None
        return in_backward() or bool(self._scopes)

    def leave(self, owner: object) -> None:
        if (scope := self._innermost()) is None or scope.owner is not owner:
            return  # an earlier hook raised before the scope was entered
        self._scopes.remove(scope)
        for submodule in scope.covered:
            _HOOKS.take_over(submodule, _INSIDE)
        with contextlib.ExitStack() as closing:  # all of it, even if one step raises
            # With gradients on, backward comes next and starts with the units that ran last.
            if not self._scopes and not in_backward():
                visited, self._forward_turns = self._forward_turns, {}
                # After an error the others may be waiting for a collective of the model's own.
                for turns in reversed(visited) if sys.exception() is scope.handling else ():
                    closing.callback(turns.leave)
                keeps, prefetcher = torch.is_grad_enabled(), self.prefetcher
                closing.callback(prefetcher.await_backward if keeps else prefetcher.clear)
            if scope.hooks:
                closing.push(scope.hooks)
            for unit in scope.units:
                unit.use_count -= 1
                if not unit.use_count:
                    self._in_use.pop(unit, None)
                    closing.callback(unit.reshard)

    def _param_under(self, tensor: Tensor) -> ShardedParam | None:
        storage = storage_id(tensor)
        for unit in tuple(self._in_use):
            if sparam := unit.param_under(tensor, storage):
                return sparam
        return None

    def _regather(self, order: ForwardOrder | None, unit: Unit) -> Callable[[], None]:
        """What backward calls when it needs a weight of this unit that is being saved now."""
        return functools.partial(self._gather_saved, unit, order.now() if order else unit.last_use)

    def _gather_saved(self, unit: Unit, position: Position | None) -> None:
        progress = self._progress() if in_backward() else None
        if progress and (turns := unit.turns):  # `_visit`, at less cost for each weight
            progress.turns[turns], turns.owes_end = None, True
        self.prefetcher.need(unit)
        if progress and position:
            progress.reach(position)

    def regathering(self, block: nn.Module, others: list[Tensor]) -> Callable[[], None]:
        """What backward calls when it reaches this block, whose forward pass has just ended."""
        scope = self._innermost()
        position = scope.order.now() if scope and scope.order else None
        return functools.partial(self._gather_block, block, others, position)

    def _gather_block(
        self, block: nn.Module, others: list[Tensor], position: Position | None
    ) -> None:
        buckets = [sparam.bucket for sparam in sharded_params([*others, *block.parameters()])]
        units = {each.unit: None for each in buckets if isinstance(each, ShardedBucket)}
        if units and in_backward():
            progress = self._progress()
            for unit in units:
                self._visit(unit)
            self.prefetcher.hold(reversed(units))
            if position:
                progress.reach(position)

    def _progress(self) -> _BackwardProgress:
        if self._backward is None or self._backward.end.failed:
            self._backward = _BackwardProgress(self._end_backward)
            self.prefetcher.restart()
        return self._backward

    def _end_backward(self) -> None:
        progress, self._backward = self._backward, None
        self.prefetcher.clear()
        for turns in progress.turns if progress else ():
            if turns.owes_end:
                turns.end_backward()


# One for the process, so that several models together stay within the same few units.
runtime = Runtime()


class _UnlessGathered:
    def __bool__(self) -> bool:
        return not runtime.gathered


def keep_ranks_in_step(modules: Iterable[nn.Module], needed: bool) -> None:
    """Tell Hugging Face models whether a rank must run the layers that the others run.

    They then go on generating until all ranks have finished, and compute the layers they drop.
    """
    for module in modules:
        if needed:
            vars(module)["_is_fsdp_managed_module"] = _UnlessGathered()
            vars(module)["_fsdp_use_orig_params"] = True  # or torch.compile refuses the module
        elif isinstance(vars(module).get("_is_fsdp_managed_module"), _UnlessGathered):
            del vars(module)["_is_fsdp_managed_module"]


def _watch_wrapper(wrapper: nn.Module, module: nn.Module) -> None:
    if _HOOKS.are_on(module):
        runtime.watch(wrapper)


@compiled_only_inline
def _before_forward(module: nn.Module, _args: object) -> None:
    if torch.compiler.is_compiling():
        break_graph(_NOT_IN_ONE_GRAPH)
    announce(in_forward=True)
    scope = runtime.enter(module, runtime.managed.units_of(module))
    for submodule in runtime.managed.submodules_of(module):
        if _INSIDE.take_over(submodule, _HOOKS):
            scope.covered.append(submodule)


@compiled_only_inline
def _after_forward(module: nn.Module, _args: object, _output: object) -> None:
    if torch.compiler.is_compiling():
        break_graph(_NOT_IN_ONE_GRAPH)
    runtime.leave(module)


@compiled_only_inline
def _before_inside(module: nn.Module, _args: object) -> None:
    # Activation checkpointing may have put its saved-tensor hooks on top of ours.
    if not torch.compiler.is_compiling() and not WeightHooks.made(innermost_saved_tensor_hooks()):
        runtime.enter(module, runtime.managed.units_of(module))


@compiled_only_inline
def _after_inside(module: nn.Module, _args: object, _output: object) -> None:
    if not torch.compiler.is_compiling():
        runtime.leave(module)


_HOOKS = Hooks("shardwise.scope", _before_forward, _after_forward, outermost=True)
_INSIDE = Hooks(_HOOKS.key, _before_inside, _after_inside, outermost=True)
