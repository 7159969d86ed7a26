"""What stands in for a module's `forward` where experts are involved, and what it keeps."""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._torch.autograd import in_backward, never_compiled
from shardwise._torch.compiler import break_graph, compiled_only_inline

Call = Callable[..., Any]

_NOT_IN_ONE_GRAPH = (
    "Tokens travel to their experts outside of compiled code, so fullgraph=True cannot cover a "
    "layer of experts. Leave out fullgraph=True, or compile only the other modules."
)


@compiled_only_inline
class Forward:
    """A module's `forward`, as an attribute of the instance. Hooks could not keep it from running.

    It does not keep the module alive, and follows it into a copy.
    """

    def __init__(self, module: nn.Module, name: str, group: Group) -> None:
        self.name, self.group, self.tokens_received = name or type(module).__name__, group, 0
        self._module = weakref.ref(module)
        self._inner: Call | None = vars(module).get("forward")

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ShardwiseError(f"{self.name} no longer exists. Keep the module, not its forward.")
        return module

    @property
    def __wrapped__(self) -> Call:
        """The module's own. `inspect.signature` follows this name."""
        module = self.module
        return self._inner or type(module).forward.__get__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            break_graph(_NOT_IN_ONE_GRAPH)
        return _run(self, args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def received(self, tokens: int) -> None:
        if not in_backward():  # a recomputation brings the same ones again
            self.tokens_received += tokens

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), tokens_received=0, _inner=copy.deepcopy(self._inner, memo))
        twin._module = weakref.ref(copy.deepcopy(self.module, memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Only whole weights can be pickled, and those need no other rank."""
        return _own_forward, (self.module, self._inner)


def _own_forward(module: nn.Module, inner: Call | None) -> Call:
    return inner or type(module).forward.__get__(module)


@never_compiled
def _run(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward.run(args, kwargs)


def forwards_in(model: nn.Module) -> Iterator[Forward]:
    for module in model.modules():
        forward = vars(module).get("forward")
        while isinstance(forward, Forward):
            yield forward
            forward = forward._inner
