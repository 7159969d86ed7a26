"""What a rank holds of a tensor, as chunks of the whole: saving reads them, loading fills them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._layout.boxes import Box, boxes_of_run
from shardwise._params.param import ParamState, ShardedParam, stored_param
from shardwise._tensor.split import Split

Key = tuple[str | int, ...]  # a place in the nested state dict


class Chunk(NamedTuple):
    """A rectangular block of a whole tensor, as in `torch.distributed.checkpoint`."""

    offsets: tuple[int, ...]
    values: Tensor

    @property
    def box(self) -> Box:
        return Box(self.offsets, tuple(self.values.shape))

    def narrow(self, dim: int, start: int, length: int, offset: int) -> "Chunk":
        """`offset` is where the result begins along `dim` of the whole tensor."""
        offsets = (*self.offsets[:dim], offset, *self.offsets[dim + 1 :])
        return Chunk(offsets, self.values.narrow(dim, start, length))

    def at_most(self, nbytes: int) -> Iterator["Chunk"]:
        """Smaller chunks, cut along the first dimension that can be cut."""
        shape, total = self.values.shape, self.values.nbytes
        if total <= nbytes or shape.numel() == 1:
            yield self
            return
        dim = next(dim for dim, size in enumerate(shape) if size > 1)
        step = max(1, nbytes * shape[dim] // total)
        for start in range(0, shape[dim], step):
            length = min(step, shape[dim] - start)
            yield from self.narrow(dim, start, length, self.offsets[dim] + start).at_most(nbytes)


class Item(NamedTuple):
    """A tensor to save."""

    keys: list[Key]  # several if it is tied
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[Chunk]  # those that this rank writes


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Asking a stage-3 parameter itself would run Python."""
    sparam = stored_param(tensor)
    return tuple(sparam.shape if sparam and sparam.state is ParamState.SHARDED else tensor.shape)


def whole_item(key: Key, tensor: Tensor) -> Item:
    return Item([key], tuple(tensor.shape), tensor.dtype, chunks_of(tensor.detach()))


def chunks_of(
    local: Tensor, sparam: ShardedParam | None = None, split: Split | None = None
) -> list[Chunk]:
    """Views of `local`: the flat local shard of `sparam`, or without one the local tensor."""
    if not local.numel():
        return []
    chunks = list(_of_shard(local, sparam)) if sparam else [Chunk((0,) * local.dim(), local)]
    return [each for chunk in chunks for each in _in_whole(chunk, split)] if split else chunks


def _of_shard(shard: Tensor, sparam: ShardedParam) -> Iterator[Chunk]:
    if shard.numel() == sparam.numel and shard.is_contiguous():
        yield Chunk((0,) * len(sparam.shape), shard.as_strided(sparam.shape, sparam.strides))
        return
    order = sorted(range(len(sparam.shape)), key=lambda dim: -sparam.strides[dim])
    back = [order.index(dim) for dim in range(len(order))]
    shape, first, used = [sparam.shape[dim] for dim in order], sparam.local.in_tensor, 0
    for offsets, sizes in boxes_of_run(shape, first, first + len(shard)):
        values = shard[used : used + math.prod(sizes)].view(sizes)
        yield Chunk(tuple(offsets[dim] for dim in back), values.permute(back))
        used += values.numel()


def _in_whole(chunk: Chunk, split: Split) -> Iterator[Chunk]:
    """From a chunk of the local tensor to chunks of the whole one."""
    dim = split.dim
    first, stop = chunk.offsets[dim], chunk.offsets[dim] + chunk.values.shape[dim]
    for rank, in_whole, in_local, length in split.ownership.placed():
        begin, end = max(first, in_local), min(stop, in_local + length)
        if rank == split.group.rank and begin < end:
            yield chunk.narrow(dim, begin - first, end - begin, in_whole + begin - in_local)


def is_first_holder(sparam: ShardedParam | None, split: Split | None, group: Group) -> bool:
    """Whether this rank writes its elements, of which other ranks of `group` may hold copies.

    The copy that is written is the one in which the first rank of `group` has a share. That also
    holds where a user's process groups each shard a copy.
    """
    if sparam and split:  # each local tensor has its own bucket, which only replicas repeat
        return sparam.bucket.group.replica == 0
    holders = sparam.bucket.group if sparam else split.group if split else None
    if holders is None:
        return group.rank == 0
    first = dist.get_global_rank(group.process_group, 0)
    return first in dist.get_process_group_ranks(holders.process_group)
