"""The small networks and the data that scenarios are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

WIDTH, HIDDEN, VOCAB, ROWS = 7, 11, 13, 5  # primes, so that no split is even


@dataclass(frozen=True)
class Batch:
    x: Tensor
    y: Tensor
    ids: Tensor
    rank: int
    step: int


def make_batch(rank: int, step: int, micro: int = 0) -> Batch:
    rng = torch.Generator().manual_seed(10_000 * micro + 100 * step + rank)
    x, y = torch.randn(2, ROWS, WIDTH, generator=rng)
    return Batch(x.clone(), y.clone(), torch.randint(VOCAB, (ROWS,), generator=rng), rank, step)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Layer(nn.Module):
    """A block made of any module and a function that applies it."""

    def __init__(self, inner: nn.Module, apply: Callable[..., Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, apply

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.call(self.inner, x, batch)


class Net(nn.Module):
    """Stem, blocks, head. `route` decides how the blocks are called."""

    def __init__(self, blocks: Sequence[nn.Module], route: Callable[..., Tensor]) -> None:
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(WIDTH, WIDTH)
        self.route = route

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.head(self.route(self, self.stem(x), batch))
