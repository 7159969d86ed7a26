"""What stands in for a module's `forward` where experts are involved, and its turns.

Note [Meeting at a layer]
A layer's collectives take a turn among stage 3's gathers and the reductions; see Note [Taking
turns]. The turn begins with a host exchange, which shows whether the whole group has come. If a
rank only serves the turn but is still on its way, the others try again. If it has skipped the layer
or finished, they ask it for what they need; see Note [Asking the owner].
"""

import abc
import contextlib
import copy
import enum
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise._comm.group import Group
from shardwise._comm.turns import Turns
from shardwise._comm.weight_use import announce, unannounced
from shardwise._errors import ShardwiseError
from shardwise._params.stage3.runtime import runtime
from shardwise._torch.autograd import in_backward, never_compiled
from shardwise._torch.compiler import break_graph, compiled_only_inline
from shardwise._torch.hooks import Hooks

Call = Callable[..., Any]

_NOT_IN_ONE_GRAPH = (
    "Tokens travel to their experts outside of compiled code, so fullgraph=True cannot cover a "
    "layer of experts. Leave out fullgraph=True, or compile only the other modules."
)


class Purpose(enum.IntEnum):
    FORWARD = enum.auto()
    RECOMPUTE = enum.auto()
    BACKWARD = enum.auto()
    ASK = enum.auto()


class _Thread(threading.local):
    waits_for_experts = False
    unended: Turns | None = None  # this forward pass has taken turns, and no stage-3 hook knows


_thread = _Thread()


@compiled_only_inline
class Forward(abc.ABC):
    """A module's `forward`, as an attribute of the instance. Hooks could not keep it from running.

    It does not keep the module alive, and follows it into a copy.
    """

    def __init__(self, module: nn.Module, name: str, group: Group) -> None:
        self.name, self.group, self.tokens_received = name or type(module).__name__, group, 0
        self._module = weakref.ref(module)
        self._inner: Call | None = vars(module).get("forward")
        self._turns: Turns | None = None

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ShardwiseError(f"{self.name} no longer exists. Keep the module, not its forward.")
        return module

    @property
    def __wrapped__(self) -> Call:
        """The module's own. `inspect.signature` follows this name."""
        return _own_forward(self.module, self._inner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            break_graph(_NOT_IN_ONE_GRAPH)
        return _run(self, args, kwargs)

    @abc.abstractmethod
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a call of the module does now. It is never compiled."""

    def received(self, tokens: int) -> None:
        if not in_backward():  # a recomputation brings the same ones again
            self.tokens_received += tokens

    def take_part_in(self, turns: Turns | None) -> None:
        if turns:
            self._turns, self._operation = turns, turns.add(self, f"run {self.name}")

    @contextlib.contextmanager
    def turn(self, purpose: Purpose) -> Iterator[None]:
        if (turns := self._turns) is None:
            yield
            return
        if not runtime.visit(turns):
            _thread.unended = turns
        _thread.waits_for_experts = True
        try:
            with turns.turn(self._operation, int(purpose)):
                yield
        finally:
            _thread.waits_for_experts = False

    def meet(self, purpose: Purpose, message: object) -> list[Any] | None:
        """Every rank's message, or None if some will not come; see Note [Meeting at a layer]."""
        before = None
        while True:
            with self.turn(purpose):
                replies = self._exchange(purpose, True, message)
            absent = [progress for has_come, progress in replies if not has_come]
            if not absent:
                return [each for _, each in replies]
            if None in absent or absent == before:
                return None
            before = absent

    def serve(self, purpose: int) -> None:
        assert self._turns
        progress = None if _thread.waits_for_experts else self._turns.own_turn
        self._exchange(Purpose(purpose), False, progress)

    def _exchange(self, purpose: Purpose, has_come: bool, message: object) -> list[Any]:
        label = f"{purpose.name.lower()} at {self.name}"
        return list(self.group.all_gather_object(label, (has_come, message)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), tokens_received=0, _inner=copy.deepcopy(self._inner, memo))
        twin._module = weakref.ref(copy.deepcopy(self.module, memo))
        twin.take_part_in(self._turns)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Only whole weights can be pickled, and those need no other rank."""
        return _own_forward, (self.module, self._inner)


def _own_forward(module: nn.Module, inner: Call | None) -> Call:
    return inner or type(module).forward.__get__(module)


@never_compiled
def _run(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with unannounced():
        return forward.run(args, kwargs)


def forwards_in(model: nn.Module) -> Iterator[Forward]:
    for module in model.modules():
        forward = vars(module).get("forward")
        while isinstance(forward, Forward):
            yield forward
            forward = forward._inner


@compiled_only_inline
def _before_forward(_model: nn.Module, _args: object) -> None:
    if not torch.compiler.is_compiling():
        announce(in_forward=True)


@never_compiled
def _after_forward(_model: nn.Module, _args: object, output: object) -> None:
    turns, _thread.unended = _thread.unended, None
    if turns and output is not None:  # after an error the others may be waiting elsewhere
        turns.leave()


ENDING_FORWARD = Hooks("shardwise.experts", _before_forward, _after_forward, outermost=True)
