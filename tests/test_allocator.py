"""CPU ranks reuse the memory of their tensors, and never at the price of a higher peak."""

import contextlib
import gc
import os
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._memory import allocator
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_gradients, assert_same_weights, loss_of, sgd

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the allocator is for Linux")
MIB = 1 << 20


def filled(nbytes, mark=1):
    return torch.full((nbytes,), mark, dtype=torch.uint8)


def in_a_process(test):
    def run():
        run_ranks(1, lambda _: test(allocator.install()), transport=None)

    return run


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(13, 1501), nn.Linear(1501, 1503), nn.Linear(1503, 5))


@in_a_process
def test_a_large_tensors_memory_serves_small_ones_and_back(_stop):
    for _ in range(3):
        filled(40 * MIB)
        small = [filled(MIB - 1) for _ in range(40)]
        del small
        allocator.end_step()
    assert allocator.counts() == (0, 40 * MIB, 40 * MIB)


@in_a_process
def test_holes_that_nothing_fits_are_returned(_stop):
    tensors = [filled(4 * MIB) for _ in range(16)]
    del tensors[::2]
    tensors.append(filled(32 * MIB))
    assert allocator.counts().resident == 68 * MIB  # and not 96


@in_a_process
def test_what_a_step_did_not_use_goes_back_to_the_system(_stop):
    kept = filled(2 * MIB, mark=7)
    filled(40 * MIB)
    allocator.end_step()
    before = psutil.Process().memory_info().rss
    allocator.end_step()
    assert before - psutil.Process().memory_info().rss >= 39 * MIB
    assert kept.eq(7).all()


@in_a_process
def test_a_loop_that_steps_several_optimizers_keeps_its_pages(_stop):
    faulted = []
    for _ in range(7):
        filled(4 * MIB)
        faulted.append(allocator.counts().faulted)
        for _ in range(3):
            allocator.end_step()
    assert faulted[-3] == faulted[-1]
    for _ in range(8):
        allocator.end_step()
    assert allocator.counts().resident == 0


@in_a_process
def test_tensors_that_were_never_written_do_not_prevent_a_fork(_stop):
    third = (psutil.virtual_memory().total + psutil.swap_memory().total) // 3
    with contextlib.suppress(RuntimeError):  # a system that does not overcommit
        _ = [torch.empty(third, dtype=torch.uint8) for _ in range(4)]
        del _
        allocator.release()
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)


@in_a_process
def test_tensors_keep_their_contents_whichever_thread_frees_others(_stop):
    def churn(seed):
        chance, live = random.Random(seed), {}
        for turn in range(300):
            mark = chance.randrange(1, 12)
            live[mark] = filled(chance.randrange(1, 3 * MIB >> chance.randrange(8)), mark)
            if turn % 7 == 0:
                chance.choice([allocator.end_step, allocator.release])()
                assert all(each.aminmax() == (mark, mark) for mark, each in live.items())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert allocator.counts().used == 0


@in_a_process
def test_torch_works_on_it_as_on_its_own(stop):
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(
            3 * psutil.virtual_memory().total + psutil.swap_memory().total, dtype=torch.uint8
        )
    with torch.profiler.profile(profile_memory=True) as profile:
        grown = filled(MIB, mark=3)
    assert max(each.cpu_memory_usage for each in profile.events()) == MIB
    assert grown.resize_(3 * MIB)[:MIB].eq(3).all()
    foreign = torch.ones(300, 300).to_mkldnn() if torch.backends.mkldnn.is_available() else None
    stop()
    assert grown[:MIB].clone().eq(3).all()
    del grown, foreign
    assert allocator.counts().resident == 0


@in_a_process
def test_a_forked_child_keeps_no_cached_pages(_stop):
    kept = filled(2 * MIB, mark=5)
    filled(8 * MIB)
    if not (child := os.fork()):
        os._exit(allocator.counts().resident // MIB + int(kept.clone().max()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2 + 5
    assert allocator.counts().resident == 10 * MIB


@pytest.mark.parametrize(("transport", "stage"), [("shared", 2), ("gloo", 3)])
def test_gradients_lend_their_memory_between_steps(transport, stage):
    def job(world):
        model, plain = wide(), wide()
        optimizer = sw.shard(model, sgd(model.parameters()), stage=stage)
        theirs = sgd(plain.parameters())
        for step, deferred in enumerate([False, True, False]):
            with optimizer.no_sync() if deferred else contextlib.nullcontext():
                loss_of(model, [world.rank], step).backward()
            loss_of(model, [world.rank], 9).backward()
            (loss_of(plain, range(3), step) + loss_of(plain, range(3), 9)).backward()
            assert_same_gradients(model, plain, 1e-5)
            for each in optimizer, theirs:
                each.step()
                each.zero_grad()
            assert optimizer.stats()["gradient_bytes"] < MIB / 10  # of 3 MiB
        assert_same_weights(model, plain, 1e-5)

    run_ranks(3, job, transport=transport)


def test_a_steady_step_faults_no_page_in_and_a_discarded_model_leaves_none():
    def job(world):
        model = wide()
        optimizer, faulted = sw.shard(model, torch.optim.AdamW(model.parameters())), []
        for _ in range(5):
            model(torch.ones(300, 13)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            faulted.append(allocator.counts().faulted)
        assert 0 < faulted[-2] == faulted[-1]
        del model, optimizer
        gc.collect()
        assert allocator.counts().resident <= 2 * MIB

    run_ranks(1, job)


@pytest.mark.parametrize("cause", ["CXX", "ulimit -v"])
def test_training_goes_on_without_it_and_says_why(cause, caplog):
    def job(world):
        if cause == "CXX":
            allocator.build.cache_clear()
            os.environ["CXX"] = "no-such-compiler"
        else:
            resource.setrlimit(resource.RLIMIT_AS, (1 << 45, 1 << 45))
        model, plain = wide(), wide()
        _optimizer = sw.shard(model, sgd(model.parameters()))
        for each in model, plain:
            loss_of(each, [0]).backward()
        assert_same_gradients(model, plain)
        assert not allocator.is_caching() and cause in caplog.text

    run_ranks(1, job)
