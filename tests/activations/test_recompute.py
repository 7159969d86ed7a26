"""`recompute=`: the same weights and buffers as one process, from fewer saved bytes."""

import copy
import dataclasses
import gc
import pickle
import random
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._activations.recompute import Recompute
from tests.params import families
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, sgd

WIDTH = 11


@dataclasses.dataclass(slots=True)
class Cache:
    entries: list = dataclasses.field(default_factory=list)


class Block(nn.Module):
    """It draws random numbers, and changes its buffers, its attributes and a cache."""

    def __init__(self):
        super().__init__()
        self.up = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, 23))
        self.norm, self.down = nn.BatchNorm1d(23, affine=False), nn.Linear(23, WIDTH)
        self.calls, self.own_cache = 0, Cache()

    def forward(self, x, cache):
        self.calls += 1
        self.own_cache.entries.append(self.calls)
        hidden = self.up(x)
        cache.entries.append(hidden)
        hidden = sum(cache.entries) * (random.random() + 1 / self.calls)
        return x + self.down(nn.functional.dropout(self.norm(hidden).tanh(), 0.3))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 23), nn.Linear(23, WIDTH)

    def forward(self, x, cache=None):
        return x + self.down(self.up(x).sin())


class InPlace(Plain):
    def forward(self, x, cache=None):
        return super().forward(x.mul_(0.5))


class SelfCheckpointing(Plain):
    def forward(self, x, cache=None):
        return checkpoint(super().forward, x, use_reentrant=False)


class Stack(nn.Module):
    def __init__(self, kind=Plain, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.reentrant = nn.Linear(WIDTH, WIDTH), reentrant
        self.blocks = nn.ModuleList(kind() for _ in range(4))

    def forward(self, x):
        x, cache = self.first(x), Cache()
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x, cache=cache)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x.square().mean()


def loss_of(model, rank, step=0):
    torch.manual_seed(10 * step + rank)
    random.seed(10 * step + rank)
    return model(torch.randn(5 + rank, WIDTH))


def train(model, optimizer, ranks, backward=torch.Tensor.backward):
    for step in range(2):
        backward(sum(loss_of(model, rank, step) for rank in ranks) / len(ranks))
        optimizer.step()
        optimizer.zero_grad()
    return model


def count_runs(model):
    runs = []
    for index, block in enumerate(model.blocks):
        block.up.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    return runs


def twice(loss):
    loss.backward(retain_graph=True)
    loss.backward()


@pytest.mark.parametrize("transport", ["gloo", "simulated"])
def test_families_train_as_in_one_process(transport):
    def job(world):
        names = ["gpt2", "t5", "mixtral", "mamba", "convnext"] if transport == "gloo" else ["llama"]
        for index, family in enumerate(names):
            plain, model = families.build(family), families.build(family)
            families.train(family, plain, families.sgd(plain.parameters()), range(world.size))
            stage = 3 - index % 3
            optimizer = sw.shard(model, families.sgd(model.parameters()), stage=stage, recompute=1)
            assert_same_weights(families.train(family, model, optimizer, [world.rank]), plain, 1e-5)

    run_ranks(2, job, transport=transport)


def test_a_repeat_sees_the_state_of_the_first_run_and_leaves_no_trace():
    def job(world):
        def under_autocast(model, rank, step):
            with torch.autocast(world.device.type, torch.bfloat16):
                return loss_of(model, rank, step)

        for stage, loss in (1, under_autocast), (3, loss_of):
            plain, model = Stack(Block), Stack(Block)
            sw.shard(model, sgd(model.parameters()), stage=stage, recompute=True)
            runs, draws = count_runs(model), []
            for each in plain, model:
                twice(loss(each, 0, 0) + loss(each, 0, 1))
                draws.append((random.random(), torch.rand(()).item()))
            assert len(runs) == 2 * 4 * 3 and draws[0] == draws[1]
            assert [block.own_cache.entries for block in model.blocks] == [[1, 2]] * 4
            torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
            for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(sw.full_grad(mine), theirs.grad)

    run_ranks(1, job)


