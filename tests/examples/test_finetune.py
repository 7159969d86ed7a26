"""The main job as a user launches it, on a model small enough to need no download."""

import contextlib
import functools
import hashlib
import importlib
import io
import re
import runpy
import sys
from pathlib import Path
from subprocess import CompletedProcess

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from tests.examples.tiny_model import write_tiny_model
from tests.support.commands import run_command
from tests.support.ranks import LOOPBACK, run_ranks

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", LOOPBACK]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model, output = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("runs")
    write_tiny_model(model)
    return ["--model", model, "--output", output, "--steps", 20, "--context", 32, "--lr", 0.003]


@pytest.fixture
def in_forks(small, tmp_path, monkeypatch):
    """Quicker than torchrun. A run returns how many steps it took."""
    monkeypatch.syspath_prepend(SCRIPT.parent)
    script = importlib.import_module("finetune")

    def job(world, options, most_steps):
        sys.argv = [str(word) for word in (SCRIPT, *small, "--output", tmp_path, *options)]
        steps, clip = [], sw.ShardedOptimizer.clip_grad_norm_

        def counting(*arguments):
            if len(steps) == most_steps:
                raise KeyboardInterrupt
            steps.append(clip(*arguments))

        sw.ShardedOptimizer.clip_grad_norm_ = counting
        with contextlib.suppress(KeyboardInterrupt):
            script.main(script.parse_arguments())
        return len(steps)

    return lambda *options, most_steps=None, ranks=2: run_ranks(ranks, job, options, most_steps)[0]


@pytest.fixture(scope="module")
def finetune(small):
    @functools.cache
    def run(*options, ranks=2):
        launcher = [*TORCHRUN, "--nproc-per-node", ranks] if ranks > 1 else []
        return run_command(sys.executable, *launcher, SCRIPT, *small, *options)

    return run


@pytest.fixture
def quickly(small, monkeypatch):
    """Like `finetune`, in forked ranks that need not import anything."""
    monkeypatch.syspath_prepend(SCRIPT.parent)
    importlib.import_module("finetune")

    def job(_rank, options):
        sys.argv = [str(word) for word in (SCRIPT, *small, *options)]
        sys.stdout, status = io.StringIO(), ""
        try:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        except SystemExit as stop:
            status = stop.code
        return CompletedProcess(sys.argv, int(bool(status)), sys.stdout.getvalue(), status)

    return lambda *options: run_ranks(2, job, options, transport=None, timeout=240)[0]


def report(run):
    """Held-out loss before and after, and the percentage of unsharded memory."""
    assert run.returncode == 0, run.stderr
    pattern = r"Held-out loss: (\S+) before, (\S+) after\n.* (\d+)% of .*\nSample: .+"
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


def test_the_options_for_activations_leave_the_weights_as_they_were(quickly, tmp_path, monkeypatch):
    shard = sw.shard

    def weights(name, *options):
        def printing(*args, **kwargs):
            (tmp_path / f"{name}.txt").write_text(repr(optimizer := shard(*args, **kwargs)))
            return optimizer

        monkeypatch.setattr(sw, "shard", printing)
        report(quickly("--output", tmp_path / name, "--steps", 2, "--lr", 1e-4, *options))
        [folder] = (tmp_path / name).glob("*/model")
        return AutoModelForCausalLM.from_pretrained(folder).state_dict()

    expected = weights("plain")
    for name, options, shown in [
        ("chosen", ["--chunked-loss", "--recompute", 0.5], "chunked loss, 1 of 2 blocks"),
        ("limited", ["--memory", "1GB"], "memory 1"),
    ]:
        torch.testing.assert_close(weights(name, *options), expected, rtol=0, atol=1e-5)
        assert shown in (tmp_path / f"{name}.txt").read_text()


def test_ranks_that_split_each_block_count_it_once(finetune, quickly, tmp_path):
    before, after, _ = report(quickly("--output", tmp_path, "--steps", 2, "--context-parallel", 2))
    assert after < before == report(finetune())[0]


