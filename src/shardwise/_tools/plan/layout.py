"""The units and buckets that `shard` would put a model's parameters in."""

import functools
from dataclasses import dataclass

import torch
from torch import nn

from shardwise._experts.layer import forwards_in
from shardwise._experts.local import expert_params
from shardwise._experts.rounds import Listed
from shardwise._layout.buckets import BucketLayout
from shardwise._memory.elements import sum_dtype
from shardwise._params.build import group_into_buckets
from shardwise._params.param import stored_tensors
from shardwise._params.stage3.discovery import UnitPlan, plan_units
from shardwise._settings import Settings
from shardwise._tools.plan.quantised import parts, stored_bytes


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
    params: list[nn.Parameter]  # as the traced pass reads them


def lay_out(
    model: nn.Module,
    stage: int,
    ranks: int,
    expert_ranks: int,
    reduce_dtype: torch.dtype | None,
    on_cpu: bool,
) -> list[PlannedUnit]:
    """Below stage 3 the model is one unit. `expert_ranks` shard one rank's experts further."""
    plans = plan_units(model, None) if stage == 3 else [UnitPlan(list(model.parameters()), [])]
    experts = set(expert_params(model))
    ordinary = [UnitPlan([p for p in e.params if p not in experts], e.modules) for e in plans]
    layers = (each.module for each in forwards_in(model) if not isinstance(each, Listed))
    modules = list(dict.fromkeys(layers)) if stage == 3 else [model]
    heads = {param: module for module in modules for param in expert_params(module)}
    own = [UnitPlan([p for p in expert_params(m) if heads[p] is m], [m]) for m in modules]
    units, bucket_size = [], Settings(stage).bucket_size(on_accelerator=not on_cpu)
    for plan, size in [(each, ranks) for each in ordinary] + [(e, expert_ranks) for e in own]:
        read = [each for param in plan.params for each in stored_tensors(param)]
        stored = [each for param in read for each in _sharded_as(param, stage)]
        runs = group_into_buckets(stored, bucket_size, one_unit=stage == 3)
        if buckets := [PlannedBucket(run, size, reduce_dtype) for run in runs]:
            units.append(PlannedUnit(buckets, plan.modules, read))
    return units


def _sharded_as(param: nn.Parameter, stage: int) -> list[nn.Parameter]:
    if stored := parts(param):
        return stored if stage == 3 else []
    return [param] if param.is_floating_point() or param.is_complex() else []


def unsharded_bytes(model: nn.Module, stage: int) -> int:
    """Of the weights that are in no bucket."""
    stored = (each for param in model.parameters() for each in stored_tensors(param))
    return sum(stored_bytes(each) for each in stored if not _sharded_as(each, stage))
