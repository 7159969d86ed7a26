"""Small chunks are ordinary archives, and cost no call of `torch.save` and no request each."""

import gc
import io
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwise as sw
from shardwise._checkpoint.archives import write_archive
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.storage import LocalPath
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.bool, torch.cfloat, torch.float8_e4m3fn]
)
def test_torch_reads_each_archive_and_its_checksums_hold(dtype):
    for shape in (), (3, 5), (3, 5), (5, 1, 3):
        values = torch.randn(2, *shape).to(dtype)[1].conj()
        write_archive(values, file := io.BytesIO())
        assert zipfile.ZipFile(file).testzip() is None
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert (loaded.dtype, loaded.tolist()) == (dtype, values.tolist())


def test_many_tensors_need_few_archives_and_few_reads(tmp_path):
    def trained(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Linear(9, 9) for _ in range(75)))
        optimizer = sw.shard(model, torch.optim.Adam(model.parameters()), stage=2)
        model(torch.randn(2, 9)).sum().backward()
        optimizer.step()
        return model, optimizer

    def counted(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    def job(_world):
        saved, loaded = trained(0), trained(1)
        with counted(torch, "save") as saves:
            sw.save(tmp_path, *saved)
        with counted(LocalPath, "read") as reads, counted(LocalPath, "open_range") as ranges:
            sw.load(tmp_path, *loaded)
        assert saves.call_count < 30
        assert reads.call_count + ranges.call_count < 10
        states = [[dict(o.state[p], p=p) for p in m.parameters()] for m, o in (saved, loaded)]
        torch.testing.assert_close(*states, rtol=0, atol=0)

    run_ranks(2, job)


def test_chunks_that_take_turns_in_many_files_are_read_once(tmp_path):
    """As those of FSDP2 on many ranks do."""

    def job(_world):
        state = {str(n): torch.full((9,), n) for n in range(120)}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=12))
        reader, read, lengths = Reader(tmp_path), LocalPath.read, []

        def counted(path, start, length):
            lengths.append(length)
            return read(path, start, length)

        with mock.patch.object(LocalPath, "read", counted):
            torch.testing.assert_close({name: reader.read((name,)) for name in state}, state)
        assert sum(lengths) <= sum(reader.sizes.values())

    run_ranks(1, job)


def test_the_collector_is_restored_and_runs_for_extra_and_urls(tmp_path):
    class Loader:
        def state_dict(self):
            return {"collects": gc.isenabled()}  # as the workers that it forks here would

    def job(_world):
        model = nn.Linear(2, 2)
        for collects in False, True:
            (gc.enable if collects else gc.disable)()
            sw.save(tmp_path, model, extra=Loader())
            assert sw.load(tmp_path, model) == {"collects": collects}
            assert gc.isenabled() == collects
        with pytest.raises(sw.CheckpointError, match="does not fit"):
            sw.load(tmp_path, nn.Linear(2, 3))
        with pytest.raises(sw.ShardwiseError, match="Expected an optimizer"):
            sw.save(tmp_path, model, "no optimizer")
        assert gc.isenabled()
        sw.save("memory://run", model)
        seen = set()
        with mock.patch.object(Reader, "fill", lambda *_: seen.add(gc.isenabled())):
            sw.load("memory://run", model)
        assert seen == {True}

    run_ranks(1, job)
