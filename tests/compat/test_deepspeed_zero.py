"""The `zero` namespace."""

import copy
import json
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from shardwise.compat.deepspeed import zero
from tests.params.checks import all_sharded, assert_same_bits, on_both_paths, refused
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, one_process, sharded, small_model, train

ATTRIBUTES = ("ds_id", "ds_shape", "ds_numel", "ds_status", "ds_tensor")
AVAILABLE, NOT_AVAILABLE = zero.ZeroParamStatus.AVAILABLE, zero.ZeroParamStatus.NOT_AVAILABLE


@pytest.mark.parametrize("size", [1, 2])
def test_attributes_inside_and_after_the_context(size):
    def look(layer):
        weight = layer.weight
        assert (weight.ds_status, weight.numel()) == (NOT_AVAILABLE, 1)
        assert (weight.ds_shape, weight.ds_numel) == ((7, 13), 91)
        assert weight.ds_tensor.dtype == torch.float16
        return weight.ds_id, layer.bias.ds_id, weight.ds_tensor.tolist()

    def job(rank):
        torch.manual_seed(rank)
        with zero.Init():
            layer = nn.Linear(13, 7)
            inside = look(layer)
        assert look(layer) == inside
        with zero.GatheredParameters(layer.weight):
            assert (layer.weight.ds_status, layer.weight.numel()) == (AVAILABLE, 91)
            assert layer.bias.ds_status == NOT_AVAILABLE
            others = [copy.deepcopy(layer.weight), nn.Linear(3, 3).weight]
        assert look(layer) == inside
        with sw.sharded_init():
            layer.other = nn.Linear(3, 3)
        sw.shard(layer, None, units=[layer])
        assert layer.weight.ds_id == inside[0]
        others.append(layer.other.weight)
        assert not any(hasattr(param, name) for param in others for name in ATTRIBUTES)
        return inside

    results = run_ranks(size, job, transport=None)
    assert {result[:2] for result in results} == {(0, 1)}
    torch.manual_seed(0)
    expected = nn.Linear(13, 7).weight.half().flatten().tolist()
    assert [value for result in results for value in result[2]] == expected


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(5))
        self.first.data = self.first.data + 1


class Derived(Base):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 3))
        self.first.data = self.first.data * self.first.numel()
        nn.utils.parametrizations.weight_norm(self.layers[1])
        nn.init.orthogonal_(self.layers[0].weight)


def test_initialisers_see_the_true_size():
    def job(world):
        torch.manual_seed(0)
        with zero.Init():
            model = Derived().cpu()
        torch.manual_seed(0)
        assert_same_bits(model, Derived().half())

    run_ranks(2, job)


@on_both_paths
def test_such_a_model_trains(transport):
    def job(world):
        for stage in 1, 2, 3:
            with zero.Init(dtype=torch.float32):
                model = small_model()
            train(*sharded(model, stage=stage), [world.rank])
            assert_same_weights(model, one_process(world.size))
        with zero.Init():
            model = small_model()
        train(*sharded(model), [world.rank])
        assert model[0].weight.ds_tensor.dtype == torch.float16
        assert_same_weights(model, one_process(world.size), 2e-3)  # two steps of fp16 near 1

    run_ranks(2, job, transport=transport)


class Borrower(nn.Module):
    def __init__(self, lender):
        super().__init__()
        self.lender = lender
        zero.register_external_parameter(self, lender.weight)

    def forward(self, inputs):
        hidden = self.lender(inputs)
        assert self.lender.weight.ds_status == AVAILABLE
        return F.linear(hidden, self.lender.weight.T)


@on_both_paths
def test_external_and_gathered_parameters(transport):
    def job(world):
        with zero.Init(dtype=torch.float32):
            model = Borrower(nn.Linear(3, 5, bias=False))
            with zero.GatheredParameters(model.parameters(), modifier_rank=1):
                model.lender.weight.data.fill_(1 + world.rank)
        assert model(torch.ones(3)).tolist() == [60] * 3
        sw.shard(model, None, units=nn.Linear)
        assert model(torch.ones(3)).tolist() == [60] * 3
        with zero.GatheredParameters(model.lender.weight, enabled=False):
            assert model.lender.weight.ds_status == NOT_AVAILABLE
        if world.is_main:  # ordinary parameters need no other rank
            with zero.GatheredParameters(nn.Linear(3, 3).weight, modifier_rank=0):
                pass
        with refused("nn.Parameter"):
            zero.register_external_parameter(model, torch.ones(3))

    run_ranks(2, job, transport=transport)


def test_arguments_are_honoured_refused_or_logged(tmp_path, caplog):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"bf16": {"enabled": True}}))

    def job(world):
        for options, dtype in [
            ({"config_dict_or_path": path}, torch.bfloat16),
            ({"config": {"fp16": {"enabled": True}}}, torch.float16),
            ({"config": {}}, torch.float32),
            ({"config": path, "dtype": torch.float64}, torch.float64),
        ]:
            with zero.Init(**options):
                assert nn.Linear(3, 3).weight.ds_tensor.dtype == dtype
        with zero.Init(enabled=False):
            model = small_model()
        assert not sw.is_sharded(model[0].weight)
        zero.Init(module=model)
        assert all_sharded(model)
        assert_same_bits(model, small_model().half())
        for name in "mpu", "zero_quantized_weights":
            with refused(name):
                zero.Init(**{name: True})
        with refused("true or false"):
            zero.Init(config={"fp16": {"enabled": "auto"}})
        with refused("Cannot read"):
            zero.Init(config=tmp_path / "missing.json")
        with caplog.at_level(logging.WARNING, "shardwise"):
            zero.Init(pin_memory=True), zero.Init(pin_memory=True)
        assert caplog.text.count("ignores `pin_memory`") == 1

    run_ranks(1, job)
