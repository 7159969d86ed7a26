"""Norms of gradients whose elements are spread over the ranks."""

import math

import torch
from torch import Tensor

from shardwise._params.param import ShardedParam
from shardwise._torch import tensors


def norms(label: str, sparams: list[ShardedParam], shards: list[Tensor], order: float) -> Tensor:
    """The norm of each tensor, from its local shard. One all-gather for each group of ranks."""
    local, groups = _local_norms(shards, order), [sparam.bucket.group for sparam in sparams]
    if len(distinct := dict.fromkeys(groups)) == 1:
        return _combine(groups[0].stack(label, local), order)
    found = {}
    for group in distinct:
        own = torch.stack([n for n, each in zip(local, groups, strict=True) if each is group])
        found[group] = iter(_combine(group.stack(label, own), order))
    return torch.stack([next(found[group]) for group in groups])


def total_norm(sparams: list[ShardedParam], shards: list[Tensor], order: float) -> Tensor:
    """As in torch: the norm of the tensors' norms. The same bits on every rank.

    The local tensors of a split parameter add up across its group. The others count once.
    """
    groups = [sparam.split and sparam.split.group for sparam in sparams]
    kinds = list(dict.fromkeys(groups))
    places = sorted(range(len(groups)), key=lambda place: kinds.index(groups[place]))
    each = norms("gradient norm", [sparams[i] for i in places], [shards[i] for i in places], order)
    for group in filter(None, kinds):
        by_rank = group.stack("gradient norm", each).split(list(map(groups.count, kinds)), dim=1)
        parts = zip(kinds, by_rank, strict=True)
        each = torch.cat([_combine(part, order) if g is group else part[0] for g, part in parts])
    total: Tensor = torch.linalg.vector_norm(each, order)
    return total


def _local_norms(shards: list[Tensor], order: float) -> Tensor:
    """In at least fp32. An empty shard changes no total."""
    wide = any(shard.dtype in (torch.float64, torch.complex128) for shard in shards)
    dtype = torch.float64 if wide else torch.float32
    each = [shards[0].new_full((), math.inf if order < 0 else 0, dtype=dtype)] * len(shards)
    kinds: dict[torch.dtype, list[int]] = {}
    for index, shard in enumerate(shards):
        if shard.numel():
            kinds.setdefault(shard.dtype, []).append(index)
    for kind, indices in kinds.items():
        widened = torch.float32 if kind.itemsize < 4 else None
        found = tensors.norms([shards[index] for index in indices], order, widened)
        for index, norm in zip(indices, found, strict=True):
            each[index] = norm
    return torch.stack(each).to(dtype)


def _combine(by_rank: Tensor, order: float) -> Tensor:
    return by_rank.sum(0) if order == 0 else torch.linalg.vector_norm(by_rank, order, dim=0)
