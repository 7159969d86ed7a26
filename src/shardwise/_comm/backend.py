"""Collectives of the accelerator's own backend, such as NCCL.

Note [What NCCL needs]
From reading torch's ProcessGroupNCCL.cpp:
- A collective runs on its group's stream, after all that the current stream held when it was
  issued. `wait` orders the then current stream after it. So a buffer is filled, sent, awaited and
  read on one stream; Shardwise adds no stream and follows none that a model adds.
- Torch holds a collective's tensors until `wait`, in place of `record_stream`. Dropping a
  reference earlier is safe, and resizing a storage is not. A handle that nobody awaits keeps its
  memory until a later collective, and an awaited one keeps its output, so `Then` drops it.
- In place means that the part is exactly this rank's slice of the whole.
- A group's first collective makes its communicator and blocks the host until all ranks have come.
  Whatever brings them there, such as the announcement of a backward pass, must be posted before.
- Communicators that share ranks can deadlock if those ranks issue to them in different orders.
  Ranks of a tensor-parallel group see the same data and so keep one order; a sum across replicas
  has a fixed place after the reduction within them.
- Backward issues collectives from autograd's thread for the device. Our own threads touch only
  host tensors and query events: they have not selected a device.

Gloo has all five collectives for CUDA tensors, through pinned host memory. That lets ranks share
a card, which NCCL refuses.

Note [Communicators of our own]
Each rank launches a reduction when its own gradients are ready. A collective of the model's own in
backward, as in SyncBatchNorm, can therefore come before it on one rank and after it on another. On
one communicator NCCL would pair the two with each other. So a process group only says which ranks
and which backend: our tensors travel on a twin of it, made at the first collective.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.transport import Stamp, Then, Work
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._memory.elements import as_bytes
from shardwise._torch import distributed
from shardwise._torch.communicators import TWIN_PREFIX, backend_for, twin_of
from shardwise._torch.distributed import Store


class BackendTransport:
    """Stamps are not exchanged here: the next meeting compares their history instead.

    On an accelerator, `wait` orders the current stream after the collective; the host goes on.
    """

    def __init__(
        self, process_group: dist.ProcessGroup, keys: Store | None, timeout: float
    ) -> None:
        """`keys` serve to make a communicator. Without them there is no other rank to wait for."""
        self._size, self._process_group = process_group.size(), process_group
        self._keys, self._timeout = keys, timeout
        self._communicators: dict[str, dist.ProcessGroup] = {}  # by device type
        self._over_gloo = "cuda:gloo" in dist.get_backend_config(process_group)

    def _options(self, tensor: Tensor) -> dict[str, Any]:
        kind = tensor.device.type
        if kind not in self._communicators:
            self._communicators[kind] = self._new_communicator(kind)
        return {"group": self._communicators[kind], "async_op": True}

    def _new_communicator(self, kind: str) -> dist.ProcessGroup:
        """See Note [Communicators of our own]."""
        if self._keys is None:
            return self._process_group
        if (backend := backend_for(self._process_group, kind)) is None:
            raise ShardwiseError(
                f"The process group has no backend for {kind} tensors. Make it with one, or let "
                "init() make it."
            )
        name = self._keys.compare_set(kind, "", TWIN_PREFIX + secrets.token_hex(8)).decode()
        return twin_of(self._process_group, backend, self._keys, name, self._timeout)

    def reduce_scatter(self, stamp: Stamp, part: Tensor, whole: Tensor, accumulate: bool) -> Work:
        if self._over_gloo and whole.is_cuda and self._size > 1:
            warn_once(
                "The process group is Gloo's, so GPU tensors travel through host memory, which is "
                "slow. With one rank for each GPU, use NCCL or let init() make the group."
            )
        if whole.is_complex():  # NCCL sums only real numbers
            part, whole = part.view(part.dtype.to_real()), whole.view(whole.dtype.to_real())
        divisor = self._size
        if whole.dtype == torch.float16:  # the sum could overflow where the mean does not
            whole, divisor = whole / divisor, 1
        total = torch.empty_like(part) if accumulate else part
        work = distributed.reduce_scatter(total, whole, **self._options(whole))
        if accumulate:
            return Then(work, lambda: part.add_(total, alpha=1 / divisor))
        return Then(work, lambda: part.div_(divisor))

    def all_gather(self, stamp: Stamp, whole: Tensor, part: Tensor) -> Work:
        return Then(distributed.all_gather(as_bytes(whole), as_bytes(part), **self._options(whole)))

    def all_reduce(self, stamp: Stamp, total: Tensor, tensor: Tensor) -> Work:
        return Then(dist.all_reduce(total.copy_(tensor), **self._options(total)))

    def broadcast(self, stamp: Stamp, tensor: Tensor, source: int) -> Work:
        return Then(dist.broadcast(as_bytes(tensor), group_src=source, **self._options(tensor)))

    def all_to_all(
        self,
        stamp: Stamp,
        received: Tensor,
        sent: Tensor,
        received_sizes: Sequence[int],
        sent_sizes: Sequence[int],
    ) -> Work:
        sizes = list(received_sizes), list(sent_sizes)
        return Then(dist.all_to_all_single(received, sent, *sizes, **self._options(sent)))
