"""How one tensor is split, and how to scatter it into local tensors and gather it again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._layout.ownership import Ownership
from shardwise._torch.fake import is_fake

_LARGE_BYTES, _ROUNDS = 16 << 20, 8


class Split(NamedTuple):
    group: Group
    dim: int  # never negative
    ownership: Ownership

    def at(self, dim: int) -> "Split":
        return Split(self.group, dim, self.ownership)

    def whole_shape(self, local_shape: Sequence[int]) -> tuple[int, ...]:
        return self._with_length(local_shape, self.ownership.size)

    def local_shape(self, shape: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        rank = self.group.rank if rank is None else rank
        return self._with_length(shape, self.ownership.count(rank))

    def _with_length(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        return (*shape[: self.dim], length, *shape[self.dim + 1 :])

    def scatter(self, whole: Tensor) -> Tensor:
        """This rank's local tensor, without communication; a view if its indices are adjacent."""
        runs = [
            whole.narrow(self.dim, start, length)
            for rank, start, _, length in self.ownership.placed()
            if rank == self.group.rank
        ] or [whole.narrow(self.dim, 0, 0)]
        return runs[0] if len(runs) == 1 else torch.cat(runs, self.dim)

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
        placed = self.ownership.placed()
        runs = [tensors[rank].narrow(self.dim, at, length) for rank, _, at, length in placed]
        return torch.cat(runs or tensors[:1], self.dim, out=out)

    def local_indices(self, indices: Tensor) -> Tensor:
        """For each of these indices of the whole, its place in the local tensor, or -1."""
        places = torch.full((self.ownership.size,), -1, device=indices.device)
        for rank, start, at, length in self.ownership.placed():
            if rank == self.group.rank:
                torch.arange(at, at + length, out=places[start : start + length])
        return places.index_select(0, indices.reshape(-1)).view(indices.shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Split":
        return self
