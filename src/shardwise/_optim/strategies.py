"""Where an update happens: on each rank's slices, or on whole tensors at one owner each."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._layout.owners import assign_owners
from shardwise._optim.state_view import COUNTERS
from shardwise._optim.swap import gradients_hidden, standing_in
from shardwise._params.bucket import Bucket, master_dtype
from shardwise._params.param import Slot, by_bucket
from shardwise._torch.tensors import copy_all, map_only

State = dict[str, Any]
Loans = dict[Slot, Tensor]  # what the optimizer sees in place of each parameter, with its `.grad`


class Window(NamedTuple):
    """Pieces, or stretches of them, that an element-wise rule updates in one go."""

    masters: Loans
    grads: Loans
    factor: Tensor | None  # has yet to multiply the gradients
    weights: Loans  # to be filled from the updated masters, where those are separate

    def round(self) -> None:
        copy_all(list(self.weights.values()), [self.masters[slot] for slot in self.weights])

    @contextlib.contextmanager
    def lend(self) -> Iterator[Loans]:
        for slot, master in self.masters.items():
            master.grad = scaled(self.grads[slot], self.factor).to(master.dtype)
        try:
            yield self.masters
        finally:
            for master in self.masters.values():
                master.grad = None
        self.round()


class Site(abc.ABC):
    @abc.abstractmethod
    def add(self, slots: list[Slot]) -> None: ...

    @abc.abstractmethod
    def share_of(self, slot: Slot) -> object:
        """Names the elements whose state this rank keeps."""

    @abc.abstractmethod
    def localise(self, slot: Slot, state: State) -> State | None:
        """This rank's part of the state that an optimizer holds for a whole parameter."""


class Slices(Site):
    def __init__(self) -> None:
        self._pieces: Loans = {}  # kept, since a functional rule knows a tensor by its identity

    def add(self, slots: list[Slot]) -> None:
        """A slot's piece follows from its bucket."""

    def share_of(self, slot: Slot) -> object:
        return slot.piece.in_tensor, slot.piece.length

    def piece(self, slot: Slot) -> Tensor:
        if slot not in self._pieces:
            self._pieces[slot] = slot.in_slice(slot.bucket.master)
        return self._pieces[slot]

    def localise(self, slot: Slot, state: State) -> State | None:
        def cut(key: str, value: Any) -> object:
            if not has_elements(key, value):
                return value
            return _for_master(slot, slot.cut(slot.split.take(value) if slot.split else value))

        return {key: cut(key, value) for key, value in state.items()} if slot.piece.length else None

    def join(self, slot: Slot, parts: list[State]) -> State:
        """The inverse of `localise`, from the parts of the ranks that have one, in rank order."""
        return {
            key: torch.cat([part[key] for part in parts]).as_strided(slot.shape, slot.strides)
            if has_elements(key, value)
            else value
            for key, value in parts[0].items()
        }

    def visit(self, grads: Loans, factor: Tensor | None, update: Callable[[Window], None]) -> None:
        """Call `update` on windows that together cover the pieces with these gradients."""
        masters = {slot: self.piece(slot) for slot in grads if slot.piece.length}
        weights = {s: s.in_slice(s.bucket.shard) for s in masters if s.bucket.has_master}
        update(Window(masters, grads, factor, weights))


