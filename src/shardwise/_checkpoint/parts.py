"""What a rank holds of a tensor, as boxes of the whole: saving reads them, loading fills them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._layout.boxes import Box, boxes_of_run
from shardwise._params.param import ShardedParam
from shardwise._tensor.split import Split

Key = tuple[str | int, ...]  # a place in the nested state dict


class Part(NamedTuple):
    offsets: tuple[int, ...]
    values: Tensor

    @property
    def box(self) -> Box:
        return Box(self.offsets, tuple(self.values.shape))


class Item(NamedTuple):
    """A tensor to save, with the parts that this rank writes."""

    keys: list[Key]  # several if it is tied
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[Part]


def whole_item(key: Key, tensor: Tensor) -> Item:
    return Item([key], tuple(tensor.shape), tensor.dtype, parts_of(tensor.detach()))


def parts_of(
    local: Tensor, sparam: ShardedParam | None = None, split: Split | None = None
) -> list[Part]:
    """`local` is this rank's flat piece if there is a slot, and else all of its tensor."""
    parts = list(_of_piece(local, sparam)) if sparam else [Part((0,) * local.dim(), local)]
    if split:
        parts = [run for part in parts for run in _in_whole(part, split)]
    return [part for part in parts if part.values.numel()]


def _of_piece(piece: Tensor, sparam: ShardedParam) -> Iterator[Part]:
    order = sorted(range(len(sparam.shape)), key=lambda dim: -sparam.strides[dim])
    back = [order.index(dim) for dim in range(len(order))]
    first, used = sparam.local.in_tensor, 0
    for offsets, sizes in boxes_of_run(
        [sparam.shape[dim] for dim in order], first, first + len(piece)
    ):
        values = piece[used : used + math.prod(sizes)].view(sizes)
        yield Part(tuple(offsets[dim] for dim in back), values.permute(back))
        used += values.numel()


def _in_whole(part: Part, split: Split) -> Iterator[Part]:
    dim = split.dim
    first, stop = part.offsets[dim], part.offsets[dim] + part.values.shape[dim]
    for rank, in_whole, in_part, length in split.ownership.placed():
        begin, end = max(first, in_part), min(stop, in_part + length)
        if rank == split.group.rank and begin < end:
            offsets = (*part.offsets[:dim], in_whole + begin - in_part, *part.offsets[dim + 1 :])
            yield Part(offsets, part.values.narrow(dim, begin - first, end - begin))


def is_first_holder(sparam: ShardedParam | None, split: Split | None) -> bool:
    """Of the ranks that hold the same elements, only the first writes them."""
    if split:
        return sparam.bucket.group.replica == 0 if sparam else dist.get_rank() < split.group.size
    if sparam:
        return 0 in dist.get_process_group_ranks(sparam.bucket.group.process_group)
    return dist.get_rank() == 0


def in_chunks(part: Part, most_bytes: int) -> Iterator[Part]:
    """Cut along the first dimension that can be cut."""
    values = part.values
    dim = next((dim for dim, size in enumerate(values.shape) if size > 1), None)
    if dim is None or values.nbytes <= most_bytes:
        yield part
        return
    step = max(1, most_bytes * values.shape[dim] // values.nbytes)
    for number, chunk in enumerate(values.split(step, dim)):
        offsets = (*part.offsets[:dim], part.offsets[dim] + number * step, *part.offsets[dim + 1 :])
        yield from in_chunks(Part(offsets, chunk), most_bytes)
