"""Collectives of the accelerator's own backend, such as NCCL.

Note [What NCCL needs]
From reading torch's ProcessGroupNCCL.cpp:
- A collective runs on its group's stream, after all that the current stream held when it was
  issued. `wait` orders the then current stream after it. So a buffer is filled, sent, awaited and
  read on one stream; Shardwise adds no stream and follows none that a model adds.
- Torch holds a collective's tensors until `wait`, in place of `record_stream`. Dropping a
  reference earlier is safe, and resizing a storage is not. A handle that nobody awaits keeps its
  memory until a later collective, and an awaited one keeps its output, so `Then` drops it.
- In place means that `shard` is exactly this rank's chunk of `full`.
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
and which backend: our tensors travel on a copy, its twin, made at the first collective.
"""

import functools
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.transport import Fingerprint, Then, Transport, Work
from shardwise._comm.watchdog import exits
from shardwise._comm.watchdog.activity import Operation, Wait
from shardwise._comm.watchdog.watchdog import Watchdog
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._memory.elements import as_bytes
from shardwise._torch import distributed
from shardwise._torch.communicators import TWIN_PREFIX, backend_for, private_group
from shardwise._torch.distributed import Store


class BackendTransport:
    """Fingerprints are not exchanged here: the next host exchange compares their history.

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

    def issue(self, name: str, fingerprint: Fingerprint, *arguments: Any) -> Work:
        return cast(Work, getattr(self, name)(*arguments))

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
        ranks = dist.get_process_group_ranks(self._process_group)
        return private_group(ranks, backend, self._keys, name, self._timeout)

    def reduce_scatter(self, shard: Tensor, full: Tensor, accumulate: bool) -> Work:
        if self._over_gloo and full.is_cuda and self._size > 1:
            warn_once(
                "The process group is Gloo's, so GPU tensors travel through host memory, which is "
                "slow. With one rank for each GPU, use NCCL or let init() make the group."
            )
        if full.is_complex():  # NCCL sums only real numbers
            shard, full = shard.view(shard.dtype.to_real()), full.view(full.dtype.to_real())
        divisor = self._size
        if full.dtype == torch.float16:  # the sum could overflow where the mean does not
            full, divisor = full / divisor, 1
        total = torch.empty_like(shard) if accumulate else shard
        work = distributed.reduce_scatter(total, full, **self._options(full))
        if accumulate:
            return Then(work, lambda: shard.add_(total, alpha=1 / divisor))
        return Then(work, lambda: shard.div_(divisor))

    def all_gather(self, full: Tensor, shard: Tensor) -> Work:
        return Then(distributed.all_gather(as_bytes(full), as_bytes(shard), **self._options(full)))

    def all_reduce(self, total: Tensor, tensor: Tensor) -> Work:
        return Then(dist.all_reduce(total.copy_(tensor), **self._options(total)))

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        return Then(dist.broadcast(as_bytes(tensor), group_src=source, **self._options(tensor)))

    def all_to_all(self, received: Tensor, sent: Tensor, *sizes: Any) -> Work:
        """As bytes, since NCCL lacks dtypes in which quantised weights come, such as int16."""
        in_bytes: list[Any] = [[size * sent.itemsize for size in each] for each in sizes]
        buffers = as_bytes(received), as_bytes(sent)
        return Then(dist.all_to_all_single(*buffers, *in_bytes, **self._options(sent)))


def new_marker(device: torch.device) -> torch.Event | None:
    """None for a device whose waits block the host."""
    accelerator = torch.accelerator.current_accelerator()
    return torch.Event(device) if accelerator and accelerator.type == device.type else None


class WatchedTransport:
    """Shows the watchdog how far an accelerator has come, without making the host wait for it.

    There a wait only orders streams, and the host blocks later, in some `.item()`. So each wait is
    followed by an event, which the watchdog queries once nothing has moved for a while.
    """

    def __init__(self, inner: Transport, ranks: Sequence[int], watchdog: Watchdog) -> None:
        """`ranks` are global."""
        self._inner, self._watchdog = inner, watchdog
        self._failure: Exception | None = None
        self._log = watchdog.new_log(ranks, self._fail)

    def issue(self, name: str, fingerprint: Fingerprint, *arguments: Any) -> Work:
        log = self._log
        operation = log.issue(fingerprint.label)
        log.recent.append((operation, zlib.crc32(fingerprint.label.encode(), fingerprint.history)))
        log.marker = log.marker or new_marker(arguments[0].device)
        # NCCL's first collective blocks until every rank has come to make the communicator.
        start = functools.partial(self._inner.issue, name, fingerprint, *arguments)
        return _WatchedWork(self, operation, self._blocking(operation, start, dist.DistError))

    def finish(self, operation: Operation, work: Work) -> None:
        self._blocking(operation, work.wait, RuntimeError)
        if marker := self._log.marker:
            marker.record()
            earlier = self._log.device_wait
            if earlier and earlier.operation.position > operation.position:
                operation = earlier.operation
            self._log.device_wait = Wait(operation)

    def _blocking(
        self, operation: Operation, call: Callable[[], Any], broken: type[Exception]
    ) -> Any:
        self._check()
        with (wait := Wait(operation)):
            try:
                result = call()
            except broken as error:
                seconds, words = time.monotonic() - wait.since, exits.summary(error).rstrip()
                verdict = self._watchdog.explain(operation, None, seconds, words)
                self._watchdog.delivering(verdict)
                if words in str(verdict):  # it is the cause, and no symptom of a lost rank
                    raise
                raise verdict from error
        self._check()  # an aborted collective returns as if it had succeeded
        return result

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error

    def _check(self) -> None:
        if self._failure is not None:
            raise self._watchdog.delivering(self._failure)


@dataclass
class _WatchedWork:
    transport: WatchedTransport
    operation: Operation
    work: Work | None

    def wait(self) -> None:
        if self.work is not None:
            self.transport.finish(self.operation, self.work)
            self.work = None
