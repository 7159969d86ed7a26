"""Blocks that return something other than a tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tests.scenarios.models import WIDTH, Batch, Block, Layer, Net
from tests.scenarios.scenario import Scenario


@dataclass
class Record:
    hidden: Tensor


class Box:
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class DataclassOutput(Scenario, name="dataclass_output"):
    """A block with a weight of its own returns a dataclass."""

    container: Callable[[Tensor], object] = Record

    def middle(self) -> nn.Module:
        layer = Layer(Block(), lambda m, x, b: self.container(m(x, b) @ layer.mix))
        layer.mix = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        return layer

    def route(self, net: Net, x: Tensor, batch: Batch) -> Tensor:
        first, second, third = net.blocks
        return third(second(first(x, batch), batch).hidden, batch)


class ObjectOutput(DataclassOutput, name="object_output"):
    """The same with an object of a plain class."""

    container = Box
