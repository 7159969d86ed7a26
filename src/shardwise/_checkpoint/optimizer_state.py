"""Optimizer state in a checkpoint: under each parameter's name, in its whole shape.

That is how torch's `get_state_dict` lays it out for FSDP2.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.parts import Item, Key, is_first_holder, parts_of, whole_item
from shardwise._checkpoint.values import encode
from shardwise._engine.lending import parameters
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.sites import Owners, Site, Slices, has_elements
from shardwise._engine.whole_state import require_one_state
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._params.slot import Slot, slot_of
from shardwise._params.store import Store
from shardwise._tensor.parameter import inner, split_of
from shardwise._tensor.tensor import SplitTensor

OPTIMIZER, EXTRAS = "optimizer", "optimizer_extras"


@dataclass
class Member:
    """One of the user's optimizers, and where its state lies."""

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


class OptimizerState:
    def __init__(self, given: object, model: ModelState) -> None:
        self.members: list[Member] = []
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        for optimizer in listed:
            if not isinstance(optimizer, Optimizer):
                raise ArgumentError(
                    f"Expected an optimizer, not {type(optimizer).__name__}. "
                    "Pass other state as extra=."
                )
            if (sharded := sharded_form(optimizer)) is None:
                self.members.append(Member(optimizer, None))
                continue
            sharded._engine.require_current()
            for rule in sharded._engine.rules:
                if optimizer in (sharded, rule.optimizer):
                    require_one_state(rule)
                    self.members.append(Member(rule.optimizer, rule.site, rule.store))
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
            positions = (position for group in groups for position in group["params"])
            params = dict(zip(positions, parameters(member.optimizer), strict=True))
            for position, param in params.items():
                yield from self._state_entries(member, param, states.get(position) or {})
            if rank == 0:
                for group in groups:
                    names = [self.names[params[position]] for position in group["params"]]
                    for name, value in (group | {"params": names}).items():
                        yield (OPTIMIZER, "param_groups", number, name), value
                    number += 1
                if unnamed := {key: value for key, value in states.items() if key not in params}:
                    saved["state"] = unnamed
                if saved:
                    yield (EXTRAS, index), saved

    def _state_entries(
        self, member: Member, param: Tensor, state: dict[str, Any]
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
            if sliced and slot and has_elements(name, value):
                if value.shape != (slot.piece.length,):
                    raise CheckpointError(
                        f"The optimizer's state {name!r} of {self.names[param]} has the shape "
                        f"{tuple(value.shape)}, and is not this rank's piece of "
                        f"{slot.piece.length} elements. Save your own tensors in `extra`."
                    )
                parts = parts_of(value, slot, split) if is_first_holder(slot, split) else []
            elif isinstance(value, SplitTensor):
                is_first = is_first_holder(None, value.sharding)
                parts = parts_of(value.part, None, value.sharding) if is_first else []
            else:
                if writes_the_rest:
                    yield key, value
                continue
            yield key, Item([key], tuple((param if sliced else value).shape), value.dtype, parts)
