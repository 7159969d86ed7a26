"""Background saves, runs of checkpoints, and folders that cannot be used."""

import errno
import os
import resource
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise._checkpoint.commit import Writer
from tests.checkpoint.jobs import assert_same_bits, names_in, on_main, trained
from tests.support.commands import run_command
from tests.support.ranks import run_ranks
from tests.support.training import small_model, train


def held_back(gate):
    write = Writer.write
    return mock.patch.object(Writer, "write", lambda *args: gate.wait() and write(*args))


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_training_goes_on_during_a_background_save_and_stays_out_of_it(tmp_path, transport):
    def job(world):
        for stage in 1, 3:
            path, gate, seen = tmp_path / str(stage), threading.Event(), torch.zeros(1)
            model, optimizer = trained(world, stage=stage)
            with held_back(gate):
                handle = sw.save(path, model, optimizer, extra=seen, background=True)
                expected = sw.full_state_dict(train(model, optimizer, [world.rank], 2))
                seen += 1
                assert not handle.done()
                on_main(world, lambda: path.mkdir() or (path / "tokenizer.json").touch())  # noqa: B023
                gate.set()
                train(model, optimizer, [world.rank], 5)
                assert sw.load(path, model, optimizer) == 0  # which waits for it
            assert_same_bits(sw.full_state_dict(train(model, optimizer, [world.rank], 2)), expected)
            assert "tokenizer.json" in names_in(path)

    run_ranks(2, job, transport=transport)


def test_a_background_failure_is_raised_once_by_the_handle_or_the_next_call(tmp_path):
    (tmp_path / "file").touch()

    def job(world):
        model = small_model()
        with pytest.raises(sw.CheckpointError, match="is a file"):
            sw.save(tmp_path / "file", model, background=True).wait()
        sw.save(tmp_path / "file", model, background=True)
        with pytest.raises(sw.CheckpointError, match="is a file"):
            sw.save(tmp_path / "run", model)
        sw.save(tmp_path / "run", model)

    run_ranks(2, job)
    assert sw.latest_checkpoint(tmp_path) == tmp_path / "run"


ENDS_AT_ONCE = """
import sys, threading, torch, shardwise as sw
from shardwise._checkpoint.commit import Writer
start = Writer.__init__
Writer.__init__ = lambda *args: threading.main_thread().join() or start(*args)
sw.save(sys.argv[1], torch.nn.Linear(3, 3), background=True)
torch.distributed.destroy_process_group()
"""


def test_a_job_that_ends_finishes_its_background_save(tmp_path):
    (script := tmp_path / "job.py").write_text(ENDS_AT_ONCE)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = run_command(sys.executable, *launcher, "--nproc-per-node", 2, script, tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert sw.latest_checkpoint(tmp_path) == tmp_path / "run", result.stderr


FAILS_AT_THE_END = """
import atexit, multiprocessing, sys, torch, shardwise as sw
atexit.register(print, "the program's own exit handler ran")

def job(notices):
    handle = sw.save(sys.argv[1], torch.nn.Linear(3, 3), background=True)
    if notices:
        assert handle.exception()

for notices in True, False:
    child = multiprocessing.get_context("fork").Process(target=job, args=(notices,))
    child.start()
    child.join()
    print("status", child.exitcode, flush=True)
job(False)
"""


def test_a_last_background_save_that_fails_unnoticed_sets_the_exit_status(tmp_path):
    (tmp_path / "file").touch()
    result = run_command(sys.executable, "-c", FAILS_AT_THE_END, tmp_path / "file")
    assert result.returncode == 1
    assert result.stdout == "status 0\nstatus 1\nthe program's own exit handler ran\n"
    assert result.stderr.count("the last background save failed") == 2


def test_latest_and_keep_go_by_the_order_of_saving_and_touch_only_our_own(tmp_path):
    def job(world):
        model = small_model()
        assert sw.latest_checkpoint(tmp_path / "nothing") is None
        with mock.patch("time.time_ns", return_value=time.time_ns() + 10**15):
            sw.save(tmp_path / "step-1", model)
        for other in "best", "best-7":
            sw.save(tmp_path / other, model, keep=1)
        on_main(world, (tmp_path / "step-1" / "notes.txt").touch)
        on_main(world, (tmp_path / "logs").mkdir)
        for step in 8, 9, 10:
            sw.save(tmp_path / f"step-{step}", model, keep=2)
            assert sw.latest_checkpoint(tmp_path) == tmp_path / f"step-{step}"
        assert names_in(tmp_path) == ["best", "best-7", "logs", "step-1", "step-10", "step-9"]
        assert sw.latest_checkpoint(tmp_path / "step-9") == tmp_path / "step-9"
        on_main(world, lambda: next((tmp_path / "step-10").glob("*.distcp")).unlink())
        assert sw.latest_checkpoint(tmp_path) == tmp_path / "step-9"
        for keep in 0, True, "2":
            with pytest.raises(sw.ShardwiseError, match="keep must be"):
                sw.save(tmp_path / "never", model, keep=keep)
        with pytest.raises(sw.ShardwiseError, match="found none"):
            sw.load(sw.latest_checkpoint(tmp_path / "logs"), model)

    run_ranks(2, job)


def test_a_full_or_unwritable_disk_raises_everywhere_and_loses_nothing(tmp_path):
    def full_disk(applies):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000 if applies else most, most))

    def job(world):
        model, optimizer = trained(world)
        sw.save(tmp_path / "old", model, optimizer, extra="old")
        files = sorted(tmp_path.rglob("*"))

        def assert_fails(match):
            for name in "old", "new":
                with pytest.raises(sw.CheckpointError, match=match):
                    sw.save(tmp_path / name, model, optimizer, extra="new", keep=1)
                assert sorted(tmp_path.rglob("*")) == files
                assert sw.load(tmp_path / "old", model, optimizer) == "old"

        for rank in 0, 1:
            full_disk(world.rank == rank)
            assert_fails(r"File too large\. Raise the limit")
        full_disk(False)
        for call, code, remedy in [
            ("os.fsync", errno.ENOSPC, "Free some space"),
            ("os.fsync", errno.EIO, "Check the path"),
            ("pathlib.Path.touch", errno.EACCES, "Check the permissions"),
        ]:
            with mock.patch(call, side_effect=OSError(code, os.strerror(code))):
                assert_fails(rf"{os.strerror(code)}\. {remedy}")

    run_ranks(2, job)


def test_other_peoples_folders_and_unshared_ones_are_refused(tmp_path):
    for name in "theirs", "0", "1":
        (tmp_path / name).mkdir()
    (tmp_path / "theirs" / "thesis.tex").write_text("precious")

    def job(world):
        model = small_model()
        with pytest.raises(sw.CheckpointError, match=r"thesis\.tex.*not replaced"):
            sw.save(tmp_path / "theirs", model)
        os.chdir(tmp_path / str(world.rank))
        with (
            mock.patch("shardwise._checkpoint.commit._VISIBLE_WITHIN_SECONDS", 0.2),
            pytest.raises(sw.CheckpointError, match="do not share"),
        ):
            sw.save("run", model)
        assert os.listdir() == []
        for rank in "01":
            sw.save(tmp_path / rank / "run", model)
        with pytest.raises(sw.CheckpointError, match="different checkpoints"):
            sw.load("run", model)

    run_ranks(2, job)
    assert names_in(tmp_path / "theirs") == ["thesis.tex"]
