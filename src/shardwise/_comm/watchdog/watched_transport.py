"""Shows the watchdog how far an accelerator has come, without making the host wait for it.

There a wait only orders streams, and the host blocks later, in some `.item()`. So each wait is
followed by an event, which the watchdog queries once nothing has moved for a while.
"""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.transport import Stamp, Transport, Work
from shardwise._comm.watchdog import exits, supervision
from shardwise._comm.watchdog.activity import Ledger, Marker, Operation, Wait

Result = TypeVar("Result")


def new_marker(device: torch.device) -> Marker | None:
    """None for a device whose waits block the host."""
    accelerator = torch.accelerator.current_accelerator()
    return torch.Event(device) if accelerator and accelerator.type == device.type else None


class WatchedTransport:
    def __init__(self, inner: Transport, ranks: Sequence[int], rank: int, timeout: float) -> None:
        """`ranks` and `rank` are global."""
        self._inner, self._rank, self._timeout = inner, rank, timeout
        self._failure: Exception | None = None
        self._ledger = Ledger(ranks, self._fail)

    def reduce_scatter(self, stamp: Stamp, part: Tensor, whole: Tensor, accumulate: bool) -> Work:
        return self._issue(self._inner.reduce_scatter, stamp, part, whole, accumulate)

    def all_gather(self, stamp: Stamp, whole: Tensor, part: Tensor) -> Work:
        return self._issue(self._inner.all_gather, stamp, whole, part)

    def all_reduce(self, stamp: Stamp, total: Tensor, tensor: Tensor) -> Work:
        return self._issue(self._inner.all_reduce, stamp, total, tensor)

    def broadcast(self, stamp: Stamp, tensor: Tensor, source: int) -> Work:
        return self._issue(self._inner.broadcast, stamp, tensor, source)

    def all_to_all(
        self,
        stamp: Stamp,
        received: Tensor,
        sent: Tensor,
        received_sizes: Sequence[int],
        sent_sizes: Sequence[int],
    ) -> Work:
        sizes = received_sizes, sent_sizes
        return self._issue(self._inner.all_to_all, stamp, received, sent, *sizes)

    def _issue(
        self, start: Callable[..., Work], stamp: Stamp, first: Tensor, *rest: object
    ) -> Work:
        ledger = self._ledger
        operation = ledger.issue(stamp.label)
        ledger.trail.append((operation, zlib.crc32(stamp.label.encode(), stamp.history)))
        ledger.marker = ledger.marker or new_marker(first.device)
        # NCCL's first collective blocks until every rank has come to make the communicator.
        work = self._blocking(operation, lambda: start(stamp, first, *rest), dist.DistError)
        return _WatchedWork(self, operation, work)

    def finish(self, operation: Operation, work: Work) -> None:
        self._blocking(operation, work.wait, RuntimeError)
        if marker := self._ledger.marker:
            marker.record()
            earlier = self._ledger.device_wait
            if earlier and earlier.operation.position > operation.position:
                operation = earlier.operation
            self._ledger.device_wait = Wait(operation)

    def _blocking(
        self, operation: Operation, call: Callable[[], Result], broken: type[Exception]
    ) -> Result:
        self._check()
        with (wait := Wait(operation)):
            try:
                result = call()
            except broken as error:
                seconds, words = time.monotonic() - wait.since, exits.summary(error).rstrip()
                verdict = supervision.delivering(
                    supervision.explain(operation, self._rank, None, seconds, self._timeout, words)
                )
                if words in str(verdict):  # it is the cause, and no symptom of a lost rank
                    raise
                raise verdict from error
        self._check()  # an aborted collective returns as if it had succeeded
        return result

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error

    def _check(self) -> None:
        if self._failure is not None:
            raise supervision.delivering(self._failure)


@dataclass
class _WatchedWork:
    transport: WatchedTransport
    operation: Operation
    work: Work | None

    def wait(self) -> None:
        if self.work is not None:
            self.transport.finish(self.operation, self.work)
            self.work = None
