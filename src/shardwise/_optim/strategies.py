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
from shardwise._memory.elements import master_dtype
from shardwise._optim.state_view import COUNTERS
from shardwise._optim.swap import gradients_hidden, swap_data
from shardwise._params.param import Bucket, ShardedParam, by_bucket
from shardwise._torch.tensors import copy_all, map_only

State = dict[str, Any]
Loans = dict[
    ShardedParam, Tensor
]  # what the optimizer sees in place of each parameter, with its `.grad`


class Window(NamedTuple):
    """Pieces, or stretches of them, that an element-wise rule updates in one go."""

    masters: Loans
    grads: Loans
    factor: Tensor | None  # has yet to multiply the gradients
    weights: Loans  # to be filled from the updated masters, where those are separate

    def round(self) -> None:
        copy_all(list(self.weights.values()), [self.masters[sparam] for sparam in self.weights])

    @contextlib.contextmanager
    def lend(self) -> Iterator[Loans]:
        for sparam, master in self.masters.items():
            master.grad = scaled(self.grads[sparam], self.factor).to(master.dtype)
        try:
            yield self.masters
        finally:
            for master in self.masters.values():
                master.grad = None
        self.round()


class UpdateStrategy(abc.ABC):
    @abc.abstractmethod
    def add(self, sparams: list[ShardedParam]) -> None: ...

    @abc.abstractmethod
    def share_of(self, sparam: ShardedParam) -> object:
        """Names the elements whose state this rank keeps."""

    @abc.abstractmethod
    def localise(self, sparam: ShardedParam, state: State) -> State | None:
        """This rank's part of the state that an optimizer holds for a whole parameter."""


class ElementwiseUpdate(UpdateStrategy):
    def __init__(self) -> None:
        self._pieces: Loans = {}  # kept, since a functional rule knows a tensor by its identity

    def add(self, sparams: list[ShardedParam]) -> None:
        """A slot's piece follows from its bucket."""

    def share_of(self, sparam: ShardedParam) -> object:
        return sparam.local.in_tensor, sparam.local.length

    def master_of(self, sparam: ShardedParam) -> Tensor:
        if sparam not in self._pieces:
            self._pieces[sparam] = sparam.in_shard(sparam.bucket.master)
        return self._pieces[sparam]

    def localise(self, sparam: ShardedParam, state: State) -> State | None:
        def cut(key: str, value: Any) -> object:
            if not has_elements(key, value):
                return value
            return _for_master(
                sparam, sparam.cut(sparam.split.take(value) if sparam.split else value)
            )

        return (
            {key: cut(key, value) for key, value in state.items()} if sparam.local.length else None
        )

    def join(self, sparam: ShardedParam, parts: list[State]) -> State:
        """The inverse of `localise`, from the parts of the ranks that have one, in rank order."""
        return {
            key: torch.cat([part[key] for part in parts]).as_strided(sparam.shape, sparam.strides)
            if has_elements(key, value)
            else value
            for key, value in parts[0].items()
        }

    def visit(self, grads: Loans, factor: Tensor | None, update: Callable[[Window], None]) -> None:
        """Call `update` on windows that together cover the pieces with these gradients."""
        masters = {sparam: self.master_of(sparam) for sparam in grads if sparam.local.length}
        weights = {s: s.in_shard(s.bucket.shard) for s in masters if s.bucket.has_master}
        update(Window(masters, grads, factor, weights))


