"""A repeat computes what forward did, whatever the block or the loop has changed since."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import shardwise as sw
from tests.activations.test_recompute import WIDTH, Plain, Stack, count_runs, loss_of, train
from tests.support.checks import warnings
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_gradients, assert_same_weights, sgd


class Codebook(Plain):
    """Torch does not count writes through `.data`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(2000, WIDTH))

    def forward(self, x, cache):
        x = x + self.codes[0]
        self.codes.data.mul_(0.5)
        return super().forward(x)


class OwnGenerators(Plain):
    def __init__(self):
        super().__init__()
        self.generators = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)

    def forward(self, x, cache):
        return super().forward(x * sum(each.random() for each in self.generators))


class Forgiving(Plain):
    def forward(self, x, cache):
        with contextlib.suppress(Exception):
            return super().forward(x)
        return x


class Graph:
    """Like the data objects of graph libraries."""

    def __init__(self, nodes):
        self.nodes = nodes

    def __call__(self):
        return self.nodes

    def to_dict(self):
        return vars(self)


class Convolution(Plain):
    def forward(self, graph):
        graph.nodes = super().forward(graph())
        return graph


class GraphStack(Stack):
    def __init__(self):
        super().__init__(Convolution)

    def forward(self, x):
        return nn.Sequential(*self.blocks)(Graph(self.first(x))).nodes.square().mean()


def usual(model):
    return loss_of(model, 0)


def frozen_for_a_while(model):
    model.blocks.requires_grad_(False)
    loss = usual(model)
    model.blocks.requires_grad_(True)
    return loss


def hooked_for_a_while(model):
    with model.blocks[1].up.register_forward_hook(lambda _, __, output: 2 * output):
        return usual(model)


def with_other_weights(model):
    bias = {"blocks.1.up.bias": torch.ones(23)}
    torch.manual_seed(0)
    return torch.func.functional_call(model, bias, torch.randn(5, WIDTH))


class Decaying(Plain):
    def forward(self, x, cache):
        with torch.no_grad():
            self.up.bias.mul_(0.5)
        return super().forward(x)


class DecayingUncounted(Plain):
    def forward(self, x, cache):
        self.up.bias.data.mul_(0.5)
        return super().forward(x)


CASES = [
    (lambda: Stack(Codebook), usual),
    (lambda: Stack(OwnGenerators), usual),
    (lambda: Stack(Forgiving), usual),
    (GraphStack, usual),
    (Stack, frozen_for_a_while),
    (Stack, hooked_for_a_while),
    (Stack, with_other_weights),
]


@pytest.mark.parametrize("stage", [1, 3])
def test_gradients_and_buffers_are_those_of_one_process(stage):
    def job(_world):
        for build, forward in CASES:
            plain, model = build(), build()
            sw.shard(model, sgd(model.parameters()), stage=stage, recompute=True)
            runs = count_runs(model)
            for each in plain, model, plain, model:
                forward(each).backward()
            assert len(runs) >= 2 * 8 - 1
            assert_same_gradients(model, plain, 1e-5)
            assert_same_weights(model, plain)

    run_ranks(2, job, transport="gloo")


def test_a_block_that_writes_its_weights_keeps_its_activations():
    def job(_world):
        for kind, stage in itertools.product([Decaying, DecayingUncounted], [2, 3]):
            plain, model = Stack(kind), Stack(kind)
            optimizer = sw.shard(model, sgd(model.parameters()), stage=stage, recompute=True)
            with warnings() as said:
                train(model, optimizer, [0])
            assert_same_weights(model, train(plain, sgd(plain.parameters()), [0]))
        return said

    assert "writes to its weights" in str(run_ranks(2, job, transport="gloo")[0])


class Tempered(Plain):
    temperature = 1.0

    def forward(self, x, cache):
        return super().forward(x / Tempered.temperature)


@pytest.mark.parametrize("transport", ["gloo", "simulated"])
def test_a_global_that_changes_on_one_rank_raises_on_all_before_the_update(transport):
    def job(world):
        for options in {"stage": 1, "recompute": True}, {"recompute": 0.2, "memory": "1GB"}:
            plain, model = Stack(Tempered), Stack(Tempered)
            optimizer = sw.shard(model, sgd(model.parameters()), **options)
            stepper = sgd(plain.parameters())
            for _ in range(2):  # in the first step, and in a later one
                loss = usual(model)
                Tempered.temperature = 1 + world.rank / 100
                loss.backward()
                Tempered.temperature = 1.0
                with pytest.raises(sw.ShardwiseError, match="rank 1: Tempered computed other"):
                    optimizer.step()
                optimizer.zero_grad()
                train(model, optimizer, [0])
                assert_same_weights(model, train(plain, stepper, [0]))

    run_ranks(2, job, transport=transport)


class Dealing(Plain):
    """As a kernel does that gives each token its slot by an atomic counter."""

    calls = itertools.count()

    def forward(self, x, cache):
        order = torch.arange(len(x), device=x.device).roll(next(Dealing.calls))
        return super().forward(x.sin().sin()[order])[order.argsort()]


class Rounding(Plain):
    """A sum in 16 bits, in any order, before a norm in 32."""

    calls = itertools.count()

    def forward(self, x, cache):
        low = self.up(x).bfloat16().sin()
        return x + self.down((low.float() * (1 + next(Rounding.calls) % 3 / 256)).sin())


def test_kernels_that_work_in_any_order_raise_nothing():
    def job(_world):
        for kind in Dealing, Rounding:
            model = Stack(kind)
            train(model, sw.shard(model, sgd(model.parameters()), recompute=True), [0])

    run_ranks(1, job, transport="simulated")
