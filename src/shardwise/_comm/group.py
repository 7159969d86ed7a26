"""Ranks that work together: collectives on tensors, and host exchanges of small Python values.

Note [One order]
Every rank issues a group's operations in the same order, as NCCL demands. Each carries a label.
Host transports compare labels before they move data. On an accelerator that would stall the
host, so the labels are folded into a digest that the next exchange compares.
"""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.backend import BackendTransport, WatchedTransport
from shardwise._comm.handshake import connect_within_host
from shardwise._comm.host.channel import Channel, Pending
from shardwise._comm.host.gloo_link import GlooLink
from shardwise._comm.host.link import EchoLink
from shardwise._comm.host.shared_link import MixedLink, SharedLink
from shardwise._comm.host.shared_region import SharedRegion
from shardwise._comm.host.transport import HostTransport
from shardwise._comm.launcher import fresh_keys
from shardwise._comm.replies import Replies
from shardwise._comm.transport import Fingerprint, Role, Transport, UnmetError, Work
from shardwise._comm.watchdog.activity import Wait
from shardwise._comm.watchdog.watchdog import Watchdog
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._torch.distributed import store_of
from shardwise._torch.fake import is_fake_group


class Piggyback(NamedTuple):
    """A small value that travels with each host exchange; see Note [A request to stop]."""

    send: Callable[[], object]
    receive: Callable[[list[Any]], object]  # takes the distinct values


class Ballot(NamedTuple):
    """What a rank adds to a host exchange so that it counts as a vote; see Note [Taking turns]."""

    histories: object
    asks: bool
    vote: object


class Server(Protocol):
    """Serves the turns of other ranks while this one waits in a host exchange."""

    has_run: bool

    def forget(self) -> None: ...
    def stand_aside(self) -> None: ...
    def ballot(self) -> Ballot | None: ...
    def serve(self, ballots: Replies) -> bool:
        """Returns whether some rank asked for anything, so that the exchange must be repeated."""


