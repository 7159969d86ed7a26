"""Time Shardwise's Adam update beside torch's fused AdamW, DeepSpeed's CPU Adam and a copy.

    python benchmarks/update.py [--elements N] [--tensors N] [--repeats N] [--clock cpu]

One thread, on the CPU. Every contender does the same job on tensors of its own, with the fastest
means its library offers and with buffers that are reused. Repetitions are interleaved, and a ratio
is the median over repetitions of the two times in that repetition. The results are compared
afterwards, so that a contender cannot win by doing less.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shardwise.functional._fused_adam import AdamOptions, adam_update

OPTIONS = AdamOptions(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1, decoupled=True)
KEYWORDS = {
    "lr": OPTIONS.lr,
    "betas": (OPTIONS.beta1, OPTIONS.beta2),
    "eps": OPTIONS.eps,
    "weight_decay": OPTIONS.weight_decay,
}
CLIP = 0.5
CLOCKS = {"wall": time.perf_counter, "cpu": time.thread_time}

Step = Callable[[], object]


@dataclass(frozen=True)
class Case:
    name: str
    grad_dtype: torch.dtype
    bf16_weights: bool
    clipped: bool


CASES = (
    Case("fp32", torch.float32, bf16_weights=False, clipped=False),
    Case("fp32, clipped", torch.float32, bf16_weights=False, clipped=True),
    Case("bf16 weights", torch.float32, bf16_weights=True, clipped=False),
    Case("bf16 weights, clipped", torch.float32, bf16_weights=True, clipped=True),
    Case("bf16 weights and gradients", torch.bfloat16, bf16_weights=True, clipped=False),
    Case("bf16 weights and gradients, clipped", torch.bfloat16, bf16_weights=True, clipped=True),
)


class Job:
    """One contender's fp32 masters, gradients and bf16 weights."""

    def __init__(self, case: Case, tensors: int, size: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.case = case
        self.masters = [torch.rand(size, generator=generator) for _ in range(tensors)]
        self.grads = [(master - 0.5).to(case.grad_dtype) for master in self.masters]
        self.weights = [master.bfloat16() for master in self.masters] if case.bf16_weights else None

    def attach_grads(self) -> Step:
        """Give the masters fp32 gradients; the result refreshes them if that takes a cast."""
        wide = [grad.float() for grad in self.grads]
        for master, grad in zip(self.masters, wide, strict=True):
            master.grad = grad
        if self.case.grad_dtype == torch.float32:
            return lambda: None
        return lambda: torch._foreach_copy_(wide, self.grads)

    def cast_weights(self) -> None:
        if self.weights:
            torch._foreach_copy_(self.weights, self.masters)


def shardwise_step(job: Job) -> Step:
    moments = [[torch.zeros_like(master) for master in job.masters] for _ in range(2)]
    steps = [torch.zeros(()) for _ in job.masters]
    factor = torch.tensor(CLIP) if job.case.clipped else None
    return lambda: adam_update(
        job.masters, job.grads, *moments, steps, job.weights, OPTIONS, factor
    )


def torch_step(job: Job) -> Step:
    optimizer = torch.optim.AdamW(job.masters, **KEYWORDS, fused=True)
    if job.case.clipped:
        optimizer.grad_scale = torch.tensor(1 / CLIP)  # the kernel divides as it loads
    cast_grads = job.attach_grads()

    def step() -> None:
        cast_grads()
        optimizer.step()
        job.cast_weights()

    return step


def deepspeed_step(job: Job) -> Step:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    optimizer = DeepSpeedCPUAdam(job.masters, **KEYWORDS)
    cast_grads = job.attach_grads()
    arguments = {"grad_scale": CLIP} if job.case.clipped else {}
    if job.weights and optimizer.copy_supported():
        weights = dict(zip(job.masters, job.weights, strict=True))

        def destination(master: Tensor, start: int, count: int) -> Tensor:
            return weights[master][start : start + count]

        arguments["bf16_copy"] = (1 << 40, destination, lambda *_: None)

    def step() -> None:
        cast_grads()
        optimizer.step(**arguments)
        if "bf16_copy" not in arguments:
            job.cast_weights()

    return step


def copy_step(case: Case, elements: int) -> Step:
    """A copy that reads and writes, together, as many bytes as the update must."""
    traffic = elements * (2 * 3 * 4 + case.grad_dtype.itemsize + 2 * case.bf16_weights)
    source, target = torch.ones(2, traffic // 2, dtype=torch.uint8).numpy()
    return lambda: target.__setitem__(..., source)


def deepspeed_problem() -> str | None:
    """Why DeepSpeed's CPU Adam cannot take part, if it cannot."""
    # Its first use compiles it with the ninja that is installed beside this interpreter.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    try:
        deepspeed_step(Job(CASES[-1], tensors=1, size=64))()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def measure(
    case: Case, contenders: dict[str, Callable[[Job], Step]], args: argparse.Namespace
) -> dict[str, list[float]]:
    size = args.elements // args.tensors
    jobs = {name: Job(case, args.tensors, size) for name in contenders}
    steps = {name: build(jobs[name]) for name, build in contenders.items()}
    steps["copy"] = copy_step(case, size * args.tensors)
    original_grads = [grad.clone() for grad in jobs["torch"].grads]
    times = {name: [] for name in steps}
    names, clock = list(steps), CLOCKS[args.clock]
    for repeat in range(args.repeats + 1):
        turn = repeat % len(names)
        for name in names[turn:] + names[:turn]:
            start = clock()
            steps[name]()
            times[name].append(clock() - start)
        # Torch's kernel has scaled its gradients in place.
        for job in jobs.values():
            torch._foreach_copy_(job.grads, original_grads)
    for job in jobs.values():
        torch.testing.assert_close(job.masters, jobs["torch"].masters, rtol=0, atol=1e-5)
        assert all(map(torch.equal, job.weights or (), map(Tensor.bfloat16, job.masters)))
    return {name: samples[1:] for name, samples in times.items()}  # the first one makes state


def row(case: Case, times: dict[str, list[float]]) -> list[str]:
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    rival = min(medians.keys() - {"shardwise", "copy"}, key=medians.get)
    ratios = [theirs / ours for theirs, ours in zip(times[rival], times["shardwise"], strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    target = 1.15 if case.bf16_weights else 1.0
    return [
        case.name,
        *(f"{1e3 * median:.1f}" for median in medians.values()),
        f"{middle:.2f}x {rival} ({low:.2f}-{high:.2f})",
        f"{target:.2f}x {'met' if middle >= target else 'missed'}",
    ]


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--elements", type=int, default=32 << 20, help="in all tensors together")
    parser.add_argument("--tensors", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    args = parser.parse_args()
    if not 1 <= args.tensors <= args.elements or args.repeats < 2:
        parser.error("needs at least one tensor, one element for each, and two repeats")

    contenders = {"shardwise": shardwise_step, "torch": torch_step}
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # in case DeepSpeed loads an OpenMP runtime of its own
    if problem := deepspeed_problem():
        print(f"DeepSpeed's CPU Adam could not be built or run, and is left out. {problem}")
    else:
        contenders["deepspeed"] = deepspeed_step

    print(
        f"torch {torch.__version__}, {args.elements:,} elements in {args.tensors:,} tensors, "
        f"median {args.clock} ms of {args.repeats} repetitions\n"
    )
    header = ["Case", *contenders, "copy", "Speed against the fastest rival (quartiles)", "Target"]
    print_row(header)
    print_row(["---"] * len(header))
    for case in CASES:
        print_row(row(case, measure(case, contenders, args)))


if __name__ == "__main__":
    main()
