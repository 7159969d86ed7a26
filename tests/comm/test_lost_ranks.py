"""Ranks that are killed, raise or exit."""

import contextlib
import json
import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._comm.watchdog import exits, watchdog
from shardwise._comm.world import current_mesh
from tests.comm.faults import (
    after_two_steps,
    die,
    gather_at,
    hurry,
    line_with,
    log_to,
    message,
    wait_until,
)
from tests.support.ranks import RankDiedError, rank_outcomes, run_ranks


@pytest.mark.parametrize(("shared_memory", "victim"), [(True, 0), (False, 3)])
def test_all_name_the_killed_rank_and_not_a_survivor_that_exited(shared_memory, victim, tmp_path):
    def job(rank):
        world = sw.init(device="cpu", replicas=2, shared_memory=shared_memory)
        train_on = after_two_steps(world, stage=3)
        try:
            current_mesh().all.all_gather_object("all have stepped")
            die() if rank == victim else train_on()
        except sw.RankLostError as error:
            (tmp_path / str(rank)).write_text(str(error))
        os._exit(1)

    rank_outcomes(4, job, transport=None)
    texts = [path.read_text() for path in tmp_path.iterdir()]
    assert len(texts) == 3
    assert all(text.startswith(f"Rank {victim} ended at step 2 without a word") for text in texts)


def test_a_killed_job_has_no_process_or_named_memory_to_leave_behind(tmp_path):
    def job(world):
        after_two_steps(world, stage=3)
        me = psutil.Process()
        shared = [each.path for each in me.memory_maps(grouped=False) if "s" in each.perms]
        (tmp_path / f"found-{world.rank}").write_text(json.dumps([shared, len(me.children())]))
        gather_at(tmp_path, world)
        die()

    rank_outcomes(2, job)
    for rank in range(2):
        shared, children = json.loads((tmp_path / f"found-{rank}").read_text())
        assert any(path.startswith("/memfd:") for path in shared)
        assert not [path for path in shared if path.startswith("/dev/shm") and os.path.exists(path)]
        assert children == 0


def test_a_rank_is_named_by_its_global_number_even_to_one_that_sleeps(tmp_path):
    def job(rank):
        sw.init(device="cpu", tensor_parallel=2)
        hurry()
        current_mesh().all.all_gather_object("ready")
        if rank == 3:
            die()
        return current_mesh().tensor().all_gather_object("pair") if rank == 2 else time.sleep(100)

    for outcome in rank_outcomes(4, job, transport=None)[:3]:
        assert message(outcome).startswith("Rank 3 ended")


def test_an_exception_reaches_the_others_although_its_process_lingers():
    def job(world):
        train_on = after_two_steps(world)
        if world.rank == 1:
            try:
                raise ValueError("bad batch")
            except ValueError as error:
                return current_mesh().watchdog.report_exit(
                    error
                )  # as the hook does; see test_exits
        return train_on() if world.rank == 0 else time.sleep(100)

    waiting, _, sleeping = rank_outcomes(3, job)
    for text in message(waiting), message(sleeping):
        assert text.startswith("Rank 1 ended at step 2 with ValueError: bad batch")
        assert line_with(job, "raise ValueError") in text


@pytest.mark.parametrize("in_barrier", [False, True])
def test_workers_that_keep_a_dead_ranks_gloo_sockets_do_not_hide_its_death(in_barrier, tmp_path):
    reader, writer = os.pipe()

    def job(world):
        os.close(writer)
        train_on = after_two_steps(world)
        gather_at(tmp_path, world)
        if world.rank == 1:
            if os.fork() == 0:
                os.read(reader, 1)  # until the test ends
                os._exit(0)
            die()
        try:
            dist.barrier() if in_barrier else train_on()
        except sw.RankLostError as error:
            raise AssertionError(error) from None  # ends the run without waiting for the worker

    try:
        with pytest.raises(AssertionError, match="Rank 1 ended at step 2"):
            run_ranks(2, job, transport="gloo")
    finally:
        os.close(reader)
        os.close(writer)


def test_a_rank_that_has_exited_is_lost_only_once_it_is_awaited(tmp_path):
    def job(world):
        log_to(tmp_path / "log")
        train_on = after_two_steps(world)
        if world.rank == 1:
            current_mesh().watchdog.report_exit(None)
            os._exit(0)
        time.sleep(2 * watchdog.FINISH_SECONDS)
        assert not (tmp_path / "log").read_text()
        with pytest.raises(sw.RankLostError, match=r"Rank 1 exited .* at step 2"):
            train_on()

    assert rank_outcomes(2, job)[0] is None