class Group:
    def __init__(self, process_group: dist.ProcessGroup, watchdog: Watchdog) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        self.process_group, self._watchdog = process_group, watchdog
        self.replica = 0  # which copy of the sharded state these ranks hold
        self.bytes_sent = self.collectives = self.exchanges = 0
        self.unawaited = 0  # of those exchanges
        self.count_issued: Callable[[], int] = lambda: 0  # see `Fingerprint.issued`
        self.calls = 0  # of the program's collectives, since all ranks last paused together
        self.piggyback = Piggyback(lambda: None, lambda values: None)
        self.server: Server | None = None
        self.first_meets: Group | None = None  # some of its ranks, which may have turns to serve
        self._notes: Counter[str] = Counter()
        self._history = self._serial = 0
        self._shared_link: SharedLink | None = None
        ranks, timeout = dist.get_process_group_ranks(process_group), watchdog.timeout
        self.is_fake = is_fake_group(process_group)
        if self.is_fake:
            self._channel = Channel(EchoLink(self.rank, self.size), ranks, watchdog)
            self._accelerator: Transport = BackendTransport(process_group, None, timeout)
            self._host: Transport = self._accelerator
            return
        with Wait(watchdog.new_log(ranks, lambda error: None).issue("form a group")):
            keys = None
            if self.size > 1:
                keys = fresh_keys(store_of(process_group), self.rank, self.size, timeout)
            self.keys = keys  # for messages to other ranks that nobody waits for
            self._gloo_link = GlooLink(self.rank, self.size, keys, timeout)
        self._accelerator = BackendTransport(process_group, keys, timeout)
        self._channel = Channel(self._gloo_link, ranks, watchdog)
        self._host = HostTransport(self._channel)
        if self.size > 1:
            self._accelerator = WatchedTransport(self._accelerator, ranks, watchdog)

    @property
    def with_replicas(self) -> "Group":
        """These ranks and those of the other replicas: all that take part in a host exchange."""
        return self

    @property
    def history(self) -> int:
        """A digest of the labels so far, for comparing in another group's host exchange."""
        return self._history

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

        try:
            peers = connect_within_host(self.rank, self.size, share)
        except OSError as error:
            warn_once(f"Shared memory is not available ({error}); using Gloo, which is slower.")
            return
        if any(share(bool(peers))):
            made = channel.submit("init", lambda: SharedLink(self.rank, self.size, peers))
            near = self._shared_link = made.wait()
            channel.link = near if len(peers) == self.size - 1 else MixedLink(near, self._gloo_link)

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
        failed = self._channel.failure or self._watchdog.has_failed
        self._channel.close(reason, patience=0 if failed else 2)

    def disown(self, reason: str) -> None:
        """In a forked child: let go of the parent's sockets, so that its death stays visible."""
        self._channel.failure = ShardwiseError(reason)
        if self._shared_link:
            self._shared_link.close()

    # Host exchanges, which never wait for a device.

    def note(self, label: str) -> None:
        """Record something that every rank does here. The next host exchange checks that."""
        self._history = zlib.crc32(label.encode(), self._history)
        self._notes[label] += 1

    def all_gather_object(self, label: str, payload: object = None) -> Replies:
        """Wait for the ranks of `with_replicas` and return their payloads."""
        replies = self.all_gather_object_unless(None, label, payload)
        assert replies is not None
        return replies

    def all_gather_object_async(self, label: str, payload: object = None) -> Pending[Replies]:
        self.unawaited += 1
        return self._exchange(label, payload, finish=lambda replies: replies.map(itemgetter(0)))

    def all_gather_object_unless(
        self,
        other_label: str | None,
        label: str,
        payload: object,
        is_outdated: Callable[[], bool] = lambda: False,
    ) -> Replies | None:
        """Exchange, or return None if other ranks wait for this one in `other_label`.

        Also returns None if the payload `is_outdated` after this rank has served others.
        """
        if self.first_meets:
            self.first_meets.serve_others(label)
        server = self.with_replicas.server
        while True:
            ballot = server.ballot() if server else None
            if (replies := self._exchange(label, payload, other_label, ballot).wait()) is None:
                self.with_replicas._channel.log.issued -= 1  # the others have issued no such thing
                return None
            if not (server and ballot and server.serve(replies.map(itemgetter(2)))):
                return self.receive(replies)
            if is_outdated():
                return None

    @property
    def is_usable(self) -> bool:
        return self.with_replicas._channel.failure is None

    def serve_others(
        self, label: str, patience: float = 0, role: Role = "waits"
    ) -> UnmetError | None:
        """Before a wait for other ranks that is no host exchange: they may need this one first.

        It compares no notes, since ranks may use such a wait to do a thing one after another.
        """
        while (server := self.with_replicas.server) and (ballot := server.ballot()):
            pending = self._exchange(label, None, ballot=ballot, compares=False, role=role)
            if isinstance(replies := pending.wait(patience, role == "pauses"), UnmetError):
                self.with_replicas._channel.log.issued -= 1
                return replies
            if not server.serve(replies.map(itemgetter(2))):
                break
        return None

    def pass_by(self) -> None:
        """In place of a pause; see Note [A pause needs no partner]."""
        self.with_replicas._channel.pass_by("passes", self.calls)

    def post_vote(self, label: str, ballot: Ballot) -> None:
        """One whose outcome this rank knows. An error in it is raised by a later operation."""
        self.unawaited += 1
        self._exchange(label, None, ballot=ballot)

    def vote(self, label: str, ballot: Ballot | None, payload: object = None) -> Replies:
        """One exchange, with whatever the others are in. Each reply is a whole message."""
        replies: Replies = self._exchange(label, payload, ballot=ballot).wait()
        return replies

    def receive(self, messages: Replies) -> Replies:
        """The payloads of an exchange that all ranks have made at the same place."""
        self.with_replicas.piggyback.receive(messages.map(itemgetter(1)).distinct)
        return messages.map(itemgetter(0))

    @property
    def histories(self) -> tuple[int, int]:
        return self._history, self.with_replicas._history

    def _exchange(
        self,
        label: str,
        payload: object,
        yields_to: str | None = None,
        ballot: Ballot | None = None,
        finish: Callable[[Replies], Replies] = lambda replies: replies,
        compares: bool = True,
        role: Role = "waits",
    ) -> Pending[Any]:
        histories, asks, vote = ballot or (None, False, None)
        history, notes = self._history if compares else 0, self._recent_notes()
        issued = self.with_replicas.count_issued() if asks or role == "pauses" else 0
        call = self.calls if role == "pauses" else 0
        fingerprint = Fingerprint(
            label, history, yields_to, histories, asks, role, issued, call, notes
        )
        if compares:
            self._notes.clear()
        self.exchanges += 1
        channel = self.with_replicas._channel
        message = payload, self.with_replicas.piggyback.send(), vote

        def job() -> Replies | UnmetError | None:
            try:
                while (replies := channel.agree(fingerprint, message)) is None:
                    if yields_to is not None:  # otherwise some rank has yielded, and is on its way
                        return None
            except UnmetError as unmet:
                return unmet.with_traceback(None)
            return finish(replies)

        return channel.submit(label, job)

    def _recent_notes(self) -> str:
        counts = self._notes.items()
        return ", ".join(f"{label} ({n} times)" if n > 1 else label for label, n in counts)

    # Collectives, on flat and contiguous tensors.

    def reduce_scatter(self, label: str, shard: Tensor, full: Tensor, accumulate: bool) -> Work:
        """Write or add this rank's chunk of the mean of all ranks' `full` to `shard`.

        Unless it accumulates, `shard` may be that chunk of `full`.
        """
        sent = full.nbytes - shard.nbytes
        return self._issue("reduce_scatter", label, full.nbytes, sent, shard, full, accumulate)

    def advance_reductions(self) -> None:
        """Start the second half of the reduce-scatters so far, where they have one."""

    def all_gather(self, label: str, full: Tensor, shard: Tensor) -> Work:
        """Fill `full` with every rank's `shard`, which may be that rank's chunk of `full`."""
        sent = full.nbytes - shard.nbytes
        return self._issue("all_gather", label, full.nbytes, sent, full, shard)

    def all_reduce(self, label: str, total: Tensor, tensor: Tensor) -> Work:
        """Write the sum of all ranks' `tensor` to `total`, with the same bits on each."""
        sent = 2 * tensor.nbytes * (self.size - 1) // self.size
        return self._issue("all_reduce", label, tensor.nbytes, sent, total, tensor)

    def broadcast(self, label: str, tensor: Tensor, source: int) -> Work:
        sent = tensor.nbytes * (self.size - 1) if self.rank == source else 0
        label = f"{label} from rank {source}"
        return self._issue("broadcast", label, tensor.nbytes, sent, tensor, source)

    def all_to_all(
        self,
        label: str,
        received: Tensor,
        sent: Tensor,
        received_sizes: Sequence[int],
        sent_sizes: Sequence[int],
    ) -> Work:
        sizes = list(received_sizes), list(sent_sizes)
        outgoing = sent.nbytes - sent_sizes[self.rank] * sent.itemsize
        return self._issue("all_to_all", label, None, outgoing, received, sent, *sizes)

    def gather(self, label: str, message: bytes, to: int) -> list[bytes]:
        """Every rank's bytes on rank `to`; an empty list on the others. It stays on the host."""
        sent = 0 if self.rank == to else len(message)
        fingerprint = self._fingerprint(f"{label} to rank {to}", None, sent)
        channel = self._channel

        def job() -> list[bytes]:
            channel.agree(fingerprint)
            return channel.link.gather(message, to)

        return channel.submit(label, job).wait()

    def stack(self, label: str, tensor: Tensor) -> Tensor:
        """Every rank's small tensor along a new first dimension."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self.all_gather(label, stacked.view(-1), tensor.contiguous().view(-1)).wait()
        return stacked

    def _fingerprint(self, label: str, nbytes: int | None, sent: int) -> Fingerprint:
        self._channel.check()
        label = label if nbytes is None else f"{label} ({nbytes} bytes)"
        fingerprint = Fingerprint(label, self._history, notes=self._recent_notes())
        self._history = zlib.crc32(fingerprint.label.encode(), self._history)
        self.bytes_sent += sent
        self.collectives += 1
        return fingerprint

    def _issue(self, name: str, label: str, nbytes: int | None, sent: int, *arguments: Any) -> Work:
        transport = self._host if arguments[0].is_cpu else self._accelerator
        return transport.issue(name, self._fingerprint(label, nbytes, sent), *arguments)
