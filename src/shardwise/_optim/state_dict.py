"""An optimizer's `state_dict` for one rank: no communication, and valid for that rank alone.

An optimizer's state as the plain optimizer would hold it, for any number of ranks.

Keeps `torch.distributed.checkpoint` from taking one rank's optimizer state for everyone's.

It writes a plain tensor from one rank only, since it takes all ranks' to be replicas.
"""

import copy
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.agreement import digest, gather_values
from shardwise._comm.group import Group
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._offload.store import HOST
from shardwise._optim.captured_state import (
    Captured,
    capture,
    copied,
    detached_from_tables,
    is_torchs_format,
    keeping_containers,
    options_of,
    restore,
)
from shardwise._optim.offload import stow, tensors_in
from shardwise._optim.state_tables import (
    OWN_STATE,
    Table,
    entries_of,
    hidden,
    put_entries,
    state_tables,
    tables_of,
    take_entries,
)
from shardwise._optim.strategies import ElementwiseUpdate, WholeTensorUpdate, has_elements
from shardwise._optim.swap import parameters, swap_in_masters
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.param import by_bucket, sharded_param
from shardwise._torch.checkpoint import (
    bytes_write_items,
    called_by_state_dict_helpers,
    is_saving_alone,
)
from shardwise._torch.tensors import map_inside, map_only

StateDict = dict[str, Any]
_MARK = "shardwise"
_FORMAT = 2


def _mark(ranks: Group, adapters: list[OptimizerAdapter]) -> StateDict:
    layout = [
        [
            (tuple(sparam.shape), sparam.strides, adapter.strategy.share_of(sparam))
            for sparam in adapter.groups()
        ]
        for adapter in adapters
    ]
    classes = [type(adapter.optimizer).__name__ for adapter in adapters]
    return {
        "format": _FORMAT,
        "rank": ranks.rank,
        "size": ranks.size,
        "layout": digest((classes, layout)),
    }


def save_local(ranks: Group, adapters: list[OptimizerAdapter]) -> StateDict:
    """Torch's format, with the optimizers' parameters numbered one after another."""
    saved: StateDict = {"state": {}, "param_groups": []}
    extras, numbers = [], _numbers(adapters)
    for adapter in adapters:
        captured = capture(adapter.optimizer, adapter.owned())
        params = filter(captured.states.__contains__, parameters(adapter.optimizer))
        saved["state"] |= {numbers[param]: captured.states[param] for param in params}
        for group, options in zip(adapter.optimizer.param_groups, captured.groups, strict=True):
            names = {name: group[name] for name in ["param_names"] if name in group}
            positions = [numbers[param] for param in group["params"]]
            saved["param_groups"].append(options | names | {"params": positions})
        extras.append(
            {
                "rest": captured.rest,
                "others": {numbers[param]: each for param, each in captured.others.items()},
                "verbatim": sorted(numbers[param] for param in captured.verbatim),
                "counters": captured.counters,
            }
        )
    mark = _mark(ranks, adapters) | {"extras": extras}
    if ranks.size > 1:
        mark["guard"] = OneRanksPart()
    return saved | {_MARK: mark}


def load_local(adapters: list[OptimizerAdapter], saved: StateDict) -> None:
    groups, numbers = iter(options_of(saved["param_groups"])), _numbers(adapters)
    for adapter, extras in zip(adapters, saved[_MARK]["extras"], strict=True):
        optimizer, own = adapter.optimizer, adapter.owned()
        options = copy.deepcopy([next(groups) for _ in optimizer.param_groups])
        if saved[_MARK]["format"] == 1:
            is_torchs_format, rest = extras
            if not is_torchs_format:
                with swap_in_masters(optimizer):
                    type(optimizer).load_state_dict(optimizer, _copied(adapter, rest))
                continue
            unnamed = {key: each for key, each in saved["state"].items() if type(key) is not int}
            rest = rest | {"state": unnamed}
            extras = {"rest": rest, "others": {}, "verbatim": [], "counters": {}}
        states, others = (
            {p: _copied(adapter, entries[numbers[p]]) for p in own if numbers[p] in entries}
            for entries in (saved["state"], extras["others"])
        )
        adapter.place(states)
        adapter.place(others)
        rest, counters = copy.deepcopy((extras["rest"], extras["counters"]))
        noted = set(extras["verbatim"])
        verbatim = {param for param in own if numbers[param] in noted}
        with swap_in_masters(optimizer):
            restore(optimizer, Captured(states, options, rest, others, verbatim, counters), own)


