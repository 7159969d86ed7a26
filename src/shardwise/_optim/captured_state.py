"""Takes an optimizer of any class apart into what belongs to each parameter and the rest.

Note [What a class keeps]
Each parameter's state must be saved under that parameter's name, since another layout gives it
another owner. Most classes have one table of it, `state`, and torch's format for `state_dict()`,
which is easily taken apart. A class that wraps another, or has a format of its own, is not: its
tables are read directly, and its `state_dict()` is asked for the rest while it holds no parameter.
Many classes also count in attributes that their `state_dict()` forgets. Those are found by having
changed since the optimizer was sharded.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._optim.state_tables import (
    OWN_STATE,
    changed_counters,
    entries_of,
    forget,
    hidden,
    put_entries,
    reset_counters,
    restore_counters,
    state_tables,
    tables_of,
)
from shardwise._optim.state_view import RankState, plain_tables
from shardwise._optim.strategies import State
from shardwise._optim.swap import family, parameters, swap_params
from shardwise._torch.optim import keeping_step
from shardwise._torch.tensors import flatten_subclass, leaves, map_inside, map_only

StateDict = dict[str, Any]
Result = TypeVar("Result")

OWN_FORMAT = "own format"  # the key in `rest` of all of such a class's `state_dict()`
_LISTS = ("params", "param_names")


@dataclasses.dataclass
class Captured:
    """See Note [What a class keeps]."""

    states: dict[Tensor, State]
    groups: list[dict[str, Any]]  # each group's options
    rest: StateDict
    # Each parameter's entries in the other tables, by the tables' names.
    others: dict[Tensor, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # The parameters whose `states` are as the optimizer held them, not converted for saving.
    verbatim: set[Tensor] = dataclasses.field(default_factory=set)
    counters: dict[str, Any] = dataclasses.field(default_factory=dict)


@plain_tables()
def capture(optimizer: Optimizer, own: Collection[Tensor]) -> Captured:
    """`own` are the parameters whose state this rank keeps. Nothing is copied."""
    saved: StateDict = {}
    params = parameters(optimizer)
    if len(state_tables(optimizer)) == 1:
        saved, params = _for_all_or_own(
            optimizer, own, lambda held: (dict(type(optimizer).state_dict(optimizer)), held)
        )
    if is_torchs_format(saved):
        captured = _from_torchs_format(optimizer, saved, params, own)
    else:
        captured = _from_tables(optimizer, own)
    for options in captured.groups:
        # A function among the options is no state, and the optimizer that loads has its own.
        for name in [name for name, value in options.items() if _is_function(value)]:
            del options[name]
    captured.counters = changed_counters(optimizer)
    return captured


def is_torchs_format(saved: StateDict) -> bool:
    return {"state", "param_groups"} <= saved.keys()


def _is_function(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | functools.partial)


def options_of(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k not in _LISTS} for group in groups]


def _from_torchs_format(
    optimizer: Optimizer, saved: StateDict, params: list[Tensor], own: Collection[Tensor]
) -> Captured:
    entries, groups = dict(saved.pop("state")), saved.pop("param_groups")
    positions = (position for group in groups for position in group["params"])
    found = {p: entries.pop(position, None) for position, p in zip(positions, params, strict=True)}
    states = {param: dict(state) for param, state in found.items() if state and param in own}
    verbatim = {param for param in states if _is_same(states[param], optimizer.state.get(param))}
    rest = saved | ({"state": entries} if entries else {})
    return Captured(states, options_of(groups), rest, verbatim=verbatim)


def _is_same(saved: State, live: State | None) -> bool:
    live = live or {}
    return saved.keys() == live.keys() and all(saved[name] is live[name] for name in saved)


def _from_tables(optimizer: Optimizer, own: Collection[Tensor]) -> Captured:
    tables = tables_of(optimizer)
    states, others = {}, {}
    for param in own:
        entries = entries_of(tables, param)
        if state := entries.pop(OWN_STATE, None):
            states[param] = dict(state)
        if entries:
            others[param] = entries
    with _holding(optimizer, ()):
        rest = detached_from_tables(type(optimizer).state_dict(optimizer))
    return Captured(
        states, options_of(optimizer.param_groups), {OWN_FORMAT: rest}, others, {*states}
    )


def detached_from_tables(saved: StateDict) -> Any:
    """New containers around the same values, since a `state_dict()` may hold the very tables."""
    return map_only(Tensor, lambda each: each, saved)


def copied(state: Result, copies: dict[int, Any] | None = None) -> Result:
    """A deep copy, also of tensor subclasses that have no rule for it."""
    subclasses = (each for each in leaves(state) if flatten_subclass(each))
    inside = {id(each): map_inside(Tensor.clone, each) for each in subclasses}
    return copy.deepcopy(state, inside | (copies or {}))


@plain_tables()
def restore(optimizer: Optimizer, captured: Captured, own: Collection[Tensor]) -> None:
    """Replaces the state of `own`, which must be on its device. Other parameters keep theirs."""
    forget(optimizer, own)
    reset_counters(optimizer)
    with keeping_containers(optimizer):
        if OWN_FORMAT in captured.rest:
            with _holding(optimizer, ()):
                type(optimizer).load_state_dict(optimizer, captured.rest[OWN_FORMAT])
            for group, options in zip(optimizer.param_groups, captured.groups, strict=True):
                group.update(options)
        else:
            kept = {param: state for param, state in optimizer.state.items() if state}
            states = kept | captured.states
            _for_all_or_own(
                optimizer,
                {param for param in parameters(optimizer) if param in own or param in kept},
                lambda held: _load(optimizer, captured, {p: states.get(p) for p in held}),
            )
    for param in captured.verbatim & captured.states.keys():
        # Torch's loading gives everything the parameter's dtype, and garbles what it iterates.
        loaded = optimizer.state.setdefault(param, {})
        for name, value in captured.states[param].items():
            if not _is_alike(loaded.get(name), value):
                loaded[name] = value
    put_entries(optimizer, captured.others)
    restore_counters(optimizer, captured.counters)


def _load(optimizer: Optimizer, captured: Captured, states: dict[Tensor, State | None]) -> None:
    numbers = {param: number for number, param in enumerate(states)}
    groups = [
        group | options | {"params": [numbers[param] for param in group["params"]]}
        for group, options in zip(optimizer.param_groups, captured.groups, strict=True)
    ]
    numbered = {numbers[param]: dict(state) for param, state in states.items() if state}
    saved = {"state": captured.rest.get("state", {}) | numbered, "param_groups": groups}
    type(optimizer).load_state_dict(optimizer, captured.rest | saved)


def _is_alike(loaded: object, saved: object) -> bool:
    is_plain = type(loaded) is Tensor and type(saved) is Tensor
    return is_plain and (loaded.dtype, loaded.shape) == (saved.dtype, saved.shape)  # type: ignore[attr-defined]


def placed(
    state: Any,
    group: dict[str, Any],
    device: torch.device,
    dtypes: dict[torch.dtype, torch.dtype] | None = None,
) -> Any:
    """State on its device, and with some dtypes changed into others."""

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device, (dtypes or {}).get(tensor.dtype, tensor.dtype))

    if type(state) is not dict:
        return map_only(Tensor, place, state)
    counts_on_host = not (group.get("fused") or group.get("capturable"))
    return {
        name: value.to("cpu" if counts_on_host else device)
        if name == "step" and isinstance(value, Tensor)
        else placed(value, group, device, dtypes)
        for name, value in state.items()
    }


def _for_all_or_own(
    optimizer: Optimizer, own: Collection[Tensor], method: Callable[[list[Tensor]], Result]
) -> Result:
    """Call a method that saves or loads, and give it the parameters that the optimizer holds.

    Holding all keeps their numbers right. A class that expects state for each one holds its own.
    """
    params = parameters(optimizer)
    absent = [param for param in params if param not in own]
    try:
        return method(params)
    except Exception:
        if not absent:
            raise
    finally:
        forget(optimizer, absent)  # a visit may have made state
    with _holding(optimizer, own):
        return method(parameters(optimizer))


@contextlib.contextmanager
def _holding(optimizer: Optimizer, params: Collection[Tensor]) -> Iterator[None]:
    """The optimizer has only these parameters, and its tables only their entries."""
    absent = [param for param in parameters(optimizer) if param not in params]
    with hidden(optimizer, absent), swap_params(optimizer, {param: param for param in params}):
        yield


@contextlib.contextmanager
def keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """Torch's loading makes new groups and a new `state`, but wrappers share the old ones."""
    members = family(optimizer)
    before = [
        (each, name, old, list(old) if name == "param_groups" else None)
        for each in members
        for name in ("state", "param_groups")
        if (old := vars(each).get(name)) is not None
    ]
    with keeping_step(members):
        yield
    for member, name, old, groups in before:
        if (new := vars(member)[name]) is old:
            continue
        for target, source in zip(groups, new, strict=True) if groups else [(old, new)]:
            if target is not source:
                target.clear()
                target.update(source)
        for attributes in map(vars, members):
            attributes.update({key: old for key, value in attributes.items() if value is new})
    for _, _, table, _ in before:
        if isinstance(table, RankState):
            table.absent.restart(from_zero=False)
