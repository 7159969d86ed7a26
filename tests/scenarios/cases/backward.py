"""Activation checkpointing, and more than one backward pass."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tests.scenarios.cases.freezing import Frozen
from tests.scenarios.models import VOCAB, WIDTH, Batch, Layer, Net, make_batch
from tests.scenarios.scenario import Scenario
from tests.scenarios.trainers import Trainer


class CheckpointReentrant(Scenario, name="checkpoint_reentrant"):
    """Each block is recomputed in a nested backward pass."""

    order = (0, 1, 2)

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        for index in self.order:
            x = checkpoint(net.blocks[index], x, batch, use_reentrant=True)
        return x


class CheckpointShared(CheckpointReentrant, name="checkpoint_shared"):
    """A recomputed block is used twice, so its gradient hooks fire twice."""

    order = (0, 1, 2, 0)


class CheckpointNonReentrant(Frozen, name="checkpoint_nonreentrant"):
    """Non-reentrant checkpointing of partly frozen blocks."""

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        for block in net.blocks:
            x = checkpoint(block, x, batch, use_reentrant=False)
        return x


class Accumulate(Scenario, name="accumulate"):
    """Two or three micro-batches per step, each with a normal backward pass."""

    defer = False

    def gradients(self, t: Trainer, batch: Batch) -> None:
        count = 2 + batch.step % 2
        for micro in range(count):
            with t.no_sync() if self.defer and micro < count - 1 else contextlib.nullcontext():
                t.backward(self.loss(t, make_batch(batch.rank, batch.step, micro)) / count)


class AccumulateNoSync(Accumulate, name="accumulate_no_sync"):
    """The same with communication deferred to the last micro-batch."""

    defer = True


class SparseInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to_sparse()


class AccumulateSparseElements(AccumulateNoSync, name="accumulate_sparse_elements"):
    """A gradient that is coalesced and sparse in every dimension, unlike an embedding's."""

    def middle(self) -> nn.Module:
        table = nn.Embedding(VOCAB, WIDTH)
        return Layer(table, lambda m, x, b: x + SparseInBackward.apply(m.weight)[b.ids])

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.1)


class BackwardTwice(Scenario, name="backward_twice"):
    """Two losses from one forward pass, each with its own backward pass."""

    def gradients(self, t: Trainer, batch: Batch) -> None:
        out = t.forward(batch.x, batch)
        t.backward(F.mse_loss(out, batch.y), retain_graph=True)
        t.backward(0.5 * F.mse_loss(out, batch.x))


class GradientPenalty(Scenario, name="gradient_penalty"):
    """The loss contains a gradient with respect to the input."""

    def loss(self, t: Trainer, batch: Batch) -> Tensor:
        x = batch.x.clone().requires_grad_()
        out = t.forward(x, batch)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return F.mse_loss(out, batch.y) + slope.square().mean()
