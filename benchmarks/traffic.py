"""The bytes that a rank sends in a step over Gloo, against DDP's. Launch it with torchrun."""

import argparse

import torch

import shardwise as sw
from benchmarks.training.models import MODELS, make_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    args = parser.parse_args()

    world = sw.init(device="cpu", shared_memory=False)
    for stage in 1, 2, 3:
        model = MODELS[args.model]()
        batch = make_batch(model, 16, world.rank)
        # A ring all-reduce of the gradients.
        ddp = 2 * (world.size - 1) / world.size * sum(each.nbytes for each in model.parameters())
        optimizer = sw.shard(model, torch.optim.AdamW(model.parameters()), stage=stage)
        for _ in range(3):
            before = optimizer.stats()["bytes_sent"]
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        sent = optimizer.stats()["bytes_sent"] - before
        if world.is_main:
            print(f"stage {stage}: {sent / 1e6:.1f} MB, {sent / ddp:.3f} of DDP's {ddp / 1e6:.1f}")


if __name__ == "__main__":
    main()
