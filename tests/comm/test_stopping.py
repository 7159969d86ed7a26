"""`should_stop()`: a signal to one rank stops all of them at one step."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise._comm import stopping
from shardwise._comm.host.channel import Channel
from shardwise._comm.world import stop_reason
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import loss_of, sharded, small_model


def count_exchanges():
    labels, agree = [], Channel.agree

    def counted(self, fingerprint, payload=None):
        labels.append(fingerprint.label)
        return agree(self, fingerprint, payload)

    Channel.agree = counted
    return labels


def step(world, model, optimizer, between=lambda: None):
    loss_of(model, [world.data_rank]).backward()
    between()
    optimizer.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("transport", "number", "options"),
    [
        ("shared", signal.SIGTERM, {"stage": 3}),
        ("gloo", signal.SIGUSR1, {"stage": 1}),
        ("simulated", signal.SIGTERM, {"stage": 2}),
    ],
)
def test_all_ranks_stop_at_one_step_with_no_exchange_of_its_own(transport, number, options):
    def job(world):
        model, optimizer = sharded(small_model(), **options)
        exchanges, answers = count_exchanges(), []
        for index in range(7):
            step(world, model, optimizer)
            if (index, world.rank) == (4, 2):  # too late for this step, on this rank too
                signal.raise_signal(number)
            before = len(exchanges)
            answers.append(sw.should_stop())
            assert len(exchanges) == before
        return answers, stop_reason()

    assert run_ranks(3, job, transport=transport) == [([False] * 5 + [True] * 2, number.name)] * 3


@pytest.mark.parametrize(
    ("size", "options", "first"),
    [(4, {"tensor_parallel": 2}, 2), (2, {"tensor_parallel": 2}, 2), (4, {"replicas": 2}, 1)],
)
def test_a_request_crosses_every_kind_of_group(size, options, first):
    def job(rank):
        world, model = sw.init(device="cpu", **options), small_model()
        if world.tensor_size > 1:
            sw.tensor_parallel(model, example_inputs=torch.zeros(7, 13))
        model, optimizer = sharded(model)
        exchanges = count_exchanges()
        for index in range(5):
            asked = (index, rank) == (1, size - 1)
            step(world, model, optimizer, stopping.request_stop if asked else lambda: None)
            if sw.should_stop():
                return index, "should_stop()" in exchanges
        return None

    assert run_ranks(size, job, transport=None) == [(first, False)] * size


@pytest.mark.parametrize("size", [1, 3])
def test_a_loop_without_steps_stops_too(size):
    def job(world):
        for index in range(5):
            if (index, world.rank) == (2, size - 1):
                signal.raise_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)  # from the scheduler, and again from torchrun
            if sw.should_stop():
                return index
        return None

    assert run_ranks(size, job) == [2] * size


def test_a_rank_that_has_run_out_of_data_hears_of_it_after_the_join():
    def job(world):
        model, optimizer = sharded(small_model(), stage=2)
        with optimizer.join():
            for index in range(9 if world.rank else 1):
                step(world, model, optimizer)
                if sw.should_stop():
                    break
                if index == 2:
                    signal.raise_signal(signal.SIGTERM)
        return index, sw.should_stop()

    assert run_ranks(2, job) == [(0, True), (3, True)]


def test_a_call_on_one_rank_alone_is_named():
    def job(world):
        model, optimizer = sharded(small_model(), stage=2)
        for _ in range(2 if world.is_main else 1):
            sw.should_stop()
        step(world, model, optimizer)

    for outcome in rank_outcomes(2, job):
        assert isinstance(outcome, sw.DivergenceError)
        assert "should_stop()" in str(outcome)


def test_a_program_that_never_asks_dies_of_the_signal():
    def job(world):
        step(world, *sharded(small_model()))
        signal.raise_signal(signal.SIGTERM)

    assert rank_outcomes(1, job)[0].exitcode == -signal.SIGTERM


def test_handlers_of_the_program_run_whenever_they_were_set():
    def job(world):
        calls = []
        signal.signal(signal.SIGTERM, lambda *_: calls.append("before"))
        sw.should_stop()
        signal.signal(signal.SIGUSR1, lambda *_: calls.append("after"))
        assert not sw.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        assert sw.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert calls == ["after", "before"]

    run_ranks(1, job)


def test_another_thread_can_ask_once_the_main_one_has():
    def job(world):
        with ThreadPoolExecutor(1) as pool:
            with pytest.raises(sw.ShardwiseError, match="main thread"):
                pool.submit(sw.should_stop).result()
            sw.should_stop()
            signal.raise_signal(signal.SIGTERM)
            assert pool.submit(sw.should_stop).result()

    run_ranks(1, job)


def test_a_child_can_still_be_terminated():
    def job(world):
        sw.should_stop()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        assert not sw.should_stop()

    run_ranks(1, job)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loader_outlives_a_signal_to_the_whole_job(start):
    def job(world):
        loader = DataLoader(range(12), num_workers=1, multiprocessing_context=start)
        seen = []
        for batch in loader:
            seen.append((int(batch), sw.should_stop()))
            if batch == 1:
                for process in *multiprocessing.active_children(), psutil.Process():
                    os.kill(process.pid, signal.SIGTERM)
                    os.kill(process.pid, signal.SIGUSR1)
        assert seen == [(index, index > 1) for index in range(12)]

    run_ranks(1, job, timeout=120)


class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:  # where no handler in Python can run
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Event().wait(60)
        return index


@pytest.mark.parametrize("asks", [False, True])
def test_a_stuck_worker_does_not_hold_up_the_exit(asks):
    def program():
        sw.init(device="cpu")
        sys.batches = iter(DataLoader(Stuck(), num_workers=1))
        next(sys.batches)
        if asks:
            sw.should_stop()

    def job(_):
        process = multiprocessing.get_context("fork").Process(target=program)
        process.start()
        process.join(40)
        return process.exitcode

    assert run_ranks(1, job, transport=None) == [0]
