"""Tells a listener when autograd is about to write a parameter's gradient, and when it has."""

import functools
import weakref
from typing import Protocol

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from shardwise._params.param import Slot
from shardwise._torch.autograd import AfterBackward, accumulator, observe_gradient, running_node
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.graph import without_nan


class Listener(Protocol):
    arrivals: "Arrivals"

    def needs_notice(self, slot: Slot) -> bool: ...
    def arriving(self, slot: Slot, gradient: Tensor | None) -> None: ...
    def arrived(self, slot: Slot) -> None: ...


class EmptyBatch:
    """Marks a backward pass of a rank without tokens. See Note [A mean over nothing]."""

    _end: AfterBackward | None = None

    @classmethod
    def begin(cls, _grad: object) -> None:
        cls._end = AfterBackward(lambda: setattr(cls, "_end", None))

    @classmethod
    def is_running(cls) -> bool:
        return cls._end is not None and not cls._end.failed


class Arrivals:
    """Autograd replaces a parameter's node whenever the parameter changes its dtype or device.

    A hook on the parameter itself survives that and runs first, so it moves the others over. It
    also adds the hook for `arriving`, which most parameters never need.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = weakref.ref(listener)  # the collector cannot see through autograd nodes
        self.nodes: dict[Slot, Node] = {}
        self._noticed: set[Slot] = set()
        self._hooks: dict[Slot, list[RemovableHandle]] = {}

    def watch(self, slot: Slot, param: Tensor) -> None:
        follow = functools.partial(_follow, self._listener, slot)
        self._hooks[slot] = [observe_gradient(param, follow)]
        self.node(slot)

    def node(self, slot: Slot) -> Node:
        """The node that now writes this gradient, with the hooks in place."""
        node = accumulator(slot.param)
        if node is not self.nodes.get(slot):
            self.nodes[slot] = node
            self._noticed.discard(slot)
            after = functools.partial(_after, self._listener, slot)
            self._hooks[slot][1:] = [node.register_hook(after)]
        return node

    def give_notice(self, slot: Slot) -> None:
        if slot not in self._noticed:
            self._noticed.add(slot)
            before = functools.partial(_before, self._listener, slot)
            self._hooks[slot].append(self.nodes[slot].register_prehook(before))

    def stop(self) -> None:
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()


# These run for every parameter in every backward pass, so they do as little as they can.


@compiled_only_inline
def _follow(reference: weakref.ref[Listener], slot: Slot, grad: Tensor | None) -> Tensor | None:
    if listener := reference():
        if running_node() is not listener.arrivals.nodes[slot]:
            listener.arrivals.node(slot)
        if listener.needs_notice(slot):
            listener.arrivals.give_notice(slot)
    return without_nan(grad) if grad is not None and EmptyBatch.is_running() else None


@compiled_only_inline
def _before(reference: weakref.ref[Listener], slot: Slot, grads: tuple[Tensor | None]) -> None:
    if listener := reference():
        listener.arriving(slot, grads[0])


@compiled_only_inline
def _after(reference: weakref.ref[Listener], slot: Slot, _results: object, _grads: object) -> None:
    if listener := reference():
        listener.arrived(slot)
