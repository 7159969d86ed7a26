"""Runs exchanges over a link, in order, on a thread of their own, and checks that ranks agree."""

import contextlib
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

import torch

from shardwise._comm.host.link import BrokenLinkError, Link
from shardwise._comm.replies import Replies
from shardwise._comm.transport import Fingerprint, Role, UnmetError, must_repeat
from shardwise._comm.watchdog import diagnosis
from shardwise._comm.watchdog.activity import Operation, Wait
from shardwise._comm.watchdog.watchdog import Watchdog
from shardwise._errors import ShardwiseError

Result = TypeVar("Result")


class Pending(Generic[Result]):
    def __init__(self, channel: "Channel", operation: Operation, job: Callable[[], Result]) -> None:
        self._channel, self.operation = channel, operation
        self._job: Callable[[], Result] | None = job
        self.done = threading.Event()
        self._succeeded = False

    def run(self) -> None:
        channel, start = self._channel, time.monotonic()
        try:
            if self._job and channel.failure is None:
                self._result = self._job()
                self._succeeded = True
        except BrokenLinkError as error:
            channel.give_up(self.operation, error.peer, time.monotonic() - start)
            channel.link.interrupt()  # other ranks may wait for what this one was to pass on
        except Exception as error:
            channel.fail(error)
        self._job = None  # frees the tensors
        self.done.set()

    def wait(self, patience: float = 0, is_pause: bool = False) -> Result:
        """For the job's timeout, or for `patience` seconds if that is longer."""
        channel = self._channel
        if not self.done.is_set() and channel.failure is None:
            with Wait(self.operation):
                if is_pause:
                    channel.watchdog.warn_if_unwatched(self.operation, self.done)
                if not self.done.wait(timeout := max(channel.watchdog.timeout, patience)):
                    channel.give_up(self.operation, channel.link.awaited, timeout)
        if not self._succeeded:
            channel.check()
        return self._result


class Channel:
    """The thread keeps peers supplied while this rank computes or waits for something else."""

    def __init__(self, link: Link, ranks: Sequence[int], watchdog: Watchdog) -> None:
        """`ranks` are the global numbers of the link's ranks."""
        self.link, self.watchdog = link, watchdog
        self.log = watchdog.new_log(ranks, self.fail)
        self.log.excuse = lambda: None if self._unfinished else self.pass_by("is excused")
        # After one failure the ranks' queues no longer line up, so everything later fails too.
        self.failure: Exception | None = None
        self._unfinished: set[Pending[Any]] = set()
        self._queue: queue.SimpleQueue[Pending[Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="shardwise", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with torch.inference_mode():  # the only mode that may write to every tensor
            while pending := self._queue.get():
                self._running = pending.operation
                pending.run()
                self._unfinished.discard(pending)

    def submit(self, label: str, job: Callable[[], Result]) -> Pending[Result]:
        self.check()
        return self._enqueue(Pending(self, self.log.issue(label), job))

    def pass_by(self, role: Role, call: int = 0) -> None:
        """From any thread: release the ranks that pause for this one, and wait for nobody."""

        def job() -> None:
            with contextlib.suppress(UnmetError, BrokenLinkError):
                self.agree(Fingerprint("", 0, role=role, call=call))

        self._enqueue(Pending(self, Operation(self.log, self.log.issued, role, 0, ()), job))

    def _enqueue(self, pending: Pending[Result]) -> Pending[Result]:
        self._unfinished.add(pending)
        self._queue.put(pending)
        return pending

    def check(self) -> None:
        if self.failure is not None:
            raise self.watchdog.delivering(self.failure)

    def fail(self, error: Exception) -> None:
        """From any thread. Whoever waits is released, even if this channel's thread is stuck."""
        self.failure = self.failure or error
        for pending in list(self._unfinished):
            pending.done.set()

    def give_up(self, operation: Operation, peer: int | None, seconds: float) -> None:
        if self.failure is None:
            other = None if peer is None else self.log.ranks[peer]
            self.fail(self.watchdog.explain(operation, other, seconds))

    def close(self, reason: str, patience: float) -> None:
        self._queue.put(None)
        self._thread.join(patience)
        self.failure = ShardwiseError(reason)
        if self._unfinished:  # a thread that woke while Python shuts down would crash it
            self.link.interrupt()
        self._thread.join(1)
        if not self._thread.is_alive():
            self.link.close()

    # What follows runs inside jobs.

    def agree(self, fingerprint: Fingerprint, payload: object = None) -> Replies | None:
        """Every rank's payload, or None if some ranks have yet to reach the others' operation."""
        while True:
            replies = self.share((fingerprint[:-1], payload))
            if replies.is_unanimous:
                return replies.map(itemgetter(1))
            seen = replies.map(lambda each: Fingerprint(*each[0])).distinct
            if not must_repeat(fingerprint, seen):
                break
        if any(each.asks for each in seen):  # a vote, in which the labels may differ
            if len({each.serves_after for each in seen}) == 1:
                return replies.map(itemgetter(1))
        elif len({each.history for each in seen}) == 1:
            if len({each.label for each in seen}) == 1 or fingerprint.role == "pauses":
                return replies.map(itemgetter(1))
            awaited = {each.yields_to or each.label for each in seen}
            if len(awaited) == 1 and not all(each.yields_to for each in seen):
                return None
        raise self._divergence(fingerprint)

    def _divergence(self, fingerprint: Fingerprint) -> ShardwiseError:
        """All ranks have seen the same fingerprints, so they can go on to tell where they are."""
        row = diagnosis.Row(fingerprint.label, self._running.step, self._running.where())
        rows, notes = zip(*self.share((row, fingerprint.notes)), strict=True)
        same_now = len({each.operation for each in rows}) == 1
        ranks = self.log.ranks
        error = diagnosis.divergence(
            dict(zip(ranks, rows, strict=True)), same_now, dict(zip(ranks, notes, strict=True))
        )
        return self.watchdog.announce(error)

    def share(self, value: object) -> Replies:
        return self.link.share(pickle.dumps(value)).map(pickle.loads)
