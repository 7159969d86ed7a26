"""Peak memory of building a model of 1.1 billion parameters inside `sharded_init`.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 benchmarks/construction.py

A rank's peak is the growth of its resident memory, as Linux records it, over what it had before.
The allowance is its share of the model plus two of the largest tensors.
"""

import argparse
import re
import time
from pathlib import Path

import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw

MIB = 2**20


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def build(layers: int, width: int, vocabulary: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        vocab_size=vocabulary,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    with sw.sharded_init():
        return LlamaForCausalLM(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--width", type=int, default=2048)
    options = parser.parse_args()
    world = sw.init(device="cpu")
    build(1, 64, 8)  # loads the code that is imported on first use

    Path("/proc/self/clear_refs").write_text("5")  # restarts the record of the peak
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    model = build(options.layers, options.width, 32000)
    seconds, peaks = time.perf_counter() - start, [0] * world.size
    dist.all_gather_object(peaks, resident_bytes("VmHWM") - before)

    sizes = [param.nbytes for param in model.parameters()]
    allowance = sum(sizes) / world.size + 2 * max(sizes)
    if world.is_main:
        print(
            f"{model.num_parameters():,} parameters, {sum(sizes) / MIB:.0f} MiB, largest tensor "
            f"{max(sizes) / MIB:.0f} MiB, built in {seconds:.0f} s"
        )
        for rank, peak in enumerate(peaks):
            print(f"rank {rank}: peak {peak / MIB:.0f} MiB of {allowance / MIB:.0f} MiB allowed")
        if max(peaks) > allowance:
            raise SystemExit("A rank exceeded its allowance.")


if __name__ == "__main__":
    main()
