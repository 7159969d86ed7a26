"""What the launcher has set up: this rank's device, and torch's default process group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._torch.distributed import LocalStore, serves


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        # A device without a collective backend of its own (Apple's) cannot serve several ranks.
        usable = accelerator is not None and accelerator.type != "mps"
        if accelerator and usable and dist.group.WORLD is not None:
            usable = serves(dist.group.WORLD, accelerator.type)
        device = accelerator if accelerator and usable else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device={device!r} names no device of this machine: {error}") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or chosen.type != accelerator.type:
        raise ArgumentError(f"There is no {chosen.type} device here. Leave device=None.")
    index = chosen.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    if index >= (count := torch.accelerator.device_count()):
        raise ArgumentError(
            f"This rank needs {chosen.type}:{index}, but the host has {count} such devices. "
            "Start one rank for each device, or pass init(device=...)."
        )
    return torch.device(chosen.type, index)


def start_default_group(device: torch.device, timeout: float) -> None:
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    limit = timedelta(seconds=timeout)
    launcher = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("RANK", "0") == "0":
        dist.init_process_group(backend, store=LocalStore(), rank=0, world_size=1, timeout=limit)
    elif missing := [name for name in launcher if name not in os.environ]:
        raise ShardwiseError(
            f"This process looks like one of several ranks, but {' and '.join(missing)} is not "
            "set. Launch it with torchrun, or unset RANK and WORLD_SIZE to run it alone."
        )
    else:
        dist.init_process_group(backend, timeout=limit)
