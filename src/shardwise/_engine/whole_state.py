"""An optimizer's state as the plain optimizer would hold it, for any number of ranks."""

import copy
from typing import Any

from torch import Tensor

from shardwise._comm.agreement import gather_values
from shardwise._comm.group import Group
from shardwise._engine.lending import family, lent_as_masters, parameters
from shardwise._engine.offload import stow
from shardwise._engine.rule import Rule
from shardwise._engine.sites import Slices, State, has_elements
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._params.slot import by_bucket, slot_of
from shardwise._tensor.parameter import inner
from shardwise._torch.tensors import map_only

StateDict = dict[str, Any]


def gather_whole(group: Group, rule: Rule, to: int) -> dict[Tensor, State] | None:
    """CPU copies of every parameter's whole state on rank `to`. Every rank calls it."""
    require_one_state(rule)
    if any(slot.split for slot in rule.groups()):
        raise CheckpointError("Split parameters' state cannot be gathered. Use shardwise.save.")
    if any(theirs != to for theirs in group.meet("gather optimizer state", to)):
        raise ArgumentError("The ranks name different receivers. Pass the same rank everywhere.")
    if type(to) is not int or not 0 <= to < group.size:
        raise ArgumentError(f"The receiver must be a rank below {group.size}, not {to!r}.")
    states = rule.optimizer.state
    whole: dict[Tensor, State] = {}
    for bucket, slots in by_bucket(list(rule.groups())).items():
        own = map_only(Tensor, _copy_to_cpu, [states.get(slot.param) for slot in slots])
        by_rank = gather_values(group, f"gather the state of {bucket.label}", own, to)
        for index, slot in enumerate(slots):
            if parts := [theirs[index] for theirs in by_rank if theirs[index]]:
                whole[slot.param] = rule.site.join(slot, parts)
    return whole if group.rank == to else None


def save_whole(rule: Rule, whole: dict[Tensor, State]) -> StateDict:
    """The `state_dict` of the optimizer's own class, around gathered state."""
    optimizer, local = rule.optimizer, rule.optimizer.state
    optimizer.state = copy.copy(local)
    optimizer.state.update(whole)
    try:
        saved = type(optimizer).state_dict(optimizer)
    finally:
        optimizer.state = local
    return saved


def load_whole(rule: Rule, saved: StateDict) -> None:
    """Keep this rank's part of a plain optimizer's `state_dict`. It needs no other rank."""
    require_one_state(rule)
    optimizer = rule.optimizer
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    groups = saved.get("param_groups", []) if isinstance(saved, dict) and "state" in saved else []
    if [len(group["params"]) for group in groups] != sizes:
        raise CheckpointError(
            f"This is not the state_dict of an optimizer with groups of {sizes} parameters. "
            "Build the optimizer with the groups that it was saved with."
        )
    numbers = [number for group in groups for number in group["params"]]
    params, local = dict(zip(numbers, parameters(optimizer), strict=True)), {}
    for key, state in saved["state"].items():
        if state and key in params and (slot := slot_of(inner(params[key]))):
            for name, value in state.items() if isinstance(rule.site, Slices) else ():
                if has_elements(name, value) and value.shape != slot.key.shape:
                    raise CheckpointError(
                        f"The saved {name} of {slot.name} has shape {tuple(value.shape)}, not "
                        f"{tuple(slot.key.shape)}. Load whole state of the same parameters."
                    )
            state = rule.site.localise(slot, state)
        if state is not None:
            local[key] = copy.deepcopy(state)
            if rule.store:
                stow(rule.store, local[key])
    with lent_as_masters(optimizer):
        type(optimizer).load_state_dict(optimizer, saved | {"state": local})


def require_one_state(rule: Rule) -> None:
    if any(each.state is not rule.optimizer.state for each in family(rule.optimizer)):
        raise CheckpointError(
            f"{type(rule.optimizer).__name__} keeps state in an optimizer that it wraps, which "
            "cannot be made whole. Save each rank's own ShardedOptimizer.state_dict() instead."
        )


def _copy_to_cpu(value: Tensor) -> Tensor:
    return value.detach().to("cpu", copy=True)
