"""Every scenario, at every stage, size and transport, against one plain process.

SHARDWISE_ALL_CASES=1 runs every setup, instead of a sample.
"""

import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from shardwise._grads import cpu_direct
from shardwise._grads.reducer import Reducer
from tests.scenarios.cases import SCENARIOS
from tests.scenarios.trainers import ShardedTrainer, Trainer
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING

_NETWORKS = ("gloo", "lazy")
TOLERANCE = 2e-5  # absolute; weights are of order 1 and move by 0.01 or more


class Setup(NamedTuple):
    stage: int
    size: int
    transport: str
    direct: bool = False  # every layer takes the path of large CPU layers; see `cpu_direct`

    def __str__(self):
        return f"stage{self.stage}-ranks{self.size}-{self.transport}{'-direct' * self.direct}"


# The lazy transport runs over Gloo too, so the two take turns on two and three ranks.
SETUPS = [
    Setup(stage, size, transport)
    for stage, (on_two, on_three) in {1: _NETWORKS, 2: _NETWORKS[::-1], 3: _NETWORKS}.items()
    for size, transport in [(1, "shared"), (2, "shared"), (3, "shared"), (2, on_two), (3, on_three)]
]
DIRECT_SETUPS = [
    Setup(stage, size, transport, direct=True)
    for stage, size, transport in [
        (1, 2, "shared"),
        (2, 3, "shared"),
        (3, 2, "shared"),
        (3, 2, "gloo"),
    ]
]
SAMPLE = [
    *(Setup(1, 3, "shared"), Setup(1, 2, "gloo")),
    *(Setup(2, 1, "shared"), Setup(2, 2, "lazy"), Setup(2, 3, "shared", direct=True)),
    *(Setup(3, 1, "shared"), Setup(3, 3, "lazy"), Setup(3, 2, "shared", direct=True)),
]
CHOSEN = SETUPS + DIRECT_SETUPS if EVERYTHING else SAMPLE


@functools.cache
def oracle(name, size):
    return SCENARIOS[name]().train(Trainer(size), range(size))


def assert_matches_oracle(name, results):
    expected = oracle(name, len(results))
    torch.testing.assert_close(results, expected, atol=TOLERANCE, rtol=0)


def train(setup, names, timeout):
    """Run scenarios one after another in one world. Returns results by name, then by rank."""

    def run(name, rank):
        return SCENARIOS[name]().train(ShardedTrainer(setup.stage), [rank])[rank]

    def run_direct(name, rank):
        with (
            mock.patch.object(cpu_direct, "SMALLEST_WEIGHT", 1),
            mock.patch.object(
                Reducer, "destination", autospec=True, side_effect=Reducer.destination
            ) as writes,
        ):
            result = run(name, rank)
        assert writes.called or devices.kind != "cpu", f"{name} did not take the direct path"
        return result

    def job(world):
        return {name: (run_direct if setup.direct else run)(name, world.rank) for name in names}

    ranks = run_ranks(setup.size, job, transport=setup.transport, timeout=timeout)
    return {name: {rank: results[name] for rank, results in enumerate(ranks)} for name in names}


@functools.cache
def train_together(setup):
    """One world for all scenarios is several times faster. Returns (results, failure)."""
    try:
        return train(setup, SCENARIOS, timeout=120), None
    except Exception as failure:
        return {}, failure


@pytest.mark.parametrize(
    ("setup", "name"),
    [(setup, name) for setup in CHOSEN for name in SCENARIOS],
    ids=str,
)
def test_scenario_matches_one_process(setup, name):
    results, failure = train_together(setup)
    if failure:  # it may be another scenario's
        results = train(setup, [name], timeout=30)
    assert_matches_oracle(name, results[name])


@pytest.mark.parametrize("setup", CHOSEN, ids=str)
def test_one_world_serves_model_after_model(setup):
    results, failure = train_together(setup)
    if failure:
        raise failure
    assert list(results) == list(SCENARIOS)


def test_no_scenario_has_gone_missing():
    assert len(SCENARIOS) == 46


@pytest.mark.parametrize("name", SCENARIOS)
def test_control_ranks_that_never_communicate_are_caught(name):
    results = {rank: SCENARIOS[name]().train(Trainer(), [rank])[rank] for rank in range(2)}
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_oracle(name, results)


def test_control_gradients_one_percent_too_large_are_caught():
    results = SCENARIOS["baseline"]().train(Trainer(world_size=2 / 1.01), range(2))
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_oracle("baseline", results)
