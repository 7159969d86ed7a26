"""The global random generators of torch, Python and NumPy."""

import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from shardwise._checkpoint.values import fingerprint
from shardwise._comm.group import Group
from shardwise._comm.world import World

States = dict[str, Any]  # by generator


def random_states(device: torch.device) -> States:
    states: States = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        states["numpy"] = (kind, keys.tolist(), *rest)
    return states


def set_random_states(states: States, device: torch.device) -> None:
    if "cpu" in states:
        torch.set_rng_state(states["cpu"])
    if "python" in states:
        random.setstate(states["python"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(states["numpy"])


def stream_leaders(group: Group, world: World) -> dict[str, int]:
    """For each generator, the first data rank that draws the same numbers as this rank."""
    own = {name: fingerprint(state) for name, state in random_states(world.device).items()}
    by_rank = group.all_gather_object("load: compare generators", own)
    return {
        name: [theirs.get(name) for theirs in by_rank].index(own[name]) // world.tensor_size
        for name in own
    }


def states_for_new_layout(leaders: dict[str, int], saved_by: Callable[[int], States]) -> States:
    """Ranks that share a stream go on sharing it, as a tensor-parallel group must.

    `saved_by` gives a data rank's states, or none; a new rank then keeps its own.
    """
    saved = {rank: saved_by(rank) for rank in set(leaders.values())}
    return {name: saved[rank][name] for name, rank in leaders.items() if name in saved[rank]}
