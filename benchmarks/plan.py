"""Compare the memory that `plan` predicts with the peaks of real CPU ranks."""

import argparse
import sys

import torch

import shardwise as sw
from benchmarks.training.job import Job
from benchmarks.training.launch import EngineError, launch
from benchmarks.training.models import MODELS, make_batch
from benchmarks.training.report import table
from shardwise._tools.plan.report import HEADROOM

TOLERANCE = HEADROOM
# For each engine, its stage and its options of `plan`.
STRATEGIES = {
    "ddp": (0, {"shared_memory": False}),
    "stage1": (1, {}),
    "stage2": (2, {}),
    "stage3": (3, {}),
    "stage3-gloo": (3, {"shared_memory": False}),
    "chunked-loss": (3, {"shared_memory": False, "chunked_loss": True}),
    "chunked-recompute": (3, {"shared_memory": False, "chunked_loss": True, "recompute": True}),
}


def predicted_bytes(engine: str, job: Job) -> int:
    """Of all ranks together, as the peak is measured."""
    stage, options = STRATEGIES[engine]
    with torch.device("meta"):
        model = MODELS[job.model]()
    batch = make_batch(model, job.tokens, 0, job.longest_sequence)
    plan = sw.plan(
        model,
        job.ranks,
        example_inputs={"input_ids": batch, "labels": batch},
        compute_dtype=torch.bfloat16 if job.bf16 else None,
        device="cpu",
        **options,
    )
    strategy = next(each for each in plan.strategies if each.stage == stage and not each.offload)
    return job.ranks * strategy.total_bytes


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.plan",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=["gpt2", "llama", "bert"], help="to train")
    add("--engines", nargs="+", choices=STRATEGIES, default=["stage2", "stage3"], help="to run")
    add("--ranks", type=int, default=2, help="processes")
    add("--tokens", type=int, default=128, help="for each rank and step")
    add("--bf16", action="store_true", help="bfloat16 compute with float32 master weights")
    args = parser.parse_args()

    rows, errors = [], []
    for model in args.models:
        job = Job(model, args.ranks, threads=1, tokens=args.tokens, steps=1, bf16=args.bf16)
        for engine in args.engines:
            predicted, measured = predicted_bytes(engine, job), launch(engine, job).peak_bytes
            errors.append(predicted / measured - 1)
            sizes = [f"{nbytes / 2**30:.2f}" for nbytes in (predicted, measured)]
            rows.append([model, engine, *sizes, f"{errors[-1]:+.1%}"])
            print(*rows[-1], file=sys.stderr)
    print(table(["model", "engine", "predicted GiB", "measured GiB", "error"], rows))
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"A prediction is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    try:
        main()
    except EngineError as error:
        sys.exit(str(error))
