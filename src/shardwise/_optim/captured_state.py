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
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from shardwise._optim.state_view import RankState, plain_tables
from shardwise._optim.swap import State, parameters, swap_params, with_wrapped
from shardwise._torch.optim import is_torchs_attribute, keeping_step
from shardwise._torch.tensors import flatten_subclass, leaves, map_inside, map_only

StateDict = dict[str, Any]
Table = dict[Any, Any]  # an attribute of an optimizer that has an entry for each parameter
Result = TypeVar("Result")

OWN_STATE = "0.state"  # an attribute's name starts with its optimizer's index in `with_wrapped`
_BY_ID = " by id"  # ends the name of a table whose keys are `id(param)`
_first_counts: weakref.WeakKeyDictionary[Optimizer, dict[str, Any]] = weakref.WeakKeyDictionary()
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
    groups = options_of(optimizer.param_groups)
    return Captured(states, groups, {OWN_FORMAT: rest}, others, {*states})


def detached_from_tables(saved: StateDict) -> Any:
    """New containers around the same values, since a `state_dict()` may hold the very tables."""
    return map_only(Tensor, lambda each: each, saved)


def copied(state: Result, copies: dict[int, Any] | None = None) -> Result:
    """A deep copy, also of tensor subclasses that `deepcopy` cannot copy."""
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
        forget(optimizer, absent)  # reading `state[param]` may have made an entry
    with _holding(optimizer, own):
        return method(parameters(optimizer))


@contextlib.contextmanager
def _holding(optimizer: Optimizer, params: Collection[Tensor]) -> Iterator[None]:
    """The optimizer has only these parameters, and its tables only their entries."""
    absent = [param for param in parameters(optimizer) if param not in params]
    with hidden(optimizer, absent), swap_params(optimizer, params):
        yield


@contextlib.contextmanager
def keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """Torch's loading makes new groups and a new `state`, but wrappers share the old ones."""
    members = with_wrapped(optimizer)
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


def _attributes(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    for number, member in enumerate(with_wrapped(optimizer)):
        for name, value in vars(member).items():
            if not is_torchs_attribute(name):
                yield f"{number}.{name}", value


def _place_of(optimizer: Optimizer, name: str) -> tuple[dict[str, Any], str]:
    """The attributes of the optimizer that has this one, and its name there."""
    number, _, attribute = name.removesuffix(_BY_ID).partition(".")
    return vars(with_wrapped(optimizer)[int(number)]), attribute


def state_tables(optimizer: Optimizer) -> list[Table]:
    """The `state` of the optimizer and of those that it wraps."""
    return list({id(member.state): member.state for member in with_wrapped(optimizer)}.values())


def tables_of(optimizer: Optimizer) -> dict[str, Table]:
    """Every dict whose keys are parameters or their ids, under its first name."""
    params = set(map(id, parameters(optimizer)))
    tables: dict[int, tuple[str, Table]] = {id(optimizer.state): (OWN_STATE, optimizer.state)}
    for name, value in _attributes(optimizer):
        keys = value if isinstance(value, dict) else ()
        if any(id(key) in params for key in keys):
            tables.setdefault(id(value), (name, value))
        elif any(type(key) is int and key in params for key in keys):
            tables.setdefault(id(value), (name + _BY_ID, value))
    return dict(tables.values())


def _key(name: str, param: Tensor) -> object:
    return id(param) if name.endswith(_BY_ID) else param


def entries_of(tables: dict[str, Table], param: Tensor) -> dict[str, Any]:
    return {
        name: table[key] for name, table in tables.items() if (key := _key(name, param)) in table
    }


@plain_tables()
def put_entries(optimizer: Optimizer, entries: dict[Tensor, dict[str, Any]]) -> None:
    """The inverse of `entries_of`, for several parameters."""
    tables: dict[str, Table] = {OWN_STATE: optimizer.state}
    for param, named in entries.items():
        for name, entry in named.items():
            if name not in tables:
                attributes, attribute = _place_of(optimizer, name)
                tables[name] = attributes[attribute]
            tables[name][_key(name, param)] = entry


def missing_tables(optimizer: Optimizer, names: Collection[str]) -> list[str]:
    present = {name for name, value in _attributes(optimizer) if isinstance(value, dict)}
    return sorted(name for name in names if name.removesuffix(_BY_ID) not in present)


@plain_tables()
def forget(optimizer: Optimizer, params: Collection[Tensor]) -> None:
    for table in state_tables(optimizer):
        for param in params:
            table.pop(param, None)


@plain_tables()
def take_entries(optimizer: Optimizer, params: Collection[Tensor]) -> dict[Tensor, dict[str, Any]]:
    """Removes them from all tables."""
    tables = tables_of(optimizer)
    entries = {param: entries_of(tables, param) for param in params}
    for param, named in entries.items():
        for name in named:
            del tables[name][_key(name, param)]
    return entries


@contextlib.contextmanager
def hidden(optimizer: Optimizer, params: Collection[Tensor]) -> Iterator[None]:
    """The tables start without entries for these parameters, and get the old ones back."""
    entries = take_entries(optimizer, params)
    try:
        with plain_tables():
            yield
    finally:
        take_entries(optimizer, params)
        put_entries(optimizer, entries)


def _is_counter(value: object) -> bool:
    return all(
        type(each) in (bool, int, float, type(None)) or (type(each) is Tensor and each.numel() == 1)
        for each in leaves(value)
    )


def _counters(optimizer: Optimizer) -> dict[str, Any]:
    tables = set(map(id, (*tables_of(optimizer).values(), *state_tables(optimizer))))
    return {
        name: value
        for name, value in _attributes(optimizer)
        if id(value) not in tables and _is_counter(value) and leaves(value)
    }


def watch_counters(optimizer: Optimizer) -> None:
    if optimizer not in _first_counts:
        counters = map_only(Tensor, Tensor.detach, _counters(optimizer))
        _first_counts[optimizer] = copy.deepcopy(counters)


def changed_counters(optimizer: Optimizer) -> dict[str, Any]:
    """Since `watch_counters`. The other numbers among the attributes are the user's settings."""

    def reading(counter: object) -> str:
        return repr(map_only(Tensor, Tensor.item, counter))

    if (first := _first_counts.get(optimizer)) is None:
        return {}
    counters = _counters(optimizer).items()
    return {name: value for name, value in counters if reading(value) != reading(first.get(name))}


def reset_counters(optimizer: Optimizer) -> None:
    first = _first_counts.get(optimizer, {})
    changed = {name: first[name] for name in changed_counters(optimizer) if name in first}
    restore_counters(optimizer, copy.deepcopy(changed))


def restore_counters(optimizer: Optimizer, counters: dict[str, Any]) -> None:
    if counters:
        watch_counters(optimizer)  # so that the next checkpoint has them too
    for name, value in counters.items():
        attributes, attribute = _place_of(optimizer, name)
        if _is_counter(value) and _is_counter(present := attributes.get(attribute)):
            if isinstance(present, Tensor) and isinstance(value, Tensor):
                value = value.to(present.device)
            attributes[attribute] = value
