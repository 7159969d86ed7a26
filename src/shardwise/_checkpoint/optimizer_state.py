"""Optimizer state in a checkpoint: under each parameter's name, in its whole shape.

That is how torch's `get_state_dict` lays it out for FSDP2.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.parts import Item, Key, is_first_holder, parts_of, whole_item
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.values import encode
from shardwise._engine.lending import lent_as_masters, parameters
from shardwise._engine.offload import stow
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.sites import Owners, Site, Slices, has_elements
from shardwise._engine.whole_state import require_one_state
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._memory import dense_strides
from shardwise._params.bucket import master_dtype
from shardwise._params.slot import Slot, slot_of
from shardwise._params.store import Store
from shardwise._tensor.parameter import inner, split_of
from shardwise._tensor.tensor import SplitTensor, wrap
from shardwise._torch.checkpoint import without_compile_wrappers

OPTIMIZER, EXTRAS = "optimizer", "optimizer_extras"
# How an update is computed here, and not what it computes.
_IMPLEMENTATION = frozenset(
    {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
)
# Adam, AdamW and DistributedFusedAdam differ only in these, and can resume from each other.
_ADAM_VARIANTS = frozenset({"decoupled_weight_decay", "adam_w_mode", "bias_correction"})


@dataclass
class _Member:
    optimizer: Optimizer
    site: Site | None  # None if it is not sharded
    store: Store | None = None

    def slot(self, param: Tensor) -> Slot | None:
        return slot_of(inner(param)) if self.site else None

    def keeps_state_of(self, param: Tensor) -> bool:
        slot = self.slot(param)
        if slot and isinstance(self.site, Owners):
            return self.site.share_of(slot) == slot.bucket.group.rank
        return slot is None or slot.piece.length > 0


def _whole_strides(param: Tensor) -> tuple[int, ...]:
    if split_of(param):
        return torch.empty(param.shape, device="meta").stride()
    return slot.strides if (slot := slot_of(param)) else dense_strides(param)


class OptimizerState:
    def __init__(self, given: object, model: ModelState) -> None:
        self.members: list[_Member] = []
        for optimizer in (
            [] if given is None else given if isinstance(given, list | tuple) else [given]
        ):
            if not isinstance(optimizer, Optimizer):
                raise ArgumentError(
                    f"Expected an optimizer, not {type(optimizer).__name__}. "
                    "Pass other state as extra=."
                )
            if (sharded := sharded_form(optimizer)) is None:
                self.members.append(_Member(optimizer, None))
                continue
            sharded._engine.require_current()
            for rule in sharded._engine.rules:
                if optimizer in (sharded, rule.optimizer):
                    require_one_state(rule)
                    self.members.append(_Member(rule.optimizer, rule.site, rule.store))
        self.names = {param: names[0] for param, names in model.tensors.items()}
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
            elif isinstance(value, Tensor):
                items.append(whole_item(key, value))
            else:
                values[key] = encode(value, f"The optimizer's {key[-1]}")
        return items, values

    def _entries(self, rank: int) -> Iterator[tuple[Key, Any]]:
        number = 0
        for index, member in enumerate(self.members):
            saved = dict(type(member.optimizer).state_dict(member.optimizer))
            states, groups = saved.pop("state"), saved.pop("param_groups")
            params = dict(
                zip(
                    (n for g in groups for n in g["params"]),
                    parameters(member.optimizer),
                    strict=True,
                )
            )
            for position, param in params.items():
                yield from self._state_entries(member, param, states.get(position) or {})
            if rank == 0:
                for group in groups:
                    for name, value in (
                        group | {"params": [self.names[params[n]] for n in group["params"]]}
                    ).items():
                        yield (OPTIMIZER, "param_groups", number, name), value
                    number += 1
                if unnamed := {key: value for key, value in states.items() if key not in params}:
                    saved["state"] = unnamed
                if saved:
                    yield (EXTRAS, index), saved

    def _state_entries(
        self, member: _Member, param: Tensor, state: dict[str, Any]
    ) -> Iterator[tuple[Key, Any]]:
        slot, split = member.slot(param), split_of(param)
        sliced = slot is not None and isinstance(member.site, Slices)
        writes_the_rest = is_first_holder(slot, None)
        if sliced and slot:  # the rank with the first element also writes the counters
            own = parts_of(slot.in_slice(slot.bucket.master), slot, split)
            writes_the_rest = is_first_holder(slot, split) and any(
                not any(part.offsets) for part in own
            )
        for name, value in state.items():
            key = (OPTIMIZER, "state", self.names[param], name)
            if sliced and has_elements(name, value):
                parts = parts_of(value, slot, split) if is_first_holder(slot, split) else []
            elif isinstance(value, SplitTensor):
                parts = (
                    parts_of(value.part, None, value.sharding)
                    if is_first_holder(None, value.sharding)
                    else []
                )
            else:
                if writes_the_rest:
                    yield key, value
                continue
            yield key, Item([key], tuple((param if sliced else value).shape), value.dtype, parts)


class OptimizerLoad:
    """Compares first, and changes the optimizers only in `apply`."""

    def __init__(self, state: OptimizerState, reader: Reader, fitting: set[Tensor]) -> None:
        """`fitting` are the parameters whose weights can be loaded."""
        self._state, self._reader, self._fitting = state, reader, fitting
        self.problems: list[str] = []
        self._options: dict[int, dict[str, Any]] = {}  # by the id of a group
        self._sources: dict[str, Key] = {}
        self._extras = reader.read((EXTRAS,))
        root = reader.find(lambda key: "param_groups" in reader.children(key))
        if not state.members:
            return
        if root is None:
            self.problems.append("it has no optimizer state")
            return
        saved = reader.read((*root, "param_groups"))
        if not self._same_classes(saved):
            self._fitting = set()
            return
        for name in reader.children((*root, "state")):
            self._sources[self._own_name(name)] = (*root, "state", name)
        if not reader.manifest:
            self._check_foreign_state((*root, "state"))
        groups = [group for member in state.members for group in member.optimizer.param_groups]
        unused = list(saved)
        for number, group in enumerate(groups):
            names = {state.names[param] for param in group["params"]}
            alike = [
                each for each in unused if set(map(self._own_name, each.get("params", ()))) == names
            ]
            if not alike:
                self.problems.append(
                    f"no saved group has the parameters of group {number}, "
                    f"such as {min(names, default='none')}"
                )
                continue
            unused = [each for each in unused if each is not alike[0]]
            self._options[id(group)] = {
                k: v for k, v in alike[0].items() if k not in _IMPLEMENTATION
            }
        self.problems += [
            f"the optimizer lacks the saved group of {each.get('params', [])[:1]}"
            for each in unused
        ]

    def _check_foreign_state(self, root: Key) -> None:
        """Our own was tried when it was saved."""
        for key, entry in self._reader.entries.items():
            if key[: len(root)] == root and entry.dtype is None:
                self._reader.read(key)
        if any(name.isdigit() and name not in self._state.aliases for name in self._sources):
            self.problems.append(
                "its optimizer state has numbers for names, unlike that of get_state_dict()"
            )

    def _own_name(self, name: object) -> str:
        plain = without_compile_wrappers(str(name))
        return self._state.aliases.get(plain, plain)

    def _same_classes(self, saved_groups: list[dict[str, Any]]) -> bool:
        own, manifest = self._state.classes, self._reader.manifest
        if manifest:
            theirs = manifest.optimizers
            fits = [name.replace("AdamW", "Adam") for name in theirs] == [
                name.replace("AdamW", "Adam") for name in own
            ]
        else:  # the options tell
            theirs = ["another class"]
            options = {name for member in self._state.members for name in member.optimizer.defaults}
            fits = options - _IMPLEMENTATION - _ADAM_VARIANTS <= {
                name for group in saved_groups for name in group
            }
        if not fits:
            self.problems.append(
                f"its optimizer state is that of {' and '.join(theirs)}, not of {' and '.join(own)}"
            )
        return fits

    def apply(self) -> None:
        for index, member in enumerate(self._state.members):
            optimizer = member.optimizer
            if not self._fitting or not (self._options or self._sources):
                return
            extras = dict(self._extras[index]) if index in self._reader.children((EXTRAS,)) else {}
            states, groups, number = extras.pop("state", {}), [], 0
            for group in optimizer.param_groups:
                for position, param in enumerate(group["params"], start=number):
                    if param in self._fitting:
                        optimizer.state.pop(param, None)  # freed before its successor is read
                        optimizer.state[param] = self._read_state(member, param)
                        if member.store:
                            stow(member.store, optimizer.state[param])
                    if state := optimizer.state.pop(param, None):
                        states[position] = state
                positions = list(range(number, number := number + len(group["params"])))
                groups.append(group | self._options.get(id(group), {}) | {"params": positions})
            with lent_as_masters(optimizer):
                type(optimizer).load_state_dict(
                    optimizer, extras | {"state": states, "param_groups": groups}
                )

    def _read_state(self, member: _Member, param: Tensor) -> dict[str, Any]:
        reader, source = self._reader, self._sources.get(self._state.names[param])
        if source is None or not member.keeps_state_of(param):
            return {}
        slot, split, state = member.slot(param), split_of(param), {}
        for name in reader.children(source):
            entry = reader.entries.get(key := (*source, name))
            like_param = (
                entry is not None and entry.dtype is not None and entry.shape == param.shape
            )
            if (
                like_param
                and slot
                and isinstance(member.site, Slices)
                and has_elements(name, param)
            ):
                length, dtype = slot.piece.length, master_dtype(param.dtype)
                state[name] = (
                    member.store.new(length, dtype)
                    if member.store
                    else torch.empty(length, dtype=dtype, device=param.device)
                )
                reader.fill(key, parts_of(state[name], slot, split))
            elif like_param and split and member.site is None:
                local = torch.empty(inner(param).shape, dtype=param.dtype, device=param.device)
                reader.fill(key, parts_of(local, None, split))
                state[name] = wrap(local, split)
            elif like_param and entry:  # fused kernels take it to have the parameter's strides
                strides = _whole_strides(param)
                state[name] = torch.empty_strided(
                    param.shape, strides, dtype=entry.dtype, device="cpu"
                )
                reader.fill(key, parts_of(state[name]))
            else:
                state[name] = reader.read(key)
        return state
