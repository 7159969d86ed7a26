"""Process groups that only their own ranks take part in making."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shardwise._torch.distributed import LocalStore, Store

TWIN_PREFIX = "shardwise-"  # of a twin's name


def is_twin(group: dist.ProcessGroup) -> bool:
    return group.group_name.startswith(TWIN_PREFIX)


def backend_for(group: dist.ProcessGroup, device_type: str) -> str | None:
    entries = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
    return next((backend for kind, _, backend in entries if kind == device_type), None)


def group_of_one(timeout: float) -> dist.ProcessGroup:
    """This rank alone, with the default group's backends."""
    name = f"{TWIN_PREFIX}alone"
    made = (group for group in distributed_c10d._world.pg_map if group.group_name == name)
    return next(made, None) or private_group(
        [dist.get_rank()], dist.get_backend(), LocalStore(), name, timeout
    )


def private_group(
    ranks: list[int], backend: str, store: Store, name: str, timeout: float
) -> dist.ProcessGroup:
    """Torch lists it, so it is aborted and destroyed with the others.

    `new_group` needs all ranks of the job, or else names the group by how many each rank has. It
    would also use the job's store, where a restart finds the keys of the dead ranks.
    """
    internals = vars(distributed_c10d)
    world: Any = dist.group.WORLD
    # With a bound device NCCL would split the default communicator, which is a collective on that.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group: dist.ProcessGroup = internals["_new_process_group_helper"](
            *(len(ranks), ranks.index(dist.get_rank()), ranks, dist.Backend(backend), store, name),
            timeout=timedelta(seconds=timeout),
            group_desc="shardwise",
        )[0]
    finally:
        world.bound_device_id = bound
    internals["_world"].pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group
