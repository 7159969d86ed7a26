"""Ranks that work together: collectives on tensors, and meetings that exchange small values.

Note [One order]
Every rank issues a group's operations in the same order, as NCCL demands. Each carries a label.
Host transports compare labels before they move data. On an accelerator that would stall the
host, so the labels are folded into a digest that the next meeting compares.
"""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.backend import BackendTransport
from shardwise._comm.fresh_keys import fresh_keys
from shardwise._comm.host import local_sockets
from shardwise._comm.host.channel import Channel, Pending
from shardwise._comm.host.echo_link import EchoLink
from shardwise._comm.host.gloo_link import GlooLink
from shardwise._comm.host.mixed_link import MixedLink
from shardwise._comm.host.shared_link import SharedLink
from shardwise._comm.host.shared_region import SharedRegion
from shardwise._comm.host.transport import HostTransport
from shardwise._comm.replies import Replies
from shardwise._comm.transport import Stamp, Transport, Work
from shardwise._comm.watchdog import supervision
from shardwise._comm.watchdog.activity import Ledger, Wait
from shardwise._comm.watchdog.watched_transport import WatchedTransport
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._torch.distributed import store_of
from shardwise._torch.fake import is_fake_group


class Rider(NamedTuple):
    """A small value that travels with each meeting; see Note [A request to stop]."""

    say: Callable[[], object]
    hear: Callable[[list[Any]], object]  # takes the different values


