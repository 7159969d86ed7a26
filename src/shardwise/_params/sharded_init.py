"""Builds a model that no rank ever holds whole."""

import contextlib
import os
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from shardwise._comm.world import data_group
from shardwise._errors import ArgumentError
from shardwise._params import loose, scopes
from shardwise._params.gathered import keep_ranks_in_step
from shardwise._params.placeholder import GUISES, PartitionedData
from shardwise._params.selection import overlapping
from shardwise._params.slot import slot_of
from shardwise._params.unit import Guises, unit_of


def sharded_init(*, dtype: torch.dtype | None = None) -> contextlib.AbstractContextManager[None]:
    """Partition each floating-point parameter as it is made. Every rank runs the same block.

    The weights have the bits of ordinary construction on rank 0.

    Args:
        dtype: Cast these parameters to it when the block ends.
    """
    return constructing(dtype, GUISES)


@contextlib.contextmanager
def constructing(dtype: torch.dtype | None, guises: Guises) -> Iterator[None]:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ArgumentError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")
    outer = loose.construction()
    construction = outer or loose.Construction(data_group(), guises)
    made: list[weakref.ref[nn.Parameter]] = []

    def on_parameter(
        module: nn.Module, name: str, param: nn.Parameter | None
    ) -> nn.Parameter | None:
        if param is None or loose.construction() is not construction:
            return None
        if isinstance(param, PartitionedData):  # nn.Parameter(other.weight.data)
            param = nn.Parameter(param.detach()[...], param.requires_grad)
        if slot_of(param):
            scopes.watch(module)
        elif type(param) is nn.Parameter and (param.is_floating_point() or param.is_complex()):
            scopes.watch(module)
            if not param.is_meta:
                construction.add(param, f"{type(module).__name__}.{name}")
                made.append(weakref.ref(param))
        return param

    def on_module(parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
        if loose.construction() is construction:
            scopes.watch(parent)
            keep_ranks_in_step([parent], construction.group.size > 1)

    with contextlib.ExitStack() as stack:
        stack.enter_context(module_hooks.register_module_parameter_registration_hook(on_parameter))
        if not outer:
            stack.enter_context(module_hooks.register_module_module_registration_hook(on_module))
            stack.enter_context(_loading_one_by_one())
            stack.callback(loose.set_construction, None)
            loose.set_construction(construction)
        # After an exception the ranks may be in different places, so the rest stays whole.
        yield
        if not outer:
            waiting = construction.waiting()
            # Partitioning would untie these; `shard` explains that to the user.
            tied = {id(param) for pair in overlapping(waiting) for param in pair}
            construction.partition([param for param in waiting if id(param) not in tied])
        if dtype is not None:
            _cast([param for ref in made if (param := ref()) is not None], dtype)


def _cast(params: list[nn.Parameter], dtype: torch.dtype) -> None:
    for param in params:
        if param.is_floating_point() and param.dtype != dtype:
            slot, unit = slot_of(param), unit_of(param)
            if slot is None:
                param.data = param.data.to(dtype)
            elif unit and unit.loose:
                loose.converted(slot, dtype, param.device, into=param)


@contextlib.contextmanager
def _loading_one_by_one() -> Iterator[None]:
    """Otherwise `from_pretrained` reads ahead on threads, and holds most of the model at once."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)
