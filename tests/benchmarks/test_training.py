"""The benchmark must be believable: it counts memory rightly and rejects unequal losses."""

import importlib.metadata
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

import shardwise as sw
from benchmarks.training import __main__ as command_line
from benchmarks.training import memory, report
from benchmarks.training.engines import ENGINES, SAVING_ACTIVATIONS
from benchmarks.training.job import Job, Run
from benchmarks.training.launch import EngineError, launch_in_turn
from benchmarks.training.models import MODELS, ManyParameters, batch_shape, make_batch, tiny
from shardwise._comm.group import Group
from tests.support.commands import run_command
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")

MIB = 2**20
# Two children, each with 100 MiB of its own, fill the same 200 MiB of shared memory.
LAUNCHER = """
import mmap, os, sys
input()
shared = mmap.mmap(-1, 200 << 20)
for _ in range(2):
    if os.fork() == 0:
        private = b"x" * (100 << 20)
        shared.write(private), shared.write(private)
        print(flush=True)
        sys.stdin.read()
        os._exit(0)
os.wait(), os.wait()
"""


def test_shardwise_and_a_peer_run_and_agree():
    options = ["--model", "tiny", "--steps", 2, "--engines", "stage3", "fsdp2"]
    root = Path(__file__).parents[2]
    run = run_command(sys.executable, "-m", "benchmarks.training", *options, cwd=root)
    assert run.returncode == 0, run.stderr
    assert "Every loss is within 0.0002 of fsdp2's" in run.stdout


@pytest.mark.parametrize("engine", ["stage3-gloo", "fsdp2"])
def test_with_bf16_weights_both_reduce_in_fp32(engine):
    def job(rank):
        dtypes = set()
        owner, name = Group, "reduce_scatter"
        if engine == "fsdp2":
            owner, name = DefaultReduceScatter, "__call__"
        reduce = getattr(owner, name)

        def noted(*args, **kwargs):
            dtypes.update(each.dtype for each in (*args, *kwargs.values()) if torch.is_tensor(each))
            return reduce(*args, **kwargs)

        setattr(owner, name, noted)
        setting = Job("tiny", 2, 1, 8, 1, bf16=True, device="cpu", tuned_allocator=False)
        ENGINES[engine].prepare(model := tiny(), setting)(make_batch(model, 8, rank))
        return dtypes

    assert run_ranks(2, job, transport=None) == [{torch.float32}] * 2


def test_a_checkout_need_not_be_installed(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"torch": "2.11"}.__getitem__)
    assert command_line.describe_host(["stage3", "fsdp2"]).endswith("cores; torch 2.11")


def test_shared_memory_counts_once_and_private_memory_for_each_rank(monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], **pipes) as launcher:

        def between_samples():
            launcher.stdin.write(b"\n")
            launcher.stdin.flush()
            yield launcher.stdout.read(2)  # both children have filled their memory
            launcher.stdin.close()
            yield launcher.wait()

        moves = between_samples()
        monkeypatch.setattr(memory, "sleep", lambda seconds: next(moves))
        peak = memory.watch_peak(launcher, ranks=2)
    assert peak == pytest.approx(400 * MIB, abs=80 * MIB)


def compare(monkeypatch, our_last_loss):
    runs = {
        "stage2": Run([[5.0, 4.0], [5.5, our_last_loss]], [1.0, 9.0, 0.5], 300 * MIB),
        "ddp": Run([[5.0, 4.0], [5.5, 4.5]], [2.0, 3.0, 4.0], 400 * MIB),
    }
    monkeypatch.setattr(command_line, "launch", lambda engine, job: runs[engine])
    monkeypatch.setattr(sys, "argv", ["bench", "--engines", *runs])
    command_line.main()


def test_ratios_are_of_medians(monkeypatch, capsys):
    compare(monkeypatch, our_last_loss=4.5001)
    assert "3.00x, 0.75x" in capsys.readouterr().out


