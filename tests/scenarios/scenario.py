"""A training program, written once and run in two ways.

On a rank, `step` receives that rank's batch. In the oracle, one plain process receives every
rank's batch and accumulates loss / world_size. So a gradient that is None on every rank means
"not stepped", and one that is None on only some ranks counts as zero there.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from tests.scenarios.models import Batch, Block, Net, make_batch
from tests.scenarios.trainers import Trainer

STEPS = 4
SCENARIOS: dict[str, type["Scenario"]] = {}


class Scenario:
    """Subclasses override the one piece that makes them unusual."""

    seed_per_rank = False

    def __init_subclass__(cls, name: str) -> None:
        SCENARIOS[name] = cls

    def __init__(self) -> None:
        self.observed: dict[int, list[Tensor]] = defaultdict(list)  # by rank; compared too

    def build(self, rank: int) -> Net:
        torch.manual_seed(rank if self.seed_per_rank else 0)
        return self.model()

    def model(self) -> Net:
        return Net([Block(), self.middle(), Block()], self.route)

    def middle(self) -> nn.Module:
        return Block()

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        for block in net.blocks:
            x = block(x, batch)
        return x

    def optimizer(self, model: nn.Module) -> Optimizer:
        # Linear in the gradient: a wrong scale shows and rounding noise is not amplified.
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.05)

    def loss(self, t: Trainer, batch: Batch) -> Tensor:
        return F.mse_loss(t.forward(batch.x, batch), batch.y)

    def gradients(self, t: Trainer, batch: Batch) -> None:
        t.backward(self.loss(t, batch))

    def update(self, t: Trainer) -> None:
        t.step()
        t.zero_grad()

    def step(self, t: Trainer, batches: list[Batch]) -> None:
        for batch in batches:
            self.gradients(t, batch)
        self.update(t)

    def train(self, trainer: Trainer, ranks: Sequence[int]) -> dict[int, dict[str, object]]:
        """Train on the data of `ranks`, and return what each of them should end with."""
        model = self.build(ranks[0])
        trainer.prepare(model, self.optimizer(model))
        for step in range(STEPS):
            self.step(trainer, [make_batch(rank, step) for rank in ranks])
        weights = trainer.full_state_dict()
        return {rank: {"weights": weights, "observed": self.observed[rank]} for rank in ranks}
