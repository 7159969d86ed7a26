"""Whole programs, down to the interpreter's exit."""

import json
import sys

import pytest

from tests.support.commands import run_command

# One import serves all cases: each rank is a fork that runs on to the end of this program.
PROGRAM = """
import gc, json, multiprocessing, os, signal, sys, threading, time
import torch, torch.distributed as dist
import shardwise as sw
from shardwise._comm.watchdog import exits
from shardwise._comm.world import current_mesh

def work(case, rank):
    os.dup2(os.open(f"{case}-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    signal.alarm(100)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.init_process_group("gloo", store=dist.FileStore(case, 2), rank=rank, world_size=2)
    sw.init(device="cpu", shared_memory=False)
    first = current_mesh().all.all_gather_object("ready", os.getpid())[0]
    if case == "finishes":
        return
    if case == "recovers":
        try:
            raise ValueError("bad batch")
        except ValueError as error:
            sys.excepthook(*sys.exc_info())
            sys.last_value = error  # as pytest does
        assert not current_mesh().watchdog.has_failed and exits.fatal_error() is None
        return
    if rank == 0:
        everyone = current_mesh().all
        return dist.barrier() if case == "killed" else everyone.all_gather_object("next")
    if case == "interrupted":
        time.sleep(0.3)
        os.kill(first, signal.SIGINT)
        time.sleep(100)
    if case == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if case == "lingers":
        def until_the_other_has_failed():
            while "RankLostError" not in open(f"{case}-0").read():
                time.sleep(0.02)
        threading.Thread(target=until_the_other_has_failed).start()
    if case != "leaves":
        raise ValueError("bad batch")

gc.freeze()  # or each exit would copy all that was imported
ranks = {}
for case in "finishes", "recovers", "leaves", "lingers", "killed", "interrupted", "spawned":
    for rank in range(2):
        if (pid := os.fork()) == 0:
            if case == "spawned":
                child = multiprocessing.get_context("fork").Process(target=work, args=(case, rank))
                child.start()
                child.join()
                os._exit(child.exitcode)
            work(case, rank)
            sys.exit()
        ranks[f"{case}-{rank}"] = pid
codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks.values()]
print(json.dumps(dict(zip(ranks, codes))))
"""


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """Each rank's exit code and error output, by case. That it returns shows that all ended."""
    folder = tmp_path_factory.mktemp("exits")
    (folder / "train.py").write_text(PROGRAM)
    run = run_command(sys.executable, "train.py", cwd=folder)
    assert run.returncode == 0, run.stderr
    codes = json.loads(run.stdout)
    return lambda case, rank: (codes[f"{case}-{rank}"], (folder / f"{case}-{rank}").read_text())


def test_a_job_that_finishes_is_silent(ended):
    assert [ended("finishes", rank) for rank in range(2)] == [(0, "")] * 2


def test_an_exception_that_is_caught_and_printed_ends_nobody(ended):
    assert [ended("recovers", rank)[0] for rank in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("leaves", "Rank 1 exited"),
        ("lingers", "Rank 1 ended at step 0 with ValueError: bad batch"),
        ("spawned", "Rank 1 ended at step 0 with ValueError: bad batch"),
        ("killed", "Rank 1 ended at step 0 without a word"),
    ],
)
def test_the_survivor_prints_the_cause_and_fails(ended, case, words):
    code, output = ended(case, 0)
    assert code == 1
    assert f"RankLostError: {words}" in output


def test_ctrl_c_ends_a_waiting_rank_and_with_it_the_others(ended):
    (first_code, first), (second_code, second) = ended("interrupted", 0), ended("interrupted", 1)
    assert (first_code, second_code) == (-2, 1)
    assert first.rstrip().endswith("KeyboardInterrupt")
    assert "RankLostError: Rank 0 ended at step 0 with KeyboardInterrupt" in second