@pytest.mark.parametrize("loss", [4.51, math.nan])
def test_one_unequal_loss_fails_the_run(monkeypatch, capsys, loss):
    with pytest.raises(SystemExit, match=r"differ from ddp's .*: stage2"):
        compare(monkeypatch, our_last_loss=loss)
    assert "against" not in capsys.readouterr().out


def test_batches_hold_exactly_the_tokens_asked_for():
    assert batch_shape(4096, Job("long", 2, 1, 4096, 1, False).longest_sequence) == (1, 4096)
    assert [batch_shape(n) for n in (128, 1024, 1026)] == [(1, 128), (2, 512), (3, 342)]
    with pytest.raises(ValueError, match="521 tokens"):
        batch_shape(521)


def test_the_model_of_many_parameters_has_two_thousand():
    assert len(list(ManyParameters().parameters())) == 2000


def test_steps_in_turn_give_the_median_of_paired_ratios():
    results = {"ours": [Run([], [1.0, 9.0, 2.0], MIB)], "peer": [Run([], [2.0, 9.0, 3.0], 4 * MIB)]}
    assert "1.50x (1.00-2.00), 0.25x" in report.ratios(results, ["ours"], ["peer"], paired=True)


# Stands for torchrun and its one rank, which logs its turns and holds 20 MiB a letter.
TAKING_TURNS = """
import json, os, sys
from pathlib import Path
from benchmarks.training.turns import waiter
log, engine, _, folder = sys.argv[1:]
if os.fork():
    sys.exit(os.wait()[1] != 0)
wait, held = waiter(Path(folder)), b""
for _ in range(3):
    wait()
    assert engine != "ddp", "broken"
    held = held or b"x" * (len(engine) * 20 << 20)
    print(engine + os.environ.get("PYTHONPATH", "").split(":")[0], file=open(log, "a"))
wait()
result = {"losses": [], "seconds": [1.0], "import_bytes": 0}
Path(folder, "0.json").write_text(json.dumps(result))
"""


def test_live_jobs_take_turns_and_each_is_charged_its_own_memory(monkeypatch, tmp_path):
    def without_torch(command, **options):
        script = sys.executable, "-c", TAKING_TURNS, tmp_path / "log", *command[-3:]
        return start(script, cwd=Path(__file__).parents[2], **options)

    start, job = subprocess.Popen, Job("tiny", 1, 1, 8, 1, bf16=False, warm_up=1)
    monkeypatch.setattr(subprocess, "Popen", without_torch)
    monkeypatch.setattr(memory, "shared_bytes", lambda: 0)  # other tests change it
    monkeypatch.delenv("PYTHONPATH", raising=False)
    small, large = launch_in_turn(["fsdp2", "stage3-gloo@old"], job)
    pair = ["fsdp2", "stage3-glooold/src"]
    assert (tmp_path / "log").read_text().split() == pair + pair[::-1] + pair
    assert 100 * MIB < small.peak_bytes < 220 * MIB < large.peak_bytes
    with pytest.raises(EngineError, match=r"(?s)ddp failed.*broken"):
        launch_in_turn(["fsdp2", "ddp"], job)


def test_the_engines_that_save_activations_train_alike():
    setting = Job("llama-tiny", 2, 1, 24, 1, bf16=False, chunk_rows=7)
    rewrites = hasattr(torch.nn.functional, "linear_cross_entropy")
    names = ["fsdp2", *(name for name in SAVING_ACTIVATIONS if rewrites or "rewritten" not in name)]

    def job(rank):
        sw.init(device="cpu", shared_memory=False)
        torch.distributed.init_process_group = lambda *_: None
        losses = []
        for name in names:
            torch.manual_seed(0)
            model = MODELS[setting.model]()
            batch, step = make_batch(model, 24, rank), ENGINES[name].prepare(model, setting)
            losses.append([step(batch).item() for _ in range(3)])
        return losses

    expected, *others = run_ranks(2, job, transport=None)[1]
    assert others == [pytest.approx(expected, rel=1e-6)] * len(others)
