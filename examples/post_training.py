"""Teach a chat model a manner of answering: QLoRA with TRL's SFTTrainer, and then DPO.

    torchrun --standalone --nproc-per-node 2 post_training.py

After SIGTERM the same command goes on where it stopped, on any number of ranks.
"""

import argparse
import os
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from trl import DPOConfig, SFTConfig

from shardwise.integrations.trl import DPOTrainer, SFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="run")
parser.add_argument("--sft-steps", type=int, default=20)
parser.add_argument("--dpo-steps", type=int, default=5)
options = parser.parse_args()

on_gpus, ranks = torch.accelerator.is_available(), int(os.environ.get("WORLD_SIZE", 1))
common = {
    "per_device_train_batch_size": max(1, 6 // ranks),  # 6 in all, on 1, 2 or 3 ranks
    "logging_steps": 1,
    "enable_jit_checkpoint": True,  # on SIGTERM, finish the step and save it
    "use_cpu": not on_gpus,
    "bf16": on_gpus,
    "gradient_checkpointing": on_gpus,
    "pad_to_multiple_of": 8,
}


def example(a, b):
    return {
        "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
        "chosen": [{"role": "assistant", "content": f"Ahoy! That makes {a + b}."}],
        "rejected": [{"role": "assistant", "content": f"It is {a + b}."}],
    }


def train(trainer):
    folder = Path(trainer.args.output_dir)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    if trainer.state.global_step < trainer.state.max_steps:  # it was stopped
        raise SystemExit
    trainer.save_model(str(folder / "final"))


pairs = Dataset.from_list([example(a, b) for a in range(10) for b in range(10)])
sft = SFTTrainer(
    options.model,
    SFTConfig(f"{options.output}/sft", max_steps=options.sft_steps, learning_rate=2e-3, **common),
    train_dataset=pairs.remove_columns("rejected").rename_column("chosen", "completion"),
    quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"),
)
train(sft)

config = DPOConfig(f"{options.output}/dpo", max_steps=options.dpo_steps, **common)
dpo = DPOTrainer(sft.model, args=config, train_dataset=pairs, processing_class=sft.processing_class)
train(dpo)
