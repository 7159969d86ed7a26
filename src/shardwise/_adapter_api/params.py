"""Sharded parameters."""

import contextlib

from torch import Tensor, nn

from shardwise._params.access import local_shard
from shardwise._params.param import sharded_params, stored_param
from shardwise._params.selection import is_ordinary
from shardwise._params.stage3 import building
from shardwise._params.stage3.placeholder import PlaceholderData
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import unit_of
from shardwise._params.stage3.views import model_is_running
from shardwise._tensor.parameter import local_param, split_of
from shardwise._torch.checkpoint import without_wrappers


def went_through_shard(model: nn.Module) -> bool:
    return "no_sync" in vars(without_wrappers(model))


def is_all_sharded(model: nn.Module) -> bool:
    """Whether each parameter that `shard` would take belongs to a call that is still in force."""
    params = map(local_param, model.parameters())
    sparams = [stored_param(p) for p in params if is_ordinary(p) and p.is_floating_point()]
    return bool(sparams) and all(sparam and sparam.bucket.owner() for sparam in sparams)


def is_managed(param: nn.Parameter) -> bool:
    """Whether `shard` or `sharded_init` has taken it, at any stage."""
    return bool(stored_param(param) or building.is_building(param))


def forward_all_gathers(model: nn.Module) -> bool:
    """Whether its forward pass unshards parameters, and so needs the other ranks."""
    units = (unit_of(local_param(param)) for param in model.parameters())
    return any(unit and unit.communicates for unit in units)


def as_forward() -> contextlib.AbstractContextManager[object]:
    """A block that counts as a forward pass: stage 3 unshards the parameters that it reads."""
    return runtime.using([])


def unshard_during_forward(module: nn.Module, param: nn.Parameter) -> None:
    runtime.add_needs(module, [param])


def in_sharded_init() -> bool:
    return building.construction() is not None


def final_local_shard(param: nn.Parameter) -> Tensor:
    """`local_shard`; inside `sharded_init`, as it will be after the block."""
    if (construction := building.construction()) is None:
        return local_shard(param)
    construction.shard([param])
    return local_shard(param).to(construction.final_dtype(param))


def has_managed(model: nn.Module) -> bool:
    """Whether any of its parameters is sharded or split, at any stage."""
    params = list(model.parameters())
    return bool(sharded_params(params)) or any(map(split_of, params))


def origin_of(tensor: Tensor) -> Tensor:
    """The parameter that a value of a stage-3 state dict stands for; otherwise the tensor."""
    return tensor.origin if isinstance(tensor, PlaceholderData) else tensor


def in_gathered_block() -> bool:
    return bool(runtime.gathered)


def in_pass_or_construction() -> bool:
    """Whether a sharded model is running, forward or backward, or is being built."""
    return model_is_running() or in_sharded_init()
