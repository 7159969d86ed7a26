"""The main job as a user launches it, on a model small enough to need no download."""

import functools
import re
import sys
from pathlib import Path

import pytest

from tests.examples.tiny_model import write_tiny_model
from tests.support.commands import run_command
from tests.support.ranks import LOOPBACK

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", LOOPBACK]


@pytest.fixture(scope="module")
def finetune(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    write_tiny_model(model)

    @functools.cache
    def run(*options, ranks=2):
        launcher = [*TORCHRUN, "--nproc-per-node", ranks] if ranks > 1 else []
        small = ["--model", model, "--steps", 20, "--context", 32, "--lr", 0.003]
        return run_command(sys.executable, *launcher, SCRIPT, *small, *options)

    return run


def report(run):
    """Held-out loss before and after, and the percentage of unsharded memory."""
    assert run.returncode == 0, run.stderr
    pattern = r"Held-out loss: (\S+) before, (\S+) after\n.* (\d+)% of .*\nSample:\n.+"
    return [float(number) for number in re.fullmatch(pattern, run.stdout, re.DOTALL).groups()]


def errors(run):
    assert run.returncode != 0
    assert "InputError" not in run.stderr
    return [line for line in run.stderr.splitlines() if line.startswith("error: ")]


def test_two_ranks_learn_in_half_the_memory(finetune):
    run = finetune()
    before, after, memory = report(run)
    assert after < before - 1
    assert 45 <= memory <= 55
    assert re.search(r"20/20 .*loss \d\.\d+, \d+ tokens/s", run.stderr)


def test_a_lower_stage_learns_the_same_in_more_memory(finetune):
    *expected, least_memory = report(finetune())
    *losses, memory = report(finetune("--stage", 1))
    assert losses == pytest.approx(expected, abs=0.002)
    assert least_memory < memory < 100


def test_bf16_learns_nearly_the_same(finetune):
    run = finetune("--bf16")
    assert report(run)[:2] == pytest.approx(report(finetune())[:2], abs=0.05)
    assert run.stdout != finetune().stdout


def test_plain_python_trains_on_the_users_file(finetune, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("Ωμέγα\r\n" * 200, encoding="utf-16")
    run = finetune(path, ranks=1)
    before, after, _ = report(run)
    assert after < before / 2
    assert "Ωμ" in run.stdout.partition("Sample:")[2][:8]  # the prompt, from the file


def test_a_missing_file_is_reported_once(finetune, tmp_path):
    path = tmp_path / "absent.txt"
    assert errors(finetune(path)) == [f"error: cannot read {path}: No such file or directory"]


def test_a_context_longer_than_the_models_is_refused(finetune):
    (message,) = errors(finetune("--context", 65, ranks=1))
    assert "between 2 and 64" in message
