"""Small gradients wait in `param.grad` to be collected together, and their handles are reused."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._grads import arrivals, cpu_direct
from shardwise._params.param import sharded_param
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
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


class Deep(nn.Module):
    """Enough tiny layers for their hooks to be muted, and for their gradients to go in one copy."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(60))

    def forward(self, rank, layers=range(60), in_backward=None):
        x = torch.full((2, 3), rank + 1.0, device=self.layers[0].bias.device)
        for index in layers:
            x = x + 0.1 * self.layers[index](x).tanh()
            if index == 50 and in_backward:
                x.register_hook(lambda _: in_backward(self))
        return x.square().mean()


def fail(_model):
    raise KeyError("in backward")


def double_from_now_on(model):
    model.layers[47].weight.register_hook(lambda grad: 2 * grad)


@pytest.mark.parametrize("stage", [1, 2, 3] if EVERYTHING else [2])
def test_muted_gradients_arrive_whatever_the_next_pass_does(stage, monkeypatch):
    paths = [range(60), range(44, 48), range(59, 39, -1), range(40, 60, 2)]
    calls = []
    monkeypatch.setattr(arrivals.EmptyBatch, "is_running", lambda: calls.append(None))

    def job(world):
        plain, found, expected = Deep(), [], []
        model, optimizer = sharded(Deep(), stage=stage, **{"units": []} if stage == 3 else {})

        def compare(*passes):
            for options in passes:
                model(world.rank, **options).backward()
                for rank in range(2):
                    once = options if rank == 0 else options | {"in_backward": None}
                    (plain(rank, **once) / 2).backward()
            # Nothing here makes the ranks sync, which would find a gradient that was overlooked.
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                assert (ours.grad is None) == (theirs.grad is None)
                if theirs.grad is not None:
                    sparam = sharded_param(ours)
                    own = ours.grad.source.local if stage > 1 else sparam.cut(ours.grad)
                    found.append(own.clone())
                    expected.append(sparam.cut(theirs.grad))
            optimizer.zero_grad()
            plain.zero_grad()

        compare({})
        calls.clear()
        compare({})
        assert len(calls) < 20  # each of 120 hooks would ask
        with pytest.raises(KeyError):
            model(world.rank, in_backward=fail).backward()
        optimizer.zero_grad()
        compare({"layers": range(44, 48)})  # only those that were muted when it raised
        for layers in paths:
            compare({"layers": layers})
        compare({})
        compare({"in_backward": double_from_now_on})
        compare({})
        compare({}, {})
        torch.testing.assert_close(torch.cat(found), torch.cat(expected))

    run_ranks(2, job)
