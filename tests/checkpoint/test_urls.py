"""Checkpoints in an object store, and paths that are not what they seem."""

import asyncio
import os
import sys
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import shardwise as sw
from shardwise._checkpoint.commit import Claim
from shardwise._checkpoint.storage import locate
from shardwise._tools.command_line import main
from tests.checkpoint.jobs import adamw, assert_same_bits, on_main, refused, trained
from tests.checkpoint.s3 import sign_in_as
from tests.support.commands import run_command
from tests.support.ranks import run_ranks
from tests.support.training import sharded, small_model, train


def test_a_run_saves_prunes_and_resumes_in_a_bucket(bucket, tmp_path, capfd):
    run = f"{bucket.url}/run [1]"

    def job(world):
        os.chdir(tmp_path)
        assert sw.latest_checkpoint(run) is None
        model, optimizer = trained(world, stage=3)
        for step in range(1, 6):
            options = {"extra": step, "keep": 4, "background": step == 3}
            sw.save(f"{run}/step-{step}/", model, optimizer, **options)
        assert sorted(locate(run).listing()) == [f"step-{step}" for step in range(2, 6)]
        assert sw.latest_checkpoint(run) == f"{run}/step-5"
        other, resumed = trained(world, seed=1, stage=2)
        assert sw.load(sw.latest_checkpoint(run), other, resumed) == 5
        expected = sw.full_state_dict(train(model, optimizer, [world.data_rank], 1))
        assert_same_bits(sw.full_state_dict(train(other, resumed, [world.data_rank], 1)), expected)
        if world.is_main:
            assert main(["inspect", f"{run}/step-5"]) == 0
            assert main(["export", f"{run}/step-5", "exported"]) == 0

    run_ranks(2, job)
    assert os.listdir(tmp_path) == ["exported"]
    assert "Verified 3 files" in capfd.readouterr().out
    requests = bucket.requests()
    assert any("continuation-token" in each["query"] for each in requests)
    assert not any(each["copies"] for each in requests)


def test_each_rank_moves_only_its_own_bytes(bucket):
    def job(world):
        fsspec.config.conf["s3"]["default_block_size"] = 5 << 20  # uploads in parts
        sign_in_as(str(world.rank))
        torch.manual_seed(0)
        model = torch.nn.Linear(1024, 3072, bias=False)
        optimizer = sw.shard(model, adamw(model.parameters()), stage=3)
        sw.save(f"{bucket.url}/last", model, optimizer)
        saved = sw.full_state_dict(model)
        other = torch.nn.Linear(1024, 3072, bias=False)
        sw.load(f"{bucket.url}/last", other, sw.shard(other, adamw(other.parameters()), stage=3))
        assert_same_bits(sw.full_state_dict(other), saved)

    run_ranks(2, job)
    of_data = [each for each in bucket.requests() if each["path"].endswith(".distcp")]
    assert any("partNumber=2" in each["query"] for each in of_data)
    others = [each for each in of_data if not each["path"].endswith(f"-{each['user']}.distcp")]
    assert {each["method"] for each in others} <= {"GET", "HEAD"}
    ranges = [each["range"][6:].split("-") for each in others if each["method"] == "GET"]
    assert sum(int(last) - int(first) for first, last in ranges) < 50_000  # groups, random states


def test_failed_requests_are_retried_and_an_outage_is_no_missing_checkpoint(bucket, monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0))  # the pauses between tries

    def job(world):
        model, path = small_model(), f"{bucket.url}/run/last"
        on_main(world, lambda: bucket.fail(times=2))
        sw.save(path, model, extra="old")
        assert sw.load(sw.latest_checkpoint(f"{bucket.url}/run"), model) == "old"

        on_main(world, lambda: bucket.fail(times=99, status=403, containing="-1.distcp"))
        with pytest.raises(sw.CheckpointError, match=r"AccessDenied.*credentials"):
            sw.save(path, model, extra="new")
        on_main(world, lambda: bucket.fail(times=99, status=403))
        with pytest.raises(sw.CheckpointError, match="credentials"):
            sw.latest_checkpoint(f"{bucket.url}/run")
        on_main(world, bucket.recover)
        assert sw.load(path, model) == "old"
        assert len(locate(path).listing()) == 4
        with pytest.raises(sw.CheckpointError, match="bucket does not exist"):
            sw.save(f"{bucket.url}-absent/last", model)

    run_ranks(2, job)
    assert {each["method"] for each in bucket.requests() if each["failed"]} >= {"GET", "PUT"}


