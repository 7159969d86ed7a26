"""Train one job under Shardwise and its peers, in turn, and compare them."""

import argparse
import importlib.metadata
import os
import platform
import sys
from dataclasses import fields
from pathlib import Path

import torch

from benchmarks.training import chart, report
from benchmarks.training.engines import ENGINES, SAVING_ACTIVATIONS
from benchmarks.training.job import WARM_UP_STEPS, Job
from benchmarks.training.launch import EngineError, launch, launch_in_turn
from benchmarks.training.models import MODELS, batch_shape

# Relative. In bf16 the engines round at different places: DDP has only autocast.
FP32_TOLERANCE, BF16_TOLERANCE = 2e-4, 2e-2


def parse_arguments() -> tuple[Job, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.training",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    usual = [name for name, engine in ENGINES.items() if not engine.splits_tensors]
    usual = [name for name in usual if name not in (*SAVING_ACTIVATIONS, "experts")]
    add("--engines", nargs="+", choices=ENGINES, default=usual, metavar="E", help="to run")
    add("--model", choices=MODELS, default="gpt2", help="'many' has 2,000 tiny parameters")
    add("--ranks", type=int, default=2, help="processes")
    add("--threads", type=int, default=1, help="for each rank")
    add("--tokens", type=int, default=128, help="for each rank and step")
    add("--steps", type=int, default=6, help="that are timed")
    add("--warm-up", type=int, default=WARM_UP_STEPS, help="steps before those")
    add("--rounds", type=int, default=1, help="times to run every engine")
    add("--in-turn", action="store_true", help="all jobs stay alive and take each step in turn")
    add("--against", type=Path, metavar="CHECKOUT", help="run our engines from there too, as peers")
    add("--chunk-rows", type=int, default=Job.chunk_rows, help="of the rewritten models' loss")
    add("--bf16", action="store_true", help="bfloat16 compute with float32 master weights")
    add("--device", default="cpu", help="a kind of device, such as cuda; each rank takes one")
    add("--tuned-allocator", action="store_true", help="glibc keeps all memory that is freed")
    add("--chart", type=Path, help="a picture to write")
    args = parser.parse_args()
    if args.model == "long" and args.engines is usual:
        args.engines = ["fsdp2", *SAVING_ACTIVATIONS]
    if args.model == "moe" and args.engines is usual:
        args.engines = ["fsdp2", "experts", "ddp"]
    if "experts" in args.engines and args.model != "moe":
        parser.error("the engine 'experts' needs --model moe")
    if args.device != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if str(accelerator) == args.device else 0
        if count < args.ranks:
            parser.error(f"{args.ranks} ranks need as many {args.device} devices, not {count}")
        if args.engines is usual:
            args.engines = [name for name in usual if not name.endswith("-gloo")]
    if min(args.ranks, args.threads, args.tokens, args.steps, args.rounds) < 1:
        parser.error("--ranks, --threads, --tokens, --steps and --rounds must be at least 1")
    if args.warm_up < 0 or args.chunk_rows < 1:
        parser.error("--warm-up must be at least 0, and --chunk-rows at least 1")
    if args.against and not (args.against / "src" / "shardwise").is_dir():
        parser.error(f"{args.against} is no checkout of Shardwise")
    if args.model in ("bert", "many") and SAVING_ACTIVATIONS.keys() & args.engines:
        parser.error("the engines that save activations are for causal language models")
    rewrites = any("rewritten" in engine for engine in args.engines)
    if rewrites and not hasattr(torch.nn.functional, "linear_cross_entropy"):
        parser.error("the rewritten models need torch 2.13; choose other --engines")
    if len({ENGINES[engine].splits_tensors for engine in args.engines}) > 1:
        parser.error("engines whose ranks share one batch compare only with each other")
    if "ulysses" in args.engines and (args.model != "long" or args.tokens % args.ranks):
        parser.error("ulysses needs --model long, and --tokens that divide among the ranks")
    if "dtensor" in args.engines and not args.model.startswith("llama"):
        parser.error("dtensor has a plan only for the Llama models")
    if sys.platform != "linux":
        parser.error("memory is measured in a way that needs Linux")
    job = Job(**{field.name: getattr(args, field.name) for field in fields(Job)})
    try:
        batch_shape(job.tokens, job.longest_sequence)
    except ValueError as error:
        parser.error(str(error))
    return job, args


def describe_host(engines: list[str]) -> str:
    # Shardwise is the checkout's, which need not be installed.
    libraries = sorted({"torch", *(ENGINES[engine].library for engine in engines)} - {"shardwise"})
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores; {versions}"


def run_rounds(job: Job, engines: list[str], rounds: int, in_turn: bool) -> report.Results:
    """Rounds alternate between the engines, so that a slow spell of the host hits them all."""
    results: report.Results = {engine: [] for engine in engines}
    for number in range(1, rounds + 1):
        runs = launch_in_turn(engines, job) if in_turn else (launch(each, job) for each in engines)
        for engine, run in zip(engines, runs, strict=True):
            results[engine].append(run)
            seconds, gib = report.median_seconds([run]), run.peak_bytes / 2**30
            print(f"round {number}, {engine}: {seconds:.3f} s, {gib:.3f} GiB", file=sys.stderr)
    return results


def main() -> None:
    job, args = parse_arguments()
    engines = list(dict.fromkeys(args.engines))
    print(f"{job}\n{describe_host(engines)}", flush=True)
    ours = [engine for engine in engines if ENGINES[engine].library == "shardwise"]
    ours = [engine for engine in ours if not ENGINES[engine].is_baseline]
    if args.against:
        for engine in ours:
            engines.insert(engines.index(engine) + 1, f"{engine}@{args.against}")
    results = run_rounds(job, engines, args.rounds, args.in_turn)

    peers = [engine for engine in engines if engine not in ours]
    reference = (peers or ours)[0]
    gaps = {name: report.loss_gap(runs, results[reference][0]) for name, runs in results.items()}
    print(f"\n{report.measurements(results, gaps)}")

    tolerance = BF16_TOLERANCE if job.bf16 else FP32_TOLERANCE
    if wrong := [engine for engine, gap in gaps.items() if gap > tolerance]:
        sys.exit(f"Losses differ from {reference}'s by over {tolerance:g}: {', '.join(wrong)}")
    if ours and peers:
        print(f"\n{report.ratios(results, ours, peers, args.in_turn)}")
    if args.chart:
        title = f"{job.model}, {job.ranks} {job.device.upper()} ranks, {job.tokens} tokens a rank"
        chart.draw(results, ours, title, args.chart)
    if len(engines) > 1:
        print(f"\nEvery loss is within {tolerance:g} of {reference}'s, relatively.")


if __name__ == "__main__":
    try:
        main()
    except EngineError as error:
        sys.exit(str(error))
