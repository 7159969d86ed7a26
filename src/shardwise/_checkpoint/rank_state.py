"""What may differ from rank to rank: random state, buffers and the user's `extra`."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._checkpoint.chunks import Item, Key, whole_item
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.values import decode, encode, fingerprint
from shardwise._comm.group import Group
from shardwise._comm.mesh import World
from shardwise._log import warn
from shardwise._memory.elements import checksum
from shardwise._optim.plain_data import Packer, Unpacker
from shardwise._torch.random_state import (
    States,
    random_fingerprints,
    random_states,
    set_random_states,
)
from shardwise._torch.tensors import leaves, map_only

RANKS, EXTRA = "ranks", "extra"


def _is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


class RankSave:
    """The first rank's buffers and `extra` stand for all. Others add theirs if they differ."""

    def __init__(
        self, group: Group, device: torch.device, model: ModelState, extra: object
    ) -> None:
        self._group, self._buffers = group, model.buffers
        states = map_only(_is_stateful, lambda each: each.state_dict(), extra)
        self._extra = encode(Packer().pack(states, EXTRA), EXTRA)
        # After `extra`, since a data loader may draw a seed when asked for its state.
        self._random = encode(random_states(device), "The random state")
        self._sums = {name: checksum(buffer) for name, buffer in model.buffers.items()}
        self._extra_sum = fingerprint(decode(io.BytesIO(self._extra)))

    def contents(self) -> tuple[list[Item], dict[Key, bytes]]:
        group, own = self._group, (RANKS, str(self._group.rank))
        first = None if group.rank else (self._sums, self._extra_sum)
        sums, extra_sum = group.all_gather_object("save: compare ranks", first)[0]
        items = [
            whole_item((*own, "buffers", name), buffer)
            for name, buffer in self._buffers.items()
            if self._sums[name] != sums[name]
        ]
        values: dict[Key, bytes] = {(*own, "random"): self._random}
        if group.rank == 0:
            values[(EXTRA,)] = self._extra
        elif self._extra_sum != extra_sum:
            values[*own, EXTRA] = self._extra
        return items, values


class RankLoad:
    """Reads and compares first, and changes things only in `restore_objects` and `apply`."""

    def __init__(
        self,
        reader: Reader,
        group: Group,
        world: World,
        model: ModelState,
        extra: object,
        leaders: dict[str, int],
    ) -> None:
        """`leaders` comes from `stream_leaders`."""
        self._world, self._model = world, model
        self.problems: list[str] = []
        self._random: States = {}
        self._buffers: dict[str, Tensor] = {}
        self._extra_differed = False
        self._differing_buffers: list[str] = []
        manifest, own = reader.manifest, (RANKS, str(group.rank))
        layout = group.size, world.size // world.data_size
        key: Key = (EXTRA,)
        if manifest and (manifest.ranks, manifest.tensor_parallel) == layout:
            self._random = reader.read((*own, "random"))
            self._buffers = reader.read((*own, "buffers"))
            if (*own, EXTRA) in reader.entries:
                key = (*own, EXTRA)
        elif manifest:
            self._random = states_for_new_layout(
                leaders, lambda data: reader.read((RANKS, str(manifest.first_rank(data)), "random"))
            )
            ranks = reader.children((RANKS,))
            self._extra_differed = any((RANKS, rank, EXTRA) in reader.entries for rank in ranks)
            others = (reader.children((RANKS, rank, "buffers")) for rank in ranks)
            self._differing_buffers = [name for names in others for name in names]
        self._restorations: list[tuple[Any, Any]] = []
        saved = reader.read(key) if key in reader.entries or reader.children(key) else None
        self.extra = self._match(extra, Unpacker().unpack(saved), EXTRA)

    def _match(self, given: Any, saved: Any, where: str) -> Any:
        """What was saved, with the given objects in the places of their states."""
        if _is_stateful(given):
            if saved is None:
                self.problems.append(f"it has no state for {where}")
            else:
                self._restorations.append((given, saved))
            return given
        if not any(map(_is_stateful, leaves(given))):
            is_default = isinstance(given, Mapping) and isinstance(saved, Mapping | None)
            return {**given, **(saved or {})} if is_default else saved
        if isinstance(given, Mapping):
            saved = saved if isinstance(saved, Mapping) else {}
            matched = {
                key: self._match(value, saved.get(key), f"{where}[{key!r}]")
                for key, value in given.items()
            }
            return {**given, **saved, **{key: matched[key] for key in matched if key in saved}}
        fits = isinstance(saved, list | tuple) and len(saved) == len(given)
        pairs = zip(given, saved if fits else [None] * len(given), strict=True)
        return [self._match(*pair, f"{where}[{index}]") for index, pair in enumerate(pairs)]

    def restore_objects(self) -> None:
        if self._extra_differed:
            warn(
                "The ranks saved different `extra`, and are now laid out differently. "
                "All get rank 0's."
            )
        for target, state in self._restorations:
            target.load_state_dict(state)

    @torch.no_grad()
    def apply(self, loaded: set[Tensor]) -> None:
        for name, value in self._buffers.items():
            if (buffer := self._model.buffers.get(name)) in loaded:
                buffer.copy_(value)
        if names := [n for n in self._differing_buffers if self._model.buffers.get(n) in loaded]:
            warn(
                f"The ranks saved different values of buffers such as {names[0]}, and are now laid "
                "out differently. All get rank 0's. To keep their mean, all-reduce them before "
                "saving."
            )
        set_random_states(self._random, self._world.device)


def stream_leaders(group: Group, world: World) -> dict[str, int]:
    """For each generator, the first data rank that draws the same numbers as this rank."""
    own = random_fingerprints(world.device)
    ranks = group.all_gather_object("load: compare generators", (world.data_rank, own))
    return {
        name: next(data_rank for data_rank, theirs in ranks if theirs.get(name) == own[name])
        for name in own
    }


def states_for_new_layout(leaders: dict[str, int], saved_by: Callable[[int], States]) -> States:
    """Ranks that share a stream go on sharing it, as those that share a batch must.

    `saved_by` gives a data rank's states, or none; a new rank then keeps its own.
    """
    saved = {rank: saved_by(rank) for rank in set(leaders.values())}
    return {name: saved[rank][name] for name, rank in leaders.items() if name in saved[rank]}
