"""The example under torchrun's agent, which here forks its ranks to save their imports."""

import importlib
import os
import signal
import sys
from pathlib import Path

from torch.distributed.launcher import LaunchConfig, elastic_launch

import shardwise as sw
from tests.examples.tiny_model import write_tiny_model
from tests.support.ranks import LOOPBACK, run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS, SAVE_EVERY, FATAL_STEP = 7, 3, 5


def train(model, output, victim):
    """Returns the attempt, and how many steps it took."""
    script, attempt = importlib.import_module("finetune"), os.environ["TORCHELASTIC_RESTART_COUNT"]
    options = {"model": model, "output": output, "steps": STEPS, "save-every": SAVE_EVERY}
    sys.argv = ["finetune.py", "--context=32", *(f"--{k}={v}" for k, v in options.items())]
    steps, clip = [], sw.ShardedOptimizer.clip_grad_norm_

    def counting(*arguments):
        steps.append(clip(*arguments))
        if (attempt, sw.init().rank, len(steps)) == ("0", victim, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)

    sw.ShardedOptimizer.clip_grad_norm_ = counting
    script.main(script.parse_arguments())
    return int(attempt), len(steps)


def test_a_killed_rank_is_restarted_and_the_weights_are_those_of_an_undisturbed_run(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(EXAMPLES)
    importlib.import_module("finetune")
    write_tiny_model(model := tmp_path / "model")

    def agent(_):
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=2,
            run_id="restart",
            rdzv_backend="c10d",
            rdzv_endpoint=f"{LOOPBACK}:0",
            local_addr=LOOPBACK,
            max_restarts=1,
            start_method="fork",
        )
        return elastic_launch(config, train)(model, tmp_path / "killed", 0)

    assert run_ranks(1, agent, transport=None, timeout=240)[0][1] == (1, STEPS - SAVE_EVERY)
    calm = run_ranks(
        2, lambda _: train(model, tmp_path / "calm", None), transport=None, timeout=240
    )
    assert calm[1] == (0, STEPS)
    first, second = tmp_path.glob("*/*/model/model.safetensors")
    assert first.read_bytes() == second.read_bytes()
