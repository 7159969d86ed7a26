"""The first rank's values win."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._params.selection import is_ordinary
from shardwise._params.slot import slot_of
from shardwise._params.unfilled import is_unfilled
from shardwise._torch.fake import is_fake


@torch.no_grad()
def adopt_first_ranks(group: Group, tensors: Iterable[Tensor]) -> None:
    """For whole tensors that no bucket holds. Others are skipped."""
    for tensor in tensors:
        has_values = is_ordinary(tensor) and not tensor.is_meta and not is_unfilled(tensor)
        if group.everyone.size > 1 and has_values and not slot_of(tensor):
            first = tensor.detach().clone(memory_format=torch.contiguous_format)
            group.broadcast("start a whole tensor", first.view(-1), 0).wait()
            # An expanded buffer cannot be written.
            if not is_fake(tensor) and not torch.equal(first, tensor):
                tensor.copy_(first)
