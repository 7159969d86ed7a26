"""Optimizers that couple parameters are refused, and finding that out changes nothing."""

import copy
import functools
import random

import pytest
import torch

import shardwise as sw
from shardwise._optim.probe import require_independent
from tests.engine import custom_optimizers as custom
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, loss_of, sharded, small_model, train

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (custom.GlobalTrustRatio, "depends on the others"),
        (custom.GlobalClip, "depends on the others"),
        (custom.ClipsVectorsTogether, "depends on the others"),
        (custom.Prodigy, "depends on the others"),
        (custom.Sam, "without a closure"),
        (custom.OptionalSam, "several times"),
    ],
)
@pytest.mark.parametrize("lr", [0.05, 0.0, 1e-8])
def test_refuses_by_name(kind, reason, lr):
    model = small_model()
    for frozen in False, True:
        model[1:].requires_grad_(not frozen)
        with pytest.raises(sw.ShardwiseError, match=f"{kind.__name__} cannot be .*{reason}"):
            require_independent(kind(model.parameters(), lr=lr), CPU, ())


@pytest.mark.parametrize(
    "kind",
    [
        custom.Noisy,
        custom.Lookahead,
        custom.CountsSteps,
        custom.KeepsItsOwnList,
        custom.AssignsData,
    ],
)
def test_leaves_everything_as_it_was(kind):
    model = small_model()
    model.extend([torch.nn.Linear(5, 5) for _ in range(4)])  # more than the probe samples
    optimizer = kind(model.parameters())
    train(model, optimizer, [0], steps=1)
    loss_of(model, [0]).backward()
    pending = loss_of(model, [0])

    def everything():
        tensors = [(param, param.grad) for param in model.parameters()]
        return copy.deepcopy((tensors, optimizer.state_dict(), torch.get_rng_state()))

    before, python_state = everything(), random.getstate()
    assert require_independent(optimizer, CPU, ()) == (kind is custom.Noisy)
    assert repr(everything()[1]) == repr(before[1])
    torch.testing.assert_close(everything()[::2], before[::2], rtol=0, atol=0)
    assert random.getstate() == python_state
    pending.backward()  # autograd has seen no write either


def test_after_a_refusal_the_model_can_be_sharded_with_another_optimizer():
    def job(world):
        for stage in 1, 2, 3:
            with sw.sharded_init() if stage == 3 else torch.enable_grad():
                model = small_model()
            with pytest.raises(sw.ShardwiseError, match="GlobalClip cannot be sharded"):
                sharded(model, custom.GlobalClip, stage=stage)
            make = functools.partial(custom.Lars, lr=0.1)
            train(*sharded(model, make, stage=stage), [world.rank])
            plain = small_model()
            assert_same_weights(model, train(plain, make(plain.parameters()), range(2)))

    run_ranks(2, job)
