"""Moves parameters into buckets, one bucket at a time, with rank 0's values.

Fills a bucket's slice from the slices that its parameters are in now, as after `sharded_init`.

No rank ever holds more than its own slice, and each element travels once.

The first rank's values win.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._layout.buckets import BucketSize, pack
from shardwise._offload.store import Store
from shardwise._params.bucket import Bucket, master_dtype
from shardwise._params.init.meta import is_unfilled
from shardwise._params.param import ShardedParam, by_bucket, stored_param
from shardwise._params.replicated.bucket import ReplicatedBucket
from shardwise._params.selection import Named, is_ordinary
from shardwise._params.stage3 import runtime
from shardwise._params.stage3.placeholder import GUISES
from shardwise._params.stage3.unit import (
    MappedBucket,
    ShardedBucket,
    Unit,
    map_buckets,
    unit_of,
)
from shardwise._torch.fake import is_fake


@dataclass(frozen=True)
class Placement:
    group: Group
    device: torch.device
    bucket_size: BucketSize
    dtype_of: Callable[[nn.Parameter], torch.dtype]  # the dtype that the model computes in
    is_trained: Callable[[nn.Parameter], bool]  # only these keep a master
    store: Store | None = None
    compute_dtype: torch.dtype | None = None

    def keep_whole(self, named: Named) -> list[Bucket]:
        buckets: list[Bucket] = [
            ReplicatedBucket(self.group, *each, self.device)
            for each in self._cut(named, one_unit=False)
        ]
        self._fill(buckets)
        return buckets

    def partition(self, units: Sequence[Named]) -> list[Bucket]:
        shared = self.group.shares_memory and self.device.type == "cpu"
        kind = MappedBucket if shared else ShardedBucket
        buckets: list[Bucket] = []
        for named in units:
            own = [kind(self.group, *each, self.device) for each in self._cut(named, one_unit=True)]
            Unit(own, GUISES)
            buckets += own
        if mapped := [bucket for bucket in buckets if isinstance(bucket, MappedBucket)]:
            map_buckets(self.group, mapped)
        self._fill(buckets)
        self.group.all_gather_object("publish weights")
        return buckets

    def _cut(self, named: Named, one_unit: bool) -> list[tuple[list[ShardedParam], torch.dtype]]:
        """Frozen parameters get buckets of their own, which then need no gradient memory."""
        kinds: dict[tuple[torch.dtype, bool, bool], list[ShardedParam]] = {}
        for param, name in named.items():
            kind = self.dtype_of(param), param.requires_grad, self.is_trained(param)
            kinds.setdefault(kind, []).append(ShardedParam(param, name))
        buckets = []
        for (dtype, _, _), sparams in kinds.items():
            sizes = [sparam.shape.numel() for sparam in sparams]
            limit = self.bucket_size.limit(sum(sizes) * dtype.itemsize, one_unit)
            for members in pack(sizes, limit // dtype.itemsize):
                buckets.append((sparams[members.start : members.stop], dtype))
        return buckets

    @torch.no_grad()
    def _fill(self, buckets: list[Bucket]) -> None:
        runtime.close_all()
        for bucket in buckets:
            params = [sparam.param for sparam in bucket.sparams]
            dtype = master_dtype(bucket.dtype) if self.is_trained(params[0]) else bucket.dtype
            earlier_units = [unit_of(param) for param in params]
            bucket.store, bucket.rounds = self.store, bucket.dtype == self.compute_dtype
            if (part := resharded(bucket, dtype)) is not None:
                bucket.fill(part)
            else:
                whole = bucket.new_whole(dtype).zero_()
                for sparam, value in zip(bucket.sparams, current_values(params), strict=True):
                    sparam.in_bucket(whole).copy_(value)
                del value
                if not all(earlier_units):
                    self.group.broadcast(f"start {bucket.label}", whole, 0).wait()
                bucket.fill(bucket.own_shard(whole), whole)
            if self.store and self.is_trained(params[0]) and params[0].requires_grad:
                bucket.ensure_master()
            for unit in dict.fromkeys(earlier_units):
                if unit and not any(
                    sparam.active for each in unit.buckets for sparam in each.sparams
                ):
                    unit.retire()


def current_values(params: Sequence[nn.Parameter]) -> list[Tensor]:
    """Whole and exact, wherever they live. Every rank calls it; the results may be views."""
    sparams = [
        sparam for param in params if (sparam := stored_param(param)) and not sparam.gathered
    ]
    values: dict[int, Tensor] = {}
    for bucket, members in by_bucket(sparams).items():
        values.update(
            zip([id(sparam.param) for sparam in members], bucket.read(members, True), strict=True)
        )
    return [values[id(param)] if id(param) in values else param.detach() for param in params]


class _Run(NamedTuple):
    """Elements of one parameter that lie in this rank's slice and in another's."""

    rank: int
    sparam: ShardedParam
    start: int  # in this rank's piece
    length: int


def resharded(bucket: Bucket, dtype: torch.dtype) -> Tensor | None:
    """This rank's new slice; None unless the same ranks hold all of it in slices now."""
    sources = {new: old for new in bucket.sparams if (old := stored_param(new.param))}
    if len(sources) < len(bucket.sparams) or not all(map(_can_move, sources, sources.values())):
        return None
    group: Group = sources[bucket.sparams[0]].bucket.group
    if any(old.bucket.group is not group for old in sources.values()):
        return None
    for old in sources.values():
        assert isinstance(old.bucket, ShardedBucket)
        old.bucket.check_for_lost_writes()
    # Replicas are runs of neighbouring ranks, and each needs the same elements.
    firsts = range(0, group.size, bucket.group.size)
    sends = [
        run._replace(rank=first + run.rank)
        for new, old in sources.items()
        for run in _runs(old, new)
        for first in firsts
    ]
    receives = [run for new, old in sources.items() for run in _runs(new, old)]
    for runs in sends, receives:
        runs.sort(key=lambda run: run.rank)

    sent = torch.empty(sum(run.length for run in sends), dtype=dtype, device=bucket.device)
    for run, place in zip(sends, _places(sent, sends), strict=True):
        place.copy_(run.sparam.bucket.master_shard(run.sparam).narrow(0, run.start, run.length))
    received = sent.new_empty(sum(run.length for run in receives))
    sizes = _sizes(receives, group.size), _sizes(sends, group.size)
    group.all_to_all(f"reshard {bucket.label}", received, sent, *sizes).wait()
    part = bucket.new_shard(dtype).zero_()
    for run, values in zip(receives, _places(received, receives), strict=True):
        run.sparam.in_shard(part).narrow(0, run.start, run.length).copy_(values)
    return part


