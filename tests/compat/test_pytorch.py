"""The names of `torch.distributed.optim`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from shardwise.compat import pytorch
from shardwise.compat.pytorch import ZeroRedundancyOptimizer
from tests.engine import custom_optimizers as custom
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, small_model, train


def test_the_map_is_the_live_registry(monkeypatch):
    class Rule:
        def __init__(self, params, lr, _allow_empty_param_list=False):
            self.arguments = params, lr, _allow_empty_param_list

        def step_param(self, param, grad):
            pass

    monkeypatch.setitem(pytorch.functional_optim_map, "key", None)  # removes it afterwards
    del pytorch.functional_optim_map["key"]
    with pytest.raises(ValueError, match="No update rule is registered for 'key'"):
        pytorch.as_functional_optim("key")
    pytorch.register_functional_optim("key", Rule)
    pytorch.register_functional_optim("key", object)
    assert pytorch.functional_optim_map["key"] is sw.functional.lookup("key") is Rule
    assert pytorch.as_functional_optim("key", 0.5).arguments == ([], 0.5, True)


def test_as_functional_optim_steps_any_parameter():
    param = torch.ones(3)
    pytorch.as_functional_optim(optim.SGD, 0.25).step_param(param, torch.ones(3))
    assert param.tolist() == [0.75] * 3


def awkward_model():
    model = small_model(dtype=torch.float64)
    model[0].bias.requires_grad_(False)
    model[2].weight = nn.Parameter(model[2].weight.detach().t().contiguous().t())
    return model


def groups(model):
    params = list(model.parameters())
    return [{"params": params[1::2], "lr": 0.02}, {"params": params[::2]}]


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_under_ddp_state_goes_to_and_from_the_plain_optimizer(transport):
    close = functools.partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)

    def job(world):
        for to, kind in enumerate([optim.AdamW, optim.NAdam, optim.Adafactor]):
            model, plain = DistributedDataParallel(awkward_model()), awkward_model()
            optimizer = ZeroRedundancyOptimizer(groups(model), optimizer_class=kind, lr=0.01)
            reference = kind(groups(plain), lr=0.01)
            train(model, optimizer, [world.rank])
            assert_same_weights(model.module, train(plain, reference, range(3)), 1e-10)
            optimizer.consolidate_state_dict(to)
            expected = copy.deepcopy(reference.state_dict())
            if world.rank == to:
                close(optimizer.state_dict()["state"], expected["state"])
                assert optimizer.state_dict() | {"state": None} == expected | {"state": None}
            else:
                with pytest.raises(sw.ShardwiseError, match="not been consolidated"):
                    optimizer.state_dict()
            train(model, optimizer, [world.rank], steps=1)
            with pytest.raises(sw.ShardwiseError, match="not been consolidated"):
                optimizer.state_dict()

            model.module.load_state_dict(plain.state_dict())
            optimizer = ZeroRedundancyOptimizer(groups(model), kind, lr=0.5)
            optimizer.load_state_dict(expected)
            train(model, optimizer, [world.rank])
            close(expected["state"], reference.state_dict()["state"])  # the input is not written
            assert_same_weights(model.module, train(plain, reference, range(3)), 1e-10)

    run_ranks(3, job, transport=transport)


def test_ddp_keeps_averaging_a_bf16_model_whose_masters_are_lent():
    def job(world):
        model = DistributedDataParallel(small_model(dtype=torch.bfloat16))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), custom.Lars)
        train(model, optimizer, [world.rank], steps=2)
        optimizer.zero_grad = lambda: None
        train(model, optimizer, [world.rank], steps=1)
        return [param.grad for param in model.parameters()]

    torch.testing.assert_close(*run_ranks(2, job), rtol=0, atol=0)


def test_a_subgroup():
    def job(world):
        group = dist.new_group([1, 2])
        if world.rank == 0:
            return None
        model, plain = DistributedDataParallel(small_model(), process_group=group), small_model()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.SGD, group, momentum=0.9)
        train(model, optimizer, [world.rank])
        train(plain, optim.SGD(plain.parameters(), momentum=0.9), [1, 2])
        assert_same_weights(model.module, plain)
        optimizer.consolidate_state_dict(to=1)
        return len(optimizer.state_dict()["state"]) if world.rank == 2 else None

    assert run_ranks(3, job) == [None, None, 8]


def test_refusals():
    def job(world):
        with pytest.raises(sw.ShardwiseError, match="overlap_with_ddp"):
            ZeroRedundancyOptimizer(small_model().parameters(), optim.SGD, overlap_with_ddp=True)
        optimizer = ZeroRedundancyOptimizer(small_model().parameters(), optim.Adagrad)
        for to, message in (2, "below 2"), (world.rank, "different receivers"):
            with pytest.raises(sw.ShardwiseError, match=message):
                optimizer.consolidate_state_dict(to)
        params = list(small_model().parameters())
        for others, message in (params[1:], "groups of"), (params[::-1], "has shape"):
            with pytest.raises(sw.CheckpointError, match=message):
                optimizer.load_state_dict(optim.Adagrad(others).state_dict())

    run_ranks(2, job)


def test_arguments_of_step_reach_the_class_and_hooks_run_once():
    class Stretched(optim.SGD):
        @torch.no_grad()
        def step(self, closure=None, stretch=1):
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        param.sub_(param.grad, alpha=stretch * group["lr"])

    def job(world):
        param, calls = torch.ones(3, requires_grad=True), []
        optimizer = ZeroRedundancyOptimizer([param], Stretched, lr=0.125)
        optimizer.register_step_post_hook(lambda *_: calls.append(param[0].item()))
        param.sum().backward()
        optimizer.step(stretch=4)
        optimizer.step()
        return calls

    assert run_ranks(2, job) == [[0.5, 0.375]] * 2
