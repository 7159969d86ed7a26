"""Train a small transformer whose blocks are compiled, sharded across processes.

    torchrun --standalone --nproc-per-node 2 examples/compiled.py

The model learns to continue sequences that count upwards. All blocks share one compiled graph.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shardwise as sw

VOCABULARY, WIDTH, HEADS, CONTEXT, BATCH = 32, 64, 4, 16, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(hidden)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def main(args: argparse.Namespace) -> None:
    world = sw.init()
    blocks = [Block() for _ in range(4)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    for block in blocks:
        block.compile(backend=args.backend, fullgraph=True)
    optimizer = sw.shard(model, torch.optim.AdamW(model.parameters(), lr=3e-3), stage=args.stage)

    torch.manual_seed(world.data_rank)
    for step in range(1, args.steps + 1):
        starts = torch.randint(VOCABULARY, (BATCH, 1))
        tokens = ((starts + torch.arange(CONTEXT + 1)) % VOCABULARY).to(world.device)
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if world.is_main:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--backend", default="inductor", help="aot_eager needs no C++ compiler")
    main(parser.parse_args())
