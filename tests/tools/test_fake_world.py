"""The real engine among torch's fake ranks, on fake tensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwise as sw
from benchmarks.fake_world import llama_70b, predict, trace_engine
from tests.support.ranks import run_ranks

INPUTS = 13


def small_model():
    return nn.Sequential(nn.Linear(INPUTS, 37), nn.Linear(37, 23), nn.LayerNorm(23))


def alone(job):
    return run_ranks(1, lambda _: job(), transport=None, timeout=500)[0]


@pytest.mark.parametrize(("stage", "layers"), [(3, 4), (2, 1), (1, 1)])
def test_one_of_1024_ranks_holds_and_sends_what_the_plan_says(stage, layers, monkeypatch):
    """`benchmarks/fake_world.py` does the same with all 80 layers."""
    # For an operator without a fake kernel, torch would fill real tensors of this model's size.
    monkeypatch.delattr("torch._subclasses.fake_tensor.run_fallback_kernel")
    config = llama_70b(layers)
    traced, _ = alone(lambda: trace_engine(config, 1024, stage))
    assert traced == predict(config, 1024, stage)
    assert traced["bytes_sent"] > 10**10


def test_replicas_and_sharded_init_work_among_fake_ranks():
    def job():
        dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
        sw.init(device="cpu", replicas=2)
        with FakeTensorMode():
            with sw.sharded_init():
                model = small_model()
            optimizer = sw.shard(model, torch.optim.AdamW(model.parameters()))
            for _ in range(2):
                before = optimizer.stats()
                model(torch.ones(7, INPUTS)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            return before, optimizer.stats()

    before, after = alone(job)
    inputs = torch.ones(7, INPUTS)
    plan = sw.plan(small_model(), 8, example_inputs=inputs, compute_dtype=None, hosts=2)
    [strategy] = [each for each in plan.strategies if each.name == "stage 3, 2 replicas"]
    assert (after["weight_bytes"], after["state_bytes"]) == (
        (strategy.weight_bytes, strategy.state_bytes)
    )
    assert after["bytes_sent"] - before["bytes_sent"] == strategy.bytes_sent
    assert after["collectives"] - before["collectives"] == strategy.collectives
