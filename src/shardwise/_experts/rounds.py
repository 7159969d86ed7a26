"""Experts that the model calls one at a time, from a loop of its own.

Each use is a round of Note [Asking the owner]. A rank whose loop has ended serves the others at its
next turn.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._experts.asking import Ask, Asking
from shardwise._experts.attributes import Attributes, Table, apply_changes
from shardwise._experts.layer import Forward, forwards_in
from shardwise._experts.local import expert_params, is_whole
from shardwise._experts.owner import Values, with_values
from shardwise._log import warn_once


class _Thread(threading.local):
    loop: "Loop | None" = None


this_thread = _Thread()


@contextlib.contextmanager
def in_loop(loop: "Loop | None") -> Iterator[None]:
    before, this_thread.loop = this_thread.loop, loop
    try:
        yield
    finally:
        this_thread.loop = before


class Loop(Asking):
    """Of the module whose own code chooses among experts."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_alone = is_whole(expert_params(self.module)) and not torch.is_grad_enabled()
        with in_loop(None if is_alone else self):
            return self.__wrapped__(*args, **kwargs)

    def served_params(self) -> list[nn.Parameter]:
        listed = (each.module for each in forwards_in(self.module) if isinstance(each, Listed))
        shared = [param for expert in listed for param in expert.parameters()]
        params = dict.fromkeys([*expert_params(self.module), *shared])
        names = names_in(self.module)
        return sorted(params, key=names.__getitem__)

    def ask(self, asks: dict[int, Ask], trains: bool | None = None, keep: object = None) -> Any:
        warn_once(
            f"{type(self.module).__name__} uses its experts one at a time, so ranks wait for each "
            "other at each, and backward computes them again. It is faster to stack their weights "
            "in a module that takes (tokens, choices, weights)."
        )
        return super().ask(asks, trains, keep)


def names_in(module: nn.Module) -> dict[nn.Parameter, str]:
    """They are the same whether or not a parametrization is registered just now."""
    return {
        param: name.replace("parametrizations.", "").removesuffix(".original")
        for name, param in module.named_parameters()
    }


class Listed(Forward):
    """Of one expert in a list."""

    def __init__(self, module: nn.Module, name: str, group: Group, owner: int) -> None:
        super().__init__(module, name, group)
        self._owner = owner

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, loop = self.module, this_thread.loop
        for name, each in loop.module.named_modules() if loop else ():
            if loop and each is module:
                plain, tensors = Attributes.of(module)
                ask = Ask(_CallExpert(name, plain), (args, kwargs, tensors))
                result, changes = loop.ask({self._owner: ask})[self._owner]
                apply_changes(module, changes)
                return result
        if is_whole(expert_params(module)):
            return self.__wrapped__(*args, **kwargs)
        raise ShardwiseError(
            f"{self.name} is an expert that one rank holds, and can be called only while the "
            "module that lists it runs. Call or checkpoint that module as a whole, or call the "
            "expert inside `with shardwise.gathered(model):`."
        )


class _CallExpert(NamedTuple):
    name: str
    plain: Table  # the attributes of the rank that asks

    def params(self, module: nn.Module) -> list[nn.Parameter]:
        return list(module.get_submodule(self.name).parameters())

    def __call__(self, module: nn.Module, values: Values, *call: Any, **_: Any) -> Any:
        args, kwargs, tensors = call
        twin = with_values(module.get_submodule(self.name), values)
        (attributes := Attributes(self.plain, tensors)).put_on(twin)
        return twin.forward(*args, **kwargs), attributes.changes_on(twin)