def test_a_killed_rank_that_nobody_awaits_is_logged_once_and_stops_nobody(tmp_path):
    def job(world):
        log_to(tmp_path / "log")
        after_two_steps(world)
        gather_at(tmp_path, world)
        if world.rank == 0:
            die()
        wait_until((tmp_path / "log").read_text)
        time.sleep(3 * exits.GRACE_SECONDS)

    assert rank_outcomes(3, job)[1:] == [None, None]
    assert (tmp_path / "log").read_text().count("Rank 0 ended at step 2") == 1


def test_a_rank_that_destroys_its_group_early_is_lost():
    def job(world):
        train_on = after_two_steps(world)
        return dist.destroy_process_group() if world.rank else train_on()

    assert "destroyed its process group at step 2" in message(rank_outcomes(2, job)[0])


def test_a_rank_that_has_done_its_part_of_the_users_collective_may_leave():
    def job(world):
        hurry()
        own = current_mesh().watchdog
        if world.rank == 2:
            wait_until(lambda: own._endings)
            time.sleep(2 * watchdog.FINISH_SECONDS + exits.GRACE_SECONDS)
        gathered = [torch.zeros(1) for _ in range(3)] if world.is_main else None
        dist.gather(torch.ones(1), gathered)
        if world.rank == 1:
            dist.destroy_process_group()
        return own.verdict

    assert run_ranks(3, job) == [None] * 3


def test_a_wait_in_a_later_process_group_is_not_the_old_worlds_concern(tmp_path):
    def job(world):
        hurry()
        old = current_mesh().watchdog
        dist.destroy_process_group()
        wait_until(lambda: old._endings)
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=world.rank, world_size=2)
        time.sleep(2 * watchdog.FINISH_SECONDS * world.rank)
        dist.barrier()
        assert old.verdict is None
        sw.init(device="cpu")
        return current_mesh().all.all_gather_object("again", world.rank)

    assert run_ranks(2, job) == [[0, 1]] * 2


def test_a_thread_that_cannot_be_interrupted_is_told_and_its_process_ends(tmp_path):
    def job(world):
        log_to(tmp_path / str(world.rank))
        hurry()
        exits.ABORT_SECONDS = 0.3
        signal.signal(signal.SIGURG, signal.SIG_IGN)
        current_mesh().all.all_gather_object("ready")
        if world.rank == 1:
            die()
        return current_mesh().all.all_gather_object("next") if world.rank == 0 else time.sleep(100)

    stuck = rank_outcomes(3, job)[2]
    assert isinstance(stuck, RankDiedError)
    assert stuck.exitcode == 1
    assert "RankLostError: Rank 1 ended" in (tmp_path / "2").read_text()


def test_a_background_save_outlives_an_exception(tmp_path):
    def job(world):
        hurry()
        model = torch.nn.Linear(3, 3)
        sw.shard(model, None)
        fsync = os.fsync

        def late(descriptor):
            wait_until(lambda: current_mesh().watchdog.verdict)
            fsync(descriptor)

        os.fsync = late
        handle = sw.save(tmp_path / "step", model, background=True)
        if world.rank == 1:
            current_mesh().watchdog.report_exit(ValueError("bad batch"))
        else:
            with pytest.raises(sw.RankLostError, match="bad batch"):
                time.sleep(100)
        handle.wait()

    run_ranks(2, job)
    assert sw.latest_checkpoint(tmp_path) == tmp_path / "step"


def test_the_watchdog_listens_on_no_port_and_a_fork_keeps_none_of_its_sockets():
    def listening():
        return [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]

    def job(rank):
        start, ports = watchdog.Watchdog.start, []

        def counting(*args):
            ports.append(listening())
            start(*args)
            ports.append(listening())

        watchdog.Watchdog.start = counting
        sw.init(device="cpu")
        assert ports[0] == ports[1]
        (link,) = current_mesh().watchdog.overlay._links.values()
        descriptor = link.socket.fileno()
        if (child := os.fork()) == 0:
            with contextlib.suppress(OSError):
                os.fstat(descriptor)
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        current_mesh().all.all_gather_object("still whole")

    run_ranks(2, job, transport=None)
