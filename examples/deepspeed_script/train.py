"""A DeepSpeed script in which only the import has changed. Run it again, and it resumes.

cd examples/deepspeed_script
torchrun --nproc-per-node 2 train.py --deepspeed_config ds_config.json --output /tmp/run
"""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

import shardwise.compat.deepspeed as deepspeed  # was: import deepspeed

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--output", default="run")
args = deepspeed.add_config_arguments(parser).parse_args()

torch.manual_seed(0)
points = torch.randn(480, 2)
data = TensorDataset(points, (points.prod(dim=1) > 0).long())
model = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 2))

engine, _, loader, _ = deepspeed.initialize(args=args, model=model, training_data=data)
path, client_state = engine.load_checkpoint(args.output)

for epoch in range(client_state["epochs"] if path else 0, args.epochs):
    loader.data_sampler.set_epoch(epoch)
    for inputs, labels in loader:
        logits = engine(inputs.to(engine.device))
        loss = nn.functional.cross_entropy(logits, labels.to(engine.device))
        engine.backward(loss)
        engine.step()
    engine.save_checkpoint(args.output, client_state={"epochs": epoch + 1})
    if engine.global_rank == 0:
        print(f"epoch {epoch + 1}: step {engine.global_steps}, loss {loss.item():.4f}")

engine.save_16bit_model(args.output)
