"""A model's weights and buffers in a checkpoint: what each rank writes, and what it loads."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._checkpoint.chunks import Item, Key, chunks_of, is_first_holder, shape_of, whole_item
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.values import encode
from shardwise._comm.group import Group
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._params.init.meta import is_unfilled
from shardwise._params.packed import format_of, is_part, parts_of, tables_of, take_apart
from shardwise._params.param import (
    Bucket,
    by_bucket,
    mark_written,
    sharded_param,
    stored_param,
    stored_tensors,
)
from shardwise._params.selection import is_ordinary
from shardwise._params.stage3.placeholder import PlaceholderData
from shardwise._params.stage3.runtime import runtime
from shardwise._tensor.parameter import local_param, split_of
from shardwise._torch.checkpoint import without_compile_wrappers, without_wrappers

MODEL, UNSAVED_BUFFERS = "model", "non_persistent_buffers"
EDITED = ("weights_edited_by_hand",)  # frozen weights that an edit gave a master


def is_blank(tensor: Tensor) -> bool:
    return tensor.is_meta or any(map(is_unfilled, stored_tensors(tensor)))


def _local_tensor(tensor: Tensor) -> Tensor:
    local: Tensor = local_param(tensor)
    return local.detach()


def _stored(weight: Tensor) -> dict[str, Tensor]:
    """What a checkpoint holds for a quantised weight's entry, by what it adds to the name."""
    if not format_of(weight):
        return parts_of(weight)
    # The state dict has the offset only inside a description, which no module loads.
    offsets = {end: t.get() for end, t in tables_of(weight).items() if t.name == "nested_offset"}
    return {"": weight} | offsets


class ModelState:
    """The state dict by kind of value, under the names of the model without its wrappers."""

    def __init__(self, model: object) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(
                f"The path comes first and then an nn.Module, not {type(model).__name__}."
            )
        self.model = without_wrappers(model)
        own = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        quantised = {id(p): p for module in self.model.modules() for p in take_apart(module)}
        # bitsandbytes lists the parts in the state dict. A wrapper subclass is one entry.
        own |= {id(part) for each in quantised.values() for part in parts_of(each).values()}
        self.quantised: dict[str, Tensor] = {}
        self.names: list[str] = []
        self.tensors: dict[Tensor, list[str]] = {}
        self.others: dict[str, tuple[str, Any]] = {}  # made by a hook, or a module's extra state
        for raw_name, value in self.model.state_dict(keep_vars=True).items():
            name = without_compile_wrappers(raw_name)
            self.names.append(name)
            if isinstance(value, PlaceholderData) and id(value.origin) in own:
                value = value.origin  # a hook has detached it
            if id(value) not in own:
                self.others[name] = raw_name, value
                continue
            if id(value) in quantised:
                self.quantised[name] = value
            for end, tensor in (_stored(value) if id(value) in quantised else {"": value}).items():
                self._add(name + end, tensor)
        buffers = {
            without_compile_wrappers(name): each for name, each in self.model.named_buffers()
        }
        self.buffers = {
            self.tensors[each][0]: each for each in buffers.values() if each in self.tensors
        }
        # Saved too, since a model that is built on the meta device has no other source for them.
        self.non_persistent = {
            name: each
            for name, each in buffers.items()
            if each not in self.tensors and is_ordinary(each)
        }

    def _add(self, name: str, tensor: Tensor) -> None:
        if id(tensor) in runtime.gathered:
            raise CheckpointError(f"{name} is inside a `gathered` block. Leave the block first.")
        if not (stored_param(tensor) or is_ordinary(local_param(tensor)) or is_part(tensor)):
            raise CheckpointError(
                f"{name} is a {type(tensor).__name__} with layout {tensor.layout}, which a "
                "checkpoint cannot hold. Save a module without it, such as the trained part."
            )
        self.tensors.setdefault(tensor, []).append(name)

    def entries(self) -> dict[str, Any]:
        entries = {name: tensor for tensor, tied in self.tensors.items() for name in tied}
        return entries | {name: value for name, (_, value) in self.others.items()}

    def require_values(self) -> None:
        for tensor, names in self.tensors.items():
            if is_blank(tensor):
                raise CheckpointError(
                    f"{names[0]} was built on the meta device and has no values. Load it first."
                )

    def values(self, group: Group) -> dict[Key, bytes]:
        """What this rank writes besides tensors. All ranks encode them, to fail alike."""
        encoded: dict[Key, bytes] = {
            (MODEL, name): encode(value, name)
            for name, (_, value) in self.others.items()
            if not isinstance(value, Tensor)
        }
        sparams = {names[0]: sharded_param(tensor) for tensor, names in self.tensors.items()}
        if edited := [n for n, each in sparams.items() if each and each.bucket.edited_by_hand]:
            encoded[EDITED] = encode(edited, EDITED[0])
        return encoded if group.rank == 0 else {}

    def items(self, group: Group) -> Iterator[Item]:
        for tensor, names in self.tensors.items():
            sparam, split = sharded_param(tensor), split_of(tensor)
            local = sparam.bucket.master_shard(sparam) if sparam else _local_tensor(tensor)
            chunks = (
                chunks_of(local, sparam, split) if is_first_holder(sparam, split, group) else []
            )
            yield Item([(MODEL, name) for name in names], shape_of(tensor), local.dtype, chunks)
        if group.rank == 0:
            for name, (_, value) in self.others.items():
                if isinstance(value, Tensor):
                    yield whole_item((MODEL, name), value)
            for name, buffer in self.non_persistent.items():
                if not is_blank(buffer):
                    yield whole_item((UNSAVED_BUFFERS, name), buffer)


