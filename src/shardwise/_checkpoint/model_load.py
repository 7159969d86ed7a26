"""Matches saved weights and buffers with the model at hand, and fills this rank's part."""

import torch
from torch import Tensor

from shardwise._checkpoint.model_state import EDITED, UNSAVED_BUFFERS, ModelState, is_blank
from shardwise._checkpoint.parts import Key, parts_of
from shardwise._checkpoint.reader import Reader
from shardwise._params.param import Bucket, by_bucket, mark_written, sharded_param
from shardwise._tensor.parameter import local_param, split_of
from shardwise._torch.checkpoint import without_compile_wrappers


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
            if self._reader.manifest and len({str(reader.entries[key].chunks) for key in keys}) > 1:
                self.problems.append(
                    f"{' and '.join(names)} are tied in the model and not in the checkpoint"
                )
        for name, buffer in state.non_persistent.items():
            if is_blank(buffer):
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
        sparams = {tensor: sharded_param(tensor) for tensor in self.sources}
        buckets = by_bucket([sparam for sparam in sparams.values() if sparam])
        for bucket, members in buckets.items():
            bucket.before_update()
            if bucket.owner() and any(sparam.key.requires_grad for sparam in members):
                bucket.ensure_master()  # it may have been frozen when it was sharded
        for tensor, sparam in sparams.items():
            if (
                sparam
                and sparam.bucket.rounds
                and self._state.tensors.get(tensor, [""])[0] in self._edited
            ):
                sparam.bucket.ensure_master()
                sparam.bucket.edited_by_hand = True
        for tensor, sparam in sparams.items():
            local = (
                sparam.in_shard(sparam.bucket.master) if sparam else local_param(tensor).detach()
            )
            self._reader.fill(self.sources[tensor], parts_of(local, sparam, split_of(tensor)))
            if sparam:
                if sparam.bucket.has_master and sparam.bucket.store:
                    sparam.bucket.store.copy(sparam.in_shard(sparam.bucket.shard), local)
                elif sparam.bucket.has_master:
                    sparam.in_shard(sparam.bucket.shard).copy_(local)
                mark_written([sparam])
        return list(buckets)

    def restore_others(self) -> None:
        if self._others:
            self._state.model.load_state_dict(self._others, strict=False)
