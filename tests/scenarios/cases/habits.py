"""Habits of plain training loops."""

import torch
from torch import nn

from tests.scenarios.models import Batch
from tests.scenarios.scenario import Scenario
from tests.scenarios.trainers import Trainer


class ModelZeroGrad(Scenario, name="model_zero_grad"):
    """Gradients are cleared through the model, never through the optimizer."""

    def update(self, t: Trainer) -> None:
        t.step()
        t.model.zero_grad()


class DiscardBatch(Scenario, name="discard_batch"):
    """One batch's gradients are thrown away without a step."""

    def step(self, t: Trainer, batches: list[Batch]) -> None:
        for batch in batches:
            self.gradients(t, batch)
        if batches[0].step == 1:
            t.zero_grad()
        else:
            self.update(t)


class Clip(Scenario, name="clip"):
    """Clipping in the library's own way; the threshold is always exceeded."""

    def update(self, t: Trainer) -> None:
        t.clip(0.2)
        super().update(t)


class TorchClip(Scenario, name="torch_clip"):
    """Clipping with the stock PyTorch function."""

    def update(self, t: Trainer) -> None:
        nn.utils.clip_grad_norm_(t.model.parameters(), 0.2)
        super().update(t)


class EditGathered(Scenario, name="edit_gathered"):
    """A weight is edited between steps in the library's own way."""

    def update(self, t: Trainer) -> None:
        super().update(t)
        weight = t.model.blocks[1].up.weight
        with t.editing([weight]), torch.no_grad():
            weight.mul_(0.9)


class EditPlain(Scenario, name="edit_plain"):
    """The same edit under no_grad alone."""

    def update(self, t: Trainer) -> None:
        super().update(t)
        with torch.no_grad():
            t.model.blocks[1].up.weight.mul_(0.9)


class EvalBetweenSteps(Scenario, name="eval_between_steps"):
    """Every rank evaluates after every step."""

    only_rank: int | None = None

    def step(self, t: Trainer, batches: list[Batch]) -> None:
        super().step(t, batches)
        t.model.eval()
        for batch in batches:
            if self.only_rank in (None, batch.rank):
                with torch.no_grad():
                    self.observed[batch.rank].append(t.model(batch.y, batch))
        t.model.train()


class EvalOnRankZero(EvalBetweenSteps, name="eval_on_rank_zero"):
    """Only rank 0 evaluates."""

    only_rank = 0
