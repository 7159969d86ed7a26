"""What moves during backward, and how much waits."""

import contextlib
import mmap

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.support.comparison import at_both_stages, compare, each_step
from tests.support.ranks import TRANSPORTS, run_ranks
from tests.support.training import assert_same_gradients, loss_of, sgd, sharded

LAYERS, WIDTH = 30, 23
ORDERS = range(LAYERS - 1, -1, -1), range(LAYERS), range(0, LAYERS, 9), range(1, LAYERS - 1)


class Chain(nn.Module):
    """Each layer fills a bucket. `order` says which of them run, and when."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
        self.order, self.observe = range(LAYERS), lambda: None

    def forward(self, inputs):
        hidden = nn.functional.pad(inputs, (0, WIDTH - inputs.shape[1]))
        for index in self.order:
            hidden = hidden + 0.1 * self.layers[index](hidden)
            hidden.register_hook(lambda _: self.observe())
        return hidden[:, :5]


def stats_during_backward(model, optimizer, rank, key):
    seen = [optimizer.stats()[key]]
    model.observe = lambda: seen.append(optimizer.stats()[key])
    loss_of(model, [rank]).backward()
    return [*seen, optimizer.stats()[key]]


@at_both_stages
def test_reduction_overlaps_backward_and_no_sync_sends_nothing(world, stage):
    model, optimizer = sharded(Chain(), stage=stage)
    with model.no_sync():
        assert len(set(stats_during_backward(model, optimizer, world.rank, "bytes_sent"))) == 1
    start, *during, end = stats_during_backward(model, optimizer, world.rank, "bytes_sent")
    one_way = optimizer.stats()["weight_bytes"] * (world.size - 1) // world.size
    assert end - start == one_way * (2 if stage == 1 else 1)
    assert during[-1] - start == one_way * (LAYERS - 1) // LAYERS


@at_both_stages
def test_few_whole_buckets_wait_in_any_order(world, stage):
    model, optimizer = sharded(Chain(), stage=stage)
    whole = optimizer.stats()["weight_bytes"]
    limit = whole if stage == 1 else whole // world.size + 8 * whole // LAYERS
    for model.order in ORDERS:
        assert max(stats_during_backward(model, optimizer, world.rank, "gradient_bytes")) <= limit
        optimizer.zero_grad()


@at_both_stages
def test_ranks_may_use_other_layers_in_other_orders(world, stage):
    @each_step
    def each_its_own_way(model, optimizer, ranks, step):
        for rank in ranks:
            model.order = ORDERS[(rank + step) % len(ORDERS)]
            (loss_of(model, [rank], step) / len(ranks)).backward()

    compare(world, stage, each_its_own_way, Chain)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_large_buckets_are_summed_in_place(transport, monkeypatch):
    monkeypatch.setattr("shardwise._memory.buffers.ROOM_BYTES", 1 << 20)

    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(13, 1301), nn.Linear(1301, 1303), nn.Linear(1303, 5))

    def job(world):
        model, plain = wide(), wide()
        optimizer = sw.shard(model, sgd(model.parameters()), stage=2)
        for deferred, again in (False, False), (True, False), (False, True), (True, True):
            with optimizer.no_sync() if deferred else contextlib.nullcontext():
                loss_of(model, [world.rank]).backward()
            loss_of(plain, range(3)).backward()
            if again:
                loss_of(model, [world.rank], 1).backward()
                loss_of(plain, range(3), 1).backward()
            assert_same_gradients(model, plain)
            # The memory of the other ranks' shards has been given back.
            (grad_bucket,) = optimizer._engine.gradients.grad_buckets.values()
            others = grad_bucket._output.whole().view(3, -1)[
                [rank != world.rank for rank in range(3)]
            ]
            assert others.count_nonzero() * others.itemsize <= 2 * mmap.PAGESIZE
            optimizer.zero_grad()
            plain.zero_grad()

    run_ranks(3, job, transport=transport)
