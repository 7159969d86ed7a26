"""A model's weights and buffers in a checkpoint."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise._checkpoint.parts import Item, Key, is_first_holder, parts_of, whole_item
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.values import encode
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._params.bucket import Bucket
from shardwise._params.gathered import is_held
from shardwise._params.partitioned import finish_writes
from shardwise._params.selection import is_ordinary
from shardwise._params.slot import slot_of
from shardwise._params.unfilled import is_unfilled
from shardwise._tensor.parameter import inner, split_of
from shardwise._torch.checkpoint import without_compile_wrappers

MODEL, UNSAVED_BUFFERS = "model", "non_persistent_buffers"


class ModelState:
    """The state dict by kind of value, under the names of the model without its wrappers."""

    def __init__(self, model: object) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(
                f"The path comes first and then an nn.Module, not {type(model).__name__}."
            )
        self.model = model.module if isinstance(model, DistributedDataParallel) else model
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
        self.buffers = {name: each for name, each in buffers.items() if each in self.tensors}
        # Saved too, since a model that is built on the meta device has no other source for them.
        self.non_persistent = {
            name: each
            for name, each in buffers.items()
            if each not in self.tensors and is_ordinary(each)
        }

    def require_values(self) -> None:
        for tensor, names in self.tensors.items():
            if tensor.is_meta or is_unfilled(tensor):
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
                if not buffer.is_meta:
                    yield whole_item((UNSAVED_BUFFERS, name), buffer)


class ModelLoad:
    """Compares first, and changes the model only in `apply`."""

    def __init__(self, state: ModelState, reader: Reader) -> None:
        self._state, self._reader, self._root = state, reader, reader.model_key()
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
            if buffer.is_meta or is_unfilled(buffer):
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
    def apply(self) -> None:
        buckets: dict[Bucket, None] = {}
        for tensor, key in self.sources.items():
            slot, split = slot_of(inner(tensor)), split_of(tensor)
            if slot is None:
                self._reader.fill(key, parts_of(inner(tensor).detach(), None, split))
                continue
            bucket = slot.bucket
            if bucket not in buckets:
                buckets[bucket] = None
                bucket.before_update()
            self._reader.fill(key, parts_of(slot.in_slice(bucket.master), slot, split))
            if bucket.has_master:
                slot.in_slice(bucket.shard).copy_(slot.in_slice(bucket.master))
            slot.mark_written()
        finish_writes(list(buckets))
        if self._others:
            self._state.model.load_state_dict(self._others, strict=False)
