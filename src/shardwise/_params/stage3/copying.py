"""`deepcopy` of partitioned parameters: each rank copies its slices, and nothing is gathered."""

import copy
from typing import Any

from torch import nn

from shardwise._params.param import Slot
from shardwise._params.stage3.unit import MappedBucket, PartitionedBucket, Unit


def copied(source: Slot, memo: dict[int, Any]) -> nn.Parameter:
    """The whole unit is copied once. Those of its parameters that nobody asks for are dropped."""
    assert isinstance(source.bucket, PartitionedBucket)
    unit = source.bucket.unit
    if id(unit) not in memo:
        memo[id(unit)] = _copy_unit(unit, memo)
    twin: nn.Parameter = memo[id(unit)][source]
    memo[id(source.param)] = twin
    twin.requires_grad = source.param.requires_grad
    vars(twin).update(copy.deepcopy(vars(source.param), memo))
    source.guises.enroll(twin)
    return twin


def _copy_unit(unit: Unit, memo: dict[int, Any]) -> dict[Slot, nn.Parameter]:
    first = unit.buckets[0]
    first.group.meet(f"deepcopy of {first.label}")
    twins: dict[Slot, nn.Parameter] = {}
    buckets = [_empty_like(bucket, twins, memo) for bucket in unit.buckets]
    Unit(buckets, first.slots[0].guises).autocast_advice = unit.autocast_advice
    for old, new in zip(unit.buckets, buckets, strict=True):
        old.check_for_lost_writes()
        for old_slot, new_slot in zip(old.slots, new.slots, strict=True):
            new_slot.guises = old_slot.guises
        new.fill(old.shard if old.master.dtype == old.dtype else old.master)
    if isinstance(first, MappedBucket):
        first.group.meet("publish weights")
    return twins


def _empty_like(
    bucket: PartitionedBucket, twins: dict[Slot, nn.Parameter], memo: dict[int, Any]
) -> PartitionedBucket:
    """With the same layout, so that edits which combine the two work on their slices."""
    slots = []
    for old in bucket.slots:
        twins[old] = nn.Parameter(old.placeholder.data, requires_grad=False)
        slots.append(slot := Slot(twins[old], old.name))
        slot.strides = old.strides
    twin = type(bucket)(bucket.group, slots, bucket.dtype, bucket.device)
    twin.rounds = bucket.rounds
    if bucket.master.dtype != bucket.dtype:
        twin.store = bucket.store  # an offloaded master stays off the device
    if isinstance(bucket, MappedBucket) and isinstance(twin, MappedBucket):
        # One region for all units, since each costs descriptors. Pages that stay unused are free.
        if id(bucket.region) not in memo:
            memo[id(bucket.region)] = bucket.group.new_region(bucket.region.nbytes)
        twin.region, twin.offset = memo[id(bucket.region)], bucket.offset
    return twin
