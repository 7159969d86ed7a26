"""The calls of CUDA's attention kernels, on stand-ins that have the real ones' demands."""

import functools
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from shardwise._tensor.rules.attention.fused import attention
from shardwise._tensor.rules.attention.rows import Fused, Operands, Run
from shardwise._torch import attention as kernels
from tests.support.ranks import run_ranks
from tests.tensor.attention_cases import compare, join

KERNELS = [kernels.CudaFlash(), kernels.CudaEfficient()]


def scores_of(query, key, bias, causal, scale):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT * (scale or query.shape[3] ** -0.5) + (0 if bias is None else bias)
    assert not causal or query.shape[2] == key.shape[2]  # the kernels align the others differently
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool() & causal, -math.inf)


def forward(query, key, value, bias, causal, scale):
    scores = scores_of(query, key, bias, causal, scale)
    value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return scores.softmax(3) @ value, scores.logsumexp(3)


def backward(grad, query, key, value, bias, out, lse, causal, scale):
    """It takes the output and the log-sum-exp on trust."""
    inputs = [t.detach().requires_grad_() for t in (query, key, value, bias) if t is not None]
    with torch.enable_grad():
        scores = scores_of(*inputs[:2], None if bias is None else inputs[3], causal, scale)
        weights = (scores - lse[..., None]).exp()
        values = inputs[2].repeat_interleave(query.shape[1] // key.shape[1], 1)
        total = (grad * (weights @ values - weights.sum(3, keepdim=True) * out)).sum()
    return torch.autograd.grad(total, inputs)


def flash(query, key, value, dropout, causal, *, scale):
    assert all(t.shape[3] % 8 == 0 and t.stride(3) == 1 for t in (query, key, value))
    lengths = None, None, query.shape[2], key.shape[2]
    return *forward(query, key, value, None, causal, scale), *lengths, "state", "unused", None


def flash_backward(grad, query, key, value, out, lse, *rest, scale):
    assert rest[2:4] == (query.shape[2], key.shape[2]) and rest[6:] == ("state", "unused")
    assert lse.is_contiguous() and grad.shape == out.shape == query.shape
    return backward(grad, query, key, value, None, out, lse, rest[5], scale)


def check_efficient(query, key, bias):
    assert query.shape[1] == key.shape[1]
    if bias is not None:
        assert bias.shape == (*query.shape[:3], key.shape[2]) and bias.dtype == query.dtype
        assert bias.stride(3) == 1
        assert not any(each % 8 for each in (*bias.stride()[:3], bias.storage_offset()))


def efficient(query, key, value, bias, wants_lse, dropout, causal, *, scale):
    check_efficient(query, key, bias)
    out, lse = forward(query, key, value, bias, causal, scale)
    return out, F.pad(lse, (0, -lse.shape[2] % 32), value=math.inf), "seed", "offset"


def efficient_backward(grad, query, key, value, bias, out, lse, *rest, scale):
    check_efficient(query, key, bias)
    rows = query.shape[2]
    assert rest[:2] == ("seed", "offset") and out.transpose(1, 2).is_contiguous()
    assert lse.is_contiguous() and lse.shape[2] % 32 == 0 and lse[..., rows:].isposinf().all()
    grads = backward(grad, query, key, value, bias, out, lse[..., :rows], rest[4], scale)
    return *grads[:3], grads[3] if rest[3][3] else None


STAND_INS = SimpleNamespace(
    _scaled_dot_product_flash_attention=flash,
    _scaled_dot_product_flash_attention_backward=flash_backward,
    _scaled_dot_product_efficient_attention=efficient,
    _scaled_dot_product_efficient_attention_backward=efficient_backward,
)


@pytest.mark.parametrize("kernel", KERNELS)
def test_merged_blocks_give_the_result_and_gradients_of_one_call(kernel):
    def job(_rank):
        learned = torch.randn(1, 4, 11, 11, requires_grad=True)
        masks = [learned, torch.arange(11).view(1, 1, 1, 11) < 9] * (kernel is KERNELS[1])
        for mask in None, *masks:
            given = [torch.randn(2, n, 11, 12, requires_grad=True) for n in (4, 2, 2)]
            expected = F.scaled_dot_product_attention(
                *given, mask, is_causal=mask is None, enable_gqa=True
            )
            grad, inputs = torch.randn_like(expected), [*given, *[learned] * (mask is learned)]
            runs = [Run(slice(0, 4), 0), Run(slice(4, 11), 4)]
            rows = Fused(runs if mask is None else [Run(slice(0, 11), None)], 0.0, None, kernel)
            results, operands = [torch.empty_like(grad), torch.empty(2, 4, 11)], (*given, mask)
            grads = [*map(torch.zeros_like, inputs), None][:4]
            with mock.patch.object(kernels, "aten", STAND_INS), torch.no_grad():
                state = rows.forward(Operands(*operands), *results)
                rows.backward(Operands(*operands), grad, results, state, grads)
            wanted = [expected, *torch.autograd.grad(expected, inputs, grad)]
            torch.testing.assert_close([results[0], *grads[: len(inputs)]], wanted)

    run_ranks(1, job, transport=None)


@pytest.mark.parametrize("kernel", KERNELS)
def test_cuda_kernels_are_called_as_torch_declares_them(kernel):
    """On meta tensors, which check signatures and shapes."""
    query, key, value = (torch.empty(2, n, 5, 12, device="meta").half() for n in (4, 2, 2))
    learns = isinstance(kernel, kernels.CudaEfficient)
    bias = torch.empty(1, 1, 5, 5, device="meta") if learns else None
    block = kernels.Block(query, key, value, bias, 0.1, False, None)
    out, lse, state = kernel.forward(block)
    assert (out.shape, lse.shape) == (query.shape, query.shape[:3])
    *grads, for_bias = kernel.backward(block, out, out, lse, state, learns)
    assert [each.shape for each in grads] == [query.shape, key.shape, value.shape]
    assert for_bias.shape == (2, 4, 5, 5) if learns else for_bias is None


def test_exchanged_keys_are_repeated_where_cuda_has_no_flash_kernel():
    """As before Ampere, or for heads wider than 256."""

    def job(_rank):
        join(2)
        given = [torch.randn(1, n, 6, 8).bfloat16().requires_grad_() for n in (4, 2, 2)]
        attend, heads = F.scaled_dot_product_attention, []

        def watching(query, key, *rest, **options):
            if query.shape[1] == 2:
                heads.append(key.shape[1])
            return attend(query, key, *rest, **options)

        def call(*tensors):
            is_split = type(tensors[0]) is not torch.Tensor
            function = functools.partial(attention, watching) if is_split else attend
            with mock.patch.object(torch.Tensor, "is_cuda", True):
                return function(*tensors, enable_gqa=True)

        compare("no flash kernel", call, given, tolerance=0.1)
        assert heads == [2]

    run_ranks(2, job, transport=None)
