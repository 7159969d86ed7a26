"""Parameters that a step or a rank does not use."""

from torch import Tensor, nn

from tests.scenarios.models import WIDTH, Batch, Block, Layer, Net
from tests.scenarios.scenario import Scenario


class UnusedParameter(Scenario, name="unused_parameter"):
    """A layer that is never called must not be decayed."""

    def middle(self) -> nn.Module:
        block = Block()
        block.spare = nn.Linear(WIDTH, WIDTH)
        return block


class StepDependentBlock(Scenario, name="step_dependent_block"):
    """All ranks skip the same block, a different one each step."""

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        for index, block in enumerate(net.blocks):
            if index != batch.step % len(net.blocks):
                x = block(x, batch)
        return x


class RankDependentExpert(Scenario, name="rank_dependent_expert"):
    """Inside one block, ranks pick different experts of the same shape; each expert is used."""

    def middle(self) -> nn.Module:
        experts = nn.ModuleList([Block(), Block()])
        return Layer(experts, lambda m, x, b: m[(b.rank + b.step) % 2](x, b))


class RankDependentBlock(Scenario, name="rank_dependent_block"):
    """Ranks call different blocks of the same shape, so collective sizes still agree."""

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        x = net.blocks[(batch.rank + batch.step) % 2](x, batch)
        return net.blocks[2](x, batch)


class RankDependentDepth(Scenario, name="rank_dependent_depth"):
    """Layer drop: one rank skips a block that the others run."""

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        for index, block in enumerate(net.blocks):
            if (index, batch.rank) != (1, batch.step % 2):
                x = block(x, batch)
        return x
