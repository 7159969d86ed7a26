"""Ranks with different numbers of batches."""

import contextlib
from functools import partial

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import LambdaLR

import shardwise as sw
from tests.support.ranks import TRANSPORTS, rank_outcomes, run_ranks
from tests.support.training import assert_same_weights, loss_of, sgd, sharded, small_model

BATCHES = (2, 5, 0)  # the first rank is not the last to finish, and one has no data at all


def our_clipping(model, optimizer):
    if isinstance(optimizer, sw.ShardedOptimizer):
        return optimizer.clip_grad_norm_(0.1)
    return torch_clipping(model, optimizer)


def torch_clipping(model, _):
    return clip_grad_norm_(model.parameters(), 0.1)


def normalising(model, _):
    clip_grad_value_(model.parameters(), 0.05)
    for param in model.parameters():
        param.grad.div_(param.grad.pow(2).sum().sqrt() + 1)
    sw.full_grad(model[0].weight)


def epoch(model, optimizer, scheduler, losses, edit=None, zero_first=False, set_to_none=True):
    for loss in losses:
        if zero_first:
            optimizer.zero_grad(set_to_none)
        loss().backward()
        if edit:
            edit(model, optimizer)
        optimizer.step()
        scheduler.step()
        if not zero_first:
            optimizer.zero_grad(set_to_none)


def mean_loss(model, step):
    """A rank without a batch counts as zero."""
    ranks = [rank for rank, count in enumerate(BATCHES) if step < count]
    return loss_of(model, ranks, step) * len(ranks) / len(BATCHES)


def two_epochs(world, options, **loop):
    model, optimizer = sharded(small_model(), **options)
    plain = small_model()
    reference = options.get("make_optimizer", sgd)(plain.parameters())
    ours, theirs = (LambdaLR(each, lambda step: 0.8**step) for each in (optimizer, reference))
    own = [partial(loss_of, model, [world.rank], step) for step in range(BATCHES[world.rank])]
    means = [partial(mean_loss, plain, step) for step in range(max(BATCHES))]
    for _ in range(2):
        with optimizer.join(ours):
            epoch(model, optimizer, ours, own, **loop)
        epoch(plain, reference, theirs, means, **loop)
    assert_same_weights(model, plain)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_uneven_epochs_match_one_process(stage, transport):
    def job(world):
        options = {"stage": stage}
        two_epochs(world, options, edit=our_clipping, zero_first=True)
        two_epochs(world, options, edit=torch_clipping, set_to_none=False)
        if transport == "shared":
            two_epochs(world, options, edit=normalising, zero_first=True, set_to_none=False)
            two_epochs(world, options | {"make_optimizer": torch.optim.Adafactor})
            two_epochs(world, options | {"step_in_backward": True})

    run_ranks(3, job, transport=transport, timeout=180)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_rank_may_finish_in_the_middle_of_accumulating(stage):
    def job(world):
        model, optimizer = sharded(small_model(), stage=stage)
        scaler = sw.GradScaler(growth_interval=1)
        with optimizer.join(scaler):
            for micro in range((3, 6)[world.rank]):
                with contextlib.nullcontext() if micro % 2 else optimizer.no_sync():
                    scaler.scale(loss_of(model, [world.rank], micro)).backward()
                if micro % 2:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad(set_to_none=False)
        plain = small_model()
        reference = sgd(plain.parameters())
        for micro in range(6):
            ranks = [0, 1] if micro < 3 else [1]
            (loss_of(plain, ranks, micro) * len(ranks) / 2).backward()
            if micro % 2:
                reference.step()
                reference.zero_grad()
        assert_same_weights(model, plain)
        return scaler.get_scale()

    assert run_ranks(2, job) == [2.0**19] * 2


def test_what_a_finished_rank_cannot_repeat_is_an_error():
    def job(world):
        model, optimizer = sharded(small_model(), stage=2)
        with optimizer.join():
            for step in range(world.rank):
                loss_of(model, [world.rank], step).backward()
                model[0].weight.grad = model[0].weight.grad * 2
                optimizer.step()

    assert [type(each) for each in rank_outcomes(2, job)] == [sw.DivergenceError] * 2
