"""Parameters that do not require a gradient."""

from torch import nn

from tests.scenarios.models import Batch, Block, Net
from tests.scenarios.scenario import STEPS, Scenario
from tests.scenarios.trainers import Trainer


class Frozen(Scenario, name="frozen"):
    """Frozen and trainable parameters in each block, all given to the optimizer."""

    def model(self) -> Net:
        net = super().model()
        net.stem.requires_grad_(False)
        for block in net.blocks:
            block.norm.requires_grad_(False)
            block.up.requires_grad_(False)
        return net


class UnfreezeLater(Scenario, name="unfreeze_later"):
    """A block that the optimizer already holds becomes trainable halfway."""

    def middle(self) -> nn.Module:
        return Block().requires_grad_(False)

    def step(self, t: Trainer, batches: list[Batch]) -> None:
        if batches[0].step == STEPS // 2:
            t.model.blocks[1].requires_grad_(True)
        super().step(t, batches)
