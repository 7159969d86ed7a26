import gc
import logging
import os
import signal
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import assert_same_weights, one_process, sharded, small_model, train

SEVERAL_CHUNKS = 600_001


def check_collectives(group, length, dtype, device="cpu"):
    rank, size = group.rank, group.size
    rows = [(torch.arange(size * length, device=device) % 13 + r).to(dtype) for r in range(size)]
    mine, total = rows[rank], sum(rows)
    part, mean = mine.new_empty(length), total.view(size, length)[rank] / size
    for times, accumulate in (1, False), (2, True):
        group.reduce_scatter("mean", part, mine, accumulate).wait()
        torch.testing.assert_close(part, times * mean)
    result = torch.empty_like(mine)
    group.all_reduce("sum", result, mine).wait()
    assert torch.equal(result, total)
    group.all_gather("gather", result, mine[:length]).wait()
    assert torch.equal(result, torch.cat([row[:length] for row in rows]))
    group.broadcast("copy", result.copy_(mine), size - 1).wait()
    assert torch.equal(result, rows[-1])
    counts = [[(source + target) % 2 * length for target in range(size)] for source in range(size)]
    received, sent = mine.new_empty(sum(counts[rank])), mine[: sum(counts[rank])]
    group.all_to_all("deal", received, sent, counts[rank], counts[rank]).wait()
    dealt = [row[: sum(each)].split(each)[rank] for row, each in zip(rows, counts, strict=True)]
    assert torch.equal(received, torch.cat(dealt))


def use_the_backend():
    """The accelerator's path, over Gloo's own collectives."""
    group = current_mesh().sharding()
    group._host = group._accelerator


@pytest.mark.parametrize(
    ("transport", "size"), [("shared", 1), ("shared", 3), ("gloo", 3), ("lazy", 2), ("backend", 2)]
)
def test_collectives(transport, size):
    def job(world):
        if transport == "backend":
            use_the_backend()
        for length in 0, 5, SEVERAL_CHUNKS:
            check_collectives(current_mesh().sharding(), length, torch.float32)
        with torch.inference_mode():
            for dtype in torch.bfloat16, torch.complex64:
                check_collectives(current_mesh().sharding(), 7, dtype)
        long_notes = [bytes([rank]) * 900 * rank for rank in range(size)]
        assert (
            current_mesh().sharding().all_gather_object("notes", long_notes[world.rank])
            == long_notes
        )

    run_ranks(size, job, transport=transport.replace("backend", "gloo"))


def train_at_both_stages(world):
    for stage in 1, 2:
        model = train(*sharded(small_model(world.rank), stage=stage), [world.rank])
        assert_same_weights(model, one_process(world.size))


def test_training_over_the_backend():
    def job(world):
        use_the_backend()
        train_at_both_stages(world)

    run_ranks(2, job, transport="gloo")


def test_gloo_serves_and_says_so_once_if_one_rank_cannot_share_memory(caplog):
    def job(rank):
        if rank == 1:
            del os.memfd_create
        with caplog.at_level(logging.WARNING):
            train_at_both_stages(sw.init(device="cpu"))
        return current_mesh().sharding().shares_memory, caplog.text.count(
            "Shared memory is not available"
        )

    assert run_ranks(2, job, transport=None) == [(False, 1), (False, 0)]


@pytest.mark.parametrize("transport", ["shared", "gloo"])
def test_a_killed_rank_is_named(transport):
    def job(world):
        model, optimizer = sharded(small_model(), stage=2)
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train(model, optimizer, [world.rank])

    survivor, _ = rank_outcomes(2, job, transport=transport)
    assert isinstance(survivor, sw.RankLostError)
    assert "Rank 1" in str(survivor)


def test_ranks_in_different_operations_are_told_so():
    for outcome in rank_outcomes(
        2, lambda world: current_mesh().sharding().all_gather_object(f"call {world.rank}")
    ):
        assert isinstance(outcome, sw.DivergenceError)
        assert "rank 1: call 1" in str(outcome)


def test_a_group_can_be_adopted_destroyed_and_made_again_without_leaks(tmp_path):
    def job(rank):
        descriptors = []
        for generation in range(3):
            store = dist.FileStore(str(tmp_path / str(generation)), 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            train_at_both_stages(sw.init(device="cpu"))
            gc.collect()  # a dropped optimizer holds its group until then
            descriptors.append(psutil.Process().num_fds())
            dist.barrier()
            dist.destroy_process_group()
        assert descriptors[2] == descriptors[1]

    run_ranks(2, job, transport=None)


def test_a_plain_script_is_a_world_of_one_that_a_fork_cannot_use():
    def job(_):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        world = sw.init(device="cpu")
        assert (world.rank, world.size, world.is_main) == (0, 1, True)
        assert sw.init() is world
        with pytest.raises(sw.ShardwiseError, match="conflicts"):
            sw.init(timeout=5)
        if (child := os.fork()) == 0:
            try:
                sw.init()
            except sw.ShardwiseError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        train_at_both_stages(world)

    run_ranks(1, job, transport=None)


@pytest.mark.skipif(sys.platform != "linux", reason="a scheduling policy of Linux")
def test_only_gloos_threads_give_up_preempting():
    def job(_rank):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        sw.init(device="cpu", shared_memory=False)
        threads = map(int, os.listdir("/proc/self/task"))
        return os.sched_getscheduler(0), os.SCHED_BATCH in map(os.sched_getscheduler, threads)

    assert run_ranks(2, job, transport=None) == [(os.SCHED_OTHER, True)] * 2
