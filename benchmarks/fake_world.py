"""Be one of 1,024 ranks that train a Llama of 70B parameters, and compare the step with the plan.

The engine is the real one. The other ranks and all tensors are torch's fakes, which take no memory.
"""

import argparse
import sys
import time

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw
from benchmarks.imagined import llama_3_8b

HELD = ("weight_bytes", "master_bytes", "gradient_bytes", "state_bytes")
TRAFFIC = ("bytes_sent", "collectives")
TOKENS = 2048


def llama_70b(layers: int = 80) -> LlamaConfig:
    return llama_3_8b(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
    )


def trace_engine(config: LlamaConfig, ranks: int, stage: int) -> tuple[dict, dict]:
    """The first rank's figures for its second step, and the CPU seconds of each phase."""
    clock = [time.process_time()]
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    sw.init(device="cpu")
    with FakeTensorMode():
        model = LlamaForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer = sw.shard(model, optimizer, stage=stage, compute_dtype=torch.bfloat16)
        clock.append(time.process_time())
        tokens = torch.zeros(1, TOKENS, dtype=torch.int64)
        for _ in range(2):  # the first step learns what to fetch ahead
            optimizer.zero_grad()
            before = optimizer.stats()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            after = optimizer.stats()
            clock.append(time.process_time())
    dist.destroy_process_group()
    figures = {key: after[key] for key in HELD} | {key: after[key] - before[key] for key in TRAFFIC}
    phases = "set-up", "first step", "second step"
    return figures, {phase: clock[i + 1] - clock[i] for i, phase in enumerate(phases)}


def predict(config: LlamaConfig, ranks: int, stage: int) -> dict:
    plan = sw.plan(config, ranks, sequence_length=TOKENS)
    strategy = next(each for each in plan.strategies if each.stage == stage and not each.offload)
    return {key: getattr(strategy, key) for key in HELD + TRAFFIC}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fake_world", description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    args = parser.parse_args()
    config = llama_70b(args.layers)
    predicted = predict(config, args.ranks, args.stage)
    traced, seconds = trace_engine(config, args.ranks, args.stage)
    print("CPU seconds:", ", ".join(f"{phase} {each:.1f}" for phase, each in seconds.items()))
    print(f"{'':16}{'plan':>18}{'engine':>18}")
    for key in predicted:
        print(f"{key:16}{predicted[key]:18,}{traced[key]:18,}")
    if predicted != traced:
        sys.exit("The engine differs from the plan.")


if __name__ == "__main__":
    main()
