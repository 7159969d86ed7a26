"""The rows that a loss computes: those whose label is not ignored."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._memory.elements import HostCopy
from shardwise._torch.fake import faking, is_fake
from shardwise._torch.stand_ins import assert_on_device, is_capturing

_REWRITTEN = "The labels were written during the forward pass. Pass the model a copy of them."


class Rows(NamedTuple):
    ids: Tensor
    wanted: HostCopy | None = None  # how many of the first; the others only add zeros

    def chunks(self, step: int) -> Iterator[slice]:
        """Without rows there is one empty chunk, so that the gradients are zeros and not None."""
        yield slice(0, step)
        for start in range(step, len(self.ids), step):
            if self.wanted and self.wanted.has_arrived() and start >= self.wanted.values.item():
                return
            yield slice(start, start + step)


def counted_rows(counted: Tensor, in_step: bool, most: Tensor | None = None) -> Rows:
    """`in_step` says that other ranks must cut the same chunks. `most` is a bound on the host.

    The host does not wait to learn an accelerator's count. The ignored rows go last, and their
    chunks are skipped from the moment the count has arrived. The result is the same either way.
    """
    device = counted.device
    if not (faking() or is_fake(counted) or counted.is_meta):
        if counted.is_cpu:
            return Rows(counted.nonzero()[:, 0])
        if not (in_step or is_capturing(device)):
            count = counted.sum()
            if most is not None and int(most) < len(counted):  # Note [Counting labels early]
                assert_on_device(count <= int(most), _REWRITTEN)
                count = most
            order = counted.to(torch.uint8).argsort(descending=True, stable=True)
            return Rows(order, HostCopy(count))
    return Rows(torch.arange(len(counted), device=device))
