"""Measure the rates that `shardwise plan` and the stream model assume, and a step by both sets."""

import argparse
import dataclasses
import math
import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw
from benchmarks.gpu_report.timer import seconds
from benchmarks.imagined import Job, llama_3_8b, tiny_llama
from benchmarks.training.report import table
from shardwise._tools.plan.costs import attention_seconds
from shardwise._tools.plan.hardware import H100
from shardwise._torch.tracing import Attention

MOST_LAYERS = 4  # with their whole optimizer state, they take 45 GB


class Trial(NamedTuple):
    """The shapes are those of the model."""

    config: LlamaConfig
    tokens: int
    device: str
    calls: int  # in a row, so that the device stays busy and reaches its sustained clock

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).bfloat16()

    def time(self, work: Callable[[], object]) -> float:
        def several() -> None:
            for _ in range(self.calls):
                work()

        work()
        return seconds(several).finished / self.calls

    @property
    def elements(self) -> int:
        """Far more than a cache holds."""
        return 4 * self.config.hidden_size * self.config.intermediate_size


def require_close(result: Tensor, plain: Tensor) -> None:
    """Up to bf16's rounding."""
    if not (error := float((result.to(plain) - plain).norm() / plain.norm())) < 0.02:
        raise ArithmeticError(f"It is off by {error:.2g} of the plain result's norm.")


def matmul(trial: Trial) -> float:
    """The three products of a layer of the MLP."""
    width, wide = trial.config.hidden_size, trial.config.intermediate_size
    inputs, weight = trial.random(trial.tokens, width), trial.random(wide, width)
    grad = trial.random(trial.tokens, wide)
    require_close(inputs @ weight.T, inputs.float() @ weight.float().T)
    taken = trial.time(lambda: (inputs @ weight.T, grad @ weight, grad.T @ inputs))
    return 6 * trial.tokens * weight.numel() / taken / 1e12


def attention(trial: Trial) -> float:
    """Causal, forward and backward."""
    config = trial.config
    heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
    operands = [trial.random(1, n, trial.tokens, config.head_dim).requires_grad_() for n in heads]

    def attend(*operands: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)

    grad = attend(*operands).detach()
    require_close(grad, attend(*(each.detach().float() for each in operands)))
    taken = trial.time(lambda: torch.autograd.grad(attend(*operands), operands, grad))
    calls = (Attention(*operands, True, backward) for backward in (False, True))
    return H100.attention_tflops * sum(attention_seconds(H100, each) for each in calls) / taken


def memory(trial: Trial) -> float:
    first, second = trial.random(trial.elements), trial.random(trial.elements)
    require_close(first + second, first.float() + second.float())
    return 3 * first.nbytes / trial.time(lambda: first + second) / 1e9


def pcie(trial: Trial) -> float:
    """The slower direction."""
    sent, trial = trial.random(trial.elements), trial._replace(calls=2)  # each takes long enough
    pinned = torch.empty(sent.shape, dtype=sent.dtype, pin_memory=True)
    returned = torch.empty_like(sent)
    down = trial.time(lambda: pinned.copy_(sent, non_blocking=True))
    up = trial.time(lambda: returned.copy_(pinned, non_blocking=True))
    require_close(returned, sent.float())
    return sent.nbytes / max(down, up) / 1e9


def host_memory(trial: Trial) -> float:
    """In a fused Adam step on all cores, so several ranks would each get a share of it."""
    weight = torch.ones(trial.elements // 4)
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam([weight], lr=0.25, fused=True)
    optimizer.step()
    require_close(weight, torch.full_like(weight, 0.75))
    return 7 * weight.nbytes / seconds(optimizer.step).finished / 1e9


MEASURES = {
    "matmul_tflops": matmul,
    "attention_tflops": attention,
    "memory_gb_s": memory,
    "pcie_gb_s": pcie,
    "host_memory_gb_s": host_memory,
}


def step_seconds(trial: Trial) -> float:
    """On one rank, which communicates nothing."""
    job = Job(ranks=1, device=trial.device)
    with job.joined():
        with torch.device(trial.device):
            model = LlamaForCausalLM(trial.config)
            batch = torch.randint(trial.config.vocab_size, (1, trial.tokens))
        optimizer = job.shard("stage3", model)

        def step() -> Tensor:
            (loss := job.loss(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        if not math.isfinite([step() for _ in range(3)][-1]):
            raise ArithmeticError("The loss is not finite.")
        return seconds(step).finished


def estimated_seconds(trial: Trial, rates: dict[str, float]) -> float:
    plan = sw.plan(trial.config, sequence_length=trial.tokens, rates=rates)
    return next(each for each in plan.strategies if each.name == "stage 3").estimated_seconds


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args(arguments)
    layers = min(args.layers, MOST_LAYERS)
    config = tiny_llama(layers) if args.tiny else llama_3_8b(num_hidden_layers=layers)
    device = torch.accelerator.current_accelerator().type
    trial, found = Trial(config, args.tokens, device, 1 if args.tiny else 50), {}
    for name, measure in MEASURES.items():
        try:
            found[name] = measure(trial)
        except Exception:  # the others are still wanted
            traceback.print_exc()

    def row(name: str, assumed: float) -> list[str]:
        if name not in found:
            return [name, f"{assumed:g}", "FAILED" if name in MEASURES else "not timed", ""]
        return [name, f"{assumed:g}", f"{found[name]:.3g}", f"{found[name] / assumed:.3g}x"]

    rows = [row(*each) for each in dataclasses.asdict(H100).items()]
    print(table(["rate", "assumed", "on this device", "ratio"], rows))
    option = ",".join(f"{name}={rate:.4g}" for name, rate in found.items())
    print(f"\nFor `shardwise plan` and `make timeline`: `--rates {option}`\n")

    taken = step_seconds(trial)
    steps = {
        "timed on this device": taken,
        "estimated at the assumed rates": estimated_seconds(trial, {}),
        "estimated at this device's rates": estimated_seconds(trial, found),
    }
    rows = [[name, f"{1e3 * each:.4g}", f"{each / taken:.3g}x"] for name, each in steps.items()]
    print(table([f"a step of {layers} layers on one rank", "ms", "ratio"], rows))
    if failed := MEASURES.keys() - found.keys():
        sys.exit(f"These could not be timed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