def _numbers(adapters: list[OptimizerAdapter]) -> dict[Tensor, int]:
    params = (param for adapter in adapters for param in parameters(adapter.optimizer))
    return {param: number for number, param in enumerate(params)}


def _copied(adapter: OptimizerAdapter, state: StateDict) -> StateDict:
    """Offloaded state goes straight to its place, so that it is never all in RAM."""
    copies: dict[int, Any] = {}
    for value in tensors_in(state):
        if adapter.store and type(value) is Tensor and value.layout == torch.strided:
            copies[id(value)] = adapter.store.snapshot(value)
    return copied(state, copies)


def check_local(ranks: Group, adapters: list[OptimizerAdapter], saved: StateDict) -> None:
    mark, own = saved.get(_MARK) if isinstance(saved, dict) else None, _mark(ranks, adapters)
    if not isinstance(mark, dict):
        raise CheckpointError(
            "This is not the state_dict of a ShardedOptimizer. Load a plain optimizer's state "
            "into the plain optimizer before `shard`, which carries it over."
        )
    if mark.get("format") not in (1, _FORMAT):
        raise CheckpointError(
            f"This state_dict has format {mark.get('format')!r}. Upgrade Shardwise to load it."
        )
    missing = {"state", "param_groups"} - saved.keys() | {*own, "extras"} - mark.keys()
    if missing:
        raise CheckpointError(
            f"This state_dict lacks {', '.join(sorted(missing))}. Load all that state_dict() gave."
        )
    if (mark["rank"], mark["size"]) != (own["rank"], own["size"]):
        raise CheckpointError(
            f"This state_dict holds the slices of rank {mark['rank']} of {mark['size']}, and this "
            f"is rank {own['rank']} of {own['size']}. Each rank must save and load its own."
        )
    sizes = [
        len(group["params"]) for adapter in adapters for group in adapter.optimizer.param_groups
    ]
    if mark["layout"] != own["layout"] or sizes != [
        len(group.get("params", ())) for group in saved["param_groups"]
    ]:
        raise CheckpointError(
            "This state_dict comes from another layout. Load it with the same parameters, groups, "
            "optimizer classes, stage, dtypes, units and bucket size."
        )


Entries = dict[Tensor, dict[str, Any]]  # of each parameter, by table


def gather_whole(group: Group, adapter: OptimizerAdapter, to: int) -> Entries | None:
    """CPU copies of every parameter's whole state on rank `to`. Every rank calls it."""
    if any(sparam.split for sparam in adapter.groups()):
        raise CheckpointError("Split parameters' state cannot be gathered. Use shardwise.save.")
    if any(theirs != to for theirs in group.all_gather_object("gather optimizer state", to)):
        raise ArgumentError("The ranks name different receivers. Pass the same rank everywhere.")
    if type(to) is not int or not 0 <= to < group.size:
        raise ArgumentError(f"The receiver must be a rank below {group.size}, not {to!r}.")
    tables = tables_of(adapter.optimizer)
    whole: Entries = {}
    for bucket, sparams in by_bucket(list(adapter.groups())).items():
        own = [entries_on_cpu(tables, sparam.param) for sparam in sparams]
        by_rank = gather_values(group, f"gather the state of {bucket.label}", own, to)
        for index, sparam in enumerate(sparams):
            parts = [theirs[index] for theirs in by_rank if theirs[index]]
            if parts and isinstance(adapter.strategy, ElementwiseUpdate):
                states = [part[OWN_STATE] for part in parts]
                whole[sparam.param] = {OWN_STATE: adapter.strategy.join(sparam, states)}
            elif parts:
                whole[sparam.param] = parts[0]
    return whole if group.rank == to else None


def entries_on_cpu(tables: dict[str, Table], param: Tensor) -> dict[str, Any]:
    entries = entries_of(tables, param).items()
    filled = {name: each for name, each in entries if not isinstance(each, dict) or each}
    copies: dict[str, Any] = map_only(Tensor, lambda each: map_inside(_copy_to_cpu, each), filled)
    return copies


