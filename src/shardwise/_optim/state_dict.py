"""An optimizer's `state_dict` in its two forms.

The local form holds this rank's shards. It needs no communication, and fits that rank alone.
The whole form is what the plain optimizer would hold, and fits any number of ranks.
"""

import copy
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.agreement import digest
from shardwise._comm.group import Group
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._offload.store import HOST
from shardwise._optim import captured_state as tables
from shardwise._optim.captured_state import Captured, capture, copied, options_of, restore
from shardwise._optim.offload import move_to_store, tensors_in
from shardwise._optim.state_view import has_elements
from shardwise._optim.swap import parameters, swap_in_masters
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.param import sharded_param
from shardwise._torch.checkpoint import (
    bytes_write_items,
    called_by_state_dict_helpers,
    is_saving_alone,
)
from shardwise._torch.tensors import map_inside, map_only

StateDict = dict[str, Any]
Entries = dict[Tensor, dict[str, Any]]  # of each parameter, by table
_MARK = "shardwise"
_FORMAT = 2


def _mark(ranks: Group, adapters: list[OptimizerAdapter]) -> StateDict:
    layout = [
        [(tuple(s.shape), s.strides, adapter.strategy.layout_of(s)) for s in adapter.groups()]
        for adapter in adapters
    ]
    classes = [type(adapter.optimizer).__name__ for adapter in adapters]
    fingerprint = digest((classes, layout))
    return {"format": _FORMAT, "rank": ranks.rank, "size": ranks.size, "layout": fingerprint}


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
        others = {numbers[param]: each for param, each in captured.others.items()}
        verbatim = sorted(numbers[param] for param in captured.verbatim)
        rest, counters = captured.rest, captured.counters
        extras.append({"rest": rest, "others": others, "verbatim": verbatim, "counters": counters})
    mark = _mark(ranks, adapters) | {"extras": extras}
    if ranks.size > 1:
        mark["guard"] = _DcpGuard()
    return saved | {_MARK: mark}


def load_local(adapters: list[OptimizerAdapter], saved: StateDict) -> None:
    groups, numbers = iter(options_of(saved["param_groups"])), _numbers(adapters)
    for adapter, extras in zip(adapters, saved[_MARK]["extras"], strict=True):
        optimizer, own = adapter.optimizer, adapter.owned()
        options = copy.deepcopy([next(groups) for _ in optimizer.param_groups])
        if saved[_MARK]["format"] == 1:
            in_torchs_format, rest = extras
            if not in_torchs_format:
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
            f"This state_dict holds the shards of rank {mark['rank']} of {mark['size']}, and this "
            f"is rank {own['rank']} of {own['size']}. Each rank must save and load its own."
        )
    sizes = [len(group["params"]) for each in adapters for group in each.optimizer.param_groups]
    saved_sizes = [len(group.get("params", ())) for group in saved["param_groups"]]
    if mark["layout"] != own["layout"] or sizes != saved_sizes:
        raise CheckpointError(
            "This state_dict comes from another layout. Load it with the same parameters, groups, "
            "optimizer classes, stage, dtypes, units and bucket size."
        )


def gather_whole(group: Group, adapter: OptimizerAdapter, to: int) -> Entries | None:
    """CPU copies of every parameter's whole state on rank `to`. Every rank calls it."""
    if any(sparam.split for sparam in adapter.groups()):
        raise CheckpointError("Split parameters' state cannot be gathered. Use shardwise.save.")
    if any(theirs != to for theirs in group.all_gather_object("gather optimizer state", to)):
        raise ArgumentError("The ranks name different receivers. Pass the same rank everywhere.")
    if type(to) is not int or not 0 <= to < group.size:
        raise ArgumentError(f"The receiver must be a rank below {group.size}, not {to!r}.")
    return _gather(group, adapter, to)


def whole_state_dict(everyone: Group, adapter: OptimizerAdapter) -> StateDict:
    """The plain optimizer's on rank 0, and one without state on the others. Every rank calls it."""
    whole = _gather(everyone, adapter, 0)
    if whole is None and not adapter.is_elementwise:  # its class may expect state to be there
        return {"state": {}, "param_groups": []}
    return save_whole(adapter, whole or {})


