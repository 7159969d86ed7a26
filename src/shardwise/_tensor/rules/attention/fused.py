"""`scaled_dot_product_attention` on split tensors, and the choice of how to split its work.

Note [Heads or keys]
Along the sequence there are two ways. Where the key heads divide among the ranks, one all-to-all
gives each rank all tokens of some heads, and the model's call runs as it is. Otherwise each rank
keeps its queries and gathers the keys and values. It does so too under a mask with a row for each
query, of which it then needs only its own rows.
"""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from shardwise._layout.ownership import Ownership
from shardwise._log import warn_once
from shardwise._tensor import masks
from shardwise._tensor.casting import as_autocast_would
from shardwise._tensor.collectives import observe
from shardwise._tensor.dispatch import rule
from shardwise._tensor.randomness import own_random_numbers
from shardwise._tensor.rules.attention import gathered
from shardwise._tensor.rules.attention.exchange import exchange
from shardwise._tensor.rules.attention.heads import attend_by_heads
from shardwise._tensor.rules.attention.repeats import repeats_of
from shardwise._tensor.rules.attention.rows import Fused, Operands, Recomputed, Rows, Run
from shardwise._tensor.rules.operands import broadcast_shapes
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, local_of, whole_on, wrap
from shardwise._torch.attention import Block, causal_offset, fused_kernel, needs_repeated_keys


@rule("scaled_dot_product_attention")
def attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    tensors = query, key, value
    splits = [each.sharding for each in (*tensors, attn_mask) if isinstance(each, SplitTensor)]
    by_heads = isinstance(query, SplitTensor) and query.sharding.dim < query.dim() - 2
    if by_heads or not all(split.in_context for split in splits):
        return attend_by_heads(func, Operands(*tensors, attn_mask), dropout_p, is_causal, **options)
    mask, offset = attn_mask, 0 if is_causal else None
    if mask is not None and (own_offset := causal_offset(mask)) is not None:
        mask, offset = None, own_offset
    batch = _batch_shape(query, key, value, mask, options.get("enable_gqa", False))
    if batch is None or (offset or 0) < 0:
        return None
    mask = None if mask is None else masks.compact(mask)
    group = splits[0].group
    queries = _along_tokens(query) or Split(group, 2, Ownership.zigzag(query.shape[-2], group.size))
    keys = _along_tokens(key) or _along_tokens(value)
    local = _local_operands(Operands(query, key, value, mask), queries, keys, batch)
    scale, heads = options.get("scale"), local.key.shape[1]
    with own_random_numbers(group) if dropout_p else contextlib.nullcontext():
        if keys and heads % group.size == 0 and not masks.has_rows(mask) and not offset:
            observe("attention", "exchanges heads")
            out = _with_exchanged_heads(func, local, queries, keys, dropout_p, offset == 0, scale)
        else:
            observe("attention", _why_gathered(keys, mask, heads))
            out = gathered.attend(_rows(local, queries, offset, dropout_p, scale), local, keys)
    if query.dim() != 4:
        out = out.reshape(*batch, *out.shape[-min(3, query.dim()) :])
    result = wrap(out, queries.at(query.dim() - 2))
    return result if isinstance(query, SplitTensor) else result.whole()


def _batch_shape(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> torch.Size | None:
    """The dimensions before the heads. None for operands that torch must deal with, or refuse."""
    tensors = query, key, value
    if any(each.dim() != query.dim() or 0 in each.shape for each in tensors) or query.dim() < 2:
        return None
    heads, key_heads = (math.prod(each.shape[-3:-2]) for each in (query, key))
    try:
        batch = broadcast_shapes(*(each.shape[:-3] for each in tensors))
        scores = (*batch, *query.shape[-3:-1], key.shape[-2])
        fits = mask is None or broadcast_shapes(mask.shape, scores) == scores
    except RuntimeError:
        return None
    fits &= query.shape[-1] == key.shape[-1] and key.shape[-3:-1] == value.shape[-3:-1]
    fits &= heads % key_heads == 0 if grouped else key_heads in (1, heads)
    kinds = {as_autocast_would(each.dtype, each.device) for each in tensors}
    if mask is not None and mask.dtype not in (torch.bool, torch.float32):
        kinds.add(as_autocast_would(mask.dtype, mask.device))
    return batch if fits and len(kinds) == 1 else None


def _along_tokens(tensor: Tensor) -> Split | None:
    if isinstance(tensor, ContextTensor) and tensor.sharding.dim == tensor.dim() - 2:
        return tensor.sharding.at(2)
    return None


def _local_operands(
    given: Operands, queries: Split, keys: Split | None, batch: torch.Size
) -> Operands:
    """In four dimensions, in the kernel's dtype, and with each key head once."""

    def prepared(local: Tensor, is_mask: bool = False) -> Tensor:
        if (dtype := as_autocast_would(local.dtype, local.device)) != local.dtype:
            local = local.to(dtype)
        if local.dim() < 4:
            local = local[(None,) * (4 - local.dim())]
        if len(batch) > 1 or (batch and not is_mask and len(local) != batch[0]):
            local = local.expand(*batch, *local.shape[-3:]).flatten(0, -4)
        return local if is_mask or local.stride(3) == 1 else local.contiguous()

    query, key, value, mask = given
    dim = query.dim() - 2
    pair = [
        local_of(each, keys.at(dim)) if keys else whole_on(each, queries) for each in (key, value)
    ]
    if (repeats := math.gcd(repeats_of(key), repeats_of(value))) > 1:
        pair = [each[:, ::repeats].contiguous() for each in pair]
    return Operands(
        prepared(local_of(query, queries.at(dim))),
        prepared(pair[0]),
        prepared(pair[1]),
        None if mask is None else prepared(masks.own_rows(mask, queries), is_mask=True),
    )


def _with_exchanged_heads(
    func: Function,
    local: Operands,
    queries: Split,
    keys: Split,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    query, key, value = exchange(local[:3], [queries, keys, keys], to_heads=True)
    mask, grouped = local.mask, key.shape[1] != query.shape[1]
    if mask is not None and mask.shape[1] > 1:
        mask = mask.chunk(queries.group.size, 1)[queries.group.rank].clone()  # or all is saved
    if grouped and needs_repeated_keys(Block(query, key, value, mask, dropout, causal, scale)):
        repeats, grouped = query.shape[1] // key.shape[1], False
        key, value = (each.repeat_interleave(repeats, 1) for each in (key, value))
    out = func(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped)
    return exchange([out], [queries], to_heads=False)[0]


def _rows(
    local: Operands, queries: Split, offset: int | None, dropout: float, scale: float | None
) -> Rows:
    if offset is None:
        runs = [Run(slice(0, local.query.shape[2]), None)]
    else:
        runs = [
            Run(slice(at, at + length), start + offset)
            for rank, start, at, length in queries.ownership.placed()
            if rank == queries.group.rank
        ]
    kernel = fused_kernel(Block(*local, dropout, False, scale))
    if kernel and (offset is None or local.mask is None):
        return Fused(runs, dropout, scale, kernel)
    if not local.query.is_cpu and torch.is_grad_enabled():
        warn_once(
            "No fused kernel that Shardwise knows takes this attention on a split sequence, so "
            "backward computes it again."
        )
    return Recomputed(runs, dropout, scale)


def _why_gathered(keys: Split | None, mask: Tensor | None, heads: int) -> str:
    if keys is None:
        return "reads whole keys and values"
    if masks.has_rows(mask) or heads % keys.group.size == 0:
        return "gathers keys and values, and keeps its own rows of the mask"
    return f"gathers keys and values, since {heads} key heads do not divide among the ranks"
