"""`deepcopy` of partitioned parameters: each rank copies its slices, and nothing is gathered."""

import copy
from typing import Any

from torch import nn

from shardwise._params.param import ShardedParam
from shardwise._params.stage3.unit import MappedBucket, ShardedBucket, Unit


def copied(source: ShardedParam, memo: dict[int, Any]) -> nn.Parameter:
    """The whole unit is copied once. Those of its parameters that nobody asks for are dropped."""
    assert isinstance(source.bucket, ShardedBucket)
    unit = source.bucket.unit
    if id(unit) not in memo:
        memo[id(unit)] = _copy_unit(unit, memo)
    twin: nn.Parameter = memo[id(unit)][source]
    memo[id(source.param)] = twin
    twin.requires_grad = source.param.requires_grad
    vars(twin).update(copy.deepcopy(vars(source.param), memo))
    source.guises.enroll(twin)
    return twin


def _copy_unit(unit: Unit, memo: dict[int, Any]) -> dict[ShardedParam, nn.Parameter]:
    first = unit.buckets[0]
    first.group.all_gather_object(f"deepcopy of {first.label}")
    twins: dict[ShardedParam, nn.Parameter] = {}
    buckets = [_empty_like(bucket, twins, memo) for bucket in unit.buckets]
    Unit(buckets, first.sparams[0].guises).autocast_advice = unit.autocast_advice
    for old, new in zip(unit.buckets, buckets, strict=True):
        old.check_for_lost_writes()
        for old_sparam, new_sparam in zip(old.sparams, new.sparams, strict=True):
            new_sparam.guises = old_sparam.guises
        new.fill(old.shard if old.master.dtype == old.dtype else old.master)
    if isinstance(first, MappedBucket):
        first.group.all_gather_object("publish weights")
    return twins


def _empty_like(
    bucket: ShardedBucket, twins: dict[ShardedParam, nn.Parameter], memo: dict[int, Any]
) -> ShardedBucket:
    """With the same layout, so that edits which combine the two work on their slices."""
    sparams = []
    for old in bucket.sparams:
        twins[old] = nn.Parameter(old.placeholder.data, requires_grad=False)
        sparams.append(sparam := ShardedParam(twins[old], old.name))
        sparam.strides = old.strides
    twin = type(bucket)(bucket.group, sparams, bucket.dtype, bucket.device)
    twin.rounds = bucket.rounds
    if bucket.master.dtype != bucket.dtype:
        twin.store = bucket.store  # an offloaded master stays off the device
    if isinstance(bucket, MappedBucket) and isinstance(twin, MappedBucket):
        # One region for all units, since each costs descriptors. Pages that stay unused are free.
        if id(bucket.region) not in memo:
            memo[id(bucket.region)] = bucket.group.new_region(bucket.region.nbytes)
        twin.region, twin.offset = memo[id(bucket.region)], bucket.offset
    return twin
