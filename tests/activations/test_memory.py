"""`memory=`: the peak stays within the limit, and the weights are those of one process."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import shardwise as sw
from benchmarks import memory_limits
from tests.activations.test_recompute import WIDTH, Plain, Stack, count_runs
from tests.support import devices
from tests.support.checks import record_warnings
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, sgd

ROWS = 4000  # a block then saves 0.7 MB, and its input is 0.2 MB


def loss_of(model, rows, seed=0):
    torch.manual_seed(seed)
    return model(torch.randn(rows, WIDTH))


def train(model, optimizer, batches, steps=2):
    """`batches` maps ranks to their numbers of rows."""
    for step in range(steps):
        for rank, rows in batches.items():
            (loss_of(model, rows, 10 * step + rank) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def needed(build, rows, **options):
    """The peak that a budget expects when it has room for everything."""
    model = build()
    optimizer = sw.shard(model, sgd(model.parameters()), memory="50MB", **options)
    train(model, optimizer, {0: rows}, steps=1)
    return int(optimizer.stats()["expected_peak_bytes"])


@pytest.mark.parametrize(("transport", "stage"), [("gloo", 3), ("simulated", 2)])
def test_five_limits_hold_and_at_most_one_block_too_many_is_recomputed(transport, stage):
    def job(world):
        build = functools.partial(memory_limits.llama, width=16, layers=6, words=300)
        forward = functools.partial(memory_limits.predict, world, 200 if stage == 3 else 100)
        return memory_limits.sweep(world, build, forward, stage=stage)[2]

    for rows in run_ranks(2, job, transport=transport):
        assert all(row.passes for row in rows), rows
        assert len({row.recomputed for row in rows}) >= 4, rows


@pytest.mark.parametrize("transport", ["gloo", "simulated"])
def test_ranks_choose_for_their_own_batches_and_stay_in_step(transport):
    def job(world):
        batches, plain = {0: ROWS, 1: 9}, Stack()
        train(plain, sgd(plain.parameters()), batches)
        for options in {"stage": 1}, {}, {"units": [nn.Linear]}, {"step_in_backward": True}:
            limit = needed(Stack, ROWS, **options) - 1_200_000
            model = Stack()
            optimizer = sw.shard(model, sgd(model.parameters()), memory=limit, **options)
            runs = count_runs(model)
            train(model, optimizer, {world.rank: batches[world.rank]})
            assert_same_weights(model, plain)
            count = optimizer.stats()["recomputed_blocks"]
            assert count == (0 if world.rank else 2) and len(runs) == 2 * (4 + count), options
            assert f"{count} of 4 blocks recomputed" in str(optimizer)
            train(model, optimizer, {world.rank: 9}, steps=1)
            assert optimizer.stats()["recomputed_blocks"] == 0

    run_ranks(2, job, transport=transport)


class Communicating(Plain):
    def forward(self, x, cache=None):
        total = torch.ones(())
        torch.distributed.all_reduce(total)
        return super().forward(x * total)


def test_blocks_that_communicate_are_repeated_by_all_ranks():
    def job(world):
        build = functools.partial(Stack, Communicating)
        limit, model = needed(build, ROWS, stage=2) - 1_200_000, build()
        optimizer = sw.shard(model, sgd(model.parameters()), stage=2, memory=limit)
        kept = [loss_of(model, 9)][: world.rank]  # noqa: F841 (only one rank keeps this graph)
        train(model, optimizer, {world.rank: 9 if world.rank else ROWS})
        return optimizer.stats()["recomputed_blocks"]

    first, second = run_ranks(2, job, timeout=20)
    assert first == second > 0


def test_split_tensors_are_recomputed_together():
    def job(_rank):
        world = sw.init(tensor_parallel=2)
        build = functools.partial(memory_limits.llama, width=16, layers=3, words=301)
        ids = torch.randint(301, (1, 150), generator=torch.Generator().manual_seed(0))
        plain, model = build(), build()
        sw.tensor_parallel(model, example_inputs={"input_ids": ids, "labels": ids})
        optimizer = sw.shard(model, sgd(model.parameters()), memory="1GB")
        model(input_ids=ids, labels=ids)
        limit = "1GB" if world.rank else optimizer.stats()["expected_peak_bytes"] - 10_000
        optimizer = sw.shard(model, sgd(model.parameters()), memory=limit)
        for each, stepper in (plain, sgd(plain.parameters())), (model, optimizer):
            each(input_ids=ids, labels=ids).loss.backward()
            stepper.step()
        assert_same_weights(model, plain)
        return optimizer.stats()["recomputed_blocks"]

    first, second = run_ranks(2, job, transport=None, timeout=20)
    assert first == second > 0


def test_an_accelerator_then_offloads_without_waiting():
    class Deep(Stack):
        def __init__(self):
            super().__init__()
            self.blocks.extend(Plain() for _ in range(6))

    def job(world):
        plain = Deep()
        expected = train(plain, sgd(plain.parameters()), {0: ROWS, 1: ROWS})
        limit = needed(Deep, ROWS, recompute=True) - 1_000_000
        model = Deep()
        optimizer = sw.shard(model, sgd(model.parameters()), memory=limit)
        torch.accelerator.reset_peak_memory_stats()
        train(model, optimizer, {world.rank: ROWS})
        assert torch.accelerator.max_memory_allocated() <= limit
        assert optimizer.stats()["recomputed_blocks"] >= 9
        assert 0 < optimizer.stats()["offloaded_activation_bytes"] <= 8 * ROWS * WIDTH * 4
        assert_same_weights(model, expected, 1e-5)
        inputs = torch.randn(ROWS, WIDTH)
        with devices.refusing_waits():
            model(inputs).backward()
            optimizer.step()

    run_ranks(2, job, transport="simulated")


def test_two_forward_passes_share_the_limit():
    def job(world):
        limit, model = needed(Stack, ROWS), Stack()
        optimizer = sw.shard(model, sgd(model.parameters()), memory=limit)
        step = lambda: (loss_of(model, ROWS) + loss_of(model, ROWS, 1)).backward()  # noqa: E731
        assert memory_limits.LiveTensors(world.device).peak_of(step) <= limit
        assert optimizer.stats()["expected_peak_bytes"] <= limit

    run_ranks(1, job)


def test_a_head_in_the_list_of_blocks_is_chunked_and_not_recomputed():
    def job(world):
        head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3000))
        model = nn.Sequential(nn.Embedding(3000, WIDTH), Plain(), Plain(), head)
        optimizer = sw.shard(model, sgd(model.parameters()), memory="3MB")
        ids = torch.randint(3000, (500,))
        step = lambda: nn.functional.cross_entropy(model(ids), ids).backward()  # noqa: E731
        assert memory_limits.LiveTensors(world.device).peak_of(step) <= 3e6
        assert "the chunked loss, 0 of 2 blocks" in str(optimizer)

    run_ranks(1, job)


def test_room_is_made_for_logits_that_the_loop_builds_or_else_it_is_logged():
    def job(world):
        said, ids = record_warnings(), torch.randint(100, (ROWS,))

        def first_peak(limit):
            blocks = [Plain() for _ in range(8)]
            model = nn.Sequential(nn.Embedding(100, WIDTH), *blocks, nn.Linear(WIDTH, 100))
            optimizer = sw.shard(model, sgd(model.parameters()), memory=limit)
            step = lambda: model(ids).cumsum(1).sin().sum().backward()  # noqa: E731
            peak = memory_limits.LiveTensors(world.device).peak_of(step)
            return peak, optimizer.stats()["recomputed_blocks"]

        limit = first_peak("1GB")[0] - 1_000_000
        peak, recomputed = first_peak(limit)
        assert peak <= limit and recomputed and not any("step passes" in each for each in said)
        first_peak("5MB")
        assert any("the loop builds 1.60 MB of logits" in each for each in said)

    run_ranks(1, job)


@pytest.mark.parametrize("transport", ["gloo", "simulated"])
def test_if_nothing_fits_every_rank_says_so_before_the_step(transport):
    def job(world):
        model = Stack()
        before = copy.deepcopy(model)
        with pytest.raises(sw.ShardwiseError, match=r"Before any activations.*weights.*stage=3"):
            sw.shard(model, sgd(model.parameters()), stage=1, memory=5000)
        for options in {"stage": 2}, {"stage": 3}, {"stage": 2, "step_in_backward": True}:
            optimizer = sw.shard(model, sgd(model.parameters()), memory="1MB", **options)
            with pytest.raises(sw.ShardwiseError, match=r"rank 1.*saved activations.*shorter"):
                train(model, optimizer, {world.rank: ROWS if world.rank else 9})
            optimizer.zero_grad()
            assert_same_weights(model, before)
        train(model, optimizer, {world.rank: 9})
        assert_same_weights(model, train(before, sgd(before.parameters()), {0: 9, 1: 9}))

    run_ranks(2, job, transport=transport)


def test_an_accelerator_leaves_room_for_temporaries_that_it_has_seen():
    class Wasteful(Stack):
        def forward(self, x):
            loss = super().forward(x)
            torch.zeros(650_000)
            return loss

    def job(world):
        limit, model, peaks = needed(Stack, ROWS) + 500_000, Wasteful(), []
        optimizer = sw.shard(model, sgd(model.parameters()), memory=limit)
        for _ in range(3):
            train(model, optimizer, {0: ROWS}, steps=1)
            loss_of(model, 9).backward()  # it reads the peak when the next pass begins
            peaks.append(torch.accelerator.max_memory_allocated())
            torch.accelerator.reset_peak_memory_stats()
        assert peaks[0] > limit >= max(peaks[1:]), (limit, peaks)

    run_ranks(1, job, transport="simulated")


def test_a_batch_without_room_for_temporaries_that_were_seen_is_refused():
    def job(_world):
        limit, model = needed(Stack, ROWS, recompute=True) + 100_000, Stack()
        optimizer = sw.shard(model, sgd(model.parameters()), memory=limit)
        train(model, optimizer, {0: ROWS}, steps=1)
        torch.zeros(limit // 2)  # between the steps, which says nothing about a batch
        train(model, optimizer, {0: ROWS}, steps=1)
        torch.accelerator.reset_peak_memory_stats()
        model.blocks[0].register_forward_hook(lambda *_: torch.zeros(limit // 4).dim() and None)
        train(model, optimizer, {0: ROWS}, steps=1)
        with pytest.raises(sw.ShardwiseError, match=r"does not fit.*an earlier batch showed"):
            train(model, optimizer, {0: ROWS}, steps=1)

    run_ranks(1, job, transport="simulated")


def test_it_logs_once_and_leaves_copies_and_discarded_models_alone():
    def job(world):
        gc.disable()
        said, model = record_warnings(), Stack()
        optimizer = sw.shard(model, sgd(model.parameters()), stage=1, memory="1.5GiB")
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            loss_of(twin, 9).backward()
        assert "nothing is chosen" in str(optimizer)
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(3, 3))
        train(model, optimizer, {0: 9})
        assert len([each for each in said if "0 of 4 blocks recomputed" in each]) == 1
        assert optimizer.stats()["memory_limit_bytes"] == 3 << 29
        loss, block = loss_of(model, 9), weakref.ref(model.blocks[0])
        del model, optimizer, loss
        assert block() is None

    run_ranks(1, job)


def test_fake_tensors_are_counted_as_real_ones():
    def job(_world):
        real = needed(Stack, ROWS, recompute=0.5)
        with FakeTensorMode():
            assert needed(Stack, ROWS, recompute=0.5) == pytest.approx(real, rel=0.01)

    run_ranks(1, job)


def test_a_split_sequence_is_counted_recomputed_and_offloaded_by_its_local_tensors(simulated_ranks):
    def job(_rank):
        world = sw.init(context_parallel=2)
        build = functools.partial(memory_limits.llama, width=16, layers=8, words=40)
        ids = torch.arange(60 * 11).remainder(40).view(60, 11)

        def trained(model, optimizer):
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            return model

        def split(**options):
            sw.context_parallel(model := build())
            optimizer = sw.shard(model, sgd(model.parameters()), **options)
            gc.collect()
            torch.accelerator.reset_peak_memory_stats()
            return trained(model, optimizer), optimizer.stats()

        least = split(memory="3MB", recompute=True)[1]["expected_peak_bytes"]
        limit = least - 50_000
        model, stats = split(memory=limit if world.rank else "20MB")
        if world.rank:
            assert torch.accelerator.max_memory_allocated() <= limit
            assert stats["offloaded_activation_bytes"] > 0
        plain = build()
        assert_same_weights(model, trained(plain, sgd(plain.parameters())), 1e-5)
        return stats["recomputed_blocks"]

    first, second = run_ranks(2, job, transport=None)
    assert first == second >= 7
