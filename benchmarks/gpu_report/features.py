"""Train with one feature at stage 3 in bf16, and check its gradients against plain PyTorch's.

The reference is plain PyTorch in fp32. Plain bf16 shows how far rounding alone moves each gradient.
"""

import argparse
import copy
import gc
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, accelerator, nn
from transformers import AutoModelForCausalLM, PretrainedConfig

import shardwise as sw
from benchmarks.gpu_report.timer import seconds
from benchmarks.imagined import llama_3_8b, qwen3_30b_a3b
from shardwise._settings import parse_bytes
from tests.support import cards, devices
from tests.support.ranks import run_ranks

MARGIN = 3  # times the error of plain bf16
# With so large an epsilon, Adam moves each weight by SCALE times its steady gradient.
EPSILON, SCALE = 2.0**20, 2.0**10
HEADER = "options", "step ms", "peak GB", "blocks recomputed", "GB offloaded", "error", "check"
Gradients = dict[str, Tensor]


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    recomputed: int
    offloaded_bytes: int
    gradients: Gradients


@dataclass
class Trial:
    world: sw.World
    config: PretrainedConfig
    shape: tuple[int, int]  # of a batch
    repeats: int

    def build(self) -> nn.Module:
        gc.collect()
        accelerator.empty_cache()  # another rank may share the card
        torch.manual_seed(0)
        config = copy.deepcopy(self.config)  # a model writes its choice of kernels there
        with self.world.device:
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()

    def batch(self, data_rank: int) -> Tensor:
        generator = torch.Generator().manual_seed(data_rank)
        tokens = torch.randint(self.config.vocab_size, self.shape, generator=generator)
        return tokens.to(self.world.device)

    def plain(self, dtype: torch.dtype) -> Gradients:
        """Row by row and with checkpointing, since attention in fp32 keeps every score."""
        model = self.build()
        for param in model.parameters():  # buffers stay in fp32, as under `compute_dtype`
            param.data = param.data.to(dtype)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if hasattr(self.config, "num_experts"):
            model.set_experts_implementation("eager")
        rows = torch.cat([self.batch(rank) for rank in range(self.world.data_size)]).split(1)
        for row in rows:
            (model(input_ids=row, labels=row).loss / len(rows)).backward()
        return {name: param.grad.cpu() for name, param in model.named_parameters()}

    def train(self, split: Callable[[nn.Module], None] | None = None, **options: Any) -> Result:
        """The weights stay as they are until the last step, so that it is a steady one."""
        model, batch = self.build(), self.batch(self.world.data_rank)
        before = {name: param.detach().cpu() for name, param in model.named_parameters()}
        if split:
            split(model)
        plain = torch.optim.AdamW(model.parameters(), lr=0, eps=EPSILON, weight_decay=0)
        optimizer = sw.shard(model, plain, compute_dtype=torch.bfloat16, **options)

        def step() -> None:
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        accelerator.reset_peak_memory_stats()
        step()
        step()  # `memory=` reads the first step's peak, and logs and corrects an overshoot
        accelerator.reset_peak_memory_stats()
        taken = seconds(step, self.repeats).finished
        optimizer.param_groups[0]["lr"] = SCALE * EPSILON
        step()
        peak, stats = accelerator.max_memory_allocated(), optimizer.stats()
        after = sw.full_state_dict(model, main_only=True)
        gradients = {n: before[n].sub_(after[n]).div_(SCALE) for n in before if n in after}
        counts = (stats.get(key, 0) for key in ("recomputed_blocks", "offloaded_activation_bytes"))
        return Result(taken, peak, *counts, gradients)

    def errors(self, gradients: Gradients, exact: Gradients) -> dict[str, float]:
        """Of each gradient, as a share of its norm."""
        found = {}
        for name, values in exact.items():
            wanted, got = (each.to(self.world.device) for each in (values, gradients[name]))
            error = float((got - wanted).norm() / wanted.norm())
            found[name] = error if math.isfinite(error) else math.inf
        return found


class Case(NamedTuple):
    options: str
    result: Result
    limit: float = math.inf


def loss(trial: Trial) -> Iterator[Case]:
    yield Case("none", trial.train())
    yield Case("chunked_loss", trial.train(chunked_loss=True))


def memory(trial: Trial) -> Iterator[Case]:
    """Halfway between no recomputation and all of it, and then so low that it must offload."""
    peaks = []
    for recompute in False, True:
        result = trial.train(chunked_loss=True, recompute=recompute)
        peaks.append(result.peak_bytes)
        yield Case("chunked_loss" + ", recompute" * recompute, result)
    halfway = sum(peaks) // 2
    yield Case(f"memory={halfway / 1e9:.4g}GB", trial.train(memory=halfway), halfway)
    config = trial.config
    block_inputs = 2 * math.prod(trial.shape) * config.hidden_size * config.num_hidden_layers
    # It decides by its own estimate, which lies above the real peak. A refusal names the least.
    limit = least_memory(trial, peaks[1] - block_inputs) + block_inputs // 10
    result = trial.train(memory=limit)
    yield Case(f"memory={limit / 1e9:.4g}GB", result, limit)
    if not result.offloaded_bytes:
        raise RuntimeError("That limit did not make it offload activations. Try more --tokens.")


