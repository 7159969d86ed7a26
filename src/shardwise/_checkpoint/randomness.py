"""Which saved random states a rank takes when the job's layout has changed."""

from collections.abc import Callable

from shardwise._comm.group import Group
from shardwise._comm.mesh import World
from shardwise._torch.random_state import States, random_fingerprints
from shardwise._torch.random_state import random_states as random_states
from shardwise._torch.random_state import set_random_states as set_random_states


def stream_leaders(group: Group, world: World) -> dict[str, int]:
    """For each generator, the first data rank that draws the same numbers as this rank."""
    own = random_fingerprints(world.device)
    ranks = group.all_gather_object("load: compare generators", (world.data_rank, own))
    return {
        name: next(data_rank for data_rank, theirs in ranks if theirs.get(name) == own[name])
        for name in own
    }


def states_for_new_layout(leaders: dict[str, int], saved_by: Callable[[int], States]) -> States:
    """Ranks that share a stream go on sharing it, as a tensor-parallel group must.

    `saved_by` gives a data rank's states, or none; a new rank then keeps its own.
    """
    saved = {rank: saved_by(rank) for rank in set(leaders.values())}
    return {name: saved[rank][name] for name, rank in leaders.items() if name in saved[rank]}
