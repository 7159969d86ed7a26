"""Optimizer state in a checkpoint: under each parameter's name, in its whole shape.

That is how torch's `get_state_dict` lays it out for FSDP2.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._checkpoint.chunks import Item, Key, chunks_of, is_first_holder, shape_of, whole_item
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.values import encode
from shardwise._comm.group import Group
from shardwise._engine.engine import engines_of
from shardwise._engine.optimizer import ShardedOptimizer, sharded_form
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._memory.elements import dense_strides, master_dtype
from shardwise._offload.store import Store
from shardwise._optim import captured_state
from shardwise._optim.elementwise import require_local_shard
from shardwise._optim.plain_data import Packer, packages_of
from shardwise._optim.state_view import has_elements
from shardwise._optim.strategy import UpdateStrategy
from shardwise._optim.swap import is_torchs, parameters, with_wrapped
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.param import ShardedParam, sharded_param, stored_param
from shardwise._tensor.parameter import split_of
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import SplitTensor
from shardwise._torch.optim import with_attributes
from shardwise._torch.tensors import flatten_subclass

OPTIMIZER, EXTRAS, WRAPPERS = "optimizer", "optimizer_extras", "optimizer_wrappers"
NOTES, TENSORS, BY_RANK = "optimizer_notes", "optimizer_tensors", "optimizer_ranks"


@dataclass
class Member:
    """One of the user's optimizers, and where its state lies."""

    optimizer: Optimizer
    strategy: UpdateStrategy | None  # None if it is not sharded
    store: Store | None = None

    def sparam(self, param: Tensor) -> ShardedParam | None:
        return sharded_param(param) if self.strategy else None

    def keeps_state_of(self, param: Tensor) -> bool:
        sparam = self.sparam(param)
        return self.strategy.keeps_state(sparam) if self.strategy and sparam else True

    def state_split(self, param: Tensor) -> Split | None:
        sparam = self.sparam(param)
        return self.strategy.state_split(sparam) if self.strategy and sparam else None

    def writes_whole_state(self, param: Tensor, group: Group) -> bool:
        """Among the ranks that keep state for it."""
        sparam, split = self.sparam(param), split_of(param)
        if self.strategy and sparam and split and self.strategy.steps_own_experts(sparam):
            has_first = split.ownership.runs[0][0] == split.group.rank
            return has_first and is_first_holder(sparam, split, group)
        return is_first_holder(sparam, None, group)

    @property
    def shards_state(self) -> bool:
        return self.strategy is not None and self.strategy.shards_state

    @property
    def is_torchs(self) -> bool:
        """Then all ranks have the same options, and its own loading gives back what was saved."""
        return is_torchs(self.optimizer)

    @cached_property
    def packages(self) -> frozenset[str]:
        return packages_of(with_wrapped(self.optimizer))

    def state_dtype(self, param: Tensor) -> torch.dtype:
        return master_dtype(param.dtype) if self.sparam(param) else param.dtype


def _adapters_behind(optimizer: Optimizer) -> list[OptimizerAdapter]:
    """However a wrapper holds a sharded optimizer, it has that one's groups."""
    members = with_wrapped(optimizer)
    engines = [sharded._engine for each in members if (sharded := sharded_form(each))]
    groups = {id(group): group for each in members for group in each.param_groups}
    params = (param for group in groups.values() for param in group["params"])
    engines += engines_of(params)
    adapters = []
    for engine in dict.fromkeys(engines):
        engine.require_current()
        for adapter in engine.adapters:
            if any(id(group) in groups for group in adapter.optimizer.param_groups):
                adapters.append(adapter)
    return adapters


class Wrapper:
    """Another library's optimizer around a sharded one, such as Accelerate's or a Lookahead.

    Its `state_dict()` has one rank's shards inside. So the sharded optimizer is saved as if it had
    been passed itself, and the wrapper is asked only for what it adds, which every rank has whole.
    """

    def __init__(self, optimizer: Optimizer, adapters: list[OptimizerAdapter]) -> None:
        self.optimizer = optimizer
        self._originals = originals = [adapter.optimizer for adapter in adapters]
        self._wrapped = {*originals, *filter(None, map(sharded_form, originals))}

    def additions(self) -> Any:
        """None if it only passes the sharded optimizer's state on."""
        with self._alone():
            saved = captured_state.detached_from_tables(self.optimizer.state_dict())
        return None if saved.keys() == _nothing().keys() and not saved["state"] else saved

    def load(self, additions: Any) -> None:
        with self._alone(), captured_state.keeping_containers(self.optimizer):
            self.optimizer.load_state_dict(additions)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        inert = {"state_dict": _nothing, "load_state_dict": lambda *_, **__: None}
        with contextlib.ExitStack() as stack:
            for each in self._wrapped:
                stack.enter_context(with_attributes(each, inert))
            for each in self._originals:  # the wrapper may share their tables
                stack.enter_context(captured_state.hidden(each, parameters(each)))
            yield


