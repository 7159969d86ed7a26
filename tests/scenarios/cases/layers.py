"""Unusual parameters and stock layers."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from tests.scenarios.models import ROWS, VOCAB, WIDTH, Block, Layer
from tests.scenarios.scenario import Scenario


class ScalarParameter(Scenario, name="scalar_parameter"):
    """A learned temperature with no dimensions."""

    def middle(self) -> nn.Module:
        layer = Layer(Block(), lambda m, x, b: m(x, b) * layer.scale)
        layer.scale = nn.Parameter(torch.tensor(0.8))
        return layer


class EmptyParameter(Scenario, name="empty_parameter"):
    """A weight with no elements takes part in the graph."""

    def middle(self) -> nn.Module:
        layer = Layer(Block(), lambda m, x, b: m(x, b) + F.linear(x, layer.empty).sum())
        layer.empty = nn.Parameter(torch.zeros(0, WIDTH))
        return layer


class MixedDtypes(Scenario, name="mixed_dtypes"):
    """Two trainable dtypes in one block; float64 keeps the comparison tight."""

    def middle(self) -> nn.Module:
        pair = nn.ModuleList([Block(), nn.Linear(WIDTH, WIDTH).double()])
        return Layer(pair, lambda m, x, b: m[1](m[0](x, b).double()).float())


class ChannelsLast(Scenario, name="channels_last"):
    """A convolution whose weight is not contiguous."""

    def middle(self) -> nn.Module:
        conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1).to(memory_format=torch.channels_last)
        ramp = torch.linspace(0, 1, 9).view(3, 3)
        return Layer(conv, lambda m, x, b: x + m(x[..., None, None] * ramp).mean((2, 3)))


class MultiheadAttention(Scenario, name="multihead_attention"):
    """The stock layer reads its output projection without calling it."""

    def middle(self) -> nn.Module:
        return Layer(nn.MultiheadAttention(WIDTH, 1), lambda m, x, b: x + m(x, x, x)[0])


class Lstm(Scenario, name="lstm"):
    """The stock layer keeps a private list of its weights."""

    def middle(self) -> nn.Module:
        return Layer(nn.LSTM(WIDTH, WIDTH, num_layers=2), lambda m, x, b: x + m(x)[0])


class WeightNorm(Scenario, name="weight_norm"):
    """A weight is computed from two parameters by a parametrization."""

    def middle(self) -> nn.Module:
        block = Block()
        nn.utils.parametrizations.weight_norm(block.up)
        return block


class EmbeddingMaxNorm(Scenario, name="embedding_max_norm"):
    """The forward pass rescales the weight in place; every rank touches every row."""

    def middle(self) -> nn.Module:
        table = nn.Embedding(ROWS, WIDTH, max_norm=1.0)
        return Layer(table, lambda m, x, b: x + m(torch.arange(ROWS)))


class EmbeddingSparse(Scenario, name="embedding_sparse"):
    """One gradient is a sparse tensor."""

    def middle(self) -> nn.Module:
        return Layer(nn.Embedding(VOCAB, WIDTH, sparse=True), lambda m, x, b: x + m(b.ids))

    def optimizer(self, model: nn.Module) -> Optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.1)
