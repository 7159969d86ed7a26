"""Checkpoints that releases wrote. Their folders are never written again.

They hold small multiples of powers of two, which every processor computes alike.
"""

import argparse
import collections
import dataclasses
import enum
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import shardwise as sw
from tests.checkpoint.jobs import assert_same_bits
from tests.support.ranks import run_ranks

VERSION_1, VERSION_2 = (Path(__file__).parent / f"version_{number}" for number in (1, 2))


def test_format_version_1_stays_readable():
    """Two ranks saved it after one SGD step from 0, 1, 2, ... with gradients of 1."""

    def job(world):
        model = nn.Sequential(nn.Linear(13, 11), nn.BatchNorm1d(11))
        optimizer = torch.optim.SGD(model.parameters())
        assert sw.load(VERSION_1, model, optimizer) == {"step": 1}
        assert optimizer.param_groups[0]["lr"] == 0.5
        for param in model.parameters():
            assert param.flatten().tolist() == [n - 0.5 for n in range(param.numel())]
            assert torch.equal(optimizer.state[param]["momentum_buffer"], torch.ones_like(param))
        assert model[1].running_mean.tolist() == [world.rank] * 11
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(world.rank))

    run_ranks(2, job)


class Phase(enum.Enum):
    WARM = "warm"


@dataclasses.dataclass
class Progress:
    step: int
    phase: Phase


EXTRA = {
    "progress": Progress(2, Phase.WARM),
    "args": argparse.Namespace(data=Path("a/b"), seen=frozenset([3])),
    "recent": collections.deque([1.5], 4),
    "counts": collections.defaultdict(int, a=1),
}


class Trace:
    def __init__(self, param):
        self.total = torch.zeros_like(param).t()


class Tracing(torch.optim.Optimizer):
    """Needs whole tensors, keeps objects, and counts in an attribute."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.25})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            for param in group["params"]:
                trace = self.state[param].setdefault("trace", Trace(param))
                trace.total += param.grad.t() + param.grad.max()
                param -= trace.total.t() * group["lr"] * self.calls


class Counting(torch.optim.Optimizer):
    """Wraps the sharded optimizer, and adds state of its own."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0

    def step(self):
        self.count += 1
        for _ in range(self.count):
            self.inner.step()

    def state_dict(self):
        return self.inner.state_dict() | {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved.pop("count")
        self.inner.load_state_dict(saved)


def build(shard=lambda _, optimizer: optimizer):
    model = nn.ModuleDict({"a": nn.Linear(13, 11), "b": nn.Linear(7, 5), "c": nn.BatchNorm1d(3)})
    with torch.no_grad():
        for param in model.parameters():
            param.copy_(torch.arange(param.numel()).view(param.shape))
    first = torch.optim.SGD(model["a"].parameters(), lr=0.5, momentum=0.5)
    second = Tracing(model["b"].parameters())
    return model, [Counting(shard(model["a"], first)), shard(model["b"], second)]


def advance(model, optimizers, steps):
    for step in steps:
        for layer in model["a"], model["b"]:
            layer(torch.arange(layer.in_features) + float(step)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return sw.full_state_dict(model)


def write_version_2(world, path):
    model, optimizers = build(sw.shard)
    advance(model, optimizers, range(2))
    model["c"].running_mean.fill_(world.rank)
    torch.manual_seed(world.rank)
    sw.save(path, model, optimizers, extra=EXTRA | {"own": numpy.arange(3) + world.rank})


@pytest.mark.parametrize("size", [2, 3])
def test_format_version_2_stays_readable(size):
    """Two ranks ran `write_version_2`."""

    def job(world):
        model, optimizers = build(sw.shard)
        torch.manual_seed(100 + world.rank)  # ranks that share a stream would go on sharing it
        extra = sw.load(VERSION_2, model, optimizers)
        source = world.rank if size == 2 else 0
        assert extra.pop("own").tolist() == [source, source + 1, source + 2]
        assert extra == EXTRA
        if world.rank < 2:
            generator = torch.Generator().manual_seed(world.rank)
            assert torch.rand(()) == torch.rand((), generator=generator)
        assert model["c"].running_mean.tolist() == [source] * 3
        model["c"].running_mean.zero_()
        assert_same_bits(advance(model, optimizers, range(2, 4)), advance(*build(), range(4)))

    run_ranks(size, job)


def test_a_model_that_the_first_release_pickled_whole_still_runs():
    """From `torch.save(model)` inside `gathered`, with the hooks of stage 3, of `compute_dtype`
    and of a large layer.
    """

    def job(_):
        model = torch.load(Path(__file__).with_name("pickled_model.pt"), weights_only=False)
        model(torch.ones(1, 3)).sum().backward()
        return model(torch.ones(1, 3)).tolist(), model[0].weight.grad.tolist()

    assert run_ranks(1, job, transport=None) == [([[4, 13]], [[1, 1, 1]] * 2)]
