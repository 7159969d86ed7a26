"""Tells a listener when autograd is about to write a parameter's gradient, and when it has."""

import functools
import weakref
from typing import Protocol

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from shardwise._params.packed import is_part
from shardwise._params.param import ShardedParam
from shardwise._torch.autograd import AfterBackward, accumulator, observe_gradient, running_node
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.graph import without_nan


class Listener(Protocol):
    arrivals: "Arrivals"

    def needs_notice(self, sparam: ShardedParam) -> bool: ...
    def arriving(self, sparam: ShardedParam, gradient: Tensor | None) -> None: ...
    def arrived(self, sparam: ShardedParam) -> None: ...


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
        self.nodes: dict[ShardedParam, Node] = {}
        self._noticed: set[ShardedParam] = set()
        self._hooks: dict[ShardedParam, list[RemovableHandle]] = {}

    def watch(self, sparam: ShardedParam, param: Tensor) -> None:
        if is_part(param):  # of a quantised weight, which never has a gradient
            return
        follow = functools.partial(_follow, self._listener, sparam)
        self._hooks[sparam] = [observe_gradient(param, follow)]
        self.node(sparam)

    def node(self, sparam: ShardedParam) -> Node:
        """The node that now writes this gradient, with the hooks in place."""
        node = accumulator(sparam.param)
        if node is not self.nodes.get(sparam):
            self.nodes[sparam] = node
            self._noticed.discard(sparam)
            after = functools.partial(_after, self._listener, sparam)
            self._hooks[sparam][1:] = [node.register_hook(after)]
        return node

    def give_notice(self, sparam: ShardedParam) -> None:
        if sparam not in self._noticed:
            self._noticed.add(sparam)
            before = functools.partial(_before, self._listener, sparam)
            self._hooks[sparam].append(self.nodes[sparam].register_prehook(before))

    def stop(self) -> None:
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()


# These run for every parameter in every backward pass, so they do as little as they can.


@compiled_only_inline
def _follow(
    reference: weakref.ref[Listener], sparam: ShardedParam, grad: Tensor | None
) -> Tensor | None:
    if listener := reference():
        if running_node() is not listener.arrivals.nodes[sparam]:
            listener.arrivals.node(sparam)
        if listener.needs_notice(sparam):
            listener.arrivals.give_notice(sparam)
    return without_nan(grad) if grad is not None and EmptyBatch.is_running() else None


@compiled_only_inline
def _before(
    reference: weakref.ref[Listener], sparam: ShardedParam, grads: tuple[Tensor | None]
) -> None:
    if listener := reference():
        listener.arriving(sparam, grads[0])


@compiled_only_inline
def _after(
    reference: weakref.ref[Listener], sparam: ShardedParam, _results: object, _grads: object
) -> None:
    if listener := reference():
        listener.arrived(sparam)
