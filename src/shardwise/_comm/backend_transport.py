"""Collectives of the accelerator's own backend, such as NCCL."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.transport import Stamp, Then, Work
from shardwise._memory import as_bytes
from shardwise._torch import distributed


class BackendTransport:
    """Stamps are not exchanged here: the next meeting compares their history instead.

    On an accelerator, `wait` orders the current stream after the collective; the host goes on.
    """

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._size = process_group.size()
        self._options: dict[str, Any] = {"group": process_group, "async_op": True}

    def reduce_scatter(self, stamp: Stamp, part: Tensor, whole: Tensor, accumulate: bool) -> Work:
        if whole.is_complex():  # NCCL sums only real numbers
            part, whole = part.view(part.dtype.to_real()), whole.view(whole.dtype.to_real())
        total = torch.empty_like(part) if accumulate else part
        work = distributed.reduce_scatter(total, whole, **self._options)
        if accumulate:
            return Then(work, lambda: part.add_(total, alpha=1 / self._size))
        return Then(work, lambda: part.div_(self._size))

    def all_gather(self, stamp: Stamp, whole: Tensor, part: Tensor) -> Work:
        return Then(distributed.all_gather(as_bytes(whole), as_bytes(part), **self._options))

    def all_reduce(self, stamp: Stamp, total: Tensor, tensor: Tensor) -> Work:
        return Then(dist.all_reduce(total.copy_(tensor), **self._options))

    def broadcast(self, stamp: Stamp, tensor: Tensor, source: int) -> Work:
        return Then(dist.broadcast(as_bytes(tensor), group_src=source, **self._options))

    def all_to_all(
        self,
        stamp: Stamp,
        received: Tensor,
        sent: Tensor,
        received_sizes: Sequence[int],
        sent_sizes: Sequence[int],
    ) -> Work:
        sizes = list(received_sizes), list(sent_sizes)
        return Then(dist.all_to_all_single(received, sent, *sizes, **self._options))
