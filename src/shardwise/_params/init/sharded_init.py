"""Builds a model that no rank ever holds whole."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError
from shardwise._params import stock_accelerate
from shardwise._params.init import loaders
from shardwise._params.param import ParamClasses, stored_param
from shardwise._params.quantised.placing import shard_at_once
from shardwise._params.selection import is_ordinary, overlapping
from shardwise._params.stage3 import building
from shardwise._params.stage3.placeholder import CLASSES, PlaceholderData
from shardwise._params.stage3.runtime import keep_ranks_in_step, runtime
from shardwise._torch.fake import keep_fake


def sharded_init(*, dtype: torch.dtype | None = None) -> contextlib.AbstractContextManager[None]:
    """Shard floating-point and quantised parameters as they are made. Every rank runs the block.

    The weights have the bits of ordinary construction on rank 0.

    Args:
        dtype: Cast these parameters to it when the block ends.
    """
    return constructing(dtype, CLASSES)


@contextlib.contextmanager
def constructing(dtype: torch.dtype | None, classes: ParamClasses) -> Iterator[None]:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ArgumentError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")
    stock_accelerate.install(current_mesh())
    outer = building.construction()
    running = (
        contextlib.nullcontext(outer) if outer else _running(building.Construction(current_mesh()))
    )
    with running as construction, construction.block(classes, dtype):
        yield
        # `to_empty` and some loaders give them parameters without calling any hook.
        for ref in construction.made_on_meta:
            if (module := ref()) is not None:
                _adopt_parameters(module)


def adopt(module: nn.Module) -> None:
    """Inside `constructing`: treat a module that exists as if it were made now."""
    for each in module.modules():
        _on_module(each)
        _adopt_parameters(each)


def _adopt_parameters(module: nn.Module) -> None:
    for name, param in module.named_parameters(recurse=False):
        if not param.is_meta and not building.is_building(param):
            _on_parameter(module, name, param)


@contextlib.contextmanager
def _running(construction: building.Construction) -> Iterator[building.Construction]:
    with (
        module_hooks.register_module_parameter_registration_hook(_on_parameter),  # type: ignore[arg-type]
        module_hooks.register_module_module_registration_hook(_on_module),
        loaders.loading_one_by_one(),
    ):
        building.this_thread.construction = construction
        try:
            # After an exception the ranks may be in different places, so the rest stays whole.
            yield construction
            whole = construction.building()
            # Sharding would untie these; `shard` explains that to the user.
            tied = {id(param) for pair in overlapping(whole) for param in pair}
            construction.shard([param for param in whole if id(param) not in tied])
        finally:
            building.this_thread.construction = None
            construction.close()


def _on_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> nn.Parameter | None:
    if param is None or (construction := building.construction()) is None:
        return None
    if isinstance(param, PlaceholderData):  # nn.Parameter(other.weight.data)
        param = nn.Parameter(param.detach()[...], param.requires_grad)
    name = f"{type(module).__name__}.{name}"
    loaders.require_own_device(construction.mesh, name, param)
    if shard_at_once(construction.mesh, module, name, param):
        return param
    known = is_ordinary(param) or type(param) is construction.blocks[-1].classes.building
    if stored_param(param):
        runtime.watch(module)
    elif known and (param.is_floating_point() or param.is_complex()):
        runtime.watch(module)
        if param.is_meta:
            construction.made_on_meta.append(weakref.ref(module))
        else:
            keep_fake(param)
            construction.add(param, name)
    return param


def _on_module(parent: nn.Module, *_: object) -> None:
    if construction := building.construction():
        runtime.watch(parent)
        loaders.adapt(construction.mesh)
        keep_ranks_in_step([parent], construction.mesh.all.size > 1)
