"""A model of equal blocks, the ways to compile it, and a backend that counts its graphs."""

import torch
from torch import nn

import shardwise as sw
from tests.support.training import INPUTS, OUTPUTS

HIDDEN = 17


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(INPUTS, HIDDEN), nn.Linear(HIDDEN, INPUTS)

    def forward(self, hidden):
        return self.down(self.up(hidden).tanh())


def stock_block():
    """The compiler traces the hooks of torch's own modules, and not those of others."""
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, INPUTS))


class Stack(nn.Module):
    def __init__(self, make_block=Block, depth=2, run=lambda block, hidden: block(hidden)):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.run = nn.Linear(INPUTS, INPUTS), run
        self.blocks = nn.ModuleList(make_block() for _ in range(depth))
        self.last = nn.Linear(INPUTS, OUTPUTS)

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = hidden + self.run(block, hidden)
        return self.last(hidden)


def in_place(blocks, **options):
    for block in blocks:
        block.compile(**options)


def wrapped(blocks, **options):
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, **options)


def forward_only(blocks, **options):
    for block in blocks:
        block.forward = torch.compile(block.forward, **options)


class Counting:
    """Starts the compiler anew, and runs each graph as `aot_eager` does."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def no_more_compiling():
    return torch.compiler.set_stance("fail_on_recompile")


def assert_trained_like(model, plain, tolerance=1e-6):
    weights = sw.full_state_dict(model)
    torch.testing.assert_close(
        {name.replace("_orig_mod.", ""): weight for name, weight in weights.items()},
        dict(plain.state_dict() if isinstance(plain, nn.Module) else plain),
        rtol=tolerance,
        atol=tolerance,
    )
