"""Joining the ranks as a ColossalAI script does."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardwise._comm.world import current_mesh, init
from shardwise._errors import ArgumentError
from shardwise.compat._arguments import ignore


def launch(
    config: Mapping[str, Any] | None,
    rank: int,
    world_size: int,
    host: str,
    port: int,
    backend: str = "nccl",
    local_rank: int | None = None,
    seed: int = 1024,
    verbose: bool = True,
) -> None:
    """Join the ranks and seed them alike. Without an accelerator, Gloo serves for any backend."""
    _require_plain(config)
    device = get_current_device()
    if device.type == "cpu" or backend == "gloo":
        ignore("launch", backend=backend != "gloo")
        backend = "gloo"
    else:
        backend = f"cpu:gloo,{device.type}:{backend}"
    if device.type != "cpu":
        index = rank % torch.accelerator.device_count() if local_rank is None else local_rank
        device = torch.device(device.type, index)
    if not dist.is_initialized():
        address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        dist.init_process_group(backend, address, rank=rank, world_size=world_size)
    elif (dist.get_rank(), dist.get_world_size()) != (rank, world_size):
        raise ArgumentError(
            f"This process is rank {dist.get_rank()} of {dist.get_world_size()} already. "
            "Call launch() once, before anything else that joins the ranks."
        )
    init(device=device)
    current_mesh().tensor(1)  # now, so that one rank alone can ask a new parameter for its group
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _require_plain(config: object) -> None:
    """One-dimensional tensor parallelism may be announced; `ProcessGroup` decides its size."""
    parallel = config.get("parallel", {}) if isinstance(config, Mapping) else {}
    if config and not (
        isinstance(config, Mapping)
        and set(config) == {"parallel"}
        and set(parallel) <= {"tensor"}
        and parallel.get("tensor", {}).get("mode") in (None, "1d")
    ):
        raise ArgumentError(
            f"launch() cannot honour config={config!r}. Pass config={{}}, and choose the size of "
            "the tensor-parallel group with ProcessGroup(tp_degree=...)."
        )


def get_current_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
