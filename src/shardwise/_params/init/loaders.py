"""Keeps `from_pretrained` from holding a whole model, or room for one, inside `sharded_init`."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from shardwise._comm.mesh import Mesh
from shardwise._errors import ShardwiseError
from shardwise._params.init.stacking import stack_in_shards
from shardwise._params.stage3 import building
from shardwise._torch.fake import faking

_WARM_UPS = {
    "transformers.modeling_utils": "caching_allocator_warmup",
    "diffusers.models.modeling_utils": "_caching_allocator_warmup",
}


@contextlib.contextmanager
def loading_one_by_one() -> Iterator[None]:
    """Otherwise it reads ahead on threads, and holds most of the model at once."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)


def adapt(mesh: Mesh) -> None:
    """The libraries import these modules lazily, so call this whenever a module is built."""
    if kind := getattr(sys.modules.get("transformers.core_model_loading"), "WeightConverter", None):
        mesh.install_once(kind, functools.partial(stack_in_shards, kind))
    for name, function in _WARM_UPS.items():
        if hasattr(library := sys.modules.get(name), function):
            mesh.install_once(name, functools.partial(_skip_while_building, library, function))


def _skip_while_building(library: object, name: str) -> Callable[[], None]:
    """With a `device_map`, as for any quantised model, it allocates the whole model's size."""
    plain = getattr(library, name)

    @functools.wraps(plain)
    def warm_up(*args: Any, **kwargs: Any) -> None:
        if not building.construction():
            plain(*args, **kwargs)

    setattr(library, name, warm_up)
    return functools.partial(setattr, library, name, plain)


def require_own_device(mesh: Mesh, name: str, param: nn.Parameter) -> None:
    """It is scattered from where it lies, and NCCL takes one device of each rank."""
    own, device = mesh.world.device, param.device
    is_other = device.type == own.type != "cpu" and device.index != own.index
    if is_other and mesh.all.size > 1 and not faking():
        raise ShardwiseError(
            f"{name} is made on {device}, and this rank computes on {own}. Inside sharded_init, "
            'load with device_map={"": world.device}, and not with "auto" or a fixed device.'
        )
