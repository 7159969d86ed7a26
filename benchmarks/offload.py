"""Peak memory of training a model whose AdamW training state exceeds 24 GiB, offloaded to disk.

    python benchmarks/offload.py FOLDER        (or under torchrun)

The default model needs 17 GiB free in FOLDER. Its training state is 16 bytes a parameter: fp32
weights in RAM, two moments on disk, and gradients, which `step_in_backward` uses up as they come.
A rank's peak is all its resident memory, as Linux records it, with the mapped pages of the files
and of the libraries.
"""

import argparse
import re
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw

GIB = 2**30
VOCABULARY = 32000


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def build(layers: int, width: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        vocab_size=VOCABULARY,
        num_attention_heads=32,
        num_key_value_heads=4,
        use_cache=False,
    )
    with sw.sharded_init():
        return LlamaForCausalLM(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=47)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    world = sw.init(device="cpu")
    torch.manual_seed(world.rank)
    model = build(options.layers, options.width)
    optimizer = sw.shard(
        model,
        torch.optim.AdamW(model.parameters(), lr=2e-5),
        step_in_backward=True,
        offload="disk",
        offload_dir=options.folder,
    )
    count = sum(param.numel() for param in model.parameters())
    if world.is_main:
        print(f"{count:,} parameters, {16 * count / GIB:.1f} GiB of training state", flush=True)

    tokens, losses = torch.randint(VOCABULARY, (1, options.tokens)), []
    for step in range(options.steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if world.is_main:
            print(f"step {step + 1}: loss {losses[-1]:.3f}", flush=True)
    held, kinds = optimizer.stats(), ("weight", "state", "offloaded", "disk")
    sizes = ", ".join(f"{kind} {held[f'{kind}_bytes'] / GIB:.2f}" for kind in kinds)
    print(f"rank {world.rank}, GiB: {sizes}, peak memory {peak_bytes() / GIB:.2f}")
    if not losses[-1] < losses[0]:
        raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
