"""Ranks that are alive, and in different operations."""

import threading
import time

import pytest
import torch.distributed as dist

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.comm.faults import after_two_steps, hurry, line_with, message, row
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import loss_of, sharded, small_model


def tables(outcomes):
    return [message(outcome, sw.DivergenceError) for outcome in outcomes]


@pytest.mark.parametrize("transport", ["shared", "gloo", "lazy"])
def test_a_save_on_one_rank_shows_each_ranks_step_operation_and_line(transport, tmp_path):
    def job(world):
        model = after_two_steps(world)()
        if world.is_main:
            sw.save(tmp_path / "step", model)
        loss_of(model, [world.rank]).backward()

    for text in tables(rank_outcomes(3, job, transport=transport)):
        for ranks, operation in ("rank 0", "save"), ("ranks 1, 2", "backward"):
            place = line_with(job, f".{operation}(")
            assert all(each in row(text, ranks) for each in (f": {operation}", "step 3", place))


@pytest.mark.parametrize("adopted", [False, True])
def test_an_extra_step_against_the_users_barrier(adopted):
    def job(rank):
        if adopted:
            dist.init_process_group("gloo")
        train_on = after_two_steps(sw.init(device="cpu"))
        if rank == 0:
            train_on()
        dist.barrier()

    for text in tables(rank_outcomes(2, job, transport=None)):
        assert "backward" in row(text, "rank 0")
        assert "torch.distributed.barrier" in row(text, "rank 1")
        assert line_with(job, "dist.barrier()") in row(text, "rank 1")


def test_an_event_that_one_rank_repeats_is_found_at_the_next_meeting():
    def job(world):
        group = current_mesh().all
        group.note("load")
        before = group.exchanges
        replies = group.all_gather_object("first", [world.rank % 2])
        assert (replies, replies.distinct) == ([[0], [1], [0]], [[0], [1]])
        for _ in range(2 if world.rank == 1 else 1):
            group.note("update")
        assert group.exchanges == before + 1
        group.all_gather_object("second")

    for text in tables(rank_outcomes(3, job)):
        assert text.startswith("The ranks made different calls")
        assert "second, after update (2 times)" in row(text, "rank 1")
        assert "second, after update  " in row(text, "ranks 0, 2")


def test_a_cycle_through_three_groups():
    def job(rank):
        sw.init(device="cpu", tensor_parallel=2)
        hurry()
        mesh = current_mesh()
        group = [mesh.tensor(), mesh.sharding(), mesh.all, mesh.tensor()][rank]
        group.all_gather_object(f"call {rank}")

    for text in tables(rank_outcomes(4, job, transport=None)):
        assert all(f"call {rank}" in row(text, f"rank {rank}") for rank in range(4))


def test_a_chain_through_several_groups_to_a_slow_rank_is_no_cycle():
    def job(rank):
        sw.init(device="cpu", tensor_parallel=2)
        hurry()
        model, optimizer = sharded(small_model(), stage=2)
        if rank < 2:  # the other two join this pass from within step()
            loss_of(model, [rank]).backward()
        optimizer.step()
        if rank == 3:
            time.sleep(2.5)  # two rounds of questions
        if rank > 1:
            current_mesh().tensor().all_gather_object("rank 2 waits for 3")
        if rank % 2 == 0:
            current_mesh().sharding().all_gather_object("rank 0 waits for 2")
        dist.barrier()

    run_ranks(4, job, transport=None)


def test_a_thread_without_user_code_is_shown_at_its_callers_line():
    """As autograd's is, on an accelerator."""

    def job(world):
        meeting = {
            "target": current_mesh().all.all_gather_object_async,
            "args": [f"call {world.rank}"],
        }
        threading.Thread(name="Dummy-1", **meeting).start()
        hurry()
        time.sleep(100)

    for text in tables(rank_outcomes(2, job)):
        assert __file__ in row(text, "rank 1")
