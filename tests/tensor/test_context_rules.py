"""Operators on a split sequence give one process's values and gradients, without a gather."""

import pytest
import torch
import torch.nn.functional as F

from shardwise._comm.world import current_mesh
from shardwise._layout.ownership import Ownership
from shardwise._tensor import dispatch
from shardwise._tensor.tensor import split_along, whole_of
from tests.tensor.context_cases import on_ranks


def written(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def through_a_view(x, where):
    x = x.clone()
    x[where].mul_(3)
    return x


def shifted_copy(x):
    x = x.clone()
    return x[:, :-1].contiguous().mul_(2).sum() + x[:, 1:].reshape(-1, 6).mul_(3).sum() + x


def filled(x):
    buffer = x.new_empty(2, x.shape[1], 12)
    buffer[..., :6].copy_(x)
    buffer[..., 6:].copy_(x.sin())
    assert buffer.requires_grad
    return buffer


def experts(x, w):
    rows, chosen = x.flatten(0, 1), labels(x).flatten() % 3
    total = torch.zeros_like(rows)
    (tokens,) = torch.where(chosen == 0)
    total.index_add_(0, tokens, rows[tokens] @ w * rows[tokens, 0, None])
    total[chosen == 1] += rows[chosen == 1].tanh() @ w
    return total


def scan(x, w):
    state, states, channels = 0, [], x.transpose(1, 2)
    for position in range(x.shape[1]):
        state = state * channels[:, :, position].sigmoid() + x[:, position] @ w
        states.append(state)
    return torch.stack(states, 1) + x


def labels(x, ignored=False):
    classes = torch.arange(x.shape[:2].numel()).view(x.shape[:2]) * 7 // 3 % 6
    return classes.masked_fill(classes == 2, -100) if ignored else classes


def entropy(x, **options):
    return F.cross_entropy(x.flatten(0, 1), labels(x, ignored=True).flatten(), **options)


def counts(x):
    best = x.flatten(0, 1).argmax(-1)
    weights = x.flatten(0, 1)[:, 0]
    return x.new_zeros(6).scatter_add_(0, best, weights) * torch.histc(best.double(), 6, 0, 6)


# Each takes a [2, length, 6] activation and a [6, 6] weight.
CASES = {
    "shift": lambda x, w: x[:, 1:] - x[:, :-1],
    "pad": lambda x, w: F.pad(x, (1, 0, 2, -1), value=3.0) * 2,
    "pad features": lambda x, w: F.pad(x, (1, 2)),
    "roll": lambda x, w: x.roll(3, 1) + x.roll(1, -1) + torch.roll(x, shifts=-1, dims=1),
    "class token": lambda x, w: torch.cat([w[:2, None], x], 1),
    "first and last": lambda x, w: x[:, 0] * x[:, -1],
    "topk": lambda x, w: x.topk(2)[0] * torch.topk(x, 2, dim=-1).indices,
    "max": lambda x, w: x.max(-1).values + x.min(0, keepdim=True)[1][..., 0] + x.argmax(2),
    "of two": lambda x, w: torch.max(x, x.flip(-1)) + x.sort().values.cumsum(-1),
    "over all": lambda x, w: x * x.detach().max() * (x > 0).any(1, keepdim=True),
    "statistics": lambda x, w: x.var(-1, keepdim=True) * F.normalize(x, dim=-1) + x.mean(1, True),
    "glu": lambda x, w: F.glu(x).repeat(1, 1, 2) * F.one_hot(x.argmax(-1), 6),
    "complex": lambda x, w: torch.view_as_real(torch.view_as_complex(x.unflatten(2, (3, 2))) * 1j),
    "gather": lambda x, w: x.log_softmax(-1).gather(-1, labels(x)[..., None]),
    "scatter": lambda x, w: torch.zeros_like(x).scatter_(2, x.topk(2).indices, x[..., :2]),
    "counts": lambda x, w: counts(x),
    "table": lambda x, w: w[x.argmax(-1)] + F.embedding(x.argmin(-1), w) + x,
    "mask": lambda x, w: x[labels(x) > 0] @ w,
    "columns": lambda x, w: x[..., [4, 0]] + x[[1, 0]][:, :, torch.tensor([1, 1])],
    "positions": lambda x, w: x[:, torch.tensor([-1, 0, 1, 1])],
    "pooled": lambda x, w: x[torch.arange(2), torch.tensor([-1, 1])],
    "write columns": lambda x, w: written(x, (..., slice(2)), x[..., 4:] * 2),
    "write a position": lambda x, w: written(x, (slice(None), -1), w[:2]),
    "write a mask": lambda x, w: written(x, labels(x) == 0, 0.5),
    "write a view": lambda x, w: through_a_view(x, (slice(None), 1)),
    "write a scanned view": lambda x, w: through_a_view(x.transpose(1, 2), (..., 1)),
    "copy a shift": lambda x, w: shifted_copy(x),
    "fill a buffer": lambda x, w: filled(x),
    "experts": experts,
    "scan": scan,
    "depthwise": lambda x, w: F.conv1d(x.mT, w[:, None, :3], w[0], padding=2, groups=6).mT @ w,
    "entropy": lambda x, w: entropy(x @ w),
    "weighted": lambda x, w: entropy(x, weight=w[0].detach().abs(), label_smoothing=0.1),
    "unreduced": lambda x, w: entropy(x, reduction="none") + entropy(x, reduction="sum"),
    "classes second": lambda x, w: F.nll_loss(x.mT, labels(x)),
    "probabilities": lambda x, w: F.cross_entropy(x.mT, (x @ w).softmax(-1).mT),
    "nothing counts": lambda x, w: F.cross_entropy(x.mT, labels(x) * 0 - 100),
    "regression": lambda x, w: F.mse_loss(x, x @ w) + F.smooth_l1_loss(x, x @ w, reduction="sum"),
    "divergence": lambda x, w: F.kl_div(x, (x @ w).softmax(-1), reduction="batchmean"),
    "dropout": lambda x, w: F.dropout(x, 0.5) * torch.empty_like(x).uniform_(),
}
GATHERING = {
    "running sum": lambda x, w: x.cumsum(1) @ w,
    "full convolution": lambda x, w: F.conv1d(x.mT, w[..., None].expand(6, 6, 3), padding=1),
    "strided": lambda x, w: x[:, ::2].flip(1),
}


def compare(name, function, length):
    given = [torch.randn(shape, dtype=torch.float64) for shape in [(2, length, 6), (6, 6)]]
    results, gathers = [], []
    for is_split in False, True:
        x, w = (each.clone().requires_grad_() for each in given)
        torch.manual_seed(1)
        dispatch.observers.append(gathers.append)
        try:
            out = function(split_along(x, current_mesh().context(), 1) if is_split else x, w)
        finally:
            dispatch.observers.pop()
        out = whole_of(out)
        (out * torch.arange(1, out.numel() + 1).view(out.shape).sin()).sum().backward()
        results.append([out, x.grad, w.grad])
    message = f"{name}, {length} tokens: {{}}".format
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-11, equal_nan=True, msg=message)
    assert bool(gathers) == (name in GATHERING), message(gathers)


def test_operators_match_one_process():
    checks = [
        lambda world, case=case, length=length: compare(*case, length)
        for case in (CASES | GATHERING).items()
        for length in (11, 2)
    ]
    on_ranks(3, checks, context_parallel=3)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_have_equal_work_under_a_causal_mask(ranks):
    for length in 0, 1, ranks - 1, 2 * ranks, 1001:
        owners = Ownership.zigzag(length, ranks)
        tokens, work = list(map(owners.count, range(ranks))), [0] * ranks
        for rank, start, _, count in owners.placed():
            work[rank] += sum(range(start + 1, start + count + 1))
        assert sum(tokens) == length and max(tokens) - min(tokens) <= 1
        assert max(work) - min(work) <= (length if length % (2 * ranks) else 0)
