"""How one tensor is split, and how to scatter it into local tensors and gather it again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.mesh import ContextGroup, ExpertGroup
from shardwise._layout.ownership import Ownership
from shardwise._torch.fake import is_fake

_LARGE_BYTES, _ROUNDS = 16 << 20, 8


class Split(NamedTuple):
    group: Group
    dim: int  # never negative
    ownership: Ownership

    @property
    def in_context(self) -> bool:
        """Whether the group is a context-parallel one, whichever dimension is split just now."""
        return isinstance(self.group, ContextGroup)

    @property
    def of_experts(self) -> bool:
        return isinstance(self.group, ExpertGroup)

    def at(self, dim: int) -> "Split":
        return Split(self.group, dim, self.ownership)

    def whole_shape(self, local_shape: Sequence[int]) -> tuple[int, ...]:
        return self._with_length(local_shape, self.ownership.size)

    def local_shape(self, shape: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        rank = self.group.rank if rank is None else rank
        return self._with_length(shape, self.ownership.count(rank))

    def _with_length(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        return (*shape[: self.dim], length, *shape[self.dim + 1 :])

    def scatter(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """A rank's local tensor, without communication; a view if its indices are adjacent."""
        rank = self.group.rank if rank is None else rank
        runs = [
            whole.narrow(self.dim, start, length)
            for owner, start, _, length in self.ownership.placed()
            if owner == rank
        ] or [whole.narrow(self.dim, 0, 0)]
        return runs[0] if len(runs) == 1 else torch.cat(runs, self.dim)

    def interleave(self, tensors: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        """The whole tensor, in new memory, from every rank's local tensor."""
        placed = self.ownership.placed()
        runs = [tensors[rank].narrow(self.dim, at, length) for rank, _, at, length in placed]
        return torch.cat(runs or [tensors[0]], self.dim, out=out)

    def pad(self, local: Tensor) -> Tensor:
        """The whole tensor with zeros for the other ranks' indices: the adjoint of `scatter`."""
        whole = local.new_zeros(self.whole_shape(local.shape))
        for rank, start, at, length in self.ownership.placed():
            if rank == self.group.rank:
                whole.narrow(self.dim, start, length).copy_(local.narrow(self.dim, at, length))
        return whole

    def reduce_scatter(self, term: Tensor, label: str) -> Tensor:
        """This rank's indices of the sum of all ranks' whole tensors: the adjoint of `gather`."""
        ranks, shape = range(self.group.size), self.local_shape(term.shape)
        parts = [self.scatter(term.detach(), rank) for rank in ranks]
        received = self._exchange(f"{label} {tuple(term.shape)}", parts, [shape] * len(ranks))
        return received.view(len(ranks), *shape).sum(0, dtype=term.dtype)

    def reshard(self, local: Tensor, target: "Split", label: str) -> Tensor:
        """The local tensor under another split of the same group, by one all-to-all."""
        whole, local, ranks = self.whole_shape(local.shape), local.detach(), range(self.group.size)
        label, own = f"{label} {whole}", self.group.rank
        if target.dim == self.dim:
            moves = list(self.ownership.handed_to(target.ownership))
            leaving = Ownership.of((to, length) for at, to, length in moves if at == own)
            arriving = Ownership.of((at, length) for at, to, length in moves if to == own)
        else:
            leaving, arriving = target.ownership, self.ownership
        sent, kept = Split(self.group, target.dim, leaving), Split(self.group, self.dim, arriving)
        shapes = [kept.local_shape(target.local_shape(whole), rank) for rank in ranks]
        received = self._exchange(label, [sent.scatter(local, rank) for rank in ranks], shapes)
        return kept.interleave(_views(received, shapes))

    def _exchange(
        self, label: str, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]
    ) -> Tensor:
        """Sends each rank its part, and returns theirs, which have these shapes, end to end."""
        sizes = [math.prod(shape) for shape in shapes], [part.numel() for part in parts]
        received, sent = (parts[0].new_empty(sum(each)) for each in sizes)
        for place, part in zip(_views(sent, [part.shape for part in parts]), parts, strict=True):
            place.copy_(part)
        self.group.all_to_all(label, received, sent, *sizes).wait()
        return received

    def gather(self, local: Tensor, label: str) -> Tensor:
        """All-gather the whole tensor into new memory. Every rank of the group calls it."""
        shape, local = self.whole_shape(local.shape), local.detach()
        if type(local) is not Tensor and not is_fake(local):  # it is itself sharded
            local = torch.empty(local.shape, dtype=local.dtype, device=local.device).copy_(local)
        rows = math.prod(shape[: self.dim])
        if rows < _ROUNDS or math.prod(shape) * local.itemsize < _LARGE_BYTES:
            return self._gather_at_once(local, label)
        # Local tensors arrive end to end. Interleaving them all at once would hold the whole twice.
        whole = torch.empty(shape, dtype=local.dtype, device=local.device)
        sources = local.reshape(rows, *local.shape[self.dim :]).chunk(_ROUNDS)
        targets = whole.view(rows, *shape[self.dim :]).chunk(_ROUNDS)
        for source, target in zip(sources, targets, strict=True):
            self.at(1)._gather_at_once(source, label, out=target)
        return whole

    def _gather_at_once(self, local: Tensor, label: str, out: Tensor | None = None) -> Tensor:
        shapes = [self.local_shape(local.shape, rank) for rank in range(self.group.size)]
        longest = max(1, *map(math.prod, shapes))
        if local.numel() == longest:
            padded = local.reshape(-1)
        else:
            padded = torch.empty(longest, dtype=local.dtype, device=local.device)
            padded[: local.numel()].view(local.shape).copy_(local)
        stacked = self.group.stack(f"{label} {self.whole_shape(local.shape)}", padded)
        tensors = [stacked[at][: math.prod(shape)].view(shape) for at, shape in enumerate(shapes)]
        return self.interleave(tensors, out)

    def local_indices(self, indices: Tensor) -> Tensor:
        """For each of these indices of the whole, its place in the local tensor, or -1."""
        places = torch.full((self.ownership.size,), -1, device=indices.device)
        for rank, start, at, length in self.ownership.placed():
            if rank == self.group.rank:
                torch.arange(at, at + length, out=places[start : start + length])
        return places.index_select(0, indices.reshape(-1)).view(indices.shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Split":
        return self


def _views(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]
