"""`DistributedFusedAdam` against DDP with torch's Adam."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, loss_of, small_model, train

OPTIONS = {"lr": 1.0, "betas": (0.1, 0.2), "eps": 0.25, "weight_decay": 0.1}


class Layers(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(7, 7, bias=index % 3 == 0) for index in range(11))

    def forward(self, inputs):
        return sum((index + 1) * layer(inputs) for index, layer in enumerate(self)) / len(self)


def interleaved(model):
    params = list(model.parameters())
    return [{"params": params[1::2], "lr": 0.5}, {"params": params[::2]}]


def compare(world, no_sync=False, decoupled=True, both_step=True, **options):
    torch.manual_seed(world.rank)
    model = Layers()
    ddp = DistributedDataParallel(copy.deepcopy(model))
    reference = (torch.optim.AdamW if decoupled else torch.optim.Adam)(interleaved(ddp), **OPTIONS)
    optimizer = sw.DistributedFusedAdam(
        interleaved(model), adam_w_mode=decoupled, **OPTIONS, **options
    )
    for _ in range(3):
        for last in False, False, True:
            data, upstream = torch.rand(2, 3, 7) - 0.5
            ours, theirs = data.clone().requires_grad_(), data.clone().requires_grad_()
            outputs, expected = model(ours), ddp(theirs)
            with optimizer.no_sync() if no_sync and not last else contextlib.nullcontext():
                outputs.backward(upstream)
            expected.backward(upstream)
            torch.testing.assert_close(
                (outputs, ours.grad), (expected, theirs.grad), rtol=1e-5, atol=1e-5
            )
        for each in (optimizer, reference) if both_step else (optimizer,):
            each.step()
            each.zero_grad()
        assert_same_weights(model, ddp.module, 1e-5)


@pytest.mark.parametrize(("transport", "size"), [("shared", 3), ("lazy", 2)])
def test_equals_ddp(transport, size):
    def job(world):
        for no_sync, overlap, cap in itertools.product((False, True), (False, True), (71e-6, 1)):
            compare(world, no_sync, overlap_grad_sync=overlap, bucket_cap_mb=cap)
        compare(world, decoupled=False, bucket_cap_mb=1e-9)

    run_ranks(size, job, transport=transport)


def test_the_comparison_fails_when_only_one_side_steps():
    with pytest.raises(AssertionError, match="not close"):
        run_ranks(2, compare, both_step=False)


def test_without_bias_correction():
    def job(world):
        model, plain = small_model(), small_model()
        optimizer = sw.DistributedFusedAdam(model.parameters(), bias_correction=False, **OPTIONS)
        train(model, optimizer, [world.rank], steps=1)
        loss_of(plain, range(2)).backward()
        with torch.no_grad():
            for param in plain.parameters():
                param.mul_(0.9).sub_(0.9 * param.grad / (0.8**0.5 * param.grad.abs() + 0.25))
        assert_same_weights(model, plain)

    run_ranks(2, job)


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_subgroups_train_apart(transport):
    def job(world):
        teams = [[0, 2], [1]]
        groups = [dist.new_group(team) for team in teams]
        team, group = teams[world.rank % 2], groups[world.rank % 2]
        model, plain = small_model(seed=world.rank), small_model(seed=team[0])
        with pytest.raises(sw.ShardwiseError, match="includes this rank"):
            sw.DistributedFusedAdam(model.parameters(), process_group=groups[1 - world.rank % 2])
        options = OPTIONS | {"lr": 0.1}
        optimizer = sw.DistributedFusedAdam(model.parameters(), process_group=group, **options)
        train(model, optimizer, [world.rank], steps=len(team))
        train(plain, torch.optim.AdamW(plain.parameters(), **options), team, steps=len(team))
        assert_same_weights(model, plain)

    run_ranks(3, job, transport=transport)


def test_what_the_kernel_cannot_do_is_refused_at_set_up():
    def job(world):
        real, imaginary = (nn.Parameter(torch.ones(3, dtype=t)) for t in (None, torch.complex64))
        for params in [imaginary], [{"params": [real], "amsgrad": True}]:
            with pytest.raises(sw.ShardwiseError, match="Use ShardedOptimizer"):
                sw.DistributedFusedAdam(params)
        with pytest.raises(ValueError, match="learning rate"):
            sw.DistributedFusedAdam([real], lr=-1)

    run_ranks(2, job)
