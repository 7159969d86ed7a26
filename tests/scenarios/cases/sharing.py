"""Parameters used more than once, or outside their module."""

import torch.nn.functional as F
from torch import Tensor, nn

from tests.scenarios.models import VOCAB, WIDTH, Batch, Net
from tests.scenarios.scenario import Scenario
from tests.scenarios.trainers import Trainer


class TiedEmbedding(Scenario, name="tied_embedding"):
    """Input embedding and output projection share a weight with an odd number of rows."""

    def model(self) -> Net:
        net = super().model()
        net.stem, net.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        net.stem.weight = net.head.weight
        return net

    def loss(self, t: Trainer, batch: Batch) -> Tensor:
        return F.cross_entropy(t.forward(batch.ids, batch), batch.ids.roll(1))


class TiedAcrossBlocks(Scenario, name="tied_across_blocks"):
    """The first and the last block share one weight."""

    def model(self) -> Net:
        net = super().model()
        net.blocks[2].up.weight = net.blocks[0].up.weight
        return net


class BlockCalledTwice(Scenario, name="block_called_twice"):
    """One block runs twice in a forward pass."""

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        return net.blocks[0](super().route(net, x, batch), batch)


class TwoForwards(Scenario, name="two_forwards"):
    """Two forward passes feed one loss, as in preference or contrastive training."""

    def loss(self, t: Trainer, batch: Batch) -> Tensor:
        return F.softplus(t.forward(batch.x, batch) - t.forward(batch.y, batch)).mean()


class ParameterOutsideModule(Scenario, name="parameter_outside_module"):
    """The root's forward reads a block's weight after that block has finished."""

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        x = super().route(net, x, batch)
        return x + F.linear(x, net.blocks[0].up.weight)[:, :WIDTH]


class ParameterInLoss(Scenario, name="parameter_in_loss"):
    """The training loop adds a penalty computed from a weight."""

    def loss(self, t: Trainer, batch: Batch) -> Tensor:
        return super().loss(t, batch) + 0.1 * t.model.blocks[1].up.weight.square().sum()
