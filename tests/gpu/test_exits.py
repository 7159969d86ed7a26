"""Jobs that fail with collectives under way end soon, and show the real error."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._comm import backend
from shardwise._comm.transport import Then
from tests.comm.faults import after_two_steps, die, has_ended, message, wait_until
from tests.support import devices
from tests.support.commands import run_command
from tests.support.ranks import rank_outcomes

pytestmark = pytest.mark.usefixtures("simulated_ranks")
STUCK = "destroy_process_group() cannot be aborted"
CUDA_ERROR = "CUDA error: an illegal memory access was encountered"
NCCL_ERROR = "NCCL error in: NCCLUtils.cpp\nLast error:\nDuplicate GPU detected : rank 0 and rank 1"


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """Each rank's exit code and error output, by case."""
    if not devices.cards:
        devices.require_simulator()
    folder = tmp_path_factory.mktemp("exits")
    program = "-m", "tests.gpu.failing_jobs", folder, devices.cards
    run = run_command(sys.executable, *program, cwd=Path(__file__).parents[2], timeout=500)
    assert run.returncode == 0, run.stderr
    codes = json.loads(run.stdout.splitlines()[-1])
    return lambda case, rank: (codes[f"{case}-{rank}"], (folder / f"{case}-{rank}").read_text())


def test_a_job_that_finishes_exits_cleanly(ended):
    for code, output in (ended("finishes", rank) for rank in range(2)):
        assert code == 0, output
        assert "Traceback" not in output


@pytest.mark.parametrize("case", ["raises", "destroys_at_exit", "destroys_in_finally"])
def test_a_rank_exits_after_an_exception_although_its_collective_cannot_end(ended, case):
    (first_code, first), (second_code, second) = ended(case, 0), ended(case, 1)
    assert (first_code, second_code) == (1, 1), first + second
    assert "ValueError: bad batch" in second
    assert "Exception ignored" not in second
    words = "exited or destroyed" if case == "destroys_in_finally" else "ended at step 1 with Value"
    assert f"RankLostError: Rank 1 {words}" in first


def test_a_destroy_that_cannot_be_aborted_ends_the_process_and_shows_its_exception(ended):
    code, output = ended("stuck", 1)
    assert code == 1, output
    assert "ValueError: bad batch" in output
    assert STUCK in output


@pytest.mark.parametrize(("case", "codes"), [("exits", [1, 3]), ("outlives", [0, 1])])
def test_a_rank_that_ends_without_an_exception_does_not_wait_for_the_other(ended, case, codes):
    for rank, expected in enumerate(codes):
        code, output = ended(case, rank)
        assert code == (1 if devices.cards and STUCK in output else expected), output


def test_a_wait_for_the_device_is_aborted_when_a_rank_is_killed(ended):
    code, output = ended("killed", 0)
    assert code == 1, output
    assert "RankLostError: Rank 1 ended at step 1 without a word" in output


def failing_wait(error):
    def wait(_self):
        raise error

    Then.wait = wait


def test_a_cuda_error_is_raised_as_it_is_and_quoted_to_the_others():
    def job(world):
        train_on = after_two_steps(world)
        if world.rank == 1:
            failing_wait(torch.AcceleratorError(CUDA_ERROR))
        train_on()

    other, own = rank_outcomes(2, job)
    assert CUDA_ERROR in str(own)
    assert not isinstance(own, sw.ShardwiseError)
    assert f"Rank 1 failed at step 2 with AcceleratorError: {CUDA_ERROR}" in message(other)


def test_a_backend_that_cannot_start_is_not_a_lost_connection():
    def refuse(*_):
        raise dist.DistBackendError(NCCL_ERROR)

    def job(world):
        for name in "broadcast", "all_gather", "all_reduce", "reduce_scatter":
            setattr(backend.BackendTransport, name, refuse)
        after_two_steps(world)

    for outcome in rank_outcomes(2, job):
        assert "Duplicate GPU detected" in str(outcome)
        assert not isinstance(outcome, sw.ShardwiseError)


def test_the_backends_complaint_about_a_dead_rank_still_names_that_rank():
    def job(world):
        train_on = after_two_steps(world)
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if world.rank == 1:
            die()
        wait_until(lambda: has_ended(pids[1]))  # or it would still answer
        failing_wait(dist.DistBackendError("remote process exited or there was a network error"))
        train_on()

    assert message(rank_outcomes(2, job)[0]).startswith("Rank 1 ended at step 2 without a word")