def test_the_chosen_blocks_run_once_more_and_gather_nothing_more():
    def job(world):
        for build, options, repeated in [
            (Stack, {"recompute": True}, 8),
            (Stack, {"recompute": 0.3}, 4),
            (Stack, {"recompute": True, "units": [nn.Linear]}, 8),
            (Stack, {"recompute": True, "units": ["first"]}, 8),
            (Stack, {"recompute": True, "step_in_backward": True}, 8),
            (lambda: Stack(InPlace), {"recompute": True}, 7),
            (lambda: Stack(SelfCheckpointing), {"recompute": True}, 8),
            (lambda: Stack(reentrant=False), {"recompute": True}, 8),
            (lambda: Stack(reentrant=True), {"recompute": True}, 8),
        ]:
            plain, collectives = build(), []
            train(plain, sgd(plain.parameters()), range(world.size))
            for changes in {"recompute": False}, {}:
                model = build()
                optimizer = sw.shard(model, sgd(model.parameters()), **options | changes)
                runs, before = count_runs(model), optimizer.stats()["collectives"]
                train(model, optimizer, [world.rank])
                collectives.append(optimizer.stats()["collectives"] - before)
            assert len(runs) == 8 + repeated, options
            assert collectives[0] == collectives[1], options
            assert_same_weights(model, plain)

    run_ranks(2, job, transport="gloo")


def test_compiled_code_is_repeated_as_compiled():
    def job(world):
        plain = Stack()
        train(plain, sgd(plain.parameters()), [0])
        for how in "in place", "wrapped", "whole":
            torch.compiler.reset()
            model = Stack()
            optimizer = sw.shard(model, sgd(model.parameters()), stage=2, recompute=True)
            for index, block in enumerate(model.blocks):
                if how == "in place":
                    block.compile(backend="aot_eager", fullgraph=True)
                elif how == "wrapped":
                    model.blocks[index] = torch.compile(block, backend="aot_eager")
            train(
                torch.compile(model, backend="aot_eager") if how == "whole" else model,
                optimizer,
                [0],
            )
            torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))

    run_ranks(1, job)


def test_activations_are_freed_and_so_is_the_model():
    def job(world):
        gc.disable()
        model, hidden = Stack(), []
        sw.shard(model, sgd(model.parameters()), stage=1, recompute=True)
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            loss_of(twin, 0).backward()
        model.blocks[0].up.register_forward_hook(
            lambda _, __, output: hidden.append(weakref.ref(output.untyped_storage()))
        )
        loss = loss_of(model, 0)
        assert hidden[0]() is None
        sw.shard(model, sgd(model.parameters()), stage=1)
        loss = loss_of(model, 0)
        assert hidden[1]() is not None
        sw.shard(model, sgd(model.parameters()), stage=1, recompute=True)
        loss, block = loss_of(model, 0), weakref.ref(model.blocks[0])
        del model, loss
        assert block() is None

    run_ranks(1, job)


def test_a_block_that_depends_on_something_else_raises():
    def job(world):
        rows = [5]

        class Fickle(Plain):
            def forward(self, x, cache):
                return x + super().forward(x[: rows[0]]).sum()

        model = Stack(Fickle)
        sw.shard(model, sgd(model.parameters()), recompute=True)
        loss, rows[0] = loss_of(model, 0), 3
        with pytest.raises(sw.ShardwiseError, match="Fickle could not be recomputed"):
            loss.backward()

    run_ranks(1, job)


def test_it_works_without_sharding_and_without_values():
    def job(_rank):
        for context in FakeTensorMode(), torch.device("meta"):
            with context:
                model = Stack()
                runs = count_runs(model)
                Recompute(model, 0.5)
                model(torch.ones(3, WIDTH)).backward()
            assert runs == [0, 1, 2, 3, 1, 0]

    run_ranks(1, job, transport=None)