def _nothing() -> dict[str, Any]:
    return {"state": {}, "param_groups": []}


class OptimizerState:
    def __init__(self, given: object, model: ModelState, group: Group) -> None:
        self.group = group
        self.members: list[Member] = []
        self.wrappers: list[Wrapper] = []
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        for optimizer in listed:
            if not isinstance(optimizer, Optimizer):
                raise ArgumentError(
                    f"Expected an optimizer, not {type(optimizer).__name__}. "
                    "Pass other state as extra=."
                )
            adapters = _adapters_behind(optimizer)
            self.members += [Member(each.optimizer, each.strategy, each.store) for each in adapters]
            is_original = any(optimizer in with_wrapped(each.optimizer) for each in adapters)
            if not adapters:
                self.members.append(Member(optimizer, None))
            elif not is_original and not isinstance(optimizer, ShardedOptimizer):
                self.wrappers.append(Wrapper(optimizer, adapters))
        self.names = {param: names[0] for param, names in model.tensors.items()}
        self.names = {weight: name for name, weight in model.quantised.items()} | self.names
        self.aliases = {name: names[0] for names in model.tensors.values() for name in names}
        for param in (param for member in self.members for param in parameters(member.optimizer)):
            if param not in self.names:
                raise CheckpointError(
                    f"The optimizer holds a parameter of shape {tuple(param.shape)} that is not "
                    "the model's, and has no name to be saved under. Pass an nn.ModuleDict of all "
                    "parts."
                )

    @property
    def classes(self) -> list[str]:
        return [type(member.optimizer).__name__ for member in self.members]

    def contents(self, rank: int) -> tuple[list[Item], dict[Key, bytes]]:
        items: list[Item] = []
        values: dict[Key, bytes] = {}
        for key, value in self._entries(rank):
            if isinstance(value, Item):
                items.append(value)
            else:
                values[key] = encode(value, f"The optimizer's {key[-1]}")
        return items, values

    def _entries(self, rank: int) -> Iterator[tuple[Key, Any]]:
        number = 0
        for index, member in enumerate(self.members):
            params = parameters(member.optimizer)
            elsewhere = member.strategy.elsewhere() if member.strategy else set()
            captured = captured_state.capture(member.optimizer, set(params) - elsewhere)
            has_notes = not member.is_torchs
            for param in params:
                yield from self._state_entries(member, param, captured.states.get(param, {}))
                has_state = param in captured.states or param in captured.others
                if has_state and has_notes and member.writes_whole_state(param, self.group):
                    yield from self._notes(member, param, captured, rank)
            packer, name = Packer(member.packages), type(member.optimizer).__name__
            groups = packer.pack(captured.groups, f"{name}.param_groups")
            rest = packer.pack(captured.rest, f"{name}.state_dict()")
            if not member.is_torchs and (rank == 0 or member.strategy):
                counters = packer.pack(captured.counters, name)
                numbered = dict(enumerate(groups, start=number))
                own = {"groups": numbered, "rest": rest, "counters": counters}
                yield (BY_RANK, index, rank), own
            if rank == 0:
                yield from self._group_entries(member, groups, number)
                if rest and member.is_torchs:
                    yield (EXTRAS, index), rest
            number += len(groups)
        additions = {each.optimizer: each.additions() for each in self.wrappers}
        stateful = [(each, saved) for each, saved in additions.items() if saved is not None]
        for index, (wrapper, saved) in enumerate(stateful if rank == 0 else ()):
            where = f"{type(wrapper).__name__}.state_dict()"
            yield from _packed((WRAPPERS, index), saved, packages_of(with_wrapped(wrapper)), where)

    def _group_entries(
        self, member: Member, options: list[dict[str, Any]], first: int
    ) -> Iterator[tuple[Key, Any]]:
        for number, group in enumerate(member.optimizer.param_groups):
            lists = {"params": [self.names[param] for param in group["params"]]}
            lists |= {name: group[name] for name in ["param_names"] if name in group}
            for name, value in (options[number] | lists).items():
                key = (OPTIMIZER, "param_groups", first + number, name)
                yield key, whole_item(key, value) if type(value) is Tensor else value

    def _notes(
        self, member: Member, param: Tensor, captured: captured_state.Captured, rank: int
    ) -> Iterator[tuple[Key, Any]]:
        notes = {
            "rank": rank,
            "dtype": member.state_dtype(param),
            "verbatim": param in captured.verbatim,
            "others": captured.others.get(param, {}),
        }
        name = self.names[param]
        return _packed((NOTES, name), notes, member.packages, f"The optimizer state of {name}")

    def _state_entries(
        self, member: Member, param: Tensor, state: dict[str, Any]
    ) -> Iterator[tuple[Key, Any]]:
        if not state:
            return
        sparam, split = member.sparam(param), split_of(param)
        sharded = sparam is not None and member.shards_state
        if sharded and sparam:  # the rank with the first element also writes the counters
            writes_shard = is_first_holder(sparam, split, self.group)
            writes_the_rest = writes_shard and _has_first_element(sparam, split)
        else:
            writes_the_rest = member.writes_whole_state(param, self.group)
        shape = shape_of(param)
        for name, value in state.items():
            key = (OPTIMIZER, "state", self.names[param], name)
            if sharded and sparam and has_elements(name, value):
                require_local_shard(sparam, f"{name!r} of {self.names[param]}", value)
                chunks = chunks_of(value, sparam, split) if writes_shard else []
            elif (cut := member.state_split(param)) and isinstance(value, Tensor) and value.dim():
                if value.shape != cut.local_shape(value.shape):
                    raise CheckpointError(
                        f"The optimizer's {name!r} of {self.names[param]} has no entry for each "
                        "expert, so it cannot be saved. Give the experts to another optimizer."
                    )
                is_first = is_first_holder(sparam, cut, self.group)
                chunks = chunks_of(value, None, cut) if is_first else []
                yield key, Item([key], cut.whole_shape(value.shape), value.dtype, chunks)
                continue
            elif isinstance(value, SplitTensor):
                is_first = is_first_holder(None, value.sharding, self.group)
                chunks = chunks_of(value.local_tensor, None, value.sharding) if is_first else []
            else:
                if writes_the_rest and _is_read_back_alike(member, param, value):
                    yield key, whole_item(key, value)
                elif writes_the_rest:
                    where = f"The optimizer's state[{self.names[param]}][{name!r}]"
                    if member.is_torchs:  # as FSDP2 can read it
                        yield key, Packer(member.packages).pack(value, where)
                    else:
                        yield from _packed(key, value, member.packages, where)
                continue
            yield key, Item([key], shape if sharded else tuple(value.shape), value.dtype, chunks)


