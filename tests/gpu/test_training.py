"""The accelerator's path. Without `--gpu` it runs on the simulated device."""

import functools
import itertools

import pytest
import torch

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.comm.test_transports import check_collectives
from tests.params.checks import case
from tests.scenarios.cases import SCENARIOS
from tests.scenarios.test_scenarios import TOLERANCE
from tests.scenarios.trainers import ShardedTrainer, Trainer
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.support.training import (
    assert_same_weights,
    loss_of,
    one_process,
    sgd,
    sharded,
    small_model,
    train,
)

STAGES = (1, 2, 3)
MOST_RANKS = 4
pytestmark = pytest.mark.usefixtures("simulated_ranks")
# The large eps keeps rounding from being amplified.
adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=0.01)


@pytest.fixture
def on_ranks():
    return functools.partial(run_ranks, min(max(devices.cards, 2), MOST_RANKS), timeout=400)


def on_the_host(seed=0):
    with torch.device("cpu"):
        return small_model(seed)


def test_collectives(on_ranks):
    def job(world):
        assert world.device.type == ("cuda" if devices.cards else "sim")
        dtypes = torch.float32, torch.bfloat16, torch.complex64
        for length, dtype in itertools.product((0, 5, 600_001), dtypes):
            with case((length, dtype)):
                check_collectives(current_mesh().sharding(), length, dtype, world.device)

    on_ranks(job)


def test_scenarios_match_one_process(on_ranks):
    """By default a scenario runs at stage 3 and at one of the others, which share most code."""

    def job(world):
        for number, (name, scenario) in enumerate(SCENARIOS.items()):
            expected = scenario().train(Trainer(world.size), range(world.size))
            for stage in STAGES if EVERYTHING or devices.cards else (1 + number % 2, 3):
                with case((name, stage)):
                    actual = scenario().train(ShardedTrainer(stage), [world.rank])
                    torch.testing.assert_close(
                        actual[world.rank], expected[world.rank], atol=TOLERANCE, rtol=0
                    )

    on_ranks(job)


def test_a_mixture_of_experts_matches_one_process(on_ranks):
    families = pytest.importorskip("tests.params.families")

    def job(world):
        plain, model = (families.build("mixtral", intermediate_size=32) for _ in range(2))
        families.train("mixtral", plain, families.sgd(plain.parameters()), range(world.size))
        families.train("mixtral", *sharded(model, families.sgd, stage=3), [world.rank])
        assert_same_weights(model, plain)

    on_ranks(job)


def test_a_model_built_on_the_host_is_moved(on_ranks):
    def job(world):
        for stage in STAGES:
            model, optimizer = sharded(on_the_host(world.rank), adamw, stage=stage)
            assert {param.device for param in model.parameters()} == {world.device}
            train(model, optimizer, [world.rank])
            plain = one_process(world.size, adamw, 3, lambda: on_the_host().to(world.device))
            assert_same_weights(model, plain)

    on_ranks(job)


@pytest.mark.parametrize(("tensor_parallel", "replicas"), [(2, 1), (1, 2), (2, 2)])
def test_several_groups_at_once(tensor_parallel, replicas):
    def job(_):
        world = sw.init(tensor_parallel=tensor_parallel, replicas=replicas)
        plain = one_process(world.data_size, sgd, 3, lambda: on_the_host().to(world.device))
        for stage in STAGES:
            sw.tensor_parallel(model := on_the_host(), {"0.*": 0, "2.weight": 1})
            assert_same_weights(train(*sharded(model, stage=stage), [world.data_rank]), plain)

    run_ranks(MOST_RANKS, job, transport=None, timeout=400)


def test_offloading_and_resuming_at_another_stage(on_ranks, tmp_path):
    places = {}, {"offload": "cpu"}, {"offload": "disk", "offload_dir": tmp_path}
    setups = [{"stage": stage, **place} for stage, place in itertools.product(STAGES, places)]

    def job(world):
        plain = one_process(world.size, adamw, steps=4)
        for number, (first, second) in enumerate(zip(setups, setups[4:] + setups[:4], strict=True)):
            with case((first, second)):
                path = tmp_path / str(number)
                model, optimizer = sharded(small_model(), adamw, **first)
                train(model, optimizer, [world.rank], steps=2)
                saving = sw.save(path, model, optimizer, background=True)
                train(model, optimizer, [world.rank], steps=2, first_step=2)
                saving.wait()
                assert_same_weights(model, plain)
                model, optimizer = sharded(small_model(seed=1), adamw, **second)
                sw.load(path, model, optimizer)
                train(model, optimizer, [world.rank], steps=2, first_step=2)
                assert_same_weights(model, plain)

    on_ranks(job)


def test_bf16_follows_plain_pytorch_with_masters(on_ranks):
    def job(world):
        masters, plain = small_model(), small_model(dtype=torch.bfloat16)
        for master in masters.parameters():
            master.grad = torch.zeros_like(master)
        for rank in range(world.size):
            grads = torch.autograd.grad(loss_of(plain, [rank]), plain.parameters())
            for master, grad in zip(masters.parameters(), grads, strict=True):
                master.grad += grad.float() / world.size
        adamw(masters.parameters()).step()
        for stage in STAGES:
            options = {"stage": stage, "compute_dtype": torch.bfloat16}
            model, optimizer = sharded(small_model(), adamw, **options)
            assert_same_weights(train(model, optimizer, [world.rank], steps=1), masters)

    on_ranks(job)
