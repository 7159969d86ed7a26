"""An optimizer's `state_dict` for one rank: no communication, and valid for that rank alone."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._comm.agreement import digest
from shardwise._engine.engine import Engine
from shardwise._engine.lending import lent_as_masters
from shardwise._engine.offload import tensors_in
from shardwise._engine.rule import Rule
from shardwise._errors import CheckpointError

StateDict = dict[str, Any]
_MARK = "shardwise"
_FORMAT = 1


def _mark(engine: Engine) -> StateDict:
    layout = [
        [(tuple(slot.shape), slot.strides, rule.site.share_of(slot)) for slot in rule.groups()]
        for rule in engine.rules
    ]
    classes = [type(rule.optimizer).__name__ for rule in engine.rules]
    group = engine.group
    return {
        "format": _FORMAT,
        "rank": group.rank,
        "size": group.size,
        "layout": digest((classes, layout)),
    }


def save_local(engine: Engine) -> StateDict:
    """Torch's format, with the optimizers' parameters numbered one after another."""
    saved: StateDict = {"state": {}, "param_groups": []}
    extras, offset = [], 0
    for rule in engine.rules:
        part = dict(type(rule.optimizer).state_dict(rule.optimizer))
        usual = {"state", "param_groups"} <= part.keys()
        if usual:
            shifted = _shifted(part.pop("state"), part.pop("param_groups"), offset)
        else:  # a format of the class's own stays in one piece
            shifted = _shifted({}, _numbered_groups(rule.optimizer), offset)
        saved["state"] |= shifted["state"]
        saved["param_groups"] += shifted["param_groups"]
        offset += sum(len(group["params"]) for group in shifted["param_groups"])
        extras.append((usual, part))  # what a class saves besides
    return saved | {_MARK: _mark(engine) | {"extras": extras}}


def load_local(engine: Engine, saved: StateDict) -> None:
    _check(engine, saved)
    groups, offset = list(saved["param_groups"]), 0
    for rule, (usual, extras) in zip(engine.rules, saved[_MARK]["extras"], strict=True):
        optimizer = rule.optimizer
        own, groups = groups[: len(optimizer.param_groups)], groups[len(optimizer.param_groups) :]
        numbers = {number for group in own for number in group["params"]}
        state = {
            key: value
            for key, value in saved["state"].items()
            if key in numbers or not isinstance(key, int)
        }
        part = extras | (_shifted(state, own, -offset) if usual else {})
        offset += len(numbers)
        with lent_as_masters(optimizer):
            type(optimizer).load_state_dict(optimizer, _copied(rule, part))


def _copied(rule: Rule, part: StateDict) -> StateDict:
    """Offloaded state goes straight to its place, so that it is never all in RAM."""
    copies: dict[int, Any] = {}
    if rule.store:
        for value in tensors_in(part.get("state")):
            if type(value) is Tensor and value.layout == torch.strided:
                copies[id(value)] = rule.store.snapshot(value)
    return copy.deepcopy(part, copies)


def _numbered_groups(optimizer: Optimizer) -> list[StateDict]:
    numbers = itertools.count()
    return [
        group | {"params": [next(numbers) for _ in group["params"]]}
        for group in optimizer.param_groups
    ]


def _shifted(state: dict[Any, Any], groups: list[StateDict], offset: int) -> StateDict:
    return {
        "state": {
            key + offset if isinstance(key, int) else key: value for key, value in state.items()
        },
        "param_groups": [
            group | {"params": [n + offset for n in group["params"]]} for group in groups
        ],
    }


def _check(engine: Engine, saved: StateDict) -> None:
    mark, own = saved.get(_MARK) if isinstance(saved, dict) else None, _mark(engine)
    if not isinstance(mark, dict):
        raise CheckpointError(
            "This is not the state_dict of a ShardedOptimizer. Load a plain optimizer's state "
            "into the plain optimizer before `shard`, which carries it over."
        )
    if mark.get("format") != _FORMAT:
        raise CheckpointError(
            f"This state_dict has format {mark.get('format')!r}. Upgrade Shardwise to load it."
        )
    if (mark["rank"], mark["size"]) != (own["rank"], own["size"]):
        raise CheckpointError(
            f"This state_dict holds the slices of rank {mark['rank']} of {mark['size']}, and this "
            f"is rank {own['rank']} of {own['size']}. Each rank must save and load its own."
        )
    sizes = [len(group["params"]) for rule in engine.rules for group in rule.optimizer.param_groups]
    if mark["layout"] != own["layout"] or sizes != [
        len(group["params"]) for group in saved["param_groups"]
    ]:
        raise CheckpointError(
            "This state_dict comes from another layout. Load it with the same parameters, groups, "
            "optimizer classes, stage, dtypes, units and bucket size."
        )