def _has_first_element(sparam: ShardedParam, split: Split | None) -> bool:
    if split is None:
        return sparam.local.length > 0 and sparam.local.in_tensor == 0
    own = chunks_of(sparam.in_shard(sparam.bucket.master), sparam, split)
    return any(not any(chunk.offsets) for chunk in own)


def whole_strides(param: Tensor) -> tuple[int, ...]:
    if split_of(param):
        return torch.empty(param.shape, device="meta").stride()
    return sparam.strides if (sparam := stored_param(param)) else dense_strides(param)


def _is_read_back_alike(member: Member, param: Tensor, value: object) -> bool:
    if not isinstance(value, Tensor) or flatten_subclass(value) or value.layout != torch.strided:
        return False
    if member.is_torchs:
        return True
    is_like_param = value.shape == param.shape
    return value.stride() == whole_strides(param) if is_like_param else value.is_contiguous()


def _packed(
    key: Key, value: object, packages: frozenset[str], where: str
) -> Iterator[tuple[Key, Any]]:
    """The tensors inside get entries of their own, so that they are written without a copy."""
    stored: list[Tensor] = []
    yield key, Packer(packages, stored).pack(value, where)
    for number, tensor in enumerate(stored):
        yield (TENSORS, *key, number), whole_item((TENSORS, *key, number), tensor)
