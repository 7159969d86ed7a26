"""Optimizers, parameter groups and schedulers."""

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR

from tests.scenarios.scenario import Scenario
from tests.scenarios.trainers import Trainer


class Adafactor(Scenario, name="adafactor"):
    """An optimizer whose update depends on each tensor's rows, columns and norm."""

    def optimizer(self, model: nn.Module) -> Optimizer:
        return torch.optim.Adafactor(model.parameters(), lr=0.05)


class SchedulerAfter(Scenario, name="scheduler_after"):
    """AdamW with two groups, and a scheduler attached once the library is set up."""

    scheduler: ExponentialLR | None = None

    def groups(self, model: nn.Module) -> list[dict[str, object]]:
        named = list(model.named_parameters())
        return [
            {"params": [p for n, p in named if n.endswith("weight")], "weight_decay": 0.1},
            {"params": [p for n, p in named if n.endswith("bias")], "weight_decay": 0, "lr": 0.02},
        ]

    def optimizer(self, model: nn.Module) -> Optimizer:
        # A large eps keeps Adam sensitive to the scale of the gradient.
        return torch.optim.AdamW(self.groups(model), lr=0.05, eps=0.1)

    def update(self, t: Trainer) -> None:
        self.scheduler = self.scheduler or ExponentialLR(t.optimizer, 0.5)
        super().update(t)
        self.scheduler.step()


class SchedulerBefore(SchedulerAfter, name="scheduler_before"):
    """The scheduler is attached before the library sees the optimizer."""

    def optimizer(self, model: nn.Module) -> Optimizer:
        optimizer = super().optimizer(model)
        self.scheduler = ExponentialLR(optimizer, 0.5)
        return optimizer


class EmptyGroup(SchedulerBefore, name="empty_group"):
    """The same with a group that has no parameters, as adapter fine-tuning often produces."""

    def groups(self, model: nn.Module) -> list[dict[str, object]]:
        return [*super().groups(model), {"params": []}]
