"""Seeing what happens."""

import time

import pytest
import torch

from tests.support.ranks import run_ranks
from tests.support.training import sharded, small_model, train


def test_one_rank_can_print_the_layout():
    def job(world):
        model = small_model()
        model[0].requires_grad_(False)
        _, optimizer = sharded(model, torch.optim.AdamW, units=[model[2]])
        return str(optimizer) if world.is_main else None

    text = run_ranks(2, job)[0]
    assert "stage 3 over 2 ranks, on cpu with shared memory" in text
    assert "1,558 weights (1,040 trainable) in 8 tensors" in text
    assert "AdamW (lr 0.001) steps shards" in text


def test_waiting_for_a_slow_rank_is_counted():
    def job(world):
        model, optimizer = sharded(small_model(), stage=2)
        before = optimizer.stats()["seconds_waited"]
        time.sleep(world.rank)
        train(model, optimizer, [world.rank], steps=1)
        return optimizer.stats()["seconds_waited"] - before

    early, late = run_ranks(2, job)
    assert early > late >= 0


@pytest.mark.parametrize(("stage", "transport"), [(2, "shared"), (3, "shared"), (3, "gloo")])
def test_the_profiler_names_our_work(stage, transport):
    def job(world):
        model, optimizer = sharded(small_model(), stage=stage)
        with torch.profiler.profile() as profile:
            train(model, optimizer, [world.rank], steps=1)
        return {event.name for event in profile.events() if event.name.startswith("shardwise")}

    expected = {"shardwise::gather", "shardwise::reduce", "shardwise::update"}
    assert run_ranks(2, job, transport=transport) == [expected] * 2