def save_whole(adapter: OptimizerAdapter, whole: Entries) -> StateDict:
    """The `state_dict` of the optimizer's own class, around gathered state."""
    optimizer = adapter.optimizer
    with hidden(optimizer, [sparam.key for sparam in adapter.groups()]):
        put_entries(optimizer, whole)
        saved: StateDict = detached_from_tables(type(optimizer).state_dict(optimizer))
    return saved


def load_whole(adapter: OptimizerAdapter, saved: StateDict) -> None:
    """Keep this rank's part of a plain optimizer's `state_dict`. It needs no other rank."""
    optimizer = adapter.optimizer
    has_own_format = isinstance(saved, dict) and not is_torchs_format(saved)
    if isinstance(adapter.strategy, WholeTensorUpdate) and (
        has_own_format or len(state_tables(optimizer)) > 1
    ):
        _load_on_the_host(adapter, saved)
        return
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    groups = saved.get("param_groups", []) if isinstance(saved, dict) and "state" in saved else []
    if [len(group["params"]) for group in groups] != sizes:
        raise CheckpointError(
            f"This is not the state_dict of an optimizer with groups of {sizes} parameters. "
            "Build the optimizer with the groups that it was saved with."
        )
    numbers = [number for group in groups for number in group["params"]]
    params = dict(zip(numbers, parameters(optimizer), strict=True))
    rest = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    captured = Captured({}, options_of(groups), copy.deepcopy(rest) | {"state": {}})
    for key, state in saved["state"].items():
        if state and key in params and (sparam := sharded_param(params[key])):
            for name, value in (
                state.items() if isinstance(adapter.strategy, ElementwiseUpdate) else ()
            ):
                if has_elements(name, value) and value.shape != sparam.key.shape:
                    raise CheckpointError(
                        f"The saved {name} of {sparam.name} has shape {tuple(value.shape)}, not "
                        f"{tuple(sparam.key.shape)}. Load whole state of the same parameters."
                    )
            state = adapter.strategy.localise(sparam, state)
        if key not in params:
            captured.rest["state"][key] = copy.deepcopy(state)
        elif state is not None:
            captured.states[params[key]] = copied(state)
            if adapter.store:
                stow(adapter.store, captured.states[params[key]])
    with swap_in_masters(optimizer):
        restore(optimizer, captured, adapter.owned())


def _load_on_the_host(adapter: OptimizerAdapter, saved: StateDict) -> None:
    """Only the class can take its format apart, so it loads everything and most is dropped."""
    optimizer, owned = adapter.optimizer, adapter.owned()
    try:
        with swap_in_masters(optimizer, HOST), keeping_containers(optimizer):
            type(optimizer).load_state_dict(optimizer, detached_from_tables(saved))
    except (KeyError, ValueError) as error:
        raise CheckpointError(
            f"This is not the state_dict of this {type(optimizer).__name__} ({error!r}). Build the "
            "optimizer as it was when it was saved."
        ) from error
    entries = take_entries(optimizer, parameters(optimizer))
    entries = {param: copied(each) for param, each in entries.items() if param in owned}
    adapter.place(entries)
    put_entries(optimizer, entries)


def _copy_to_cpu(value: Tensor) -> Tensor:
    return value.detach().to("cpu", copy=True)


_REMEDY = (
    "Use shardwise.save(path, model, optimizer) and shardwise.load. They write and read the same "
    "format, laid out as get_state_dict() lays it out for FSDP2."
)


def refuse_state_dict_helpers() -> None:
    if called_by_state_dict_helpers():
        raise CheckpointError(
            "Torch's get_state_dict() and set_state_dict() would take this rank's slices of the "
            f"optimizer state for the whole. {_REMEDY}"
        )


class OneRanksPart(tuple[()]):
    """An empty value in a `state_dict()`, which is asked when `dcp.save` plans its writes."""

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        has_own_key = str(dist.get_rank()) in re.findall(r"\d+", name)
        if not has_own_key and not is_saving_alone():
            raise CheckpointError(
                "A sharded optimizer's state_dict() is one rank's slices, and dcp.save would keep "
                f"those of only one rank. {_REMEDY}"
            )
        return bytes_write_items(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()  # so that `torch.load` needs no class of ours

    def __deepcopy__(self, _: object) -> "OneRanksPart":
        return self
