"""What a scenario asks of a library, answered by plain PyTorch and by Shardwise."""

import contextlib

from torch import nn

import shardwise as sw


class Trainer:
    """Plain PyTorch, in one process that stands for `world_size` ranks."""

    def __init__(self, world_size=1):
        self.world_size = world_size

    def prepare(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def forward(self, x, batch):
        return self.model(x, batch)

    def backward(self, loss, retain_graph=False):
        (loss / self.world_size).backward(retain_graph=retain_graph)

    def no_sync(self):
        return contextlib.nullcontext()

    def clip(self, max_norm):
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def step(self):
        self.optimizer.step()

    def zero_grad(self):
        self.optimizer.zero_grad()

    def editing(self, params):
        """Every rank makes the same in-place edit inside this context."""
        return contextlib.nullcontext()

    def full_state_dict(self):
        return dict(self.model.state_dict())


class ShardedTrainer(Trainer):
    """One rank of Shardwise, which is told nothing about the scenario."""

    def __init__(self, stage):
        super().__init__()
        self.stage = stage

    def prepare(self, model, optimizer):
        super().prepare(model, sw.shard(model, optimizer, stage=self.stage))

    def no_sync(self):
        return self.optimizer.no_sync()

    def clip(self, max_norm):
        self.optimizer.clip_grad_norm_(max_norm)

    def editing(self, params):
        return sw.gathered(params, modifier_rank=0)

    def full_state_dict(self):
        return dict(sw.full_state_dict(self.model))
