"""The attributes in which an optimizer keeps state: tables by parameter, and counters.

Each is named by the number of its optimizer among those that wrap each other, and the attribute.
"""

import contextlib
import copy
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._optim.state_view import plain_tables
from shardwise._optim.swap import family, parameters
from shardwise._torch.optim import is_torchs_attribute
from shardwise._torch.tensors import leaves, map_only

Table = dict[Any, Any]

OWN_STATE = "0.state"
_BY_ID = " by id"  # ends the name of a table whose keys are `id(param)`
_first_counts: weakref.WeakKeyDictionary[Optimizer, dict[str, Any]] = weakref.WeakKeyDictionary()


def _attributes(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    for number, member in enumerate(family(optimizer)):
        for name, value in vars(member).items():
            if not is_torchs_attribute(name):
                yield f"{number}.{name}", value


def _place_of(optimizer: Optimizer, name: str) -> tuple[dict[str, Any], str]:
    """The attributes of the optimizer that has this one, and its name there."""
    number, _, attribute = name.removesuffix(_BY_ID).partition(".")
    return vars(family(optimizer)[int(number)]), attribute


def state_tables(optimizer: Optimizer) -> list[Table]:
    """The `state` of the optimizer and of those that it wraps."""
    return list({id(member.state): member.state for member in family(optimizer)}.values())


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
