"""The manual's walk through the Trainer, on a model small enough to need no download."""

import contextlib
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise._tools.command_line import main
from shardwise.integrations.transformers import Trainer
from tests.examples.tiny_model import END, write_tiny_model
from tests.integrations.trainers import alone, assert_same, on_ranks

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "trainer.py"
# These need a download or a file, so the manual's own test leaves them out.
SNIPPETS = re.findall(
    r"```py\n(.*?)```", (ROOT / "docs" / "transformers.md").read_text("utf-8"), re.S
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tiny_model(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token=END)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run(model, output, *options, interrupt_at=None):
    def log(trainer, *args, plain=Trainer.log):
        if trainer.state.global_step == interrupt_at:
            raise KeyboardInterrupt
        plain(trainer, *args)

    Trainer.log = log
    sys.argv = [str(word) for word in (SCRIPT, "--model", model, "--output", output, *options)]
    with contextlib.suppress(KeyboardInterrupt):
        history = runpy.run_path(str(SCRIPT))["trainer"].state.log_history
        return [each["loss"] for each in history if "loss" in each]


def test_lora_is_interrupted_resumed_exported_and_used(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "--lora", "--steps", 8
    unbroken = alone(lambda: run(model, "unbroken", *options))
    assert on_ranks(2, lambda: run(model, "run", *options, interrupt_at=7)) == [None, None]
    assert_same(on_ranks(3, lambda: run(model, "run", *options))[0], unbroken)
    assert unbroken[-1] < unbroken[0]

    def use():
        assert main(["export", "run/checkpoint-8", "adapter"]) == 0
        file = "adapter_model.safetensors"
        assert_same(load_file(f"adapter/{file}"), load_file(f"run/final/{file}"), 0)
        for snippet in SNIPPETS:
            exec(snippet.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)), {})

    alone(use)


def test_all_weights_are_trained_without_lora(model, tmp_path):
    losses, _ = on_ranks(2, lambda: run(model, tmp_path, "--steps", 2, "--stage", 2))
    assert losses[1] < losses[0]
    before, after = (AutoModelForCausalLM.from_pretrained(f) for f in (model, tmp_path / "final"))
    assert not before.lm_head.weight.equal(after.lm_head.weight)
    assert AutoTokenizer.from_pretrained(tmp_path / "final").chat_template
