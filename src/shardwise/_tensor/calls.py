"""Hooks around the outermost module of a tensor- or context-parallel forward pass.

Before it, they check that the group's ranks have the same batch and weights, and align their random
state. After it, they gather the outputs, but for those whose sequence is split. `split` is given no
module, so these are torch's global hooks, installed at a world's first split.
"""

import contextlib
import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.weight_use import announce, is_observed
from shardwise._tensor import collectives, entries, first_pass, recent, terms
from shardwise._tensor.batches import BatchCheck, members, require_equal_weights
from shardwise._tensor.copies import GatheredCopy
from shardwise._tensor.tensor import NOT_IN_ONE_GRAPH, SplitTensor, in_context
from shardwise._torch.autograd import in_backward
from shardwise._torch.calls import keywords_of_running_call, running_call_is_outermost
from shardwise._torch.compiler import break_graph, compiled_only_inline
from shardwise._torch.fake import faking
from shardwise._torch.hooks import has_backward_hooks
from shardwise._torch.tensors import leaves, map_only
from shardwise._torch.wrappers import accept_in_foreach

_thread = threading.local()
_batches: defaultdict[Group, BatchCheck] = defaultdict(BatchCheck)


def running() -> list[nn.Module]:
    """This thread's modules whose forward has begun and not ended, outermost first."""
    stack: list[nn.Module] = vars(_thread).setdefault("stack", [])
    return stack


def install(mesh: Mesh) -> None:
    mesh.install_once(SplitTensor, lambda: accept_in_foreach(SplitTensor))
    mesh.install_once(_ForwardHooks, lambda: _ForwardHooks(mesh).install())


def compare_targets(group: Group, targets: Tensor) -> None:
    """For a loss on a split sequence. Inside the model, its targets have been compared."""
    if not (terms.in_model() or in_backward()):
        _batches[group].run(group, targets, may_wait=False, what="the loss's targets")


class _ForwardHooks:
    def __init__(self, mesh: Mesh) -> None:
        self._context = mesh.context() if mesh.world.context_size > 1 else None
        # Backward may recompute any module on its own, and must treat it as forward did.
        self._ran_outermost: WeakSet[nn.Module] = WeakSet()
        self._has_equal_weights: WeakSet[nn.Module] = WeakSet()

    def install(self) -> Callable[[], None]:
        undo = contextlib.ExitStack()
        undo.enter_context(module_hooks.register_module_forward_pre_hook(self._before))
        undo.enter_context(module_hooks.register_module_forward_hook(self._after, always_call=True))  # type: ignore[arg-type]
        undo.callback(_end_pass)
        undo.callback(_batches.clear)
        return undo.close

    @compiled_only_inline
    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            # After a break the whole call runs uncompiled, with both hooks. Others need neither.
            has_split = any(isinstance(param, SplitTensor) for param in module.parameters())
            if has_split or (self._context and entries.are_in(module)):
                break_graph(NOT_IN_ONE_GRAPH)
            return
        stack = running()
        if stack and running_call_is_outermost():
            stack.clear()  # torch calls no hook after a KeyboardInterrupt
            _end_pass()
        if not stack and is_observed() and any("sharding" in vars(p) for p in module.parameters()):
            announce(in_forward=True)  # before the group meets; the weights may be gathered now
        if not in_backward():
            (self._ran_outermost.discard if stack else self._ran_outermost.add)(module)
        stack.append(module)
        if len(stack) > 1:
            return
        if module in self._ran_outermost:
            self._begin(module, args)
        elif self._context:
            entries.begin(self._context, (args, keywords_of_running_call()))

    def _begin(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        splits = (param.sharding for param in module.parameters() if isinstance(param, SplitTensor))
        split = next((each for each in splits if not each.of_experts), None)
        groups = [split.group] if split and split.group.size > 1 else []
        context = self._context if self._context and entries.are_in(module) else None
        if not (groups or context):
            return
        keywords = keywords_of_running_call()
        if context and not entries.stays_whole(args, keywords):
            groups.append(context)
            entries.begin(context, (args, keywords))
            terms.average_for_model(module, (args, keywords), context)
        is_first = module not in self._has_equal_weights
        for group in groups:
            _batches[group].run(group, (args, sorted(keywords.items())), may_wait=is_first)
            if is_first:
                require_equal_weights(group, module)
        if groups:
            self._has_equal_weights.add(module)
            if not (in_backward() or faking() or collectives.observers):
                first_pass.begin(module, groups[0])

    @compiled_only_inline
    def _after(self, module: nn.Module, _args: object, output: object) -> object:
        if torch.compiler.is_compiling():
            return None
        stack = running()
        if not stack or stack[-1] is not module:
            return None  # an earlier hook raised
        try:
            if len(stack) > 1 or module not in self._ran_outermost:
                if terms.in_model():
                    terms.watch(output, module_is_hooked=has_backward_hooks(module))
                return None
            if output is not None:
                entries.require_cut(module)
            output = _gather_outputs(output, {})
            terms.average_outputs(output)
            first_pass.end(module, output)
            return output
        finally:
            stack.pop()
            if not stack:
                _end_pass()


def _end_pass() -> None:
    collectives.forget_copies()
    recent.forget()
    entries.end()


def _gather_outputs(value: Any, done: dict[int, tuple[Any, Any]], outer: bool = True) -> Any:
    """Gathers outputs, also in a result object or a dataclass. A KV cache, deeper, stays split."""

    def whole(tensor: Tensor) -> Any:
        if in_context(tensor):
            return tensor
        if id(tensor) not in done:
            result = tensor.whole() if isinstance(tensor, SplitTensor) else tensor.clone()
            done[id(tensor)] = tensor, result
        return done[id(tensor)][1]

    found = leaves(value)
    for leaf in found:
        if isinstance(leaf, Tensor) or id(leaf) in done:
            continue
        if outer or dataclasses.is_dataclass(leaf):
            done[id(leaf)] = leaf, leaf
            assign: Any = type(leaf).__setitem__ if isinstance(leaf, dict) else object.__setattr__
            for name, before in members(leaf).items():
                if (after := _gather_outputs(before, done, outer=False)) is not before:
                    assign(leaf, name, after)
    ours = (SplitTensor, GatheredCopy)
    return map_only(ours, whole, value) if any(isinstance(each, ours) for each in found) else value
