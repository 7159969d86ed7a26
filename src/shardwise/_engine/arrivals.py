"""Tells a listener when autograd is about to write a parameter's gradient, and when it has."""

import functools
import weakref
from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from shardwise._params.slot import Slot
from shardwise._torch.autograd import accumulator, never_compiled, observe_gradient, running_node


class Listener(Protocol):
    def arriving(self, slot: Slot) -> None: ...
    def arrived(self, slot: Slot) -> None: ...


class Arrivals:
    """Autograd replaces a parameter's node whenever the parameter changes its dtype or device.

    A hook on the parameter itself survives that and runs first, so it moves the others over.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = weakref.ref(listener)
        self._nodes: dict[Slot, Node] = {}
        self._hooks: dict[Slot, list[RemovableHandle]] = {}

    def watch(self, slot: Slot, param: Tensor) -> None:
        self._hooks[slot] = [observe_gradient(param, _weakly(self._follow, slot))]
        self.node(slot)

    def node(self, slot: Slot) -> Node:
        """The node that now writes this gradient, with the hooks in place."""
        node, listener = accumulator(slot.param), self._listener()
        if listener and node is not self._nodes.get(slot):
            self._nodes[slot] = node
            self._hooks[slot][1:] = [
                node.register_prehook(_weakly(listener.arriving, slot)),
                node.register_hook(_weakly(listener.arrived, slot)),
            ]
        return node

    def _follow(self, slot: Slot) -> None:
        if running_node() is not self._nodes[slot]:
            self.node(slot)

    def stop(self) -> None:
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()


def _weakly(method: Callable[[Slot], None], slot: Slot) -> Callable[..., None]:
    """The collector cannot see a cycle that runs through an autograd node."""
    return functools.partial(_call, weakref.WeakMethod(method), slot)


@never_compiled
def _call(reference: weakref.WeakMethod[Callable[[Slot], None]], slot: Slot, *_: object) -> None:
    if method := reference():
        method(slot)
