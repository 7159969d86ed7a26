"""Copies gradients into a bucket, with as little work for each as their number allows."""

import functools
from operator import attrgetter

import torch
from torch import Tensor

from shardwise._layout.buckets import ALIGNMENT
from shardwise._params.param import ShardedParam
from shardwise._torch.tensors import copy_all, misses_views

_TINY = 1 << 12  # elements; below this a view of the bucket costs more than the copy


def store_all(destinations: list[Tensor], gradients: list[Tensor]) -> None:
    """Copy gradients, sparse ones too, to places that hold nothing yet."""
    if all(gradient.layout is torch.strided for gradient in gradients):
        copy_all(destinations, gradients)
    else:
        for destination, gradient in zip(destinations, gradients, strict=True):
            add_gradient(destination.zero_(), gradient)


def add_gradient(destination: Tensor, gradient: Tensor) -> None:
    destination.add_(gradient.to_dense() if misses_views(gradient) else gradient)


def store_in_bucket(whole: Tensor, gradients: dict[ShardedParam, Tensor]) -> None:
    """`store_all` for a caller that needs no views: tiny neighbours are concatenated."""
    tiny: list[ShardedParam] = []
    others: list[ShardedParam] = []
    for sparam, gradient in gradients.items():
        joins = 0 < sparam.numel < _TINY and sparam.row_major and gradient.layout is torch.strided
        (tiny if joins else others).append(sparam)
    store_all(
        [sparam.in_bucket(whole) for sparam in others], [gradients[sparam] for sparam in others]
    )
    if not tiny:
        return
    tiny.sort(key=attrgetter("start"))
    padding = functools.cache(gradients[tiny[0]].new_zeros)
    parts: list[Tensor] = []
    start = stop = tiny[0].start
    for sparam in tiny:
        if (gap := sparam.start - stop) >= ALIGNMENT:
            whole[start:stop] = torch.cat(parts)
            parts, start = [], sparam.start
        elif gap:
            parts.append(padding(gap))
        parts.append(gradients[sparam] if len(sparam.shape) == 1 else gradients[sparam].flatten())
        stop = sparam.start + sparam.numel
    whole[start:stop] = torch.cat(parts)
