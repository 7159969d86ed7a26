"""A model's weights and buffers in a checkpoint."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._checkpoint.parts import Item, Key, is_first_holder, parts_of, whole_item
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.values import encode
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._params.bucket import Bucket
from shardwise._params.gathered import is_held
from shardwise._params.selection import is_ordinary
from shardwise._params.slot import by_bucket, slot_of
from shardwise._params.unfilled import is_unfilled
from shardwise._tensor.parameter import inner, split_of
from shardwise._torch.checkpoint import without_compile_wrappers, without_wrappers

MODEL, UNSAVED_BUFFERS = "model", "non_persistent_buffers"


def _is_blank(tensor: Tensor) -> bool:
    return tensor.is_meta or is_unfilled(inner(tensor))


class ModelState:
    """The state dict by kind of value, under the names of the model without its wrappers."""

    def __init__(self, model: object) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(
                f"The path comes first and then an nn.Module, not {type(model).__name__}."
            )
        self.model = without_wrappers(model)
        own = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        self.tensors: dict[Tensor, list[str]] = {}
        self.others: dict[str, tuple[str, Any]] = {}  # made by a hook, or a module's extra state
        for raw_name, value in self.model.state_dict(keep_vars=True).items():
            name = without_compile_wrappers(raw_name)
            if id(value) not in own:
                self.others[name] = raw_name, value
                continue
            if is_held(value):
                raise CheckpointError(
                    f"{name} is inside a `gathered` block. Leave the block first."
                )
            if not is_ordinary(inner(value)):
                raise CheckpointError(
                    f"{name} is a {type(value).__name__} with layout {value.layout}, which a "
                    "checkpoint cannot hold. Save a module without it, such as the trained part."
                )
            self.tensors.setdefault(value, []).append(name)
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

    def require_values(self) -> None:
        for tensor, names in self.tensors.items():
            if _is_blank(tensor):
                raise CheckpointError(
                    f"{names[0]} was built on the meta device and has no values. Load it first."
                )

    def values(self, rank: int) -> dict[Key, bytes]:
        others = {
            name: value for name, (_, value) in self.others.items() if not isinstance(value, Tensor)
        }
        encoded: dict[Key, bytes] = {
            (MODEL, name): encode(value, name) for name, value in others.items()
        }
        return encoded if rank == 0 else {}

    def items(self, rank: int) -> Iterator[Item]:
        for tensor, names in self.tensors.items():
            slot, split = slot_of(inner(tensor)), split_of(tensor)
            local = slot.bucket.exact_piece(slot) if slot else inner(tensor).detach()
            parts = parts_of(local, slot, split) if is_first_holder(slot, split) else []
            yield Item([(MODEL, name) for name in names], tuple(tensor.shape), local.dtype, parts)
        if rank == 0:
            for name, (_, value) in self.others.items():
                if isinstance(value, Tensor):
                    yield whole_item((MODEL, name), value)
            for name, buffer in self.non_persistent.items():
                if not _is_blank(buffer):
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
        for tensor, names in state.tensors.items():
            keys = [saved.pop(name) for name in names if name in saved]
            self._match(tensor, names[0], keys[0] if keys else None)
            if self._reader.manifest and len({str(reader.entries[key].chunks) for key in keys}) > 1:
                self.problems.append(
                    f"{' and '.join(names)} are tied in the model and not in the checkpoint"
                )
        for name, buffer in state.non_persistent.items():
            if _is_blank(buffer):
                self._match(buffer, name, (UNSAVED_BUFFERS, name))
        self.problems += [f"{name} is missing" for name in state.others if name not in saved]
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
        elif entry.shape != tensor.shape:
            self.problems.append(
                f"{name} has shape {entry.shape}, and {tuple(tensor.shape)} in the model"
            )
        else:
            self.sources[tensor] = key

    @torch.no_grad()
    def fill(self) -> list[Bucket]:
        """Returns the buckets that were written, and must be published."""
        slots = {tensor: slot_of(inner(tensor)) for tensor in self.sources}
        buckets = by_bucket([slot for slot in slots.values() if slot])
        for bucket, members in buckets.items():
            bucket.before_update()
            if bucket.engine() and any(slot.key.requires_grad for slot in members):
                bucket.ensure_master()  # it may have been frozen when it was sharded
        for tensor, slot in slots.items():
            local = slot.in_slice(slot.bucket.master) if slot else inner(tensor).detach()
            self._reader.fill(self.sources[tensor], parts_of(local, slot, split_of(tensor)))
            if slot:
                if slot.bucket.has_master and slot.bucket.store:
                    slot.bucket.store.copy(slot.in_slice(slot.bucket.shard), local)
                elif slot.bucket.has_master:
                    slot.in_slice(slot.bucket.shard).copy_(local)
                slot.mark_written()
        return list(buckets)

    def restore_others(self) -> None:
        if self._others:
            self._state.model.load_state_dict(self._others, strict=False)
