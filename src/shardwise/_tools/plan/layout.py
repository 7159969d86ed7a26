"""The units and buckets that `shard` would put a model's parameters in."""

import functools
from dataclasses import dataclass

import torch
from torch import nn

from shardwise._layout.buckets import BucketLayout
from shardwise._memory.elements import sum_dtype
from shardwise._params.build import group_into_buckets
from shardwise._params.param import stored_tensors
from shardwise._params.stage3.discovery import UnitPlan, plan_units
from shardwise._settings import Settings


@dataclass(eq=False)
class PlannedBucket:
    params: list[nn.Parameter]
    ranks: int
    reduce_dtype: torch.dtype | None

    @functools.cached_property
    def layout(self) -> BucketLayout:
        return BucketLayout([param.numel() for param in self.params], self.ranks)

    @property
    def trained(self) -> bool:
        return self.params[0].requires_grad

    @property
    def dtype(self) -> torch.dtype:
        return self.params[0].dtype

    @property
    def gradient_dtype(self) -> torch.dtype:
        return sum_dtype(self.dtype, self.reduce_dtype)

    def whole(self, dtype: torch.dtype) -> int:
        return self.layout.size * dtype.itemsize

    def shard(self, dtype: torch.dtype) -> int:
        return self.layout.shard_size * dtype.itemsize

    def others(self, dtype: torch.dtype) -> int:
        """Bytes of the other ranks' shards, which an all-gather or a reduce-scatter sends."""
        return self.whole(dtype) - self.shard(dtype)


@dataclass(eq=False)
class PlannedUnit:
    buckets: list[PlannedBucket]
    modules: list[nn.Module]


def lay_out(
    model: nn.Module, stage: int, ranks: int, reduce_dtype: torch.dtype | None, on_cpu: bool
) -> list[PlannedUnit]:
    """Below stage 3 the model is one unit."""
    plans = plan_units(model, None) if stage == 3 else [UnitPlan(list(model.parameters()), [])]
    units, bucket_size = [], Settings(stage).bucket_size(on_accelerator=not on_cpu)
    for plan in plans:
        params = [each for p in plan.params for each in stored_tensors(p) if is_shardable(each)]
        runs = group_into_buckets(params, bucket_size, one_unit=stage == 3)
        buckets = [PlannedBucket(run, ranks, reduce_dtype) for run in runs]
        if buckets:
            units.append(PlannedUnit(buckets, plan.modules))
    return units


def is_shardable(param: nn.Parameter) -> bool:
    return param.is_floating_point() or param.is_complex()
