"""Train Llama-3-8B on one device as the first of eight fake ranks; print the figures as JSON."""

import argparse
import json
from collections.abc import Iterator

import torch
from torch import Tensor, accelerator
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.gpu_report.operators import kernel_seconds
from benchmarks.gpu_report.timer import seconds
from benchmarks.imagined import ENGINES, Job, llama_3_8b, tiny_llama

WARM_UP_STEPS = 3
FEW_TOKENS = 8


def measure(engine: str, job: Job, config: LlamaConfig, tokens: int) -> Iterator[dict]:
    """The figures so far, so that a crash loses only the later ones."""
    torch.manual_seed(0)
    with torch.device(job.device):
        model = LlamaForCausalLM(config)
        batch = torch.randint(config.vocab_size, (1, tokens))
    optimizer, figures = job.shard(engine, model), {}
    accelerator.empty_cache()  # of the whole model, which no step needs

    def step(batch: Tensor) -> tuple[Tensor, int]:
        loss = job.loss(model, batch)
        # Reading the allocator's counters is slow enough to show in the host's time.
        held = 0 if "held" in figures else accelerator.memory_allocated()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), held

    for _ in range(WARM_UP_STEPS):
        step(batch)
    accelerator.reset_peak_memory_stats()
    loss, figures["held"] = step(batch)
    figures["loss"] = loss.item()
    figures["step"] = seconds(lambda: step(batch)).finished
    figures["peak"] = accelerator.max_memory_allocated()
    figures["reserved"] = accelerator.max_memory_reserved()
    yield figures

    # Long kernels fill the launch queue, and the host would then be timed waiting for them.
    step(few := batch[:, :FEW_TOKENS].clone())
    figures["host"] = seconds(lambda: step(few)).issued
    yield figures

    # Last, because the profiler leaves the host slower.
    with torch.profiler.profile(acc_events=True) as profiler:
        step(batch)
        accelerator.synchronize()
    yield figures | {"operators": kernel_seconds(profiler.events())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    config = tiny_llama(args.layers) if args.tiny else llama_3_8b(num_hidden_layers=args.layers)
    job = Job(device=accelerator.current_accelerator().type)
    with job.joined():
        for figures in measure(args.engine, job, config, args.tokens):
            print(json.dumps(figures))


if __name__ == "__main__":
    main()
