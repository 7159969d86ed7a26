"""Tensors in flat buckets, and each rank's shard of a bucket."""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

# Vectorised kernels round the tail of a run differently. With every start and cut on a multiple
# of this, stepping on shards gives the bits of stepping on whole tensors.
ALIGNMENT = 64
_GROWN_BUCKETS = 32  # about as many as a model has blocks


class BucketSize(NamedTuple):
    """An accelerator reaches its bandwidth only with large collectives, so there it `grows`."""

    nbytes: int
    grows: bool

    def limit(self, total_bytes: int, one_unit: bool) -> int:
        """The most bytes in a bucket. `total_bytes` is that of a stage-3 unit, or of the model."""
        if not self.grows:
            return self.nbytes
        return sys.maxsize if one_unit else max(self.nbytes, total_bytes // _GROWN_BUCKETS)


class ShardRange(NamedTuple):
    """The elements of one tensor that lie in one rank's shard."""

    in_tensor: int
    in_shard: int
    length: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(sizes: Sequence[int], capacity: int) -> list[range]:
    """Cut a sequence of tensors into buckets. A tensor above the capacity gets its own."""
    buckets = []
    first = filled = 0
    for index, size in enumerate(sizes):
        if index > first and filled + aligned(size) > capacity:
            buckets.append(range(first, index))
            first, filled = index, 0
        filled += aligned(size)
    if sizes:
        buckets.append(range(first, len(sizes)))
    return buckets


class BucketLayout:
    """Tensors end to end, cut into equal shards with no regard for where a tensor ends."""

    def __init__(self, sizes: Sequence[int], ranks: int) -> None:
        self.sizes = tuple(sizes)
        *self.starts, used = accumulate(map(aligned, sizes), initial=0)
        self.shard_size = aligned(max(1, -(-used // ranks)))
        self.size = self.shard_size * ranks

    def padding(self) -> list[range]:
        """The elements that belong to no tensor."""
        ends = [start + size for start, size in zip(self.starts, self.sizes, strict=True)]
        return list(filter(None, map(range, ends, [*self.starts[1:], self.size])))

    def shard_range(self, index: int, rank: int) -> ShardRange:
        start, cut = self.starts[index], rank * self.shard_size
        first = max(start, cut)
        last = min(start + self.sizes[index], cut + self.shard_size)
        if first >= last:
            return ShardRange(0, 0, 0)
        return ShardRange(first - start, first - cut, last - first)