def least_memory(trial: Trial, too_little: int) -> int:
    try:
        trial.train(memory=too_little)
    except sw.ShardwiseError as error:
        if not (needed := re.search(r"does not fit.* needs ([\d,.]+ .B)", str(error))):
            raise
        return parse_bytes(needed[1])
    return too_little


def sequence(trial: Trial) -> Iterator[Case]:
    yield Case("chunked_loss; each rank has it whole", trial.train(chunked_loss=True))
    yield Case("context_parallel", trial.train(sw.context_parallel, chunked_loss=True))
    options = {"chunked_loss": True, "recompute": True}
    yield Case("context_parallel, recompute", trial.train(sw.context_parallel, **options))


def experts(trial: Trial) -> Iterator[Case]:
    yield Case("none", trial.train())
    yield Case("expert_parallel", trial.train(sw.expert_parallel))
    yield Case("expert_parallel, recompute", trial.train(sw.expert_parallel, recompute=True))


class Feature(NamedTuple):
    cases: Callable[[Trial], Iterator[Case]]
    config: PretrainedConfig
    rows: int = 1
    groups: dict[str, int] | None = None  # for `init`


def feature(name: str, tiny: bool) -> Feature:
    def llama(layers: int, width: int, words: int, key_heads: int = 8) -> PretrainedConfig:
        heads = width // 128
        if tiny:
            layers, width, words, heads = -(-layers // 3), width // 64, 97, 2
        return llama_3_8b(
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=4 * width,
            vocab_size=words,
            num_attention_heads=heads,
            num_key_value_heads=min(heads, key_heads),
        )

    mixture = qwen3_30b_a3b()
    mixture.update({"num_hidden_layers": 1, "vocab_size": 97 if tiny else 32000})
    if tiny:
        mixture.update({"hidden_size": 32, "moe_intermediate_size": 16, "head_dim": 8})
        mixture.update({"num_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 4})
    return {
        "loss": Feature(loss, llama(3, 2048, 128256)),
        "memory": Feature(memory, llama(16, 1024, 32000), rows=12),  # activations must dominate
        "heads": Feature(sequence, llama(2, 2048, 32000), groups={"context_parallel": 2}),
        "keys": Feature(
            sequence, llama(2, 2048, 32000, key_heads=1), groups={"context_parallel": 2}
        ),
        "experts": Feature(experts, mixture, groups={"expert_parallel": 2}),
    }[name]


def say(*cells: object) -> None:
    """Row by row, so that a crash loses only the later ones."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare(_rank: int, chosen: Feature, tokens: int, repeats: int) -> bool:
    """Whether every case passed, on the first rank."""
    devices.stop_placing()
    trial = Trial(sw.init(**chosen.groups or {}), chosen.config, (chosen.rows, tokens), repeats)
    if not trial.world.is_main:
        for _ in chosen.cases(trial):
            pass
        return True
    exact = trial.plain(torch.float32)
    noise = trial.errors(trial.plain(torch.bfloat16), exact)
    floor, passed = torch.finfo(torch.bfloat16).eps, True
    say(*HEADER)
    say(*["---"] * len(HEADER))
    for options, result, limit in chosen.cases(trial):
        errors = trial.errors(result.gradients, exact)
        ratio, name = max((errors[name] / max(noise[name], floor), name) for name in errors)
        faults = [f"WRONG `{name}`"] * (ratio > MARGIN)
        faults += ["OVER THE LIMIT"] * (result.peak_bytes > limit)
        sizes = (f"{nbytes / 1e9:.4g}" for nbytes in (result.peak_bytes, result.offloaded_bytes))
        figures = f"{1e3 * result.seconds:.4g}", next(sizes), result.recomputed, next(sizes)
        say(options, *figures, f"{ratio:.2f}", ", ".join(faults) or "ok")
        passed &= not faults
    return passed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feature", choices=["loss", "memory", "heads", "keys", "experts"])
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--tiny", action="store_true", help="on the simulated device")
    args = parser.parse_args(arguments)
    chosen = feature(args.feature, args.tiny)
    ranks, config = math.prod((chosen.groups or {}).values()), chosen.config
    print(
        f"{config.model_type}: {config.num_hidden_layers} layers of width {config.hidden_size}, "
        f"{config.num_key_value_heads} key heads and {config.vocab_size:,} words; batches of "
        f"{chosen.rows} x {args.tokens:,} tokens; {ranks} rank(s)."
    )
    if not args.tiny:
        devices.use_cards()
        if ranks > devices.cards:
            print(cards.choose_backend(), "They share a card, so their times say nothing.")
    print(flush=True)
    devices.simulating, repeats = args.tiny, 3 if ranks == 1 and not args.tiny else 1
    options = {"transport": None, "timeout": 3600}  # the report's runner keeps the time
    if not run_ranks(ranks, compare, chosen, args.tokens, repeats, **options)[0]:
        sys.exit("A check failed.")


if __name__ == "__main__":
    main()
