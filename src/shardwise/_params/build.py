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
from shardwise._params.param import Slot, by_bucket, slot_of
from shardwise._params.replicated.bucket import WholeBucket
from shardwise._params.selection import Named, is_ordinary
from shardwise._params.stage3 import runtime
from shardwise._params.stage3.placeholder import GUISES
from shardwise._params.stage3.unit import (
    MappedBucket,
    PartitionedBucket,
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
            WholeBucket(self.group, *each, self.device) for each in self._cut(named, one_unit=False)
        ]
        self._fill(buckets)
        return buckets

    def partition(self, units: Sequence[Named]) -> list[Bucket]:
        shared = self.group.shares_memory and self.device.type == "cpu"
        kind = MappedBucket if shared else PartitionedBucket
        buckets: list[Bucket] = []
        for named in units:
            own = [kind(self.group, *each, self.device) for each in self._cut(named, one_unit=True)]
            Unit(own, GUISES)
            buckets += own
        if mapped := [bucket for bucket in buckets if isinstance(bucket, MappedBucket)]:
            map_buckets(self.group, mapped)
        self._fill(buckets)
        self.group.meet("publish weights")
        return buckets

    def _cut(self, named: Named, one_unit: bool) -> list[tuple[list[Slot], torch.dtype]]:
        """Frozen parameters get buckets of their own, which then need no gradient memory."""
        kinds: dict[tuple[torch.dtype, bool, bool], list[Slot]] = {}
        for param, name in named.items():
            kind = self.dtype_of(param), param.requires_grad, self.is_trained(param)
            kinds.setdefault(kind, []).append(Slot(param, name))
        buckets = []
        for (dtype, _, _), slots in kinds.items():
            sizes = [slot.shape.numel() for slot in slots]
            limit = self.bucket_size.limit(sum(sizes) * dtype.itemsize, one_unit)
            for members in pack(sizes, limit // dtype.itemsize):
                buckets.append((slots[members.start : members.stop], dtype))
        return buckets

    @torch.no_grad()
    def _fill(self, buckets: list[Bucket]) -> None:
        runtime.close_all()
        for bucket in buckets:
            params = [slot.param for slot in bucket.slots]
            dtype = master_dtype(bucket.dtype) if self.is_trained(params[0]) else bucket.dtype
            earlier_units = [unit_of(param) for param in params]
            bucket.store, bucket.rounds = self.store, bucket.dtype == self.compute_dtype
            if (part := resharded(bucket, dtype)) is not None:
                bucket.fill(part)
            else:
                whole = bucket.new_whole(dtype).zero_()
                for slot, value in zip(bucket.slots, current_values(params), strict=True):
                    slot.in_bucket(whole).copy_(value)
                del value
                if not all(earlier_units):
                    self.group.broadcast(f"start {bucket.label}", whole, 0).wait()
                bucket.fill(bucket.own_slice(whole), whole)
            if self.store and self.is_trained(params[0]) and params[0].requires_grad:
                bucket.ensure_master()
            for unit in dict.fromkeys(earlier_units):
                if unit and not any(slot.active for each in unit.buckets for slot in each.slots):
                    unit.retire()


def current_values(params: Sequence[nn.Parameter]) -> list[Tensor]:
    """Whole and exact, wherever they live. Every rank calls it; the results may be views."""
    slots = [slot for param in params if (slot := slot_of(param)) and not slot.gathered]
    values: dict[int, Tensor] = {}
    for bucket, members in by_bucket(slots).items():
        values.update(
            zip([id(slot.param) for slot in members], bucket.read(members, True), strict=True)
        )
    return [values[id(param)] if id(param) in values else param.detach() for param in params]


class _Run(NamedTuple):
    """Elements of one parameter that lie in this rank's slice and in another's."""

    rank: int
    slot: Slot
    start: int  # in this rank's piece
    length: int


def resharded(bucket: Bucket, dtype: torch.dtype) -> Tensor | None:
    """This rank's new slice; None unless the same ranks hold all of it in slices now."""
    sources = {new: old for new in bucket.slots if (old := slot_of(new.param))}
    if len(sources) < len(bucket.slots) or not all(map(_can_move, sources, sources.values())):
        return None
    group: Group = sources[bucket.slots[0]].bucket.group
    if any(old.bucket.group is not group for old in sources.values()):
        return None
    for old in sources.values():
        assert isinstance(old.bucket, PartitionedBucket)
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
        place.copy_(run.slot.bucket.exact_piece(run.slot).narrow(0, run.start, run.length))
    received = sent.new_empty(sum(run.length for run in receives))
    sizes = _sizes(receives, group.size), _sizes(sends, group.size)
    group.all_to_all(f"reshard {bucket.label}", received, sent, *sizes).wait()
    part = bucket.new_slice(dtype).zero_()
    for run, values in zip(receives, _places(received, receives), strict=True):
        run.slot.in_slice(part).narrow(0, run.start, run.length).copy_(values)
    return part


def _can_move(new: Slot, old: Slot) -> bool:
    held = isinstance(old.bucket, PartitionedBucket) and not old.gathered and not old.bucket.store
    ranks = old.bucket.group in (new.bucket.group, new.bucket.group.everyone)
    return held and ranks and (old.shape, old.strides) == (new.shape, new.strides)


def _runs(here: Slot, there: Slot) -> Iterator[_Run]:
    """Who holds this rank's piece of `here` in the layout of `there`."""
    size, first = there.bucket.layout.slice_size, there.start + here.piece.in_tensor
    position, end = first, first + here.piece.length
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
        if group.everyone.size > 1 and has_values and not slot_of(tensor):
            first = tensor.detach().clone(memory_format=torch.contiguous_format)
            group.broadcast("start a whole tensor", first.view(-1), 0).wait()
            # An expanded buffer cannot be written.
            if not is_fake(tensor) and not torch.equal(first, tensor):
                tensor.copy_(first)
