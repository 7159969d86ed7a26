"""Mounts that cannot rename or seek, and NFS's memory of what it has not found."""

import contextlib
from unittest import mock

import pytest

import shardwise as sw
from tests.checkpoint.jobs import assert_same_bits, names_in, on_main, trained
from tests.checkpoint.mounts import nfs_client, object_store_mount
from tests.support.ranks import run_ranks
from tests.support.training import small_model


def test_a_mount_that_cannot_rename_or_seek_serves_everything(tmp_path):
    def job(world):
        model, optimizer = trained(world)
        with object_store_mount():
            for step in 1, 2, 2:
                sw.save(tmp_path / f"step-{step}", model, optimizer, keep=1)
            assert len(names_in(tmp_path / "step-2")) == 4
            on_main(world, (tmp_path / "step-2" / ".metadata").unlink)
            sw.save(tmp_path / "step-2", model, optimizer, background=True).wait()
            other = trained(world, seed=1)
            sw.load(sw.latest_checkpoint(tmp_path), *other)
        assert_same_bits(sw.full_state_dict(other[0]), sw.full_state_dict(model))

    run_ranks(2, job)
    assert names_in(tmp_path) == ["step-2"]
    assert len(list(tmp_path.glob("step-2/damaged-*/*"))) == 3


@pytest.mark.parametrize("refreshes", [True, False])
def test_a_miss_that_nfs_has_cached_fails_no_save(tmp_path, refreshes):
    def job(world):
        model, run = small_model(), tmp_path / "run"
        client = nfs_client(tmp_path, opening_refreshes=refreshes, seconds=60 if refreshes else 1)
        with (
            client if world.rank else contextlib.nullcontext([]) as missed,
            mock.patch("shardwise._checkpoint.commit._VISIBLE_WITHIN_SECONDS", 0.3),
        ):
            sw.save(tmp_path / "first" / "step-1", model)
            assert not missed
            # The program's own looks are cached too.
            assert sw.latest_checkpoint(run) is None
            for step in 1, 2:
                assert not (run / f"step-{step}").exists()
                sw.save(run / f"step-{step}", model, extra=step, keep=1)
                assert sw.load(sw.latest_checkpoint(run), model) == step
            assert bool(missed) == bool(world.rank)

    run_ranks(2, job)
