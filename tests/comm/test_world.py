"""The world's beginning and end, and what it leaves in the process."""

import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.utils.data._utils import signal_handling, worker

import shardwise as sw
from shardwise._comm.mesh import Mesh
from shardwise._comm.world import current_mesh
from shardwise._torch.distributed import serves
from tests.comm.faults import die, message
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import assert_same_weights, one_process, sharded, small_model, train


def test_a_group_made_without_naming_a_backend_serves_its_devices():
    def job(rank):
        dist.init_process_group()
        device_type = dist.get_backend_config().partition(":")[0]
        return serves(dist.group.WORLD, device_type)

    assert run_ranks(1, job, transport=None) == [True]


def test_what_is_installed_once_is_undone_with_the_world():
    def job(world):
        events = []

        def install():
            events.append("install")
            return lambda: events.append("uninstall")

        current_mesh().install_once("hook", install)
        current_mesh().install_once("hook", install)
        current_mesh().on_close(lambda: events.append("close"))
        dist.destroy_process_group()
        sw.init(device="cpu")
        current_mesh().install_once("hook", install)
        return events

    assert run_ranks(1, job) == [["install", "close", "uninstall", "install"]]


def process_state():
    handlers = [signal.getsignal(each) for each in (signal.SIGURG, signal.SIGTERM, signal.SIGUSR1)]
    threads = [each.name for each in threading.enumerate() if each.name.startswith("shardwise")]
    loader = signal_handling._set_worker_signal_handlers, worker._worker_loop
    hook = sys.excepthook.__module__.startswith("shardwise")  # torch leaves one of its own
    return handlers, threads, loader, hook


def test_destroying_the_process_group_leaves_the_process_as_it_was():
    def job(_):
        before = process_state()
        for _ in range(2):
            sw.init(device="cpu")
            sw.should_stop()
            assert all(now != was for now, was in zip(process_state(), before, strict=True))
            dist.destroy_process_group()
            assert Mesh.live() is None  # as the next Shardwise call finds
            assert process_state() == before

    run_ranks(2, job, transport=None)


def test_a_model_can_still_be_evaluated_after_its_process_group():
    def job(world):
        model, inputs = train(*sharded(small_model()), [world.rank]), torch.ones(2, 13)
        before = model(inputs)
        dist.destroy_process_group()
        assert torch.equal(model(inputs), before)

    run_ranks(2, job, transport="gloo")


def test_a_sharded_gradient_that_outlives_its_world_raises():
    def job(world):
        model, _ = sharded(small_model(), stage=2)
        model(torch.ones(2, 13)).sum().backward()
        dist.destroy_process_group()
        assert Mesh.live() is None
        with pytest.raises(sw.ShardwiseError, match="has been destroyed"):
            torch.zeros(37, 13).data = model[0].weight.grad

    run_ranks(2, job)


def test_a_job_that_is_stopping_outlives_a_repeated_signal_after_its_world():
    def job(world):
        sw.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert sw.should_stop()
        dist.destroy_process_group()
        assert Mesh.live() is None
        signal.raise_signal(signal.SIGTERM)

    run_ranks(1, job)


def test_a_background_save_outlives_the_process_group(tmp_path):
    def job(world):
        model, destroyed, fsync = torch.nn.Linear(3, 3), threading.Event(), os.fsync
        sw.shard(model, None)
        os.fsync = lambda descriptor: destroyed.wait() and fsync(descriptor)
        handle = sw.save(tmp_path / "step", model, background=True)
        dist.destroy_process_group()
        destroyed.set()
        handle.wait()

    run_ranks(2, job)
    assert sw.latest_checkpoint(tmp_path) == tmp_path / "step"


def test_without_the_watchdog_there_is_no_thread_or_hook_and_a_wait_still_times_out():
    def job(rank):
        handlers, _, _, hook = process_state()
        world = sw.init(device="cpu", watchdog=False)
        assert_same_weights(train(*sharded(small_model()), [rank]), one_process(2))
        handlers_now, threads, _, hook_now = process_state()
        assert (handlers_now, hook_now, set(threads)) == (handlers, hook, {"shardwise"})
        assert sw.init() is sw.init(watchdog=False) is world
        with pytest.raises(sw.ShardwiseError, match=r"init\(watchdog=True\) conflicts"):
            sw.init(watchdog=True)
        if rank == 0:
            current_mesh().watchdog.timeout = 0.1  # a loaded machine needs longer for `init`
            with pytest.raises(sw.RankLostError, match=r"waited 0\.1 s for rank 1"):
                current_mesh().all.all_gather_object("alone")

    run_ranks(2, job, transport=None)


def test_ranks_must_agree_on_the_watchdog_and_can_then_try_again():
    def job(rank):
        with pytest.raises(sw.DivergenceError, match="watchdog: rank 0 has True, rank 1 has False"):
            sw.init(device="cpu", watchdog=rank == 0)
        sw.init(device="cpu")
        return current_mesh().all.all_gather_object("again", rank)

    assert run_ranks(2, job, transport=None) == [[0, 1]] * 2


def test_without_the_watchdog_a_killed_rank_is_still_an_error():
    def job(rank):
        sw.init(device="cpu", watchdog=False)
        current_mesh().all.all_gather_object("ready")
        return die() if rank else current_mesh().all.all_gather_object("next")

    assert "lost its connection to rank 1" in message(rank_outcomes(2, job, transport=None)[0])