class Owners(Site):
    """Weights and gradients stay sliced; a step moves 1/N of them to each rank and back.

    The optimizer sees the user's own parameter objects, so whatever it has noted about them holds.
    """

    def __init__(self, group: Group, loads: list[int]) -> None:
        self._group, self._loads = group, loads
        self._owner: dict[Slot, int] = {}

    def add(self, slots: list[Slot]) -> None:
        # Frozen parameters have no state, so they must not count towards the balance.
        for trainable, loads in (True, self._loads), (False, list(self._loads)):
            chosen = [slot for slot in slots if slot.param.requires_grad == trainable]
            owners = assign_owners([slot.key.shape.numel() for slot in chosen], loads)
            self._owner.update(zip(chosen, owners, strict=True))

    def share_of(self, slot: Slot) -> object:
        return self._owner[slot]

    def localise(self, slot: Slot, state: State) -> State | None:
        def move(key: str, value: Tensor) -> Tensor:
            follows = value.dim() or (not slot.shape and has_elements(key, value))
            return _for_master(slot, value) if follows else value

        if self._owner[slot] != self._group.rank:
            return None
        return {
            key: map_only(Tensor, functools.partial(move, key), value)
            for key, value in state.items()
        }

    def elsewhere(self) -> set[Tensor]:
        """The parameters that other ranks own."""
        return {slot.key for slot, owner in self._owner.items() if owner != self._group.rank}

    def batches(self, slots: list[Slot]) -> Iterator[list[Slot]]:
        """Those to lend at a time; the same on every rank."""
        yield slots

    @contextlib.contextmanager
    def lend(self, slots: list[Slot], grads: Loans) -> Iterator[Loans]:
        """Master weights for the optimizer to change. Every rank calls it with the same slots."""
        routes = [
            _Route(bucket, members, self._owner) for bucket, members in by_bucket(slots).items()
        ]
        weights = [
            route.to_owners(lambda slot: slot.in_slice(slot.bucket.master)) for route in routes
        ]
        whole_grads: dict[Slot, Tensor] = {}
        for bucket, members in by_bucket(list(grads)).items():
            route = _Route(bucket, members, self._owner)
            whole_grads |= route.split(route.to_owners(grads.__getitem__))
        with contextlib.ExitStack() as stack:
            wholes = {
                s: w
                for route, flat in zip(routes, weights, strict=True)
                for s, w in route.split(flat).items()
            }
            stack.enter_context(gradients_hidden([s.param for s in slots if s not in wholes]))
            owned = [slot for slot in slots if slot in wholes]  # one order on all tensor ranks
            for slot in owned:
                weight, grad = wholes[slot], whole_grads.pop(slot, None)
                if split := slot.split:  # each rank of its group then makes the same update
                    weight = split.join(weight, f"gather {slot.name} for its update")
                    grad = None if grad is None else split.join(grad, "gather its gradient")
                stack.enter_context(standing_in(slot.key, weight, grad))
            yield {slot: slot.key for slot in owned}
            for slot in owned:
                if slot.split:
                    wholes[slot].copy_(slot.split.take(slot.key))
                elif not slot.key.is_set_to(wholes[slot]):  # the optimizer assigned to `.data`
                    wholes[slot].copy_(slot.key)
        for route, flat in zip(routes, weights, strict=True):
            route.from_owners(flat)
        self._round_to_shards([slot for slot in slots if slot.bucket.has_master])

    def _round_to_shards(self, slots: list[Slot]) -> None:
        copy_all(
            [slot.in_slice(slot.bucket.shard) for slot in slots],
            [slot.in_slice(slot.bucket.master) for slot in slots],
        )


class _Route:
    """Between the slices of some of a bucket's tensors and their owners.

    Slices follow each other in the bucket, so what an owner receives in rank order is its
    tensors end to end.
    """

    def __init__(self, bucket: Bucket, slots: list[Slot], owner: dict[Slot, int]) -> None:
        self._bucket, ranks = bucket, range(bucket.group.size)
        self._slots = sorted(slots, key=lambda slot: (owner[slot], slot.index))
        self._owned = [slot for slot in self._slots if owner[slot] == bucket.group.rank]
        self._for_owners = [0 for _ in ranks]
        for slot in slots:
            self._for_owners[owner[slot]] += slot.piece.length
        self._from_ranks = [
            sum(bucket.layout.piece(s.index, r).length for s in self._owned) for r in ranks
        ]

    def to_owners(self, piece_of: Callable[[Slot], Tensor]) -> Tensor:
        bucket = self._bucket
        sent = torch.cat([piece_of(slot) for slot in self._slots]).to(bucket.master.dtype)
        received = sent.new_empty(sum(self._from_ranks))
        label = f"send {bucket.label} to owners"
        bucket.group.all_to_all(label, received, sent, self._from_ranks, self._for_owners).wait()
        return received

    def split(self, flat: Tensor) -> dict[Slot, Tensor]:
        parts = flat.split([slot.shape.numel() for slot in self._owned]) if self._owned else ()
        return {
            s: part.as_strided(s.shape, s.strides)
            for s, part in zip(self._owned, parts, strict=True)
        }

    def from_owners(self, flat: Tensor) -> None:
        bucket = self._bucket
        received = flat.new_empty(sum(self._for_owners))
        label = f"return {bucket.label} from owners"
        bucket.group.all_to_all(label, received, flat, self._for_owners, self._from_ranks).wait()
        pieces = received.split([slot.piece.length for slot in self._slots])
        copy_all([slot.in_slice(bucket.master) for slot in self._slots], list(pieces))


def has_elements(key: str, value: object) -> bool:
    """Whether this state of an element-wise optimizer has a number for each weight."""
    return isinstance(value, Tensor) and key not in COUNTERS


def _for_master(slot: Slot, value: Tensor) -> Tensor:
    dtype = master_dtype(slot.bucket.dtype) if value.is_floating_point() else value.dtype
    return value.to(slot.bucket.update_device, dtype, copy=True)


def scaled(grad: Tensor, factor: Tensor | None) -> Tensor:
    """16-bit gradients are widened before they are unscaled, or small ones would vanish."""
    return grad if factor is None else grad.to(master_dtype(grad.dtype)) * factor
