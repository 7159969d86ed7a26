"""Fused attention of a rank's queries to gathered keys and values, which backward gathers again.

Long keys travel a few heads at a time. That bounds their memory, and lets the next heads arrive,
and the gradient of the previous ones leave, while the kernel runs.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise._errors import ShardwiseError
from shardwise._tensor.casting import without_autocast
from shardwise._tensor.collectives import TypedFunction, gather_from
from shardwise._tensor.rules.attention.rows import Fused, Operands, Recomputed, Rows
from shardwise._tensor.rules.attention.traffic import (
    Arrival,
    observe_gather,
    start_gather,
    start_sum,
)
from shardwise._tensor.rules.operands import dummy_result, wide
from shardwise._tensor.split import Split
from shardwise._torch.compiler import compiled_only_inline

_ROUND_BYTES, _MOST_ROUNDS = 16 << 20, 8
_NAME = "keys and values"


def _rounds(local: Operands, split: Split | None) -> Iterator[tuple[slice, slice, Operands]]:
    """The query heads and the key heads of each round, and its operands with all keys."""
    query, key, value, mask = local
    if split is None:
        yield slice(None), slice(None), local
        return
    batch, heads, _, width = key.shape
    nbytes = batch * heads * split.ownership.size * (width + value.shape[3]) * key.itemsize
    step = -(-heads // max(1, min(_MOST_ROUNDS, nbytes // _ROUND_BYTES)))
    repeats = query.shape[1] // heads

    def start(first: int) -> Arrival:
        pair = [each[:, first : first + step].permute(2, 0, 1, 3) for each in (key, value)]
        return start_gather(torch.cat(pair, 3), split, _NAME)

    coming = [start(0)]
    for first in range(0, heads, step):
        pair = coming.pop()()
        if first + step < heads:
            coming.append(start(first + step))
        own = slice(first * repeats, (first + step) * repeats)
        operands = Operands(query[:, own], *_unpacked(pair, width), _heads_of(mask, own))
        yield own, slice(first, first + step), operands


def _unpacked(pair: Tensor, width: int) -> tuple[Tensor, Tensor]:
    pair = pair.permute(1, 2, 0, 3)
    return pair[..., :width], pair[..., width:]


def _heads_of(tensor: Tensor | None, heads: slice) -> Tensor | None:
    return tensor if tensor is None or tensor.shape[1] == 1 else tensor[:, heads]


@compiled_only_inline
class _Attend(TypedFunction):
    @staticmethod
    def forward(ctx: Any, rows: Rows, split: Split | None, *tensors: Any) -> Tensor:
        local = Operands(*tensors)
        query = local.query
        shape = *query.shape[:3], local.value.shape[3]
        out = torch.empty_permuted(shape, (0, 2, 1, 3), dtype=query.dtype, device=query.device)
        lse = query.new_empty(query.shape[:3], dtype=wide(query.dtype))
        with without_autocast(query.device):
            ctx.states = [
                rows.forward(operands, out[:, own], lse[:, own])
                for own, _, operands in _rounds(local, split)
            ]
        ctx.rows, ctx.split = rows, split
        ctx.save_for_backward(*local, *((out, lse) if isinstance(rows, Fused) else ()))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        with without_autocast(grad.device):
            if torch.is_grad_enabled():
                grads = _differentiable_gradients(ctx, Operands(*saved[:4]), grad)
            else:
                grads = _gradients(ctx, Operands(*saved[:4]), grad, saved[4:])
        return None, None, *(each if on else None for each, on in zip(grads, wanted, strict=True))


def _gradients(ctx: Any, local: Operands, grad: Tensor, results: tuple[Tensor, ...]) -> list[Any]:
    split, wanted = ctx.split, ctx.needs_input_grad[2:]
    dtype, width = wide(grad.dtype), local.key.shape[3]
    for_query, for_mask = (
        torch.zeros_like(each, dtype=dtype) if on and each is not None else None
        for each, on in ((local.query, wanted[0]), (local.mask, wanted[3]))
    )
    batch, heads, tokens, value_width = local.value.shape
    for_pair = local.key.new_empty(tokens, batch, heads, width + value_width)
    leaving: list[tuple[slice, Arrival]] = []

    def finish_sums() -> None:
        while leaving:
            shared, arrive = leaving.pop()
            for_pair[:, :, shared] = arrive()

    for (own, shared, operands), state in zip(_rounds(local, split), ctx.states, strict=True):
        _, heads, tokens, _ = operands.key.shape
        term = grad.new_zeros(tokens, batch, heads, width + value_width, dtype=dtype)
        totals = _heads_of(for_query, own), *_unpacked(term, width), _heads_of(for_mask, own)
        ctx.rows.backward(operands, grad[:, own], [each[:, own] for each in results], state, totals)
        finish_sums()
        if split is None:
            for_pair = term
        elif any(wanted[1:3]):
            leaving.append((shared, start_sum(term.to(for_pair.dtype), split, _NAME)))
    finish_sums()
    return [for_query, *_unpacked(for_pair, width), for_mask]


def _differentiable_gradients(ctx: Any, local: Operands, grad: Tensor) -> list[Any]:
    """For `create_graph=True`, whose graph does keep the gathered keys."""
    if ctx.rows.dropout:
        raise ShardwiseError(
            "create_graph=True cannot pass through scaled_dot_product_attention with dropout on a "
            "split sequence. Use eager attention, or switch its dropout off."
        )
    # Aliases, since one tensor may be several of the operands.
    inputs: list[Any] = [None if each is None else each.view_as(each) for each in local]
    query, key, value, mask = inputs
    if ctx.split:
        key, value = (gather_from(each, ctx.split) for each in (key, value))
    rows = Recomputed(ctx.rows.runs, 0.0, ctx.rows.scale)
    with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
        outs = [out for _, out in rows.results(Operands(query, key, value, mask))]
    if not outs:
        used = (each for each in (query, key, value, mask) if each is not None)
        outs = [dummy_result(*used).expand(grad.shape)]
    wanted = ctx.needs_input_grad[2:]
    chosen = [each for each, on in zip(inputs, wanted, strict=True) if on]
    grads = iter(torch.autograd.grad(torch.cat(outs, 2), chosen, grad, create_graph=True))
    return [next(grads) if on else None for on in wanted]


def attend(rows: Rows, local: Operands, split: Split | None) -> Tensor:
    """`split` is that of the keys and values; None if they are whole."""
    out = _Attend.apply(rows, split, *local)
    if split:
        observe_gather(out)
    return out
