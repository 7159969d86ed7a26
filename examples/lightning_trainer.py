"""Fit a small network with Lightning's Trainer on two ranks. Run it again and it resumes.

python examples/lightning_trainer.py --epochs 2
torchrun --nproc-per-node 2 examples/lightning_trainer.py --epochs 4
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardwise.integrations.lightning import ShardwiseStrategy


class Regression(L.LightningModule):
    def __init__(self, width=64):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 1))

    def training_step(self, batch):
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.layers(inputs), targets)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['loss']:.4f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", default="runs/lightning-trainer")
    args = parser.parse_args()

    L.seed_everything(0)
    inputs = torch.randn(256, 8)
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    trainer = L.Trainer(
        strategy=ShardwiseStrategy(stage=args.stage),  # the only line that is Shardwise's
        devices=args.devices,
        max_epochs=args.epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(args.output, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(), DataLoader(data, batch_size=16, shuffle=True), ckpt_path="last")


if __name__ == "__main__":
    main()
