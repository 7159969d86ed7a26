"""The manual's walk through TRL, on a model small enough to need no download."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file

from shardwise.integrations.trl import SFTTrainer
from tests.examples.tiny_model import write_tiny_model
from tests.integrations.trainers import alone, assert_same, on_ranks

ROOT = Path(__file__).parents[2]
SCRIPT = (ROOT / "examples" / "post_training.py").read_text("utf-8")
BLOCKS = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "trl.md").read_text("utf-8"), re.S)
TEMPLATE = "{% for each in messages %}{{ each.content }}<end>{% endfor %}"


def write_model(folder):
    write_tiny_model(folder)
    hf.AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=257, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)


def run(script, output, signal_at=None):
    def log(trainer, *args, plain=SFTTrainer.log):
        if trainer.state.global_step == signal_at and trainer.args.process_index == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        plain(trainer, *args)

    SFTTrainer.log = log
    sys.argv = f"script --model model --output {output} --sft-steps 4 --dpo-steps 2".split()
    with contextlib.suppress(SystemExit):
        exec(script, names := {})
        history = names["sft"].state.log_history + names["dpo"].state.log_history
        return [each["loss"] for each in history if "loss" in each]


def test_the_manual_lists_the_example():
    assert SCRIPT in BLOCKS


def test_qlora_is_stopped_resumed_followed_by_dpo_and_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("model")
    stock = alone(lambda: run(SCRIPT.replace("shardwise.integrations.trl", "trl"), "stock"))
    assert on_ranks(2, lambda: run(SCRIPT, "run", signal_at=1)) == [None, None]
    assert [each.name for each in Path("run/sft").glob("checkpoint-*")] == ["checkpoint-2"]
    assert_same(on_ranks(3, lambda: run(SCRIPT, "run"))[0], stock, 1e-4)
    file = "dpo/final/adapter_model.safetensors"
    assert_same(load_file(f"run/{file}"), load_file(f"stock/{file}"), 1e-3)

    def use():
        for block in filter(SCRIPT.__ne__, BLOCKS):
            exec(block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model"), {})

    alone(use)
