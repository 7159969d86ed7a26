"""Gathers a split operand and sums its gradient, in two halves so that work can go between them.

Both take the split dimension first, which makes each run of tokens one piece of memory.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise._tensor.collectives import observe
from shardwise._tensor.split import Split

Arrival = Callable[[], Tensor]  # waits


def observe_gather(result: Tensor) -> None:
    """Of an operand, which backward gathers again."""
    observe("forward", "gather")
    if result.requires_grad:
        observe("backward", "gather")
        observe("backward", "reduce-scatter")


def start_gather(local: Tensor, split: Split, label: str) -> Arrival:
    group, ownership = split.group, split.ownership
    longest = max(map(ownership.count, range(group.size)))
    stacked = local.new_empty(group.size, longest, *local.shape[1:])
    stacked[group.rank, : len(local)] = local
    work = group.all_gather(f"gather {label}", stacked.view(-1), stacked[group.rank].view(-1))

    def arrive() -> Tensor:
        work.wait()
        return torch.cat([stacked[rank, at : at + n] for rank, _, at, n in ownership.placed()])

    return arrive


def start_sum(whole: Tensor, split: Split, label: str) -> Arrival:
    """A reduce-scatter whose terms travel in their own dtype and are summed in at least fp32."""
    group, ownership = split.group, split.ownership
    counts = [ownership.count(rank) for rank in range(group.size)]
    sent = whole.new_empty(whole.shape)
    torch.cat([whole[at : at + n] for _, at, _, n in sorted(ownership.placed())], out=sent)
    terms = whole.new_empty(group.size, counts[group.rank], *whole.shape[1:])
    sizes = [terms[0].numel()] * group.size, [count * sent[0].numel() for count in counts]
    label = f"sum the gradient of {label} {tuple(whole.shape)}"
    work = group.all_to_all(label, terms.view(-1), sent.view(-1), *sizes)

    def arrive() -> Tensor:
        work.wait()
        return terms.sum(0)

    return arrive
