"""Attention that is split by heads or by samples, which takes no communication."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from shardwise._tensor.casting import as_autocast_would
from shardwise._tensor.randomness import own_random_numbers
from shardwise._tensor.rules.attention.rows import Operands
from shardwise._tensor.rules.operands import dummy_result, local_operand, replicated
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import Function, SplitTensor, wrap


def _key_heads(tensor: Tensor, split: Split, ndim: int, grouped: bool) -> Tensor:
    """The key or value heads that this rank's query heads attend with."""
    if not grouped or split.dim != ndim - 3 or tensor.dim() != ndim:
        return local_operand(tensor, split, ndim)
    repeats = split.ownership.size // tensor.shape[split.dim]
    if isinstance(tensor, SplitTensor):
        group, dim, ownership = tensor.sharding
        if Split(group, dim, ownership.stretched(repeats)) == split:
            return tensor.local
    heads = split.at(0).scatter(torch.arange(split.ownership.size, device=tensor.device))
    return replicated(tensor, split).index_select(split.dim, heads // repeats)


def attend_by_heads(
    func: Function, given: Operands, dropout_p: float, is_causal: bool, **kwargs: Any
) -> Tensor | None:
    query, key, value, attn_mask = given
    ndim = query.dim()
    if not isinstance(query, SplitTensor) or max(key.dim(), value.dim()) > ndim:
        return None
    split, grouped = query.sharding, kwargs.get("enable_gqa", False)
    if split.dim >= ndim - 2:
        return None
    if key.dim() == ndim and key.shape[split.dim] > split.ownership.size:
        return None
    operands = [query.local, *(_key_heads(each, split, ndim, grouped) for each in (key, value))]
    mask = None if attn_mask is None else local_operand(attn_mask, split, ndim)
    with own_random_numbers(split.group) if dropout_p else contextlib.nullcontext():
        if operands[0].shape[split.dim]:
            return wrap(func(*operands, mask, dropout_p, is_causal, **kwargs), split)
    nothing = dummy_result(*(each for each in (*operands, mask) if each is not None))
    nothing = nothing.to(as_autocast_would(nothing.dtype, query.device))
    shape = [1 if dim == split.dim else size for dim, size in enumerate(query.shape[:-2])]
    batch = torch.broadcast_shapes(
        shape, *((*each.shape[:-3], 1) for each in (key, value) if split.dim == ndim - 3)
    )
    whole_shape = (*batch, query.shape[-2], value.shape[-1])
    return wrap(nothing.expand(split.local_shape(whole_shape)), split)
