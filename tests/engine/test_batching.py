"""Small gradients wait in `param.grad` to be collected together, and their handles are reused."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._grads import cpu_direct
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_gradients, loss_of, sharded, small_model


@pytest.mark.parametrize("stage", [1, 2])
def test_a_waiting_gradient_survives_one_that_is_written_into_the_bucket(stage, monkeypatch):
    monkeypatch.setattr(cpu_direct, "SMALLEST_WEIGHT", 1)

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(100, 100))

    def loss(model, rank):
        hidden = model[0](torch.full((2, 4), rank + 1.0))
        return checkpoint(lambda x: x @ model[0].weight, hidden, use_reentrant=True).sum()

    def job(world):
        (model, _optimizer), plain = sharded(build(), stage=stage), build()
        loss(model, world.rank).backward()
        for rank in range(2):
            (loss(plain, rank) / 2).backward()
        torch.testing.assert_close(sw.full_grad(model[0].weight), plain[0].weight.grad)

    run_ranks(2, job)


def test_a_handle_that_is_held_in_any_way_is_not_reused():
    def job(world):
        (model, optimizer), plain = sharded(small_model(), stage=2), small_model()
        loss_of(model, [world.rank]).backward()
        loss_of(plain, range(2)).backward()
        first, second, third = list(model.parameters())[:3]
        holder = torch.zeros_like(third)
        held, view, holder.grad = first.grad, second.grad.detach(), third.grad
        expected = [param.grad.norm() for param in plain.parameters()][:3]
        optimizer.zero_grad()
        plain.zero_grad()
        loss_of(model, [world.rank], 1).backward()
        loss_of(plain, range(2), 1).backward()
        torch.testing.assert_close([each.norm() for each in (held, view, holder.grad)], expected)
        assert_same_gradients(model, plain)

    run_ranks(2, job)
