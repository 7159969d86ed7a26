"""Matches saved optimizer state with the optimizers at hand, and gives each rank its shards."""

import functools
from typing import Any

import torch
from torch import Tensor

from shardwise._checkpoint.chunks import Key, chunks_of, shape_of
from shardwise._checkpoint.optimizer_state import (
    BY_RANK,
    EXTRAS,
    NOTES,
    TENSORS,
    WRAPPERS,
    Member,
    OptimizerState,
    Wrapper,
    whole_strides,
)
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.values import fingerprint
from shardwise._memory.elements import master_dtype
from shardwise._optim.captured_state import Captured, forget, missing_tables, restore
from shardwise._optim.offload import move_to_store
from shardwise._optim.plain_data import Unpacker, packages_of
from shardwise._optim.state_view import has_elements
from shardwise._optim.swap import parameters, swap_in_masters, with_wrapped
from shardwise._optim.updater import placed
from shardwise._tensor.parameter import split_of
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
        self._numbers: dict[int, int] = {}  # of the saved group, by the id of a group
        self._sources: dict[str, Key] = {}
        self._captured: list[Captured] = []  # for each member, as yet without its states
        self._notes: dict[Tensor, dict[str, Any]] = {}
        self._additions: list[tuple[Wrapper, Key]] = []
        root = reader.find(lambda key: "param_groups" in reader.children(key))
        if not state.members:
            return
        if root is None:
            self.problems.append("it has no optimizer state")
            return
        self._groups = saved = reader.read((*root, "param_groups"))
        if not self._same_classes(saved):
            self._fitting = set()
            return
        for name in reader.children((*root, "state")):
            self._sources[self._own_name(name)] = (*root, "state", name)
        if not reader.manifest:
            self._check_foreign_state((*root, "state"))
        groups = [group for member in state.members for group in member.optimizer.param_groups]
        unused = dict(enumerate(saved))
        for number, group in enumerate(groups):
            names = {state.names[param] for param in group["params"]}
            alike = [
                theirs
                for theirs, each in unused.items()
                if set(map(self._own_name, each.get("params", ()))) == names
            ]
            if not alike:
                self.problems.append(
                    f"no saved group has the parameters of group {number}, "
                    f"such as {min(names, default='none')}"
                )
                continue
            self._numbers[id(group)] = alike[0]
            del unused[alike[0]]
        self.problems += [
            f"the optimizer lacks the saved group of {each.get('params', [])[:1]}"
            for each in unused.values()
        ]
        self._noted = {self._own_name(name): (NOTES, name) for name in reader.children((NOTES,))}
        self._captured = [self._match_member(*pair) for pair in enumerate(state.members)]
        self._match_wrappers()

    def _match_member(self, index: int, member: Member) -> Captured:
        """Reads all but the tensors, so that what cannot be rebuilt is found now."""
        reader, optimizer = self._reader, member.optimizer
        for param in self._own(member):
            source = self._sources.get(self._state.names[param])
            for key in [(*source, each) for each in reader.children(source)] if source else ():
                if key in reader.entries and reader.entries[key].dtype is None:
                    self._unpacked(member.packages, key, None)
            if noted := self._noted.get(self._state.names[param]):
                notes = self._unpacked(member.packages, noted, None)
                if missing := missing_tables(optimizer, notes["others"]):
                    name = type(optimizer).__name__
                    self.problems.append(f"{name} has no place for the saved {missing[0]}")
                else:
                    self._notes[param] = notes
        return self._read_rest(index, member)

    def _read_rest(self, index: int, member: Member) -> Captured:
        """A class may count in a group or an attribute only on the ranks where it has work.

        So those come from a rank that owned what this one owns now.
        """
        reader, optimizer = self._reader, member.optimizer
        unpack, ranks = Unpacker(member.packages).unpack, reader.children((BY_RANK, index))

        @functools.cache
        def saved_by(rank: int) -> Any:
            if ranks:
                return reader.read((BY_RANK, index, rank))
            return {"groups": {}, "rest": reader.read((EXTRAS, index)), "counters": {}}

        def owners(params: list[Tensor]) -> list[int]:
            return [self._notes[param]["rank"] for param in params if param in self._notes]

        fallback = self._state.group.rank if self._state.group.rank in ranks else 0
        earlier = owners(parameters(optimizer)) or [fallback]
        if len({fingerprint(saved_by(rank)["rest"]) for rank in set(earlier)}) > 1:
            self.problems.append(
                f"{type(optimizer).__name__}.state_dict() had values of each rank's own beside the "
                "parameters' state, which fit only the same number of ranks"
            )
        groups = []
        for group in optimizer.param_groups:
            options = {}
            if (number := self._numbers.get(id(group))) is not None:
                theirs = saved_by([*owners(group["params"]), *earlier][0])["groups"]
                options = unpack(theirs.get(number, self._groups[number]))
            groups.append({k: v for k, v in options.items() if k not in _IMPLEMENTATION})
        saved = saved_by(earlier[0])
        return Captured({}, groups, unpack(saved["rest"]), counters=unpack(saved["counters"]))

    def _match_wrappers(self) -> None:
        stateful = [each for each in self._state.wrappers if each.additions() is not None]
        keys = [(WRAPPERS, number) for number in self._reader.children((WRAPPERS,))]
        if len(stateful) == len(keys):
            self._additions = list(zip(stateful, keys, strict=True))
        elif keys:
            self.problems.append("it was saved through a wrapper of the optimizer, which has state")
        else:
            self.problems.append(f"it has no state for {type(stateful[0].optimizer).__name__}")

    def _own(self, member: Member) -> list[Tensor]:
        fitting = filter(self._fitting.__contains__, parameters(member.optimizer))
        return list(filter(member.keeps_state_of, fitting))

    def _unpacked(self, packages: frozenset[str], key: Key, device: torch.device | None) -> Any:
        """Without a device, the tensors inside have no values."""

        def stored(number: int) -> Tensor:
            entry = self._reader.entries[TENSORS, *key, number]
            if device is None:
                return torch.empty(entry.shape, dtype=entry.dtype, device="meta")
            tensor: Tensor = self._reader.read((TENSORS, *key, number))
            # Single numbers are counters, which torch's own classes keep on the host.
            return tensor.to(device) if tensor.dim() else tensor

        return Unpacker(packages, stored).unpack(self._reader.read(key))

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
            ours, others = (" ".join(each).replace("AdamW", "Adam") for each in (own, theirs))
            fits = ours == others
        else:  # the options tell
            theirs = ["another class"]
            options = {name for member in self._state.members for name in member.optimizer.defaults}
            saved = {name for group in saved_groups for name in group}
            fits = options - _IMPLEMENTATION - _ADAM_VARIANTS <= saved
        if not fits:
            self.problems.append(
                f"its optimizer state is that of {' and '.join(theirs)}, not of {' and '.join(own)}"
            )
        return fits

    def apply(self) -> None:
        if not self._fitting or not (self._numbers or self._sources):
            return
        for member, captured in zip(self._state.members, self._captured, strict=True):
            optimizer, own = member.optimizer, set(self._own(member))
            forget(optimizer, own)  # freed before their successors are read
            for group in optimizer.param_groups:
                for param in filter(own.__contains__, group["params"]):
                    self._read_state(member, group, param, captured)
            # Torch's classes look only at the parameters that they have state for.
            with swap_in_masters(optimizer, only=_with_state(member, captured)):
                restore(optimizer, captured, own)
        for wrapper, key in self._additions:
            optimizer = wrapper.optimizer
            device = parameters(optimizer)[0].device
            wrapper.load(self._unpacked(packages_of(with_wrapped(optimizer)), key, device))

    def _read_state(
        self, member: Member, group: dict[str, Any], param: Tensor, captured: Captured
    ) -> None:
        source, state, others = self._sources.get(self._state.names[param]), {}, {}
        for name in self._reader.children(source) if source else ():
            state[name] = self._read_value(member, param, source or (), name)
        if notes := self._notes.get(param):
            device, dtype = _device_of(member, param), member.state_dtype(param)
            noted = self._noted[self._state.names[param]]
            others = self._unpacked(member.packages, noted, device)["others"]
            state, others = (
                placed(each, group, device, {notes["dtype"]: dtype}) for each in (state, others)
            )
            if notes["verbatim"]:
                captured.verbatim.add(param)
        move_to_store(member.store, [state, others])
        captured.states |= {param: state} if state else {}
        captured.others |= {param: others} if others else {}

    def _read_value(self, member: Member, param: Tensor, source: Key, name: str) -> Any:
        reader, key = self._reader, (*source, name)
        entry = reader.entries.get(key)
        if entry is not None and entry.dtype is None:
            return self._unpacked(member.packages, key, _device_of(member, param))
        if entry is not None and entry.shape and (cut := member.state_split(param)):
            own = torch.empty(cut.local_shape(entry.shape), dtype=entry.dtype, device="cpu")
            reader.fill(key, chunks_of(own, None, cut))
            return own
        sparam, split = member.sparam(param), split_of(param)
        if entry is None or entry.shape != shape_of(param):
            return reader.read(key)
        if sparam and member.shards_state and has_elements(name, param):
            length, dtype = sparam.local.length, master_dtype(sparam.bucket.dtype)
            if member.store:
                shard = member.store.new(length, dtype)
            else:
                shard = torch.empty(length, dtype=dtype, device=sparam.bucket.device)
            reader.fill(key, chunks_of(shard, sparam, split))
            return shard
        if split and member.strategy is None:
            local = torch.empty(
                split.local_shape(param.shape), dtype=param.dtype, device=param.device
            )
            reader.fill(key, chunks_of(local, None, split))
            return wrap(local, split)
        strides = whole_strides(param)  # fused kernels take state to have its parameter's
        whole = torch.empty_strided(param.shape, strides, dtype=entry.dtype, device="cpu")
        reader.fill(key, chunks_of(whole))
        return whole


def _with_state(member: Member, captured: Captured) -> set[Tensor] | None:
    return {*captured.states, *member.optimizer.state} if member.is_torchs else None


def _device_of(member: Member, param: Tensor) -> torch.device:
    return sparam.bucket.update_device if (sparam := member.sparam(param)) else param.device
