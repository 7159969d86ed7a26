"""Teach a chat model a manner of answering, with the Trainer of transformers.

    torchrun --standalone --nproc-per-node 2 trainer.py --lora

The same command resumes an interrupted run, on any number of ranks.
"""

import argparse

import torch
import transformers as hf

import shardwise as sw
from shardwise.integrations.transformers import Trainer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="run")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--stage", type=int, default=3)
parser.add_argument("--lora", action="store_true", help="train an adapter; needs peft")
options = parser.parse_args()

world = sw.init()
hf.set_seed(0)
tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
with sw.sharded_init():  # optional: no rank ever holds the whole model
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
if options.lora:
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = peft.get_peft_model(model, config)


def sample(a, b):
    question = [{"role": "user", "content": f"What is {a} plus {b}?"}]
    answer = [{"role": "assistant", "content": f"Ahoy! That makes {a + b}."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    tokens = tokenizer.apply_chat_template(question + answer)["input_ids"]
    return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}


trainer = Trainer(
    model,
    hf.TrainingArguments(
        options.output,
        per_device_train_batch_size=max(1, 6 // world.data_size),  # 6 in all, on 1, 2 or 3 ranks
        max_steps=options.steps,
        learning_rate=1e-3 if options.lora else 5e-5,
        logging_steps=1,
        save_steps=5,
        save_total_limit=2,
        use_cpu=world.device.type == "cpu",
    ),
    data_collator=hf.DataCollatorForSeq2Seq(tokenizer),
    train_dataset=[sample(a, b) for a in range(10) for b in range(10)],
    processing_class=tokenizer,
    stage=options.stage,
)
trainer.train(resume_from_checkpoint=sw.latest_checkpoint(options.output))
trainer.save_model(f"{options.output}/final")