def _gather(group: Group, adapter: OptimizerAdapter, to: int) -> Entries | None:
    """The receiver must be rank `to` of each bucket's group too."""
    found = tables.tables_of(adapter.optimizer)
    whole: Entries = {}
    for sparam in adapter.groups():
        entries = tables.entries_of(found, sparam.key).items()
        filled = {name: each for name, each in entries if not isinstance(each, dict) or each}
        own = map_only(Tensor, lambda each: map_inside(_copy_to_cpu, each), filled)
        if (gathered := adapter.strategy.gather(sparam, own, to)) and group.rank == to:
            whole[sparam.key] = gathered
    return whole if group.rank == to else None


def save_whole(adapter: OptimizerAdapter, whole: Entries) -> StateDict:
    """The `state_dict` of the optimizer's own class, around gathered state."""
    optimizer = adapter.optimizer
    with tables.hidden(optimizer, [sparam.key for sparam in adapter.groups()]):
        tables.put_entries(optimizer, whole)
        saved: StateDict = tables.detached_from_tables(type(optimizer).state_dict(optimizer))
    return saved


def load_whole(adapter: OptimizerAdapter, saved: StateDict) -> None:
    """Keep this rank's shards of a plain optimizer's `state_dict`. It needs no other rank."""
    optimizer, strategy = adapter.optimizer, adapter.strategy
    has_own_format = isinstance(saved, dict) and not tables.is_torchs_format(saved)
    if not strategy.shards_state and (has_own_format or len(tables.state_tables(optimizer)) > 1):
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
            for name, value in state.items() if strategy.shards_state else ():
                if has_elements(name, value) and value.shape != sparam.key.shape:
                    raise CheckpointError(
                        f"The saved {name} of {sparam.name} has shape {tuple(value.shape)}, not "
                        f"{tuple(sparam.key.shape)}. Load whole state of the same parameters."
                    )
            state = strategy.local_state(sparam, state) if strategy.keeps_state(sparam) else None
        if key not in params:
            captured.rest["state"][key] = copy.deepcopy(state)
        elif state is not None:
            captured.states[params[key]] = copied(state)
            move_to_store(adapter.store, captured.states[params[key]])
    with swap_in_masters(optimizer):
        restore(optimizer, captured, adapter.owned())


def _load_on_the_host(adapter: OptimizerAdapter, saved: StateDict) -> None:
    """Only the class can take its format apart, so it loads everything and most is dropped."""
    optimizer, owned = adapter.optimizer, adapter.owned()
    try:
        with swap_in_masters(optimizer, HOST), tables.keeping_containers(optimizer):
            type(optimizer).load_state_dict(optimizer, tables.detached_from_tables(saved))
    except (KeyError, ValueError) as error:
        raise CheckpointError(
            f"This is not the state_dict of this {type(optimizer).__name__} ({error!r}). Build the "
            "optimizer as it was when it was saved."
        ) from error
    entries = tables.take_entries(optimizer, parameters(optimizer))
    entries = {param: copied(each) for param, each in entries.items() if param in owned}
    adapter.place(entries)
    tables.put_entries(optimizer, entries)


def _copy_to_cpu(value: Tensor) -> Tensor:
    return value.detach().to("cpu", copy=True)


_REMEDY = (
    "Use shardwise.save(path, model, optimizer) and shardwise.load. They write and read the same "
    "format, laid out as get_state_dict() lays it out for FSDP2."
)


def refuse_state_dict_helpers() -> None:
    if called_by_state_dict_helpers():
        raise CheckpointError(
            "Torch's get_state_dict() and set_state_dict() would take this rank's shards of the "
            f"optimizer state for the whole. {_REMEDY}"
        )


class _DcpGuard(tuple[()]):
    """An empty value in a `state_dict()`, which is asked when `dcp.save` plans its writes.

    DCP takes all ranks' plain tensors for replicas, and would write only one rank's.
    """

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        has_own_key = str(dist.get_rank()) in re.findall(r"\d+", name)
        if not has_own_key and not is_saving_alone():
            raise CheckpointError(
                "A sharded optimizer's state_dict() is one rank's shards, and dcp.save would keep "
                f"those of only one rank. {_REMEDY}"
            )
        return bytes_write_items(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()  # so that `torch.load` needs no class of ours

    def __deepcopy__(self, _: object) -> "_DcpGuard":
        return self