class Group:
    def __init__(self, process_group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        self.process_group = process_group
        self.bytes_sent = self.collectives = self.exchanges = 0
        self.rider = Rider(lambda: None, lambda values: None)
        self._notes: Counter[str] = Counter()
        self._history = self._serial = 0
        self._near: SharedLink | None = None
        ranks = dist.get_process_group_ranks(process_group)
        self.is_fake = is_fake_group(process_group)
        if self.is_fake:
            self._channel = Channel(EchoLink(self.rank, self.size), timeout, ranks)
            self._accelerator: Transport = BackendTransport(process_group, None, timeout)
            self._host: Transport = self._accelerator
            return
        with Wait(Ledger(ranks, lambda error: None).issue("form a group")):
            keys = None
            if self.size > 1:
                keys = fresh_keys(store_of(process_group), self.rank, self.size, timeout)
            self.keys = keys  # for notes to other ranks that nobody waits for
            self._far = GlooLink(self.rank, self.size, keys, timeout)
        self._accelerator = BackendTransport(process_group, keys, timeout)
        self._channel = Channel(self._far, timeout, ranks)
        self._host = HostTransport(self._channel)
        if self.size > 1:
            self._accelerator = WatchedTransport(
                self._accelerator, ranks, ranks[self.rank], timeout
            )

    @property
    def with_replicas(self) -> "Group":
        """These ranks and those of the other replicas: all that a meeting brings together."""
        return self

    @property
    def replica(self) -> int:
        return 0

    @property
    def _meetings(self) -> Channel:
        return self._channel

    def uses_backend(self, device: torch.device) -> bool:
        """Whether the tensors of this device travel by `BackendTransport`."""
        return device.type != "cpu" or self._host is self._accelerator

    def use_shared_memory(self) -> None:
        """Move the traffic within each host from Gloo to shared memory, if all ranks can."""
        if self.is_fake:
            return
        channel = self._channel

        def share(value: object) -> Replies:
            return channel.submit("init", lambda: channel.share(value)).wait()

        peers = local_sockets.connect(self.rank, share)
        if isinstance(peers, str):
            warn_once(f"Shared memory is not available ({peers}); using Gloo, which is slower.")
        elif any(share(bool(peers))):
            made = channel.submit("init", lambda: SharedLink(self.rank, self.size, peers))
            near = self._near = made.wait()
            channel.link = near if len(peers) == self.size - 1 else MixedLink(near, self._far)

    @property
    def shares_memory(self) -> bool:
        return isinstance(self._channel.link, SharedLink)

    def new_region(self, nbytes: int) -> SharedRegion:
        link = self._channel.link
        assert isinstance(link, SharedLink)
        self.all_gather_object(f"share {nbytes} bytes")
        descriptor = self._channel.submit("share", lambda: link.new_memory(nbytes)).wait()
        try:
            return SharedRegion(descriptor, nbytes)
        finally:
            os.close(descriptor)

    def next_serial(self) -> int:
        """A number that names the same new object on every rank."""
        self._serial += 1
        return self._serial

    def close(self, reason: str) -> None:
        failed = self._channel.failure or supervision.has_failed()
        self._channel.close(reason, patience=0 if failed else 2)

    def disown(self, reason: str) -> None:
        """In a forked child: let go of the parent's sockets, so that its death stays visible."""
        self._channel.failure = ShardwiseError(reason)
        if self._near:
            self._near.close()

    # Meetings: on the host, and never waiting for a device.

    def note(self, label: str) -> None:
        """Something that every rank does here, with no exchange. The next meeting checks that."""
        self._history = zlib.crc32(label.encode(), self._history)
        self._notes[label] += 1

    def all_gather_object(self, label: str, payload: object = None) -> Replies:
        """Wait for `everyone` and return their payloads."""
        return self._hear(self._post(label, payload, lambda replies: replies).wait())

    def all_gather_object_async(self, label: str, payload: object = None) -> Pending[Replies]:
        """Meet without waiting yet."""
        return self._post(label, payload, lambda replies: replies.map(itemgetter(0)))

    def _post(
        self, label: str, payload: object, finish: Callable[[Replies], Replies]
    ) -> Pending[Replies]:
        stamp, channel = self._meeting_stamp(label), self._meetings
        message = payload, self.with_replicas.rider.say()

        def job() -> Replies:
            while (replies := channel.agree(stamp, message)) is None:
                pass  # some rank has yielded and is on its way here
            return finish(replies)

        return channel.submit(label, job)

    def all_gather_object_unless(
        self, other_label: str, label: str, payload: object
    ) -> Replies | None:
        """Meet, or return None if other ranks wait in `other_label` for this one to join them."""
        stamp, channel = self._meeting_stamp(label, other_label), self._meetings
        message = payload, self.with_replicas.rider.say()
        replies = channel.submit(label, lambda: channel.agree(stamp, message)).wait()
        if replies is None:
            channel.ledger.issued -= 1  # the others have issued no such operation
            return None
        return self._hear(replies)

    def _hear(self, replies: Replies) -> Replies:
        self.with_replicas.rider.hear(replies.map(itemgetter(1)).distinct)
        return replies.map(itemgetter(0))

    def _meeting_stamp(self, label: str, yields_to: str | None = None) -> Stamp:
        stamp = Stamp(label, self._history, yields_to, self._recent_notes())
        self._notes.clear()
        self.exchanges += 1
        return stamp

    def _recent_notes(self) -> str:
        counts = self._notes.items()
        return ", ".join(f"{label} ({n} times)" if n > 1 else label for label, n in counts)

    # Collectives: see `Transport`.

    def reduce_scatter(self, label: str, part: Tensor, whole: Tensor, accumulate: bool) -> Work:
        stamp = self._stamp(label, whole.nbytes, sent=whole.nbytes - part.nbytes)
        return self._transport(whole).reduce_scatter(stamp, part, whole, accumulate)

    def advance_reductions(self) -> None:
        """Start the second half of the reduce-scatters so far, where they have one."""

    def all_gather(self, label: str, whole: Tensor, part: Tensor) -> Work:
        stamp = self._stamp(label, whole.nbytes, sent=whole.nbytes - part.nbytes)
        return self._transport(whole).all_gather(stamp, whole, part)

    def all_reduce(self, label: str, total: Tensor, tensor: Tensor) -> Work:
        stamp = self._stamp(label, tensor.nbytes, 2 * tensor.nbytes * (self.size - 1) // self.size)
        return self._transport(tensor).all_reduce(stamp, total, tensor)

    def broadcast(self, label: str, tensor: Tensor, source: int) -> Work:
        sent = tensor.nbytes * (self.size - 1) if self.rank == source else 0
        stamp = self._stamp(f"{label} from rank {source}", tensor.nbytes, sent)
        return self._transport(tensor).broadcast(stamp, tensor, source)

    def all_to_all(
        self,
        label: str,
        received: Tensor,
        sent: Tensor,
        received_sizes: Sequence[int],
        sent_sizes: Sequence[int],
    ) -> Work:
        stamp = self._stamp(label, None, sent.nbytes - sent_sizes[self.rank] * sent.itemsize)
        return self._transport(sent).all_to_all(stamp, received, sent, received_sizes, sent_sizes)

    def gather(self, label: str, message: bytes, to: int) -> list[bytes]:
        """Every rank's bytes on rank `to`; an empty list on the others. It stays on the host."""
        stamp = self._stamp(f"{label} to rank {to}", None, 0 if self.rank == to else len(message))
        channel = self._channel

        def job() -> list[bytes]:
            channel.agree(stamp)
            return channel.link.gather(message, to)

        return channel.submit(label, job).wait()

    def stack(self, label: str, tensor: Tensor) -> Tensor:
        """Every rank's small tensor along a new first dimension."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self.all_gather(label, stacked.view(-1), tensor.contiguous().view(-1)).wait()
        return stacked

    def _stamp(self, label: str, nbytes: int | None, sent: int) -> Stamp:
        self._channel.check()
        label = label if nbytes is None else f"{label} ({nbytes} bytes)"
        stamp = Stamp(label, self._history, notes=self._recent_notes())
        self._history = zlib.crc32(stamp.label.encode(), self._history)
        self.bytes_sent += sent
        self.collectives += 1
        return stamp

    def _transport(self, tensor: Tensor) -> Transport:
        return self._host if tensor.is_cpu else self._accelerator
