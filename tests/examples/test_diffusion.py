"""The Accelerate example gives what it gives with the stock import."""

import os
import runpy
import sys
from pathlib import Path

import diffusers.training_utils
import pytest
from safetensors.torch import load_file

import shardwise as sw
from tests.integrations.trainers import assert_same, on_ranks
from tests.support.commands import run_command
from tests.support.sampling import EVERYTHING

SCRIPT = Path(__file__).parents[2] / "examples" / "diffusion.py"
WEIGHTS = "diffusion_pytorch_model.safetensors"
PRELOADED = diffusers.DDPMPipeline, diffusers.UNet2DModel  # here, and not in every rank


def run(script, output, epochs, *options):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    words = script, "--output", output, "--epochs", epochs, "--images", 24, *options
    sys.argv = list(map(str, words))
    found = runpy.run_path(str(script))
    assert sw.is_sharded(next(found["unet"].parameters())) == (script == SCRIPT)
    return found["losses"], found.get("drawn")


def test_it_matches_the_stock_run_and_resumes_on_other_ranks(tmp_path):
    stock = tmp_path / "stock.py"
    text = SCRIPT.read_text("utf-8")
    stock.write_text(text.replace("shardwise.integrations.accelerate", "accelerate"))
    want, _ = on_ranks(2, lambda: run(stock, tmp_path / "stock", 2))
    first, _ = on_ranks(2, lambda: run(SCRIPT, tmp_path / "ours", 1), shared_memory=False)
    second, _ = on_ranks(2, lambda: run(SCRIPT, tmp_path / "ours", 2))
    assert_same((first[0] + second[0], second[1]), want, 1e-3)
    for folder in "epoch-2/unet", "epoch-2/unet_ema", "final/unet":
        ours, theirs = (load_file(tmp_path / name / folder / WEIGHTS) for name in ("ours", "stock"))
        assert_same(ours, theirs, 1e-3)

    losses, _ = on_ranks(3, lambda: run(SCRIPT, tmp_path / "ours", 3))[0]
    assert len(losses) == 2
    assert max(losses) < first[0][0]


@pytest.mark.skipif(not EVERYTHING, reason="each imports for 20 s; set SHARDWISE_ALL_CASES")
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2",
        "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1",
    ],
)
def test_it_runs_under_both_launchers(tmp_path, launcher):
    script = tmp_path / "script.py"  # without its last line, the other rank serves as it exits
    script.write_text(SCRIPT.read_text("utf-8").replace("accelerator.end_training()", ""))
    options = "--output", tmp_path, "--epochs", 1, "--images", 12
    done = run_command(sys.executable, "-m", *launcher.split(), script, *options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("epoch 1: loss") == 1
    assert len(list(tmp_path.glob("epoch-1/shardwise/*.distcp"))) == 2
    assert (tmp_path / "final" / "unet" / WEIGHTS).exists()
