"""The command line of finetune.py, and the checks and set-up that follow from it."""

import argparse
import os
import sys
from pathlib import Path

import torch
from corpus import InputError
from transformers import AutoConfig


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model on your text.")
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="text to train on (default: Python's reference)")
    add("--model", default="distilbert/distilgpt2", help="a name or folder (default: %(default)s)")
    add("--stage", type=int, choices=(1, 2, 3), default=3, help="(default: %(default)s)")
    add("--bf16", action="store_true", help="compute in bfloat16, with float32 master weights")
    add("--memory", metavar="SIZE", help="a rank may use, such as 70GB; chooses the next two")
    add("--chunked-loss", action="store_true", help="never build the whole logits")
    add("--recompute", nargs="?", type=float, const=True, default=False, help="blocks, or a share")
    add("--context-parallel", type=positive, default=1, help="ranks that split each block")
    add("--expert-parallel", type=positive, default=1, help="ranks that divide a model's experts")
    add("--steps", type=positive, default=60, help="(default: %(default)s)")
    add("--batch-size", type=positive, default=2, help="blocks a rank (default: %(default)s)")
    add("--context", type=positive, default=128, help="tokens a block (default: %(default)s)")
    add("--lr", type=float, default=1e-4, help="learning rate (default: %(default)s)")
    add("--output", type=Path, default="runs", help="holds a folder a run (default: %(default)s)")
    add("--save-every", type=positive, default=30, help="steps (default: %(default)s)")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def check_model(name: str, context: int) -> None:
    try:
        config = AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name}: {str(error).splitlines()[0]}") from None
    longest = getattr(config, "max_position_embeddings", context)
    if not 2 <= context <= longest:
        raise InputError(f"--context must be between 2 and {longest} for {name}")


def share_cores() -> None:
    """torchrun leaves each rank one thread, however many cores there are."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
