"""Torch's fused attention kernels in two halves, with the log-sum-exp of each row between them.

Operands are (batch, heads, tokens, width), and there may be fewer key heads than query heads. A
bias is additive. Only square blocks are ever causal, so it does not matter that the kernels align
other shapes differently.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

aten = torch.ops.aten


class Block(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    causal: bool
    scale: float | None


class Kernel(Protocol):
    def forward(self, block: Block) -> tuple[Tensor, Tensor, Any]:
        """The output, the log-sum-exp, and a few numbers that backward needs."""

    def backward(
        self, block: Block, grad: Tensor, out: Tensor, lse: Tensor, state: Any, wants_bias: bool
    ) -> tuple[Tensor | None, ...]:
        """For query, key, value and bias. `out` and `lse` may cover more keys than the block."""


class CpuFlash:
    def forward(self, block: Block) -> tuple[Tensor, Tensor, Any]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *block[:3], 0.0, block.causal, attn_mask=block.bias, scale=block.scale
        )
        return out, lse, None

    def backward(
        self, block: Block, grad: Tensor, out: Tensor, lse: Tensor, state: Any, wants_bias: bool
    ) -> tuple[Tensor | None, ...]:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, *block[:3], out, lse, 0.0, block.causal, attn_mask=block.bias, scale=block.scale
        )
        return *grads, None


class CudaFlash:
    def forward(self, block: Block) -> tuple[Tensor, Tensor, Any]:
        out, lse, *state, _ = aten._scaled_dot_product_flash_attention(
            *_padded(*block[:3]), block.dropout, block.causal, scale=_scale(block)
        )
        return out[..., : block.value.shape[-1]], lse, state

    def backward(
        self, block: Block, grad: Tensor, out: Tensor, lse: Tensor, state: Any, wants_bias: bool
    ) -> tuple[Tensor | None, ...]:
        lengths, random = state[:4], state[4:]
        grads = aten._scaled_dot_product_flash_attention_backward(
            *_padded(grad, *block[:3], out),
            lse.contiguous(),
            *lengths,
            block.dropout,
            block.causal,
            *random,
            scale=_scale(block),
        )
        return *(each[..., : block.query.shape[-1]] for each in grads), None


def _scale(block: Block) -> float:
    return block.query.shape[-1] ** -0.5 if block.scale is None else block.scale


def _padded(*tensors: Tensor) -> list[Tensor]:
    """To a multiple of 8 in the last dimension."""
    return [F.pad(each, (0, extra)) if (extra := -each.shape[-1] % 8) else each for each in tensors]


class CudaEfficient:
    def forward(self, block: Block) -> tuple[Tensor, Tensor, Any]:
        out, lse, *random = aten._scaled_dot_product_efficient_attention(
            *self._operands(block), True, block.dropout, block.causal, scale=block.scale
        )
        rows = out.shape[2]
        return out, lse[..., :rows], (lse.shape[-1] - rows, random)

    def backward(
        self, block: Block, grad: Tensor, out: Tensor, lse: Tensor, state: Any, wants_bias: bool
    ) -> tuple[Tensor | None, ...]:
        padding, random = state
        for_query, *others, for_bias = aten._scaled_dot_product_efficient_attention_backward(
            grad,
            *self._operands(block),
            out.transpose(1, 2).contiguous().transpose(1, 2),  # it is not told the rows' stride
            F.pad(lse, (0, padding), value=math.inf).contiguous(),
            *random,
            block.dropout,
            [True, True, True, wants_bias],
            block.causal,
            scale=block.scale,
        )
        if (heads := block.key.shape[1]) != block.query.shape[1]:
            others = [each.unflatten(1, (heads, -1)).sum(2) for each in others]
        return for_query, *others, for_bias if wants_bias else None

    def _operands(self, block: Block) -> tuple[Tensor | None, ...]:
        """It knows no grouped queries, and wants a bias of the full shape with aligned rows."""
        query, key, value, bias = block[:4]
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = (each.repeat_interleave(repeats, 1) for each in (key, value))
        if bias is not None:
            keys = key.shape[2]
            bias = _padded(bias.to(query.dtype).expand(-1, -1, -1, keys))[0].contiguous()
            bias = bias[..., :keys].expand(*query.shape[:3], keys)
        return query, key, value, bias


def fused_kernel(block: Block) -> Kernel | None:
    """One that takes such blocks and that `sdpa_kernel` allows. The bias may still be boolean."""
    query, _, value, bias = block[:4]
    if query.is_cpu or query.is_meta:
        learns = bias is not None and bias.requires_grad
        fits = not (block.dropout or learns) and query.shape[-1] == value.shape[-1]
        return CpuFlash() if fits and cuda.flash_sdp_enabled() else None
    if not query.is_cuda:
        return None
    # The choice must not depend on a rank's number of tokens, so small operands stand in.
    query, value = (
        each.new_empty(1, 1, 8, each.shape[-1]).requires_grad_() for each in (query, value)
    )
    question = cuda.SDPAParams(query, query, value, None, block.dropout, False, False)
    if bias is None and cuda.can_use_flash_attention(question):
        return CudaFlash()
    return CudaEfficient() if cuda.can_use_efficient_attention(question) else None


def needs_repeated_keys(block: Block) -> bool:
    """Whether torch would take grouped queries by the formula, whose memory is quadratic.

    On CUDA the flash kernel knows them, and the memory-efficient one does not.
    """
    return block.query.is_cuda and not cuda.can_use_flash_attention(
        cuda.SDPAParams(*block[:6], True)
    )


def causal_offset(mask: Tensor) -> int | None:
    """For torch's `CausalBias`, which has no values: the last key that the first query sees."""
    bias: Any = mask
    if type(mask).__name__ != "CausalBias":  # to import the class would import the compiler
        return None
    return bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0
