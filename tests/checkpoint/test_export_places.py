"""Exports go to `~`, to URLs and to mounts that cannot rename, and never leave a mixture."""

import errno
import os

import fsspec
import pytest
from torch import nn

import shardwise as sw
from shardwise._checkpoint import export_folder
from shardwise._checkpoint.storage import LocalPath
from shardwise._tools.command_line import main
from tests.checkpoint.exports import files_of
from tests.params import families
from tests.support.ranks import run_ranks


def files_at(url):
    driver, path = fsspec.core.url_to_fs(url)
    driver.invalidate_cache()
    return {name.rpartition("/")[2]: driver.cat_file(name) for name in driver.find(path)}


def partitioned(family, seed=0):
    model = families.build(family, seed)
    sw.shard(model, None)
    return model


@pytest.mark.parametrize("kind", ["~", "file", "memory", "s3"])
def test_each_export_replaces_the_last_as_in_a_local_folder(kind, tmp_path, monkeypatch, request):
    root = {"~": "~", "file": f"file://{tmp_path}", "memory": "memory://run"}.get(kind)
    root = root or request.getfixturevalue("bucket").url
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")

    def job(world):
        for seed, most_bytes in enumerate([10**9, 10**9, 60_000, 10**9]):
            export_folder.FILE_BYTES, model = most_bytes, partitioned("mixtral", seed)
            sw.export(tmp_path / "local", model)
            sw.export(f"{root}/out", model)
            if world.is_main:
                assert files_at(f"{root}/out") == files_of(tmp_path / "local")
        checkpoint = f"{tmp_path if kind == 'memory' else root}/checkpoint"
        sw.save(checkpoint, model)
        if world.is_main:
            assert main(["export", checkpoint, f"{root}/disk"]) == 0
            assert files_at(f"{root}/disk") == files_of(tmp_path / "local")

    run_ranks(2, job)
    assert not os.listdir(tmp_path / "working")


def test_a_first_upload_copies_nothing_and_ends_with_the_entry_file(bucket):
    def job(world):
        for name, most_bytes in ("one", 10**9), ("several", 60_000):
            export_folder.FILE_BYTES = most_bytes
            sw.export(f"{bucket.url}/{name}", partitioned("mixtral"))

    run_ranks(2, job)
    assert not any(request["copies"] for request in bucket.requests())
    written = [request["path"] for request in bucket.requests() if request["method"] == "PUT"]
    last = {path.split("/")[2]: path.split("/")[3] for path in written}
    assert last == {"one": "model.safetensors", "several": "model.safetensors.index.json"}


def test_a_failed_upload_raises_on_every_rank_and_leaves_what_was_there(bucket):
    def job(world):
        sw.export(f"{bucket.url}/old", partitioned("gpt2"))
        if world.is_main:
            earlier = files_at(bucket.url)
            bucket.fail(times=99, status=403, containing="generation_config")
        for name in "old", "new":
            with pytest.raises(sw.CheckpointError, match="credentials"):
                sw.export(f"{bucket.url}/{name}", partitioned("llama"))
        if world.is_main:
            bucket.recover()
            assert files_at(bucket.url) == earlier
        with pytest.raises(sw.CheckpointError, match="driver for nowhere://"):
            sw.export("nowhere://out", nn.Linear(2, 2))

    run_ranks(2, job)


def test_a_mount_that_cannot_rename(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def job(world):
        sw.export(tmp_path / "disk", families.build("llama"))
        for name in "rename", "replace":
            monkeypatch.setattr(os, name, refuse)
        for family in "gpt2", "llama":
            sw.export(tmp_path / "mount", families.build(family))

    run_ranks(1, job)
    assert files_of(tmp_path / "mount") == files_of(tmp_path / "disk")


@pytest.mark.parametrize(("first", "second"), [(10**9, 10**9), (60_000, 10**9), (60_000, 60_000)])
def test_a_loader_never_finds_a_mixture(first, second, tmp_path, monkeypatch):
    """Looks at the folder after each change, which is what a kill would leave."""
    seen = []

    def visible():
        files = files_of(tmp_path / "out")
        return {name: data for name, data in files.items() if not name.endswith(".unfinished")}

    def watched(method):
        return lambda *args: (method(*args), seen.append(visible()))[0]

    def job(world):
        export_folder.FILE_BYTES = first
        sw.export(tmp_path / "out", families.build("mixtral"))
        earlier, export_folder.FILE_BYTES = visible(), second
        for name in "move", "remove":
            monkeypatch.setattr(LocalPath, name, watched(getattr(LocalPath, name)))
        sw.export(tmp_path / "out", families.build("mixtral", seed=1))
        assert seen[-1] == files_of(tmp_path / "out") != earlier
        for files in seen:
            is_closed = files.keys().isdisjoint(
                {"model.safetensors", "model.safetensors.index.json"}
            )
            assert files in (earlier, seen[-1]) or (is_closed and first < 10**9)

    run_ranks(1, job)