class ModelLoad:
    """Compares first, and changes the model only in `fill` and `restore_others`."""

    def __init__(self, state: ModelState, reader: Reader) -> None:
        self._state, self._reader = state, reader
        self._root = reader.model_key({name for names in state.tensors.values() for name in names})
        saved = {
            without_compile_wrappers(str(name)): (*self._root, name)
            for name in reader.children(self._root)
        }
        self.sources: dict[Tensor, Key] = {}
        self.problems: list[str] = []
        self._edited = set(reader.read(EDITED) if EDITED in reader.entries else ())
        for tensor, names in state.tensors.items():
            keys = [saved.pop(name) for name in names if name in saved]
            self._match(tensor, names[0], keys[0] if keys else None)
            places = [reader.entries[key].chunks for key in keys] if reader.manifest else []
            if any(each != places[0] for each in places[1:]):
                self.problems.append(
                    f"{' and '.join(names)} are tied in the model and not in the checkpoint"
                )
        for name, buffer in state.non_persistent.items():
            if is_blank(buffer):
                self._match(buffer, name, (UNSAVED_BUFFERS, name))
        missing = [name for name in state.others if name not in saved]
        self.problems += [f"{name} is missing" for name in missing]
        for name, weight in state.quantised.items():
            self._match_all_or_none(name, weight, missing)
        self._others = {
            raw: reader.read(saved.pop(name))
            for name, (raw, _) in state.others.items()
            if name in saved
        }
        # At the top level, the model's entries lie among whatever else was saved.
        unexpected = [name for name, key in saved.items() if self._root or key in reader.entries]
        self.problems += [f"{name} is not in the model" for name in unexpected]

    def _match(self, tensor: Tensor, name: str, key: Key | None) -> None:
        entry = self._reader.entries.get(key) if key else None
        if key is None or entry is None or entry.dtype is None:
            self.problems.append(f"{name} is missing")
        elif entry.shape != shape_of(tensor):
            self.problems.append(
                f"{name} has shape {entry.shape}, and {tuple(tensor.shape)} in the model"
            )
        elif is_part(tensor) and entry.dtype != tensor.dtype:
            self.problems.append(f"{name} is {entry.dtype}, and quantised to {tensor.dtype}")
        else:
            self.sources[tensor] = key

    def _match_all_or_none(self, name: str, weight: Tensor, missing: list[str]) -> None:
        """Codes mean nothing with other scales, or in a format of another name."""
        stored = {
            *parts_of(weight).values(),
            *_stored(weight).values(),
        } & self._state.tensors.keys()
        fitting = stored & self.sources.keys()
        if fitting and (fitting != stored or any(each.startswith(f"{name}.") for each in missing)):
            self.problems.append(f"{name} was quantised in another way")
            for tensor in fitting:
                del self.sources[tensor]

    @torch.no_grad()
    def fill(self) -> list[Bucket]:
        """Returns the buckets that were written, whose parameter all-gather is still to do."""
        sparams = {tensor: sharded_param(tensor) for tensor in self.sources}
        buckets = by_bucket([sparam for sparam in sparams.values() if sparam])
        for bucket, members in buckets.items():
            bucket.before_update()
            if bucket.owner() and any(sparam.key.requires_grad for sparam in members):
                bucket.ensure_master()  # it may have been frozen when it was sharded
        for tensor, sparam in sparams.items():
            name = self._state.tensors.get(tensor, [""])[0]
            if sparam and sparam.bucket.rounds and name in self._edited:
                sparam.bucket.ensure_master()
                sparam.bucket.edited_by_hand = True
        for tensor, sparam in sparams.items():
            if sparam and not sparam.local.length:
                continue
            local = sparam.in_shard(sparam.bucket.master) if sparam else _local_tensor(tensor)
            self._reader.fill(self.sources[tensor], chunks_of(local, sparam, split_of(tensor)))
            if sparam:
                bucket = sparam.bucket
                if bucket.store and bucket.has_master:  # `round_master` would page all of it in
                    bucket.store.copy(sparam.in_shard(bucket.shard), local)
                else:
                    bucket.round_master(sparam)
        mark_written(list(filter(None, sparams.values())))
        return list(buckets)

    def restore_others(self) -> None:
        if self._others:
            self._state.model.load_state_dict(self._others, strict=False)
