"""Tells a listener when autograd is about to write a parameter's gradient, and when it has.

Note [No hooks for small gradients]
A Python hook costs as much as a small layer's backward. Small gradients only wait in `param.grad`,
to be collected in batches, so there is nothing to do before autograd writes one, or after.
- The hook on such a parameter adds it to the batch a moment early, and its node gets no hooks.
- Those that came in a row behind a hooked node are muted when that node has run again: their own
  hooks are taken off. Before anything else reads or joins the batch the hooks are put back, and
  whichever has a gradient by then joins it. So a pass on another path loses only the saving.
"""

import functools
import threading
import weakref
from operator import attrgetter
from typing import Protocol

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from shardwise._params.packed import is_part
from shardwise._params.param import ShardedParam, params_of
from shardwise._torch.autograd import (
    AfterBackward,
    HooksOff,
    accumulator,
    backward_number,
    observe_gradient,
    running_node,
    when_backward_is_over,
)
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.graph import without_nan
from shardwise._torch.tensors import ignoring_subclasses

_SHORTEST_MUTED_ROW = 4


class Listener(Protocol):
    arrivals: "Arrivals"

    def is_first(self, sparam: ShardedParam) -> bool: ...
    def needs_notice(self, sparam: ShardedParam) -> bool: ...
    def arriving(self, sparam: ShardedParam, gradient: Tensor | None) -> None: ...
    def arrived(self, sparam: ShardedParam) -> None: ...


class EmptyBatch:
    """Marks a backward pass of a rank without tokens. See Note [A mean over nothing]."""

    _end: AfterBackward | None = None

    @classmethod
    def begin(cls, _grad: object) -> None:
        for arrivals in list(_have_muted):
            arrivals.unmute()
        cls._end = AfterBackward(lambda: setattr(cls, "_end", None))

    @classmethod
    def is_running(cls) -> bool:
        return cls._end is not None and not cls._end.failed


class Arrivals:
    """Autograd replaces a parameter's node whenever the parameter changes its dtype or device.

    A hook on the parameter itself survives that and runs first. It puts the hooks for `arriving`
    and `arrived` on the node, if that gradient needs them.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = weakref.ref(listener)  # the collector cannot see through autograd nodes
        self.nodes: dict[ShardedParam, Node] = {}
        self._unhooked: dict[ShardedParam, Node] = {}  # those of `nodes` that have no hooks
        self._noticed: set[ShardedParam] = set()
        self._hooks: dict[ShardedParam, list[RemovableHandle]] = {}
        self.batch: list[ShardedParam] = []
        self.limit = self._elements = 0  # of the batch
        self._backward: int | None = None  # the number of the latest pass that wrote a gradient
        self._rows: dict[ShardedParam, list[ShardedParam]] = {}  # by the hooked one before them
        self._row: list[ShardedParam] = []
        self._muted: list[ShardedParam] = []
        self._hooks_off = HooksOff([])  # of those
        self._unmuting = threading.RLock()  # a device's thread may be the one to drop a failed pass
        self._muted_in: int | None = None

    def watch(self, sparam: ShardedParam, param: Tensor) -> None:
        if is_part(param):  # of a quantised weight, which never has a gradient
            return
        self._hooks[sparam] = [self._observe(sparam, param)]
        self.nodes[sparam] = self._unhooked[sparam] = accumulator(param)

    def _observe(self, sparam: ShardedParam, param: Tensor) -> RemovableHandle:
        return observe_gradient(param, functools.partial(_follow, self._listener, sparam))

    def node(self, sparam: ShardedParam) -> Node:
        """The node that now writes this gradient, with the hook for `arrived` in place."""
        self.unmute()
        node = accumulator(sparam.param)
        if is_new := node is not self.nodes.get(sparam):
            self._rows = {}  # their nodes may be new too, which their hooks will find
        if self._unhooked.pop(sparam, None) or is_new:
            self.nodes[sparam] = node
            self._noticed.discard(sparam)
            after = functools.partial(_after, self._listener, sparam)
            self._hooks[sparam][1:] = [node.register_hook(after)]
        return node

    def add_to_batch(self, sparam: ShardedParam) -> bool:
        """Its gradient has been written. Returns whether the batch is full."""
        self.unmute()
        self.batch.append(sparam)
        self._elements += sparam.numel
        self._backward = backward_number()
        return self._elements >= self.limit

    def take_batch(self) -> list[ShardedParam]:
        self.unmute()
        batch, self.batch, self._elements = self.batch, [], 0
        # A hook of the user's that reads a weight can get here before the write.
        if batch and (node := running_node()) and node is self._unhooked.get(batch[-1]):
            self.batch.append(batch.pop())
        return batch

    def mute_row_after(self, hooked: ShardedParam) -> None:
        row = self._rows.get(hooked, ())
        self._row = self._rows[hooked] = []
        if len(row) < _SHORTEST_MUTED_ROW or EmptyBatch.is_running():
            return
        if self._muted_in != self._backward:
            self._muted_in = self._backward
            _have_muted.add(self)
            when_backward_is_over(self.unmute)
        self.unmute()
        row = list(filter(self._unhooked.__contains__, row))
        self._hooks_off, self._muted = HooksOff(params_of(row)), row
        self._hooks_off.take_off()  # last, so that a KeyboardInterrupt loses no hook

    def unmute(self) -> None:
        if not self._muted:
            return
        with self._unmuting, ignoring_subclasses():
            muted, params, node = self._muted, self._hooks_off.params, running_node()
            put_back, displaced = self._hooks_off.put_back()
            for index in displaced:
                self._hooks[muted[index]][0] = self._observe(muted[index], params[index])
            arrived = [
                muted[index]
                for index in put_back + displaced
                if params[index].grad is not None or self.nodes[muted[index]] is node
            ]
            self.batch += arrived
            self._row += arrived
            self._elements += sum(map(attrgetter("numel"), arrived))
            self._hooks_off, self._muted = HooksOff([]), []

    def give_notice(self, sparam: ShardedParam) -> None:
        if sparam not in self._noticed:
            self._noticed.add(sparam)
            before = functools.partial(_before, self._listener, sparam)
            self._hooks[sparam].append(self.nodes[sparam].register_prehook(before))

    def stop(self) -> None:
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()


_have_muted = weakref.WeakSet[Arrivals]()

# These run for every parameter in every backward pass, so they do as little as they can.


@compiled_only_inline
def _follow(
    reference: weakref.ref[Listener], sparam: ShardedParam, grad: Tensor | None
) -> Tensor | None:
    if listener := reference():
        arrivals, node = listener.arrivals, running_node()
        if (  # see Note [No hooks for small gradients]
            arrivals._backward == backward_number()
            and arrivals._unhooked.get(sparam) is node
            and grad is not None
            and (elements := arrivals._elements + sparam.numel) < arrivals.limit
            and listener.is_first(sparam)
        ):
            arrivals.batch.append(sparam)
            arrivals._row.append(sparam)
            arrivals._elements = elements
        else:
            if sparam in arrivals._unhooked or node is not arrivals.nodes[sparam]:
                arrivals.node(sparam)
            if listener.needs_notice(sparam):
                arrivals.give_notice(sparam)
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
        listener.arrivals.mute_row_after(sparam)
