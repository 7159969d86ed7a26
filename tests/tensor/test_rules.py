"""Every operator gives plain torch's values and gradients, however its operands are split."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from shardwise._tensor import dispatch
from shardwise._torch.tensors import leaves
from tests.support import devices
from tests.support.sampling import EVERYTHING
from tests.tensor.checks import assert_close, in_one_group

IDS = torch.tensor([[0, 4, 2], [2, 2, 1]])
TARGET = torch.tensor([4, -100, 0])
BANNED = torch.tensor([False, True, True, True, False])  # all of one rank's classes
MASK = torch.arange(30).view(2, 3, 5) % 4 == 0
CUBE, HEADS = [(2, 3, 5)], [(2, 3, 4, 2)] * 3
attend = F.scaled_dot_product_attention


def edited(edit):
    """The tensor after `edit`, read through its old name."""

    def case(x, *others):
        edit(x, *others)
        return x

    return case


@torch.library.custom_op("shardwise_tests::relu", mutates_args=())
def not_relu(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0, 1, 2)


# Shapes of the operands, and what to do with them. These never fall back to a gather.
ALWAYS_SPLIT = [
    (CUBE, lambda x: (F.gelu(x, approximate="tanh"), F.silu(x), -x, 2 - x, 1 / x, x**2, 2**x)),
    (CUBE, lambda x: (x > 0, ~(x > 0) & MASK, x.long(), x.clamp(min=0), F.threshold(x, 0.1, 2))),
    (CUBE, lambda x: (x.masked_fill(MASK, 3), torch.where(MASK, x, 0.5), torch.tanh(input=x))),
    (CUBE, lambda x: (x.float().double(), x.to(x), x.clone(), x.detach(), x.contiguous())),
    (CUBE, lambda x: (torch.zeros_like(x), x.new_ones(4), torch.full_like(x, 2), MASK.to(x))),
    (CUBE, lambda x: (torch.randn_like(x), F.dropout(x, 0.3), torch.dropout(x, 0.3, False))),
    (CUBE, lambda x: (x.transpose(0, -1), x.permute(2, 0, 1), x.mT, x.movedim(0, 2), x[None])),
    (CUBE, lambda x: (x.unsqueeze(-1).squeeze(-1), x.flatten(), x.view(-1, 5), x.reshape(6, 5))),
    (CUBE, lambda x: (x.view_as(x), x.view(torch.tensor(2), -1), x.expand(4, -1, -1, -1))),
    (CUBE, lambda x: (x[1:, :2, 3:], x[..., 1:4], x[:, None, 2:1], x.narrow(2, -3, 2))),
    (CUBE, lambda x: (x.chunk(2, axis=2), x.split([1, 2], 1), torch.split(x, 2, dim=-1))),
    (CUBE, lambda x: (torch.cat([x, -x], -1), torch.cat([x, x], axis=1), torch.stack([x, x], -2))),
    (CUBE, lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(repeats=3, dim=-1))),
    (CUBE, lambda x: (x.sum(), x.sum(1), x.mean((0, 2), keepdim=True), x.mean(axis=-1))),
    (CUBE, lambda x: ((x > 0).sum(), x.sum(axis=0, keepdims=True), torch.mean(input=x))),
    (CUBE, lambda x: (x.norm(), x.norm(1, 2), torch.norm(x, dim=0, keepdim=True))),
    (CUBE, lambda x: (torch.linalg.vector_norm(x, torch.inf), torch.linalg.vector_norm(x, 3, 1))),
    (CUBE, lambda x: (x.softmax(-1), F.log_softmax(x, dim=1), F.softmax(x, 0, dtype=x.dtype))),
    (CUBE, edited(lambda x: x.mul_(2).add_(1).relu_())),
    (CUBE, edited(lambda x: x[:1, 1:, 2:].mul_(3))),
    (CUBE, edited(lambda x: F.leaky_relu(F.dropout(x, 0.3, inplace=True), inplace=True))),
    (CUBE, edited(lambda x: x.transpose_(0, 2).unsqueeze_(1))),
    (CUBE, edited(lambda x: x.detach_())),
    ([(2, 3, 5), (3, 5)], lambda x, y: (x + y, y * x, torch.add(x, other=y, alpha=2))),
    ([(3, 5)], lambda w: (F.embedding(IDS % 3, w), F.embedding(IDS % 3, w, padding_idx=-1))),
    ([(5, 1)], lambda w: F.embedding(IDS, w, padding_idx=2)),
]
MAY_GATHER = [
    (CUBE, lambda x: (x.cumsum(1), x.max(1), x.argmax(), x.flip(0), x.var(-1), x.sort(1))),
    (CUBE, lambda x: (x[0], x[:, ::2], x[MASK], x[:, [2, 0]], x.select(2, -1), x.unbind(1), [*x])),
    (CUBE, lambda x: (x.view(5, 6), x.view(3, 2, 5), x.repeat(1, 2, 1), x.view(torch.int64))),
    (CUBE, lambda x: (x.amax(1), x.logsumexp((0, 2)), x.norm(0), torch.where(x > 0))),
    (CUBE, lambda x: (x.detach().frexp(), F.rrelu(x, training=True), torch.max(x, -x))),
    (CUBE, lambda x: (torch.tensor(x.equal(x)), torch.tensor(torch.equal(x, x.relu())))),
    (CUBE, lambda x: (torch.ops.shardwise_tests.relu(x.detach()), torch.ops.aten.sum(x, [1]))),
    (CUBE, lambda x: (torch.clone(input=x), torch.cat([x, MASK], 1), x.tensor_split(2, 2))),
    (CUBE, lambda x: torch.add(x.detach(), 1, out=torch.zeros_like(x))),
    (CUBE, lambda x: edited(lambda m: m.__ixor__(x > 0).__iand__(x < 1))(MASK.clone())),
    (CUBE, lambda x: edited(lambda m: m.__ior__(MASK))(x > 0)),
    (CUBE, edited(lambda x: x.__setitem__((0, 1), 7))),
    (CUBE, edited(lambda x: x.cumsum_(1).tril_())),
    (CUBE, edited(lambda x: x[1].mul_(2)[:, 3].zero_())),
    (CUBE, edited(lambda x: x.view(5, 6).relu_())),
    (CUBE, edited(lambda x: [row.detach().mul_(2) for row in x])),
    ([(2, 3, 5), (3, 5)], edited(lambda x, y: x.mul_(y).__setitem__(0, y))),
    ([(2, 3, 5), (1, 3, 1)], lambda x, y: (x / y, y - x, y.expand_as(x))),
    ([(3, 5), (3, 5)], lambda x, y: (torch.cat([x, y], 1), torch.einsum("ab,cb", x, y))),
    ([(2, 3, 5), (7, 5), (7,)], lambda x, w, b: (F.linear(x, w, b), F.linear(x, weight=w))),
    ([(5,), (2, 5)], lambda x, w: (F.linear(x, w), w @ x, x @ w.T)),
    ([(7,), (3, 5), (5, 7)], lambda b, x, w: (b.addmm(x, w), b.addmm(x, w, beta=2, alpha=3))),
    ([(2, 3, 5), (2, 5, 4)], lambda x, y: (x @ y, torch.bmm(x, mat2=y), x[:1] @ y, x[0] @ y)),
    ([(2, 3, 5), (2, 5, 4)], lambda x, y: torch.baddbmm(y[:, :1], x, y, beta=0.5)),
    ([(2, 3, 5), (5,)], lambda x, w: (F.layer_norm(x, [5], w, w), F.rms_norm(x, [5], w))),
    ([(5, 3)], lambda w: (torch.embedding(w, IDS), F.embedding(IDS, w, scale_grad_by_freq=True))),
    ([(3, 5)], lambda x: [F.cross_entropy(x, TARGET, reduction=r) for r in ("none", "sum")]),
    ([(3, 5)], lambda x: F.cross_entropy(x, TARGET, label_smoothing=0.1)),
    ([(3, 5)], lambda x: torch.autograd.grad(F.cross_entropy(x, TARGET), x, create_graph=True)),
    ([(3, 5)], lambda x: F.cross_entropy(x, TARGET, torch.arange(1.0, 6).double())),
    ([(3, 5)], lambda x: F.cross_entropy(x, x.softmax(1))),
    ([(3, 5)], lambda x: F.cross_entropy(x.masked_fill(BANNED, -torch.inf), TARGET)),
    ([(2, 2, 3)], lambda x: F.cross_entropy(x, IDS % 2, ignore_index=0)),
    (HEADS[:2], lambda q, k: (attend(q, k, -k, is_causal=True), attend(query=q, key=k, value=k))),
    ([(2, 3, 4, 2), (3, 4, 4)], lambda q, mask: attend(q, q, q, mask, scale=0.3)),
    ([(2, 6, 4, 2), (2, 2, 3, 2)], lambda q, k: attend(q, k, k, enable_gqa=True)),
    ([(2, 3, 4, 2), (2, 1, 3, 2)], lambda q, k: attend(q, k, k)),
]


def outcome(case, shapes, dims):
    """Results and gradients, with the operands as activations."""
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in shapes]
    for param, dim in zip(params, dims, strict=True):
        if dim is not None:
            sw.split(param, dim)
    results = leaves(case(*(param * 1 for param in params)))
    terms = [(each * torch.randn(each.shape)).sum() for each in results if each.requires_grad]
    if terms:
        sum(terms).backward()
    return [*results, *(param.grad for param in params)]


def splits_of(shapes):
    """The slow simulated device takes a third of the combinations of splits."""
    splits = itertools.product(*([None, *range(len(shape))] for shape in shapes))
    if EVERYTHING or not devices.simulating or len(shapes) == 1:
        return splits
    return [dims for dims in splits if sum(dim + 1 for dim in dims if dim is not None) % 3 == 1]


def checking(shapes, case, may_gather):
    def check(world):
        expected = outcome(case, shapes, [None] * len(shapes))
        gathers = []
        dispatch.observers[:] = [gathers.append]
        for dims in splits_of(shapes):
            assert_close(outcome(case, shapes, dims), expected)
            assert may_gather or not gathers, f"split along {dims}, gathered for {gathers}"

    written = case.__closure__[0].cell_contents if case.__closure__ else case
    check.__qualname__ = f"the case in line {written.__code__.co_firstlineno}"
    return check


@pytest.mark.parametrize("size", [1, 3])
def test_rules_keep_tensors_split(size):
    in_one_group(size, *(checking(*row, may_gather=False) for row in ALWAYS_SPLIT))


def test_every_other_call_is_right_too():
    in_one_group(3, *(checking(*row, may_gather=True) for row in MAY_GATHER))
