"""What offloading needs before anything is moved: a store, room in it, and a rule that fits."""

import mmap
from collections.abc import Iterable

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from shardwise._comm.group import Group
from shardwise._engine.settings import Settings
from shardwise._errors import ArgumentError
from shardwise._log import warn_once
from shardwise._params.bucket import master_dtype
from shardwise._params.disk_store import DiskStore
from shardwise._params.placement import Placement
from shardwise._params.store import Store
from shardwise._tensor.parameter import inner

# Tensors of state with a number for each weight. Each of these options adds one.
_OPTIONS_WITH_STATE = ("momentum", "amsgrad", "centered")
_STATE_TENSORS: dict[type[Optimizer], int] = {
    optim.SGD: 0, optim.Muon: 0, optim.Adagrad: 1, optim.ASGD: 1, optim.RMSprop: 1,
    optim.Adam: 2, optim.AdamW: 2, optim.Adadelta: 2, optim.Adamax: 2, optim.Rprop: 2,
    optim.NAdam: 2, optim.RAdam: 2,
}  # fmt: skip


def open_store(settings: Settings, device: torch.device, peers: Group) -> Store | None:
    if settings.offload_dir is not None:
        return DiskStore(device, settings.offload_dir, peers)
    if settings.offload and device.type == "cpu":
        warn_once(
            'offload="cpu" saves no memory on ranks that compute on the CPU. offload="disk" does.'
        )
    return Store(device) if settings.offload else None


def reserve_room(
    placement: Placement, params: Iterable[nn.Parameter], optimizers: list[Optimizer]
) -> None:
    """For the masters, and for the state of torch's classes. Other state finds room as it comes."""
    if (store := placement.store) is None:
        return
    counts: dict[Tensor, int] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups if type(optimizer) in _STATE_TENSORS else ():
            options = [name for name in _OPTIONS_WITH_STATE if name in optimizer.defaults]
            count = _STATE_TENSORS[type(optimizer)] + sum(bool(group[name]) for name in options)
            counts |= {inner(param): count for param in group["params"] if param.requires_grad}
    total = 0
    for param in filter(placement.is_trained, params):
        dtype = placement.dtype_of(param)
        has_master = master_dtype(dtype) != dtype or (store.apart and param.requires_grad)
        share = param.shape.numel() * master_dtype(dtype).itemsize // placement.group.size
        total += (counts.get(param, 0) + has_master) * (share + 2 * mmap.PAGESIZE)
    store.reserve(total)  # also nothing, which shows whether the folder can be written


def require_host_step(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("capturable"):
            raise ArgumentError(
                "An offloaded step runs on the host and cannot be captured. Pass capturable=False."
            )
        for name, value in group.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                raise ArgumentError(
                    f"An offloaded step runs on the host, and its {name} is on {value.device}. "
                    "Pass a number or a CPU tensor."
                )
