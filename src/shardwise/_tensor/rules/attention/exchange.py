"""Trades tokens for heads in one all-to-all, and back again, as DeepSpeed's Ulysses does.

Tensors are (batch, heads, tokens, width). Before the exchange a rank has its tokens of all heads,
and after it all tokens of its heads, in the order of the sequence. The two directions are each
other's backward.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._tensor.collectives import observe
from shardwise._tensor.split import Split
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import copy_all

_Shape = tuple[int, int, int]  # batch, a rank's heads, width


class _Layout:
    """Of the messages. Each holds a piece of every tensor, as (tokens, batch, heads, width)."""

    def __init__(self, splits: Sequence[Split], shapes: Sequence[_Shape]) -> None:
        self.group, self._splits, self._shapes = splits[0].group, splits, shapes
        self._pieces = [
            [(split.ownership.count(rank), *shape) for split, shape in zip(splits, shapes)]  # noqa: B905
            for rank in range(self.group.size)
        ]
        # By the rank that holds the tokens.
        self.sizes = [sum(map(math.prod, pieces)) for pieces in self._pieces]
        self.own_sizes = [self.sizes[self.group.rank]] * self.group.size

    def _unpacked(self, messages: Tensor, owner: int) -> list[Tensor]:
        shapes = self._pieces[owner]
        pieces = messages.split(list(map(math.prod, shapes)), -1)
        return [each.unflatten(-1, shape) for each, shape in zip(pieces, shapes, strict=True)]

    def by_tokens(self, buffer: Tensor) -> list[Tensor]:
        """This rank's tokens of each tensor, as (batch, ranks, heads, tokens, width)."""
        messages = buffer.view(self.group.size, self.own_sizes[0])
        return [each.permute(2, 0, 3, 1, 4) for each in self._unpacked(messages, self.group.rank)]

    def by_heads(self, buffer: Tensor) -> Iterator[list[Tensor]]:
        """For each tensor, its runs of tokens in the order of the sequence."""
        pieces = [self._unpacked(each, rank) for rank, each in enumerate(buffer.split(self.sizes))]
        for index, split in enumerate(self._splits):
            yield [pieces[rank][index][at : at + n] for rank, _, at, n in split.ownership.placed()]


def _to_heads(splits: Sequence[Split], tensors: Sequence[Tensor]) -> list[Tensor]:
    ranks = splits[0].group.size
    shapes = [(each.shape[0], each.shape[1] // ranks, each.shape[3]) for each in tensors]
    layout = _Layout(splits, shapes)
    sent, received = (tensors[0].new_empty(sum(n)) for n in (layout.own_sizes, layout.sizes))
    for target, tensor in zip(layout.by_tokens(sent), tensors, strict=True):
        target.copy_(tensor.unflatten(1, target.shape[1:3]))
    label = f"trade tokens for heads {shapes} {[each.ownership.size for each in splits]}"
    layout.group.all_to_all(label, received, sent, layout.sizes, layout.own_sizes).wait()
    del sent, target
    results = []
    for (batch, heads, width), split, runs in zip(
        shapes, splits, layout.by_heads(received), strict=True
    ):
        shape = batch, heads, split.ownership.size, width
        results.append(_new(received, shape, (2, 0, 1, 3)))
        torch.cat(runs, out=results[-1].permute(2, 0, 1, 3))
    return results


def _to_tokens(splits: Sequence[Split], tensors: Sequence[Tensor]) -> list[Tensor]:
    shapes = [(each.shape[0], each.shape[1], each.shape[3]) for each in tensors]
    layout = _Layout(splits, shapes)
    sent, received = (tensors[0].new_empty(sum(n)) for n in (layout.sizes, layout.own_sizes))
    for runs, tensor in zip(layout.by_heads(sent), tensors, strict=True):
        copy_all(runs, tensor.permute(2, 0, 1, 3).split(list(map(len, runs))))
    label = f"trade heads for tokens {shapes} {[each.ownership.size for each in splits]}"
    layout.group.all_to_all(label, received, sent, layout.own_sizes, layout.sizes).wait()
    del sent, runs
    results = []
    for source in layout.by_tokens(received):
        batch, ranks, heads, tokens, width = source.shape
        # A model joins the heads next, which in this order takes no copy.
        results.append(_new(received, (batch, ranks * heads, tokens, width), (0, 2, 1, 3)))
        results[-1].unflatten(1, (ranks, heads)).copy_(source)
    return results


def _new(like: Tensor, shape: Sequence[int], order: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


@compiled_only_inline
class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, to_heads: bool, splits: Sequence[Split], *tensors: Tensor) -> Any:
        ctx.to_heads, ctx.splits = to_heads, splits
        return tuple((_to_heads if to_heads else _to_tokens)(splits, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *_Exchange.apply(not ctx.to_heads, ctx.splits, *grads)  # type: ignore[no-untyped-call]


def exchange(tensors: Sequence[Tensor], splits: Sequence[Split], to_heads: bool) -> list[Tensor]:
    results: list[Tensor] = list(_Exchange.apply(to_heads, splits, *tensors))  # type: ignore[no-untyped-call]
    observe("forward", "all-to-all")
    if results[0].requires_grad:
        observe("backward", "all-to-all")
    return results
