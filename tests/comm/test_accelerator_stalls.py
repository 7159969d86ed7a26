"""The accelerator's path, over a mock of a backend whose waits only order a stream."""

import functools
import os
import signal
import threading
import time

import pytest
import torch

import shardwise as sw
from shardwise._comm import backend, group, launcher
from shardwise._comm.transport import Then
from shardwise._comm.watchdog import exits, watchdog
from shardwise._comm.world import current_mesh
from shardwise._torch import collectives
from tests.comm.faults import die, hurry, line_with, log_to, message, row, wait_until
from tests.support.ranks import rank_outcomes, run_ranks


class Device:
    """Its own transport and event. No collective ends before `finished` is set."""

    def __init__(self):
        self.finished = threading.Event()
        group.BackendTransport = lambda *_: self
        backend.new_marker = lambda _: self
        collectives.abort_process_groups = lambda _: self.finished.set()
        sw.init(device="cpu")
        current_mesh().all._host = current_mesh().all._accelerator
        hurry()
        current_mesh().all.all_gather_object("ready")

    def issue(self, *_):
        return Then(None)

    def record(self):
        pass

    def query(self):
        return self.finished.is_set()

    def sum(self, label):
        current_mesh().all.all_reduce(label, torch.ones(1), torch.ones(1)).wait()

    def item(self):
        """Like a call into the driver, it is deaf to signals until it returns."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        self.finished.wait()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])


def test_a_lost_rank_is_printed_before_the_communicators_are_aborted(tmp_path):
    def job(rank):
        log_to(log := tmp_path / "log")
        device = Device()
        if rank == 1:
            die()
        collectives.abort_process_groups = lambda _: log.read_text() and device.finished.set()
        device.sum("gradients")
        device.item()

    text = message(rank_outcomes(2, job, transport=None)[0])
    assert text.startswith("Rank 1 ended at step 0")
    assert "gradients" in row(text, "rank 0")
    assert text in (tmp_path / "log").read_text()


def test_different_collectives_are_found_although_no_host_waits_for_them():
    def job(rank):
        device = Device()
        device.sum(f"block {rank}")
        for _ in range(1 + rank):
            device.sum("head")
        device.item()

    for outcome in rank_outcomes(2, job, transport=None):
        assert "ran different collectives" in message(outcome, sw.DivergenceError)


def test_an_extra_collective_against_a_host_exchange():
    def job(rank):
        device = Device()
        if rank == 0:
            device.sum("extra")
            device.item()
        current_mesh().all.all_gather_object("save")

    for outcome in rank_outcomes(2, job, transport=None):
        text = message(outcome, sw.DivergenceError)
        assert "extra (4 bytes) (on the device)" in row(text, "rank 0")
        assert line_with(job, '"save"') in row(text, "rank 1")


def test_a_device_that_waits_for_a_slow_rank_is_only_a_warning(tmp_path):
    def job(rank):
        log_to(log := tmp_path / "log")
        device = Device()
        watchdog.WARNING_SECONDS = 0.1
        if rank == 1:
            wait_until(log.read_text)
        device.sum("gradients")
        wait_until(log.read_text)
        device.finished.set()
        current_mesh().all.all_gather_object("step")

    run_ranks(2, job, transport=None)
    assert " s for rank 1:" in (tmp_path / "log").read_text()


def test_a_rank_that_exits_after_the_last_collective_is_not_lost():
    def job(rank):
        device = Device()
        device.sum("last")
        device.finished.set()
        if rank == 1:
            os._exit(0)
        time.sleep(2 * watchdog.FINISH_SECONDS + exits.GRACE_SECONDS)

    assert rank_outcomes(2, job, transport=None)[0] is None


@pytest.mark.parametrize(
    ("hosts", "guesses", "expected"),
    [
        ("aabb", [0, 0, 0, 0], [0, 1, 0, 1]),
        ("abab", [0, 0, 0, 0], [0, 0, 1, 1]),
        ("aa", [1, 0], [1, 0]),  # the program has chosen with set_device
        ("aa", [None, None], [0, 0]),  # or in init()
        ("aaa", [0, 0, 0], None),
    ],
)
def test_ranks_without_a_local_rank_get_a_device_each(hosts, guesses, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    replies = [(host, guess, 2) for host, guess in zip(hosts, guesses, strict=True)]
    spread = functools.partial(launcher.spread_over_devices, share=lambda _: replies)

    def indices():
        return [
            spread(torch.device("cuda", guess or 0), guess is not None, rank).index
            for rank, guess in enumerate(guesses)
        ]

    if expected is None:
        with pytest.raises(sw.ShardwiseError, match="runs 3 ranks but has 2"):
            indices()
    else:
        assert indices() == expected