class WholeTensorUpdate(UpdateStrategy):
    """Weights and gradients stay sliced; a step moves 1/N of them to each rank and back.

    The optimizer sees the user's own parameter objects, so whatever it has noted about them holds.
    """

    def __init__(self, group: Group, loads: list[int]) -> None:
        self._group, self._loads = group, loads
        self._owner: dict[ShardedParam, int] = {}

    def add(self, sparams: list[ShardedParam]) -> None:
        # Frozen parameters have no state, so they must not count towards the balance.
        for trainable, loads in (True, self._loads), (False, list(self._loads)):
            chosen = [sparam for sparam in sparams if sparam.param.requires_grad == trainable]
            owners = assign_owners([sparam.key.shape.numel() for sparam in chosen], loads)
            self._owner.update(zip(chosen, owners, strict=True))

    def share_of(self, sparam: ShardedParam) -> object:
        return self._owner[sparam]

    def localise(self, sparam: ShardedParam, state: State) -> State | None:
        def move(key: str, value: Tensor) -> Tensor:
            follows = value.dim() or (not sparam.shape and has_elements(key, value))
            return _for_master(sparam, value) if follows else value

        if self._owner[sparam] != self._group.rank:
            return None
        return {
            key: map_only(Tensor, functools.partial(move, key), value)
            for key, value in state.items()
        }

    def elsewhere(self) -> set[Tensor]:
        """The parameters that other ranks own."""
        return {sparam.key for sparam, owner in self._owner.items() if owner != self._group.rank}

    def batches(self, sparams: list[ShardedParam]) -> Iterator[list[ShardedParam]]:
        """Those to lend at a time; the same on every rank."""
        yield sparams

    @contextlib.contextmanager
    def lend(self, sparams: list[ShardedParam], grads: Loans) -> Iterator[Loans]:
        """Master weights for the optimizer to change. Every rank calls it with the same slots."""
        routes = [
            _Route(bucket, members, self._owner) for bucket, members in by_bucket(sparams).items()
        ]
        weights = [
            route.to_owners(lambda sparam: sparam.in_shard(sparam.bucket.master))
            for route in routes
        ]
        whole_grads: dict[ShardedParam, Tensor] = {}
        for bucket, members in by_bucket(list(grads)).items():
            route = _Route(bucket, members, self._owner)
            whole_grads |= route.split(route.to_owners(grads.__getitem__))
        with contextlib.ExitStack() as stack:
            wholes = {
                s: w
                for route, flat in zip(routes, weights, strict=True)
                for s, w in route.split(flat).items()
            }
            stack.enter_context(gradients_hidden([s.param for s in sparams if s not in wholes]))
            owned = [
                sparam for sparam in sparams if sparam in wholes
            ]  # one order on all tensor ranks
            for sparam in owned:
                weight, grad = wholes[sparam], whole_grads.pop(sparam, None)
                if split := sparam.split:  # each rank of its group then makes the same update
                    weight = split.join(weight, f"gather {sparam.name} for its update")
                    grad = None if grad is None else split.join(grad, "gather its gradient")
                stack.enter_context(swap_data(sparam.key, weight, grad))
            yield {sparam: sparam.key for sparam in owned}
            for sparam in owned:
                if sparam.split:
                    wholes[sparam].copy_(sparam.split.take(sparam.key))
                elif not sparam.key.is_set_to(wholes[sparam]):  # the optimizer assigned to `.data`
                    wholes[sparam].copy_(sparam.key)
        for route, flat in zip(routes, weights, strict=True):
            route.from_owners(flat)
        self._round_to_shards([sparam for sparam in sparams if sparam.bucket.has_master])

    def _round_to_shards(self, sparams: list[ShardedParam]) -> None:
        copy_all(
            [sparam.in_shard(sparam.bucket.shard) for sparam in sparams],
            [sparam.in_shard(sparam.bucket.master) for sparam in sparams],
        )


class _Route:
    """Between the slices of some of a bucket's tensors and their owners.

    Slices follow each other in the bucket, so what an owner receives in rank order is its
    tensors end to end.
    """

    def __init__(
        self, bucket: Bucket, sparams: list[ShardedParam], owner: dict[ShardedParam, int]
    ) -> None:
        self._bucket, ranks = bucket, range(bucket.group.size)
        self._registry = sorted(sparams, key=lambda sparam: (owner[sparam], sparam.index))
        self._owned = [sparam for sparam in self._registry if owner[sparam] == bucket.group.rank]
        self._for_owners = [0 for _ in ranks]
        for sparam in sparams:
            self._for_owners[owner[sparam]] += sparam.local.length
        self._from_ranks = [
            sum(bucket.layout.shard_range(s.index, r).length for s in self._owned) for r in ranks
        ]

    def to_owners(self, piece_of: Callable[[ShardedParam], Tensor]) -> Tensor:
        bucket = self._bucket
        sent = torch.cat([piece_of(sparam) for sparam in self._registry]).to(bucket.master.dtype)
        received = sent.new_empty(sum(self._from_ranks))
        label = f"send {bucket.label} to owners"
        bucket.group.all_to_all(label, received, sent, self._from_ranks, self._for_owners).wait()
        return received

    def split(self, flat: Tensor) -> dict[ShardedParam, Tensor]:
        parts = flat.split([sparam.shape.numel() for sparam in self._owned]) if self._owned else ()
        return {
            s: part.as_strided(s.shape, s.strides)
            for s, part in zip(self._owned, parts, strict=True)
        }

    def from_owners(self, flat: Tensor) -> None:
        bucket = self._bucket
        received = flat.new_empty(sum(self._for_owners))
        label = f"return {bucket.label} from owners"
        bucket.group.all_to_all(label, received, flat, self._for_owners, self._from_ranks).wait()
        pieces = received.split([sparam.local.length for sparam in self._registry])
        copy_all([sparam.in_shard(bucket.master) for sparam in self._registry], list(pieces))


def has_elements(key: str, value: object) -> bool:
    """Whether this state of an element-wise optimizer has a number for each weight."""
    return isinstance(value, Tensor) and key not in COUNTERS


def _for_master(sparam: ShardedParam, value: Tensor) -> Tensor:
    dtype = master_dtype(sparam.bucket.dtype) if value.is_floating_point() else value.dtype
    return value.to(sparam.bucket.update_device, dtype, copy=True)


def scaled(grad: Tensor, factor: Tensor | None) -> Tensor:
    """16-bit gradients are widened before they are unscaled, or small ones would vanish."""
    return grad if factor is None else grad.to(master_dtype(grad.dtype)) * factor
