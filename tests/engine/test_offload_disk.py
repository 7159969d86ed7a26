"""The files of offload="disk": how much of them is in RAM, and what happens without room."""

import gc
import logging
import mmap
import os
import resource
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import shardwise as sw
from shardwise._offload import disk, store
from shardwise._offload.disk import DiskStore
from tests.engine import custom_optimizers as custom
from tests.support.ranks import RankDiedError, run_ranks
from tests.support.training import (
    assert_same_weights,
    loss_of,
    one_process,
    sgd,
    sharded,
    small_model,
    train,
)

MIB = 2**20


def mappings(folder):
    """This process's mappings of files in the folder, as ranges of page numbers."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    bounds = [line.split()[0].split("-") for line in lines if f"{folder}/" in line]
    return [range(*(int(each, 16) // mmap.PAGESIZE for each in pair)) for pair in bounds]


def mapped(folder):
    """The size of those mappings, and what is resident of it."""
    size = resident = 0
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        for pages in mappings(folder):
            entries = bytearray(os.pread(table.fileno(), 8 * len(pages), 8 * pages.start))
            size += len(pages)
            resident += int((torch.frombuffer(entries, dtype=torch.int64) < 0).sum())  # top bit
    return [size * mmap.PAGESIZE, resident * mmap.PAGESIZE]


def limit_files(nbytes):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes or most, most))


def fill_with_copies(optimizer):
    kept = []
    for _ in range(20):
        kept.append(optimizer.state_dict())
        optimizer.load_state_dict(kept[-1])


def test_little_of_the_files_is_ever_in_ram(tmp_path, monkeypatch):
    folder, peaks = tmp_path / "offload", {}
    drop = disk.DiskFile.drop

    def job(_world):
        def measured_drop(*args):  # only this lowers what is resident, so it sees every peak
            peaks[phase] = max(peaks.get(phase, 0), mapped(folder)[1])
            drop(*args)

        monkeypatch.setattr(disk.DiskFile, "drop", measured_drop)
        monkeypatch.setattr(DiskStore, "window_elements", MIB // 4)
        monkeypatch.setattr(store, "_COPY_ELEMENTS", MIB // 4)
        phase = "shard"
        model = nn.Embedding(8192, 1024)  # one tensor of many windows
        options = {"offload": "disk", "offload_dir": folder, "compute_dtype": torch.bfloat16}
        optimizer = sw.shard(model, optim.AdamW(model.parameters()), **options)
        for phase in "first step", "second step":
            model(torch.arange(4)).sum().backward()
            optimizer.step()
            assert mapped(folder) == [optimizer.stats()["disk_bytes"], 0], phase
        assert optimizer.stats()["offloaded_bytes"] == 96 * MIB
        phase = "save"
        sw.save(tmp_path / "saved", model, optimizer)
        phase = "load"
        sw.load(tmp_path / "saved", model, optimizer)
        assert 96 * MIB <= optimizer.stats()["disk_bytes"] < 97 * MIB  # the room is used again
        phase = "load_state_dict"
        optimizer.load_state_dict(optimizer.state_dict())
        return peaks

    (peaks,) = run_ranks(1, job, timeout=180)
    assert len(peaks) == 6
    assert min(peaks.values()) > 0
    assert max(peaks.values()) < 24 * MIB, peaks


def test_an_export_holds_the_offloaded_masters(tmp_path):
    def job(world):
        for name, options in ("a", {}), ("b", {"offload": "disk", "offload_dir": tmp_path}):
            model, optimizer = sharded(small_model(), compute_dtype=torch.bfloat16, **options)
            sw.export(tmp_path / name, train(model, optimizer, [world.rank]))

    run_ranks(2, job)
    files = [safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in "ab"]
    torch.testing.assert_close(*files, rtol=0, atol=0)


def test_the_files_have_no_names_and_end_with_their_model_or_process(tmp_path):
    folder = tmp_path / "made" / "here"

    def job(world):
        run = sharded(small_model(), offload="disk", offload_dir=str(folder))
        train(*run, [world.rank])
        assert mapped(folder)[0] > 0
        assert list(folder.iterdir()) == []
        del run
        gc.collect()
        gc.collect()  # the first only frees the parameters, which keep their slots
        assert mapped(folder)[0] == 0
        train(*sharded(small_model(), offload="disk", offload_dir=folder), [world.rank])
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RankDiedError, match="SIGKILL"):
        run_ranks(1, job)
    assert list(folder.iterdir()) == []


def test_a_full_disk_on_one_rank_raises_on_all_and_loses_nothing(tmp_path):
    options = {"offload": "disk", "offload_dir": tmp_path}
    plain, lion = one_process(2), one_process(2, custom.Lion)

    def job(world):
        model = small_model()
        optimizer = sgd(model.parameters())
        limit_files(100 if world.rank == 1 else None)
        with pytest.raises(sw.ShardwiseError, match=r"Cannot reserve .* larger disk"):
            sw.shard(model, optimizer, **options)
        limit_files(None)
        optimizer = sw.shard(model, optimizer, **options)
        limit_files(100)  # all that the steps need has been reserved
        assert_same_weights(train(model, optimizer, [world.rank]), plain)
        with pytest.raises(sw.ShardwiseError, match="Cannot reserve"):
            fill_with_copies(optimizer)

        limit_files(None)
        model, optimizer = sharded(small_model(), custom.Lion, **options)  # of unknown size
        limit_files(100 if world.rank == 1 else None)
        loss_of(model, [world.rank]).backward()
        with pytest.raises(sw.ShardwiseError, match="nothing is lost"):
            optimizer.step()
        optimizer.zero_grad()
        limit_files(None)
        assert_same_weights(train(model, optimizer, [world.rank], steps=2, first_step=1), lion)
        assert optimizer.stats()["offloaded_bytes"] == optimizer.stats()["state_bytes"]

    run_ranks(2, job)


def test_bad_options_are_refused_on_every_rank(tmp_path):
    (tmp_path / "file").touch()

    def job(world):
        model = small_model()
        one_bad = tmp_path / "file" if world.rank else tmp_path
        for options, message in [
            ({"offload": "nvme"}, "offload must be None"),
            ({"offload": "disk"}, "needs offload_dir"),
            ({"offload": "disk", "offload_dir": 3}, "needs offload_dir"),
            ({"offload_dir": tmp_path}, "only for"),
            ({"offload": "cpu", "offload_dir": tmp_path}, "only for"),
            ({"offload": "disk", "offload_dir": one_bad}, "it is a file"),
            ({"offload": "disk", "offload_dir": tmp_path / "file" / "below"}, "cannot be made"),
            ({"offload": "disk", "offload_dir": "~no-such-user/state"}, "cannot be made"),
            ({"offload": "disk", "offload_dir": "/proc"}, "writable offload_dir"),
            ({"offload": "cpu" if world.rank else None}, "differ in the option offload"),
        ]:
            with pytest.raises(sw.ShardwiseError, match=message):
                sharded(model, **options)
        with pytest.raises(sw.ShardwiseError, match="without an optimizer"):
            sw.shard(model, None, offload="cpu")
        with pytest.raises(sw.ShardwiseError, match="capturable=False"):
            sw.shard(model, optim.Adam(model.parameters(), capturable=True), offload="cpu")
        sharded(model, offload="disk", offload_dir=tmp_path / f"own-{world.rank}")

    run_ranks(2, job)


def test_offloading_that_saves_nothing_says_so(tmp_path, caplog, monkeypatch):
    device = tmp_path.stat().st_dev
    mount = f"9 1 {os.major(device)}:{os.minor(device)} / /scratch rw - tmpfs tmpfs rw\n"

    def job(_world):
        monkeypatch.setattr(Path, "read_text", lambda *_, **__: mount)
        with caplog.at_level(logging.WARNING, "shardwise"):
            sharded(small_model(), offload="cpu")
            sharded(small_model(), offload="disk", offload_dir=tmp_path)
        return caplog.text

    (text,) = run_ranks(1, job)
    assert 'offload="cpu" saves no memory' in text
    assert "in RAM (tmpfs)" in text