def test_ranks_that_divide_the_experts_learn_the_same(quickly, tmp_path):
    write_tiny_model(folder := tmp_path / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_local_experts": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model("mixtral", vocab_size=257, num_hidden_layers=1, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    options = "--model", folder, "--steps", 2
    usual, divided = (
        report(quickly(*options, "--output", tmp_path / str(size), "--expert-parallel", size))[:2]
        for size in (1, 2)
    )
    assert divided == pytest.approx(usual, abs=0.002) and usual[1] < usual[0]


def test_a_lower_stage_learns_the_same_in_more_memory(finetune, quickly):
    *expected, least_memory = report(finetune())
    *losses, memory = report(quickly("--stage", 1))
    assert losses == pytest.approx(expected, abs=0.002)
    assert least_memory < memory < 100


def test_bf16_learns_nearly_the_same(finetune, quickly):
    run = quickly("--bf16")
    assert report(run)[:2] == pytest.approx(report(finetune())[:2], abs=0.05)
    assert run.stdout != finetune().stdout


def test_plain_python_trains_on_the_users_file(finetune, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("Ωμέγα\r\n" * 200, encoding="utf-16")
    run = finetune(path, ranks=1)
    before, after, _ = report(run)
    assert after < before / 2
    assert "Ωμ" in run.stdout.partition("Sample:")[2][:8]  # the prompt, from the file


def test_an_interrupted_run_ends_with_the_weights_of_an_undisturbed_one(in_forks, tmp_path):
    assert in_forks("--output", tmp_path / "undisturbed") == 20
    options = "--output", tmp_path / "interrupted", "--save-every", 6
    assert [in_forks(*options, most_steps=most) for most in (8, None, None)] == [8, 14, 0]
    first, second = tmp_path.glob("*/*/model")
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
    assert [path.name for path in tmp_path.glob("*/*/step-*")] == ["step-20"] * 2

    model = AutoModelForCausalLM.from_pretrained(first)
    ids = AutoTokenizer.from_pretrained(first)("the name of the", return_tensors="pt").input_ids
    assert model(ids, labels=ids).loss < 4  # 5.5 before training


def test_a_run_resumes_on_another_number_of_ranks(in_forks, tmp_path):
    """Eleven blocks to train on, so that the steps cross epochs with short batches."""
    text, model = tmp_path / "text.txt", tmp_path / "tiny"
    text.write_text(" ".join(map(str, range(125))))
    write_tiny_model(model)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    AutoConfig.from_pretrained(model, **no_dropout).save_pretrained(model)

    def run(name, ranks, size, steps):
        options = "--output", tmp_path / name, "--batch-size", size, "--steps", steps
        return in_forks(text, "--model", model, *options, ranks=ranks)

    assert [run("one", 1, 6, 5), run("many", 2, 3, 1), run("many", 3, 2, 5)] == [5, 1, 4]
    one, many = map(AutoModelForCausalLM.from_pretrained, tmp_path.glob("*/*/model"))
    tokens = torch.arange(10, 30)[None]
    torch.testing.assert_close(one(tokens).logits, many(tokens).logits, rtol=0, atol=1e-4)
    assert run("many", 1, 3, 6) == 1  # the first command again


def test_a_checkpoint_of_the_first_release_is_resumed(in_forks, small, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(words := " ".join(map(str, range(400))))
    identity = (str(small[1]), 3, False, 2, 32, 0.003), words, 2
    folder = tmp_path / f"{small[1].name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"

    def save_as_then(_world):
        model = AutoModelForCausalLM.from_pretrained(small[1])
        optimizer = sw.shard(model, torch.optim.AdamW(model.parameters()))
        sw.save(folder / "step-2", model, optimizer, extra={"step": 2})

    def position(_world):
        return sw.load(folder / "step-3", AutoModelForCausalLM.from_pretrained(small[1]))["data"]

    run_ranks(2, save_as_then)
    assert in_forks(text, "--steps", 3) == 1
    assert run_ranks(1, position)[0]["position"] == 12


def test_a_run_resumes_only_its_own_work(in_forks, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("one " * 200)
    assert in_forks(text, "--steps", 2) == 2
    assert in_forks(text, "--steps", 3) == 1
    with pytest.raises(Exception, match="past step 2"):
        in_forks(text, "--steps", 2)
    text.write_text("two " * 200)
    assert in_forks(text, "--steps", 3) == 3


def test_a_missing_file_is_reported_once(finetune, tmp_path):
    path = tmp_path / "absent.txt"
    assert errors(finetune(path)) == [f"error: cannot read {path}: No such file or directory"]


def test_a_rank_that_fails_alone_says_why(monkeypatch):
    def init(**_):
        raise sw.ShardwiseError("This rank needs cuda:1")

    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr(sys, "argv", [str(SCRIPT)])
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(sw, "init", init)
    for name in "set_verbosity_error", "disable_progress_bar":  # they would outlast the test
        monkeypatch.setattr(f"transformers.logging.{name}", lambda: None)
    with pytest.raises(SystemExit, match="error: This rank needs cuda:1"):
        runpy.run_path(str(SCRIPT), run_name="__main__")


def test_a_context_longer_than_the_models_is_refused(quickly):
    (message,) = errors(quickly("--context", 65))
    assert "between 2 and 64" in message


def test_a_context_that_does_not_fit_needs_only_more_ranks_to_split_it(quickly, tmp_path):
    write_tiny_model(folder := tmp_path / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=257, num_hidden_layers=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(1200))))
    options = text, "--model", folder, "--output", tmp_path, "--steps", 1, "--context", 1024
    (message,) = errors(quickly(*options, "--memory", "1MB"))
    limit = f"{0.8 * float(re.search(r'still needs ([0-9.]+) MB', message)[1]):.1f}MB"
    before, after, _ = report(quickly(*options, "--memory", limit, "--context-parallel", 2))
    assert after < before