def test_a_damaged_checkpoint_in_a_bucket_is_set_aside(bucket):
    def job(world):
        model, path = small_model(), locate(f"{bucket.url}/last")
        sw.save(str(path), model, extra="old")
        index = (path / ".metadata").read()
        (path / ".metadata").remove()
        with refused(model, r"\.metadata is missing"):
            sw.load(str(path), model)
        sw.save(str(path), model, extra="new")
        [aside] = [path / name for name in path.listing() if name.startswith("damaged-")]
        (aside / ".metadata").create(index)
        assert [sw.load(str(each), model) for each in (aside, path)] == ["old", "new"]

    run_ranks(1, job)


class LikeHdfs(MemoryFileSystem):
    """Two habits of the drivers that wrap pyarrow."""

    def rmdir(self, path):
        for name in self.find(path):
            self.rm_file(name)
        super().rmdir(path)

    def cat_file(self, path, start=None, end=None):
        if end is not None and not start:
            raise OSError("only valid on seekable files")
        return super().cat_file(path, start, end)


def test_a_driver_that_removes_full_folders_loses_nothing():
    def job(world):
        fsspec.register_implementation("memory", LikeHdfs, clobber=True)
        model, run = small_model(), "memory://run"
        sw.save(f"{run}/step-1", model, extra="old")
        with mock.patch.object(Claim, "commit", side_effect=OSError), refused(model, "Cannot save"):
            sw.save(f"{run}/step-1", model, extra="new")
        assert sw.latest_checkpoint(run) == f"{run}/step-1"
        assert sw.load(f"{run}/step-1", model) == "old"
        sw.save(f"{run}/step-2", model, keep=1)
        assert list(locate(run).listing()) == ["step-2"]

    run_ranks(1, job)


ENDS_AT_ONCE = """
import sys, time, torch, shardwise as sw
from shardwise._checkpoint.commit import Writer
write = Writer.write
Writer.write = lambda *args: time.sleep(0.5) or write(*args)
sw.save(sys.argv[1], torch.nn.Linear(3, 3), background=True)
"""


def test_a_job_that_ends_finishes_its_upload(bucket):
    result = run_command(sys.executable, "-c", ENDS_AT_ONCE, f"{bucket.url}/last")
    assert result.returncode == 0, result.stderr
    assert run_ranks(1, lambda _: sw.latest_checkpoint(bucket.url)) == [f"{bucket.url}/last"]


def test_no_path_is_taken_for_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    def job(world):
        model, optimizer = sharded(small_model(), adamw)
        for run in "~/run", Path("~/other"), f"file://{tmp_path}/home/third", "memory://a/run":
            for step in 1, 2:
                sw.save(f"{run}/step-{step}", model, optimizer, extra=step, keep=1)
            assert list(locate(run).listing()) == ["step-2"]
            assert sw.load(sw.latest_checkpoint(run), model, optimizer) == 2
            assert main(["inspect", f"{run}/step-2"]) == 0
        for call in sw.latest_checkpoint, lambda path: sw.save(path, model):
            with pytest.raises(sw.CheckpointError, match="driver for unheard://"):
                call("unheard://bucket/x")
            with pytest.raises(sw.ShardwiseError, match="lost a slash"):
                call(Path("memory://bucket/x"))

    run_ranks(1, job)
    assert os.listdir(tmp_path) == ["home"]
    assert sorted(os.listdir(tmp_path / "home")) == ["other", "run", "third"]