def _can_move(new: ShardedParam, old: ShardedParam) -> bool:
    held = isinstance(old.bucket, ShardedBucket) and not old.gathered and not old.bucket.store
    ranks = old.bucket.group in (new.bucket.group, new.bucket.group.with_replicas)
    return held and ranks and (old.shape, old.strides) == (new.shape, new.strides)


def _runs(here: ShardedParam, there: ShardedParam) -> Iterator[_Run]:
    """Who holds this rank's piece of `here` in the layout of `there`."""
    size, first = there.bucket.layout.shard_size, there.start + here.local.in_tensor
    position, end = first, first + here.local.length
    while position < end:
        length = min(end - position, size - position % size)
        yield _Run(position // size, here, position - first, length)
        position += length


def _places(flat: Tensor, runs: list[_Run]) -> tuple[Tensor, ...]:
    return flat.split([run.length for run in runs]) if runs else ()


def _sizes(runs: list[_Run], ranks: int) -> list[int]:
    sizes = [0] * ranks
    for run in runs:
        sizes[run.rank] += run.length
    return sizes


@torch.no_grad()
def adopt_first_ranks(group: Group, tensors: Iterable[Tensor]) -> None:
    """For whole tensors that no bucket holds. Others are skipped."""
    for tensor in tensors:
        has_values = is_ordinary(tensor) and not tensor.is_meta and not is_unfilled(tensor)
        if group.with_replicas.size > 1 and has_values and not stored_param(tensor):
            first = tensor.detach().clone(memory_format=torch.contiguous_format)
            group.broadcast("start a whole tensor", first.view(-1), 0).wait()
            # An expanded buffer cannot be written.
            if not is_fake(tensor) and not torch.equal(first, tensor):
                tensor.copy_(first)
