"""What losses compute on a chunk of rows. With a split vocabulary, only columns of one are sent."""

import math

import torch
from torch import Tensor

from shardwise._tensor.collectives import from_each_rank, reduce_from
from shardwise._tensor.rules.operands import wide
from shardwise._tensor.tensor import SplitTensor


def log_softmax(chunk: Tensor) -> Tensor:
    return chunk.log_softmax(1)


def logsumexp(chunk: Tensor) -> Tensor:
    if not isinstance(chunk, SplitTensor):
        return chunk.logsumexp(1, keepdim=True)
    local = chunk.local
    mine = local.logsumexp(1, keepdim=True)
    return from_each_rank(mine, chunk.sharding.group).logsumexp(1, keepdim=True)


def pick(chunk: Tensor, index: Tensor) -> Tensor:
    if not isinstance(chunk, SplitTensor):
        return chunk.gather(1, index)
    places = chunk.sharding.local_indices(index)
    mine = torch.where(places >= 0, chunk.local.gather(1, places.clamp(min=0)), 0)
    return reduce_from(mine, chunk.sharding.group)


def argmax(chunk: Tensor) -> Tensor:
    if not isinstance(chunk, SplitTensor):
        return chunk.argmax(1, keepdim=True)
    split, classes = chunk.sharding, chunk.shape[1]
    values, places = chunk.local.nan_to_num(math.inf, math.inf, -math.inf).max(1, keepdim=True)
    own_classes = split.at(0).scatter(torch.arange(classes, device=places.device))
    values, index = (from_each_rank(each, split.group) for each in (values, own_classes[places]))
    is_largest = values == values.amax(1, keepdim=True)
    return torch.where(is_largest, index, classes).amin(1, keepdim=True)


def negative_pick(chunk: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
    """A row whose scale is zero counts for nothing, even if its value is infinite."""
    return torch.where(scale != 0, -pick(chunk, labels) * scale, 0)


def cross_entropy(chunk: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
    return negative_pick(log_softmax(chunk.to(wide(chunk.dtype))), labels, scale)


def smoothed_cross_entropy(
    smoothing: float, chunk: Tensor, labels: Tensor, scale: Tensor, counted: Tensor, *weight: Tensor
) -> Tensor:
    scores = log_softmax(chunk.to(wide(chunk.dtype)))
    uniform = (scores * weight[0] if weight else scores).mean(1, keepdim=True)
    picked = negative_pick(scores, labels, scale)
    return (1 - smoothing) * picked - smoothing * torch.where(counted, uniform, 0)
