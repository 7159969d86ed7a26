"""Ranks that are alive but do not come: a warning first, and an error only at the timeout."""

import os
import re
import socket
import threading
import time

import psutil
import pytest

import shardwise as sw
from shardwise._comm.watchdog import activity, watchdog
from shardwise._comm.world import current_mesh
from tests.comm.faults import (
    after_two_steps,
    gather_at,
    hurry,
    line_with,
    log_to,
    message,
    row,
    wait_until,
)
from tests.support.hosts import two_hosts
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import assert_same_weights, one_process, sharded, small_model, train


def shorten_timeout(seconds):
    """After init, which a loaded machine might not finish in time."""
    current_mesh().watchdog.timeout = seconds


def resume_when(log, process):
    threading.Thread(target=lambda: (wait_until(log.read_text), process.resume())).start()


@pytest.mark.parametrize("stopped", [False, True])
def test_a_late_rank_is_named_once_and_training_goes_on(stopped, tmp_path):
    log = tmp_path / "log"

    def job(world):
        log_to(log)
        model, optimizer = sharded(small_model(), stage=2)
        train(model, optimizer, [world.rank], steps=2)
        first = psutil.Process(current_mesh().all.all_gather_object("ready", os.getpid())[0])
        hurry()
        watchdog.WARNING_SECONDS, before = 0.1, activity.seconds_waited()
        if world.rank == 0:
            if stopped:
                first.suspend()
            wait_until(log.read_text)
        elif stopped:
            wait_until(lambda: log.read_text() or first.status() == psutil.STATUS_STOPPED)
            resume_when(log, first)
        current_mesh().all.all_gather_object("together again")
        watchdog.WARNING_SECONDS = 30
        assert (
            max(current_mesh().all.all_gather_object("compare", activity.seconds_waited() - before))
            >= 0.1
        )
        train(model, optimizer, [world.rank], steps=1, first_step=2)
        assert_same_weights(model, one_process(3))

    run_ranks(3, job)
    text = log.read_text()
    assert text.count("The job has waited") == 1
    assert re.search(r" s for ranks? 0\b", text)  # a loaded machine may make another late too
    assert ("does not answer" if stopped else "step 2") in row(text, "rank 0")
    assert "not acknowledged" not in text


def test_a_busy_rank_is_an_error_at_the_timeout_and_is_told_too():
    def job(world):
        train_on = after_two_steps(world)
        shorten_timeout(1)
        start = time.monotonic()
        with pytest.raises(sw.RankLostError) as caught:
            time.sleep(100) if world.rank else train_on()
        return str(caught.value), time.monotonic() - start

    (text, seconds), (told, _) = run_ranks(2, job, transport="gloo")
    assert text == told
    assert text.startswith("Rank 0 waited 1 s for rank 1 at step 2")
    assert line_with(job, "time.sleep(100)") in row(text, "rank 1")
    assert seconds >= 1


def test_without_watchdogs_the_timeout_still_names_the_rank(tmp_path):
    def job(rank):
        log_to(tmp_path / "log")
        if rank == 1:
            del socket.create_connection
        sw.init(device="cpu")
        current_mesh().watchdog.timeout = 0.1
        return None if rank else current_mesh().all.all_gather_object("alone")

    assert "waited 0.1 s for rank 1" in message(rank_outcomes(2, job, transport=None)[0])
    assert (tmp_path / "log").read_text().count("watchdogs cannot reach each other") == 1


def test_a_cut_link_is_diagnosed_on_both_hosts(tmp_path):
    def job(rank):
        log_to(tmp_path / str(rank // 2))
        train_on = after_two_steps(world := sw.init(device="cpu"))
        gather_at(tmp_path, world)
        if rank == 0:
            time.sleep(0.3)  # for the last packets to be acknowledged
            hosts.cut()
            (tmp_path / "cut").touch()
        wait_until((tmp_path / "cut").exists)
        watchdog.WARNING_SECONDS = 0.1
        shorten_timeout(5)
        train_on()

    with two_hosts() as hosts:
        outcomes = hosts.outcomes(job)
    for rank, outcome in enumerate(outcomes):
        others = "ranks 2, 3" if rank < 2 else "ranks 0, 1"
        for text in message(outcome), (tmp_path / str(rank // 2)).read_text():
            assert f" s for {others}" in text
            assert f"Packets to {others} are not acknowledged: a network link is cut" in text
