"""`weighted` against one process that takes the mean over all tokens."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._grads import cpu_direct
from tests.params.checks import case, refused
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_gradients,
    assert_same_weights,
    batch,
    sgd,
    sharded,
    small_model,
)

COUNTS = [(7, 1, 3), (0, 5, 0), (2, 0, 6)]  # of each micro-batch, by rank


def errors(model, rank, index):
    """Each row's loss, and which rows count."""
    inputs, targets = batch(rank, index)
    return (model(inputs) - targets).square().mean(1), torch.arange(7) < COUNTS[index][rank]


def masked_mean(model, rank, index):
    losses, mask = errors(model, rank, index)
    return (losses * mask).sum() / mask.sum()


def weighted_sum(model, rank, index):
    losses, mask = errors(model, rank, index)
    return (losses * (mask / mask.sum())).sum()


def cross_entropy(model, rank, index):
    inputs, targets = batch(rank, index)
    labels = targets.argmax(1).masked_fill(torch.arange(7) >= COUNTS[index][rank], -100)
    return nn.functional.cross_entropy(model(inputs), labels)


def in_chunks(model, rank, index):
    losses, mask = errors(model, rank, index)
    return sum(losses[row] * mask[row] / mask.sum() for row in [*range(7)] * 3) / 3


def over_all(mean, model, ranks, indices):
    counts = {(r, i): COUNTS[i][r] for r in ranks for i in indices if COUNTS[i][r]}
    return sum(mean(model, *each) * count for each, count in counts.items()) / sum(counts.values())


def count_of(rank, index):
    """The ranks give it in different forms."""
    count = COUNTS[index][rank]
    return [count, torch.tensor(count), torch.tensor([count], device="cpu")][(rank + index) % 3]


def test_the_gradient_is_that_of_the_mean_over_all_tokens():
    def job(world):
        for stage, mean in (1, masked_mean), (2, cross_entropy), (3, weighted_sum), (2, in_chunks):
            plain, (model, optimizer) = small_model(), sharded(small_model(), stage=stage)
            for index in range(3):
                with case((mean.__name__, index)):
                    (expected := over_all(mean, plain, range(3), [index])).backward()
                    loss = sw.weighted(mean(model, world.rank, index), count_of(world.rank, index))
                    loss.backward()
                    assert_same_gradients(model, plain)
                    torch.distributed.all_reduce(total := loss.detach().clone())
                    torch.testing.assert_close(total / 3, expected.detach())
                optimizer.zero_grad(), plain.zero_grad()

    run_ranks(3, job, transport="gloo")


@pytest.mark.parametrize(
    ("size", "layout"), [(1, {}), (2, {"replicas": 2}), (4, {"tensor_parallel": 2})], ids=str
)
def test_accumulation_gives_either_documented_mean(size, layout):
    def job(_rank):
        world, plain, model = sw.init(**layout), small_model(), small_model()
        if world.tensor_size > 1:
            sw.tensor_parallel(model, {"0.*": 0, "2.weight": 1})
        model, optimizer = sharded(model, stage=2)
        rank, ranks = world.data_rank, range(world.data_size)

        over_all(masked_mean, plain, ranks, range(3)).backward()
        total = sum(counts[rank] for counts in COUNTS)
        for index in range(3):
            with optimizer.no_sync() if index == 0 else contextlib.nullcontext():
                loss = masked_mean(model, rank, index)
                sw.weighted(loss, count_of(rank, index), total=total).backward()
        assert_same_gradients(model, plain)
        optimizer.zero_grad(), plain.zero_grad()

        for index in 0, 2:
            (over_all(masked_mean, plain, ranks, [index]) / 2).backward()
            (sw.weighted(masked_mean(model, rank, index), count_of(rank, index)) / 2).backward()
        assert_same_gradients(model, plain)

    run_ranks(size, job, transport=None)


def test_without_any_token_another_term_keeps_its_gradient():
    def job(world):
        plain, (model, optimizer) = small_model(), sharded(small_model())
        sum(plain(batch(rank)[0]).mean() / 2 for rank in range(2)).backward()
        for zero in 0, torch.tensor(0):
            output = model(batch(world.rank)[0]).mean()
            loss = sw.weighted(output * 0 / zero, zero)
            (loss + output).backward()
            assert loss == 0
            assert_same_gradients(model, plain)
            optimizer.zero_grad()

    run_ranks(2, job)


