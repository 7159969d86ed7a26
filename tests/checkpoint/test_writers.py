"""Several jobs save to one folder at once. `make kill-test` tries more of their interleavings."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import threading
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise._checkpoint.folder import Stamp
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.storage import LocalPath
from tests.checkpoint.jobs import names_in
from tests.support.ranks import run_ranks

ROUNDS = 10 * int(os.environ.get("SHARDWISE_KILLS", 3))
STRIDE = 1 if "SHARDWISE_KILLS" in os.environ else 3
OPERATIONS = "listing", "size", "read", "creating", "create", "make_folder", "move", "remove"


class Killed(BaseException):
    pass


class Turns:
    """Runs jobs on threads, one at a time, and picks who goes on before each file operation."""

    def __init__(self):
        self.gates, self.outcomes, self.paused = {}, {}, threading.Semaphore(0)
        self.doomed = set()

    def pause(self):
        if (number := getattr(threading.current_thread(), "number", None)) is None:
            return
        if number not in self.doomed:
            self.paused.release()
            self.gates[number].acquire()
        if number in self.doomed:
            raise Killed

    def _run(self, number, job):
        try:
            self.pause()
            self.outcomes[number] = job()
        except BaseException as error:
            self.outcomes[number] = error
        self.paused.release()

    @contextlib.contextmanager
    def _as_processes(self):
        def pausing(operation):
            return lambda *args: self.pause() or operation(*args)

        def here(time_ns):
            return Stamp(time_ns, "0" * 8, threading.current_thread().number)

        names = *OPERATIONS, "remove_if_empty"
        operations = {name: pausing(getattr(LocalPath, name)) for name in names}
        has_ended = pausing(lambda stamp: stamp.pid in self.outcomes)
        with (
            mock.patch.multiple(LocalPath, **operations),
            mock.patch.multiple(Stamp, here=staticmethod(here), is_abandoned=has_ended),
        ):
            yield

    def run(self, jobs, plan, check=lambda _: None):
        """`plan` yields a job's number, and how many operations it does."""
        with self._as_processes():
            for number, job in enumerate(jobs):
                self.gates[number] = threading.Semaphore(0)
                thread = threading.Thread(target=self._run, args=(number, job), daemon=True)
                thread.number = number
                thread.start()
                self.paused.acquire()
            for number, count in plan(self):
                for _ in range(count):
                    if number not in self.outcomes:
                        self.gates[number].release()
                        self.paused.acquire()
                check(self.outcomes)
        return [self.outcomes[number] for number in range(len(jobs))]


def at_random(seed, deadly=False):
    def plan(turns):
        chance = random.Random(seed)
        while running := sorted(turns.gates.keys() - turns.outcomes.keys()):
            number = chance.choice(running)
            if deadly and chance.random() < 0.1:
                turns.doomed.add(number)
            yield number, chance.choice([1, 1, 2, 5, 12, 60])

    return plan


def overtaken(run, slow, count):
    """Both jobs write their data. One does `count` more operations, and stalls for the other."""

    def plan(turns):
        for number in 0, 1:
            before = set(run.rglob("*.distcp"))
            while set(run.rglob("*.distcp")) == before:
                yield number, 1
        yield slow, count
        turns.was_overtaken = slow not in turns.outcomes
        yield 1 - slow, 1000
        while slow not in turns.outcomes:
            yield slow, 1

    return plan


def at_each_moment_of_being_overtaken(one_round, root):
    for slow in 0, 1:
        for count in itertools.count(step=STRIDE):
            run, turns = root / f"{slow}-{count}", Turns()
            one_round(run, turns, overtaken(run, slow, count))
            if not turns.was_overtaken:
                break


def saver_of(path):
    reader = Reader(path)
    for name in reader.files:
        reader.verify(name)
    return reader.read(("extra",))


@pytest.fixture
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def test_in_any_order_a_checkpoint_remains_and_those_who_lost_are_told(tmp_path, no_syncing):
    def one_round(run, turns, plan, jobs=2, is_new=False):
        save = functools.partial(sw.save, path := run / "last", torch.nn.Linear(2, 2))
        if not is_new:
            save(extra="old")

        def check(outcomes):
            if not is_new or None in outcomes.values():
                assert saver_of(path) in ("old", *range(jobs))

        outcomes = turns.run([functools.partial(save, extra=n) for n in range(jobs)], plan, check)
        lost = [each for each in outcomes if each is not None and not isinstance(each, Killed)]
        assert all("Another job" in str(each) for each in lost), (run, outcomes)
        assert not list(path.glob("damaged-*")), run
        if not turns.doomed:
            assert outcomes[winner := saver_of(path)] is None, (run, outcomes)
            assert len(list(path.glob("*.distcp"))) == 1, run
            for spare in path.glob("shardwise-*.metadata"):  # which torch would not read
                spare.unlink()
            assert saver_of(path) == winner
        return len(lost)

    def job(_):
        at_each_moment_of_being_overtaken(one_round, tmp_path)
        return sum(
            one_round(tmp_path / str(seed), Turns(), at_random(seed, seed % 2), 3, seed % 3 == 0)
            for seed in range(ROUNDS)
        )

    assert run_ranks(1, job, timeout=120 + ROUNDS)[0]


@pytest.mark.parametrize("other", ["step-1", "step-3"])
def test_pruning_spares_what_another_job_is_saving(other, tmp_path, no_syncing):
    def one_round(run, turns, plan):
        ours, theirs = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        sw.save(run / "step-1", ours)
        jobs = [
            lambda: sw.save(run / "step-2", ours, extra="ours", keep=1),
            lambda: sw.save(run / other, theirs, extra="theirs", keep=1),
        ]
        assert turns.run(jobs, plan) == [None, None], run
        assert (saver_of(run / "step-2"), saver_of(run / other)) == ("ours", "theirs"), run
        assert names_in(run) == sorted(["step-2", other]), run
        assert not list(run.rglob("damaged-*")), run

    def job(_):
        at_each_moment_of_being_overtaken(one_round, tmp_path)
        for seed in range(ROUNDS // 4):
            one_round(tmp_path / str(seed), Turns(), at_random(seed))

    run_ranks(1, job, timeout=120 + ROUNDS)


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_jobs_race_to_one_path(where, tmp_path, request):
    run = request.getfixturevalue("bucket").url if where == "bucket" else tmp_path
    gate = multiprocessing.get_context("fork").Barrier(3)

    def job(number):
        for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
            del os.environ[name]  # each is a job of its own

        model = torch.nn.Linear(64, 64)
        for _ in range(2 if where == "bucket" else 8):
            gate.wait()
            try:
                sw.save(f"{run}/last", model, extra=number)
                failure = ""
            except sw.CheckpointError as error:
                failure = str(error)
            gate.wait()
            assert not failure or "Another job" in failure
            assert not failure or sw.load(sw.latest_checkpoint(run), model) != number

    run_ranks(3, job, transport=None, timeout=180)
