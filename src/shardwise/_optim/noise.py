"""Random numbers for optimizers that draw them."""

import contextlib

import torch

from shardwise._comm.group import Group
from shardwise._torch.random_state import seeded as seeded


def own_noise(device: torch.device, group: Group) -> contextlib.AbstractContextManager[None]:
    """Ranks seeded alike must not add the same noise to different parameters; replicas must."""
    seed = int(torch.randint(2**31, (), device="cpu"))
    if group.with_replicas is not group:
        seed = group.all_gather_object("draw noise", None if group.replica else seed)[group.rank]
    return seeded(device, seed + group.rank)
