"""Fit a small network with Lightning Fabric on two ranks. Run it again and it resumes.

python examples/lightning_fabric.py --epochs 2
torchrun --nproc-per-node 2 examples/lightning_fabric.py --epochs 4
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardwise.integrations.lightning import ShardwiseFabricStrategy


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, default="runs/lightning-fabric")
    args = parser.parse_args()

    strategy = ShardwiseFabricStrategy(stage=args.stage)  # the only line that is Shardwise's
    fabric = L.Fabric(strategy=strategy, devices=args.devices)
    fabric.launch()
    fabric.seed_everything(0)
    inputs = torch.randn(256, 8)
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    loader = fabric.setup_dataloaders(DataLoader(data, batch_size=32))
    with fabric.init_module():  # at stage 3, no rank holds the whole model
        model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2))

    state, path = {"model": model, "optimizer": optimizer, "epochs": 0}, args.output / "last.ckpt"
    if path.exists():
        fabric.load(path, state)
    for epoch in range(state["epochs"], args.epochs):
        total = 0
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            fabric.backward(loss)
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach()
        fabric.print(f"epoch {epoch}: loss {fabric.all_reduce(total / len(loader)):.4f}")
        fabric.save(path, state | {"epochs": epoch + 1})


if __name__ == "__main__":
    main()
