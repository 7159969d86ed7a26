"""A small language model, and ways to see whether its logits were built."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

WORDS, WIDTH, BATCH, LENGTH = 53, 6, 3, 11


class Tiny(nn.Module):
    """It is narrow, so that its rows make several chunks."""

    def __init__(self, bias=True, tied=False):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS, bias=bias)
        if tied:
            self.head.weight = self.embed.weight

    def hidden(self, ids):
        states = self.embed(ids)
        for block in self.blocks:
            states = states + block(states).tanh()
        return states

    def forward(self, ids):
        return self.head(self.hidden(ids))


def batch(rank, step=0):
    """Ranks differ in length. A third of the labels is ignored."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    ids, labels = torch.randint(WORDS, (2, BATCH, LENGTH + rank), generator=generator)
    return ids, labels.masked_fill(ids % 3 == 0, -100)


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


class Products(TorchDispatchMode):
    """Counts the rows in matrix products over the vocabulary, and the most in one of them."""

    def __init__(self):
        super().__init__()
        self.rows = self.most_rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            sizes = [*args[-2].shape, args[-1].shape[1]]
            if WORDS in sizes and WIDTH in sizes:
                rows = sum(sizes) - WORDS - WIDTH
                self.rows, self.most_rows = self.rows + rows, max(self.most_rows, rows)
        return func(*args, **(kwargs or {}))