def test_nan_in_the_activations_of_an_empty_batch_reaches_no_gradient(monkeypatch):
    monkeypatch.setattr(cpu_direct, "SMALLEST_WEIGHT", 1)

    def pooled(model, rank, count, reentrant):
        hidden = model[:2](batch(rank)[0])[:count].sum(0, keepdim=True) / count
        rest = model[2:]
        return (checkpoint(rest, hidden, use_reentrant=True) if reentrant else rest(hidden)).mean()

    def job(world):
        for stage, reentrant in (1, False), (1, True), (2, False), (3, True):
            plain, (model, _) = small_model(), sharded(small_model(), stage=stage)
            for counts in (2, 2), (3, 0):
                for rank, count in enumerate(counts):
                    if count:
                        (pooled(plain, rank, count, False) * count / sum(counts)).backward()
                count = counts[world.rank]
                sw.weighted(pooled(model, world.rank, count, reentrant), count).backward()
            assert_same_gradients(model, plain)
        (model(batch(0)[0]).sum() * math.nan).backward()
        assert sw.full_grad(model[0].weight).isnan().all()

    run_ranks(2, job)


def test_a_rank_that_has_finished_counts_no_tokens():
    def job(world):
        plain, (model, optimizer) = small_model(), sharded(small_model(), stage=2)
        oracle = sgd(plain.parameters())
        for index, ranks in (0, [0, 1, 2]), (2, [0, 2]):
            over_all(masked_mean, plain, ranks, [index]).backward()
            oracle.step(), oracle.zero_grad()
        with optimizer.join():
            for index in [0] if world.rank == 1 else [0, 2]:
                loss = masked_mean(model, world.rank, index)
                sw.weighted(loss, count_of(world.rank, index)).backward()
                optimizer.step(), optimizer.zero_grad()
        assert_same_weights(model, plain)

    run_ranks(3, job)


@pytest.mark.usefixtures("simulated_ranks")
@pytest.mark.parametrize(("stage", "steady_from", "exchanges"), [(2, 2, 2), (3, 4, 4)])
def test_the_host_does_not_wait_and_seldom_meets(stage, steady_from, exchanges):
    """Stage 3 also serves other ranks at the end of forward, and in `weighted`."""
    if devices.is_over_gloo(2):
        pytest.skip("Gloo carries a GPU's tensors through the host")

    def job(world):
        model, optimizer = sharded(small_model(), stage=stage)
        group, (inputs, _) = optimizer._engine.group, batch(world.rank)
        counts = [3, 3, torch.tensor(world.rank), world.rank, torch.tensor(4, device="cpu")]
        for step, count in enumerate(2 * counts):
            before = group.exchanges - group.unawaited
            with devices.refusing_waits() if step > 1 else contextlib.nullcontext():
                sw.weighted(model(inputs).mean(), count).backward()
                optimizer.step()
                optimizer.zero_grad()
            assert step < steady_from or group.exchanges - group.unawaited - before == exchanges

    run_ranks(2, job)


def test_bad_arguments_are_refused_and_a_real_nan_is_kept():
    def job(world):
        loss = torch.ones((), dtype=torch.bfloat16)
        for bad in 1.0, torch.ones(2), torch.tensor(1):
            with refused("a mean loss"):
                sw.weighted(bad, 1)
        for bad in -1, math.nan, "3", None, torch.ones(2):
            with refused("one number from 0 up"):
                sw.weighted(loss, bad)
        with refused("this one included"):
            sw.weighted(loss, 3, total=2)
        with torch.inference_mode():
            torch.testing.assert_close(
                sw.weighted(loss, 1 + 2 * world.rank), loss * (0.5 + world.rank)
            )
        weight = torch.ones((), requires_grad=True)
        sw.weighted(weight * 2 * math.nan, torch.tensor(1)).backward()
        assert weight.grad.isnan()

        alone, _ = torch.distributed.new_subgroups(1)
        sw.DistributedFusedAdam(small_model().parameters(), process_group=alone)
        with refused("process_group of its own"):
            sw.weighted(loss, 1)

    run_ranks(2, job)
