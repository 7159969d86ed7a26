"""Fused and eager attention on a split sequence, against the same call on whole tensors."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from shardwise import ShardwiseError
from shardwise._tensor.rules.attention import gathered, rows
from shardwise._tensor.tensor import whole_of
from shardwise._torch import attention as kernels
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.tensor.attention_cases import compare, counting_saved, cut, join, mean_over_ranks

attend = F.scaled_dot_product_attention
causal = partial(attend, is_causal=True, enable_gqa=True)
EXCHANGES, GATHERS = "exchanges heads", "gathers keys"


def operands(heads, key_heads=None, length=11, keys=None, batch=(2,), values=4, dtype=None):
    shapes = (heads, length, 4), *((key_heads or heads, keys or length, n) for n in (4, values))
    return [torch.randn(*batch, *shape, dtype=dtype).requires_grad_() for shape in shapes]


def repeated(tensor, times):
    batch, heads, tokens, width = tensor.shape
    expanded = tensor[:, :, None].expand(batch, heads, times, tokens, width)
    return expanded.reshape(batch, heads * times, tokens, width)


def with_repeats(function, query, key, value, *rest):
    times = query.shape[1] // key.shape[1]
    return function(query, repeated(key, times), repeated(value, times), *rest)


def eager(query, key, value, mask=0):
    scores = (query @ key.transpose(-2, -1)).div_(3).tanh() * 3 + mask
    return torch.matmul(scores.softmax(-1), value)


def by_einsum(query, key, value):
    scores = torch.einsum("bhjd,bhid->bhij", key, query)
    return torch.einsum("...ij,...jd", [scores.softmax(-1), value])


def by_bmm(query, key, value, mask):
    return torch.bmm(torch.baddbmm(mask, query, key.mT, alpha=0.5).softmax(-1), value)


def linear_attention(query, key, value):
    return query @ torch.einsum("bhld,bhle->bhde", key.sigmoid(), value)


def under_autocast(function, query, *rest):
    with torch.autocast(query.device.type, torch.bfloat16):
        return function(query, *rest)


def by_formula(*tensors):
    with sdpa_kernel(SDPBackend.MATH):
        return causal(*tensors)


def check_fused(ranks):
    place = torch.arange(11)
    distance = place[:, None] - place
    padding = (place >= torch.tensor([[0], [3]]))[:, None, None]
    window = (distance >= 0) & (distance < 3) & padding  # some queries see nothing
    bias = torch.randn(1, 1, 11, 11)
    for heads, way in (ranks, EXCHANGES), (1, GATHERS), (ranks + 1, GATHERS):
        usual, learned = operands(heads), torch.randn(1, heads, 11, 11, requires_grad=True)
        for name, function, given, expected in [
            ("bidirectional", partial(attend, scale=0.3), usual, way),
            ("causal", causal, usual, way),
            ("grouped", causal, operands(2 * heads, heads), way),
            ("a token for some ranks", causal, operands(heads, length=ranks - 1), way),
            ("fewer queries", causal, operands(heads, length=7, keys=13), way),
            ("fewer keys", causal, operands(heads, length=13, keys=4), way),
            ("other widths", causal, operands(heads, values=6), way),
            ("three dimensions", causal, operands(heads, batch=()), way),
            ("five dimensions", attend, [*operands(heads, batch=(3, 2)), padding], way),
            (
                "one query for all samples",
                attend,
                [operands(heads, batch=(1,))[0], *usual[1:]],
                way,
            ),
            ("padding", attend, [*usual, padding], way),
            ("expanded", lambda *t: attend(*t, padding.expand(2, 1, 11, 11)), usual, way),
            ("slopes", attend, [*usual, torch.randn(heads, 1, 11, requires_grad=True)], way),
            ("window", attend, [*usual, window], GATHERS),
            ("bias", attend, [*usual, bias[0, 0]], GATHERS),
            ("learned bias", attend, [*usual, learned], GATHERS),
            (
                "repeats",
                partial(with_repeats, attend),
                [*operands(2 * heads, heads), window],
                GATHERS,
            ),
            ("recomputed", partial(checkpoint, causal, use_reentrant=False), usual, way),
        ]:
            assert expected in compare(f"{name}, {heads} heads", function, given), name
        for split in "q", "kv", "k", "m", "qkvm":
            assert "fallback" not in compare(split, attend, [*usual, learned], split)
        for split in "q", "kv":
            assert "fallback" not in compare(split, causal, operands(heads, keys=9), split)
        compare("formula", by_formula, usual, twice=True, tolerance=1e-4)
        compare("autocast", partial(under_autocast, causal), usual, tolerance=0.1)
        compare("16 bits", causal, operands(heads, dtype=torch.bfloat16), tolerance=0.1)
    compare("two dimensions", attend, [each[0, 0] for each in operands(1)])
    aligned = partial(attend, attn_mask=causal_lower_right(7, 12))
    assert GATHERS in compare("lower right", aligned, operands(ranks, length=7, keys=12))
    with mock.patch.object(gathered, "_ROUND_BYTES", 1), mock.patch.object(rows, "_CHUNK_ROWS", 2):
        compare("in rounds", causal, operands(26, 13))
        compare("in rounds and chunks", by_formula, operands(26, 13))
        compare("with a bias", attend, [*operands(5), torch.randn(5, 11, 11, requires_grad=True)])
    with pytest.raises(RuntimeError):
        attend(*map(cut, operands(3, 2)))


def check_eager(ranks):
    mask = torch.randn(11, 11)
    for name, function, given in [
        ("matmul", eager, [*operands(3), mask]),
        ("broadcast keys", eager, operands(3, 1)),
        ("a token for some ranks", eager, operands(2, length=ranks - 1)),
        ("cross", eager, operands(2, keys=5)),
        ("repeats", partial(with_repeats, eager), operands(4, 2)),
        ("one head repeated", partial(with_repeats, eager), operands(3, 1)),
        ("einsum", by_einsum, operands(3)),
        ("bmm", by_bmm, [*operands(3, batch=()), mask]),
    ]:
        assert compare(name, function, given) == "is eager, and gathers keys and values", name
    assert not compare("linear", linear_attention, operands(2), tolerance=1e-4)
    for split in "q", "kv":
        compare(split, eager, operands(2, keys=5), split)
    compare("twice", partial(with_repeats, eager), operands(4, 2), twice=True, tolerance=1e-4)
    compare("autocast", partial(under_autocast, eager), operands(2), tolerance=0.1)


def check_dropout(group):
    """With the identity as values, the output is the weights that forward has used."""
    for heads in 1, group.size:
        query, key, _ = (
            each.detach()[..., :1, :].expand(-1, -1, 8, -1) for each in operands(heads)
        )
        value = torch.eye(8).repeat(2, heads, 1, 1).requires_grad_()
        out = whole_of(attend(cut(query), cut(key), cut(value), dropout_p=0.5))
        out.backward(grad := torch.randn_like(out))
        torch.testing.assert_close(mean_over_ranks(value.grad), out.mT @ grad)
        assert {round(each, 4) for each in out.flatten().tolist()} == {0, 0.25}
        assert not out[:, :, 0].equal(out[:, :, 1]) and (
            heads == 1 or not out[:, 0].equal(out[:, 1])
        )
        draws = group.stack("the next draw", torch.rand(()))
        assert draws.min() == draws.max()
    given = operands(1)
    out = whole_of(attend(*map(cut, given), dropout_p=0.5))
    with pytest.raises(ShardwiseError, match="create_graph"):
        torch.autograd.grad(out.sum(), given, create_graph=True)


def check_costs(group):
    ranks, length = group.size, 24 * group.size

    def costs(function, heads, key_heads, *mask):
        given = [cut(each) for each in operands(heads, key_heads, length)]
        before = group.collectives, group.bytes_sent
        with counting_saved() as saved:
            out = function(*given, *mask)
        out.local.sum().backward()
        return group.collectives - before[0], group.bytes_sent - before[1], saved

    head = 2 * (length // ranks) * 4 * 4  # a rank's bytes of one
    assert costs(causal, 2 * ranks, ranks)[:2] == (4, 2 * (2 + 1 + 1 + 2) * (ranks - 1) * head)
    count, sent, saved = costs(causal, 2, 1)
    assert (count, sent) == (3, 3 * 2 * (ranks - 1) * head)
    assert sum(saved.values()) <= (2 + 1 + 1 + 2.5) * head
    mask = torch.ones(length, length, dtype=torch.bool).tril()
    _, sent, saved = costs(partial(with_repeats, attend), 4, 2, mask)
    assert sent == 3 * 4 * (ranks - 1) * head
    assert sum(saved.values()) <= (4 + 2 + 2 + 5) * head + mask.numel() // ranks
    _, sent, saved = costs(partial(with_repeats, eager), 4, 2)
    assert sent == 3 * 4 * (ranks - 1) * head
    assert sum(size for size in saved.values() if size < 4 * head * length // 4) == 8 * head

    edited = [repeated(cut(each), 2) for each in operands(2, length=length)]
    for each in edited:
        each *= torch.arange(4.0).view(4, 1, 1)
    torch.testing.assert_close(whole_of(attend(*edited)), attend(*map(whole_of, edited)))


def check_balance(group):
    scores, forward = [], kernels.CpuFlash.forward

    def counting(self, block):
        assert block.bias is None
        side = block.query.shape[2]
        scores.append(side * (side + 1) // 2 if block.causal else side * block.key.shape[2])
        return forward(self, block)

    length = 8 * group.size
    with mock.patch.object(kernels.CpuFlash, "forward", counting):
        causal(*(cut(each) for each in operands(1, length=length)))
    assert sum(scores) == length * (length + 1) // 2 // group.size


@pytest.mark.parametrize("ranks", [2, *[4] * EVERYTHING, 3])
def test_attention_on_a_split_sequence(ranks):
    def job(_rank):
        group = join(ranks)
        torch.manual_seed(0)
        check_fused(ranks)
        check_eager(ranks)
        check_dropout(group)
        check_costs(group)
        if torch.empty(0).is_cpu:
            check_balance(group)

    run_ranks(ranks, job, transport=None)
