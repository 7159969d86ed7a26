"""What may differ from rank to rank: random state, buffers and the user's `extra`."""

import io
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.parts import Item, Key, whole_item
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.values import decode, encode
from shardwise._comm.agreement import digest
from shardwise._comm.group import Group
from shardwise._comm.world import World
from shardwise._log import warn
from shardwise._memory import checksum
from shardwise._torch.tensors import map_only

RANKS, EXTRA = "ranks", "extra"


def _is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def encode_extra(extra: object) -> bytes:
    return encode(map_only(_is_stateful, lambda each: each.state_dict(), extra), "extra")


def rank_contents(
    group: Group, world: World, model: ModelState, extra: bytes
) -> tuple[list[Item], dict[Key, bytes]]:
    """Rank 0's buffers and `extra` have the plain names. Other ranks add theirs if they differ."""
    own = (RANKS, str(world.rank))
    buffers = {name: checksum(buffer) for name, buffer in model.buffers.items()}
    own_extra = digest(_comparable(extra))
    first_buffers, first_extra = group.meet("save: compare ranks", (buffers, own_extra))[0]
    items = [
        whole_item((*own, "buffers", name), model.buffers[name])
        for name in buffers
        if buffers[name] != first_buffers[name]
    ]
    values: dict[Key, bytes] = {
        (*own, "random"): encode(_random_state(world.device), "The random state")
    }
    if world.rank == 0:
        values[(EXTRA,)] = extra
    elif own_extra != first_extra:
        values[*own, EXTRA] = extra
    return items, values


def _comparable(encoded: bytes) -> object:
    """Equal values can be encoded differently."""
    return map_only(Tensor, checksum, decode(io.BytesIO(encoded)))


def _random_state(device: torch.device) -> dict[str, Any]:
    state: dict[str, Any] = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    return state


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


class RankLoad:
    """Reads and compares first, and restores only in `apply`."""

    def __init__(self, reader: Reader, world: World, model: ModelState, extra: object) -> None:
        self._reader, self._world, self._model = reader, world, model
        self.problems: list[str] = []
        manifest, own = reader.manifest, (RANKS, str(world.rank))
        same_ranks = manifest is not None and (manifest.ranks, manifest.tensor_parallel) == (
            world.size,
            world.tensor_size,
        )
        self._random = reader.read((*own, "random")) if manifest else None
        self._buffers: dict[str, Tensor] = reader.read((*own, "buffers")) if same_ranks else {}
        key: Key = (*own, EXTRA) if same_ranks and (*own, EXTRA) in reader.entries else (EXTRA,)
        self._extra_differed = not same_ranks and any(
            EXTRA in reader.children((RANKS, r)) for r in reader.children((RANKS,))
        )
        self._restorations: list[tuple[Callable[[Any], object], Any]] = []
        saved = reader.read(key) if key in reader.entries or reader.children(key) else None
        self.extra = self._match(extra, saved, EXTRA)

    def _match(self, given: Any, saved: Any, where: str) -> Any:
        """What was saved, with the given objects in the places of their states."""
        if _is_stateful(given):
            if isinstance(saved, Mapping):
                self._restorations.append((given.load_state_dict, saved))
            else:
                self.problems.append(f"it has no state for {where}")
            return given
        if isinstance(given, Mapping) and (saved is None or isinstance(saved, Mapping)):
            saved = saved or {}
            matched = {
                key: self._match(value, saved.get(key), f"{where}[{key!r}]")
                for key, value in given.items()
            }
            return (
                dict(given)
                | dict(saved)
                | {key: value for key, value in matched.items() if key in saved}
            )
        if isinstance(given, list | tuple) and any(map(_is_stateful, given)):
            fits = isinstance(saved, list | tuple) and len(saved) == len(given)
            states = saved if fits else [None] * len(given)
            return [
                self._match(*pair, f"{where}[{i}]")
                for i, pair in enumerate(zip(given, states, strict=True))
            ]
        return saved

    @torch.no_grad()
    def apply(self, loaded: set[Tensor]) -> None:
        for name, value in self._buffers.items():
            if (buffer := self._model.buffers.get(name)) in loaded:
                buffer.copy_(value)
        for restore, state in self._restorations:
            restore(state)
        if self._extra_differed:
            warn(
                "The ranks saved different `extra`, and are now laid out differently. All get rank 0's."
            )
        if self._random:
            _set_random_state(self._random, self._world.device)
