"""Matches saved optimizer state with the optimizers at hand, and gives each rank its part."""

from typing import Any

import torch
from torch import Tensor

from shardwise._checkpoint.optimizer_state import EXTRAS, Member, OptimizerState
from shardwise._checkpoint.parts import Key, parts_of
from shardwise._checkpoint.reader import Reader
from shardwise._engine.lending import lent_as_masters
from shardwise._engine.offload import stow
from shardwise._engine.sites import Slices, has_elements
from shardwise._memory.elements import dense_strides
from shardwise._params.bucket import master_dtype
from shardwise._params.slot import slot_of
from shardwise._tensor.parameter import inner, split_of
from shardwise._tensor.tensor import wrap
from shardwise._torch.checkpoint import without_compile_wrappers

# How an update is computed here, and not what it computes.
_IMPLEMENTATION = frozenset(
    {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
)
# Adam, AdamW and DistributedFusedAdam differ only in these, and can resume from each other.
_ADAM_VARIANTS = frozenset({"decoupled_weight_decay", "adam_w_mode", "bias_correction"})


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

    def _read_state(self, member: Member, param: Tensor) -> dict[str, Any]:
        source = self._sources.get(self._state.names[param])
        if source is None or not member.keeps_state_of(param):
            return {}
        names = self._reader.children(source)
        return {name: self._read_value(member, param, source, name) for name in names}

    def _read_value(self, member: Member, param: Tensor, source: Key, name: str) -> Any:
        reader, key = self._reader, (*source, name)
        entry = reader.entries.get(key)
        if entry is None or entry.dtype is None or entry.shape != param.shape:
            return reader.read(key)
        slot, split = member.slot(param), split_of(param)
        if slot and isinstance(member.site, Slices) and has_elements(name, param):
            length, dtype = slot.piece.length, master_dtype(param.dtype)
            if member.store:
                piece = member.store.new(length, dtype)
            else:
                piece = torch.empty(length, dtype=dtype, device=param.device)
            reader.fill(key, parts_of(piece, slot, split))
            return piece
        if split and member.site is None:
            part = torch.empty(inner(param).shape, dtype=param.dtype, device=param.device)
            reader.fill(key, parts_of(part, None, split))
            return wrap(part, split)
        strides = _whole_strides(param)  # fused kernels take state to have its parameter's
        whole = torch.empty_strided(param.shape, strides, dtype=entry.dtype, device="cpu")
        reader.fill(key, parts_of(whole))
        return whole


def _whole_strides(param: Tensor) -> tuple[int, ...]:
    if split_of(param):
        return torch.empty(param.shape, device="meta").stride()
    return slot.strides if (slot := slot_of(param)) else dense_strides(param)
