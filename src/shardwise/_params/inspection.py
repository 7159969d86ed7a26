"""Looking at sharded weights."""

from typing import Any

from torch import Tensor, nn

from shardwise._comm.agreement import require_same
from shardwise._comm.world import data_group
from shardwise._errors import ArgumentError
from shardwise._params.placement import current_values
from shardwise._params.slot import by_bucket, slot_of
from shardwise._params.unit import unit_of


def is_sharded(param: Tensor) -> bool:
    """Whether this rank holds only a part of the parameter: at stage 3, outside `gathered`."""
    slot = slot_of(param)
    return slot is not None and unit_of(param) is not None and not slot.gathered


def local_shard(param: Tensor) -> Tensor:
    """This rank's elements of a partitioned parameter, flat and for reading; else all of it."""
    slot = slot_of(param)
    return slot.in_slice(slot.bucket.shard) if slot and unit_of(param) else param.detach()


def full_state_dict(model: nn.Module, *, main_only: bool = False) -> dict[str, Any]:
    """A copy of `model.state_dict()` with whole CPU tensors. Every rank calls it.

    Weights that have an fp32 master come in fp32. Buffers are this rank's own.

    Args:
        main_only: Return an empty dict on all ranks but the first, which saves their memory.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"full_state_dict() takes an nn.Module, not {type(model).__name__}.")
    state = model.state_dict(keep_vars=True)
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
    slots = [slot for tensor in tensors.values() if (slot := slot_of(tensor))]
    group = slots[0].bucket.group if slots else data_group()
    if slots:
        names = [(f"parameter {index}", slot.name) for index, slot in enumerate(slots)]
        require_same(group, "full_state_dict", names, "Pass the same model on every rank.")
    wanted = group.rank == 0 or not main_only
    copies = {}
    for members in by_bucket(slots).values():
        params = [slot.param for slot in members]
        for slot, value in zip(members, current_values(params), strict=True):
            if wanted:
                copies[id(slot.param)] = value.to("cpu", copy=slot.gathered).contiguous()
    if not wanted:
        return {}
    for key, tensor in tensors.items():
        if key not in copies:
            copies[key] = tensor.detach().to("cpu", copy=True)
    for name, value in state.items():
        state[name] = copies.get(id(value), value)
    return state
