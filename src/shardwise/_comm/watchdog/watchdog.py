"""A thread in each rank that turns a hang into an error which says who is where.

Note [One verdict]
The first rank to find that the job cannot go on broadcasts the error, and all raise that one. It
travels ahead of the news that its finder has exited, so survivors are never blamed. A rank that
has ended is not yet a verdict: it may have done all that the others need from it.
"""

import math
import sys
import threading
import time
import zlib
from collections.abc import Callable, Sequence

import torch.distributed as dist

from shardwise._comm.handshake import Share, connect_neighbours
from shardwise._comm.watchdog import activity, diagnosis, exits
from shardwise._comm.watchdog.activity import CollectiveLog, Operation
from shardwise._comm.watchdog.overlay import CLOSED, ROUND_SECONDS, Message, Overlay, StatusPoll
from shardwise._comm.watchdog.status import (
    FailedWait,
    Kind,
    Observer,
    RankExit,
    Status,
    StatusSnapshot,
    Waiting,
)
from shardwise._errors import DivergenceError, RankLostError, ShardwiseError
from shardwise._log import logger, warn_at_user_line, warn_once
from shardwise._torch import collectives

TICK_SECONDS = 0.25
STALL_SECONDS = 1.0  # a wait this long starts a status poll
FINISH_SECONDS = 2.5  # to finish an operation in which a rank took part before it ended
WARNING_SECONDS = 30.0

_VERDICT, _ENDED, _WARNED, _EXCUSED = "verdict", "ended", "warned", "excused"
_ERRORS = {kind.__name__: kind for kind in (DivergenceError, RankLostError)}


class Watchdog:
    """One for each world. Unless it is started, it only builds the errors of waits that fail."""

    def __init__(self, rank: int, size: int, timeout: float, has_device: bool) -> None:
        self._rank, self._size, self.timeout, self._has_device = rank, size, timeout, has_device
        self._observer = Observer(rank)
        self._interruption = exits.Interruption(has_device)
        self._informed = self._interruption.needless
        self._inherited_error = sys.exception()
        self._endings: dict[int, RankExit] = {}  # in the order in which they became known
        self._failure: FailedWait | None = None
        self._warned = -math.inf
        self._own_exit: str | None = None  # as it was reported: an exception, or ""
        self._running = False
        self.verdict: ShardwiseError | None = None
        self._changed = threading.Condition()  # guards all of the above

    def start(self, share: Share, on_close: Callable[[Callable[[], object]], None]) -> None:
        """Every rank calls it. `on_close` is given what removes the process-wide hooks."""
        try:
            sockets = connect_neighbours(self._rank, self._size, share)
        except OSError as error:
            warn_once(
                f"The ranks' watchdogs cannot reach each other ({error}), so some stalls will be "
                "reported only at init(timeout=...). Set GLOO_SOCKET_IFNAME to an interface that "
                "all hosts share."
            )
            return
        self.overlay = Overlay(self._rank, sockets)
        self._poll = StatusPoll(self.overlay, self._size, self._status)
        self._running = True
        self._thread = threading.Thread(target=self._run, name="shardwise-watchdog", daemon=True)
        self._thread.start()
        on_close(self._interruption.install_handler())
        on_close(exits.install_hooks(self.report_exit, self._inherited_error))

    @property
    def has_failed(self) -> bool:
        return bool(self.verdict or self._own_exit)

    # For other threads.

    def new_log(self, ranks: Sequence[int], fail: Callable[[Exception], None]) -> CollectiveLog:
        """Its key is the same on all of `ranks`, since they make their logs in the same order."""
        logs, ranks = self._observer.logs, tuple(ranks)
        earlier = sum(log.ranks == ranks for log in logs)
        logs.append(CollectiveLog(f"{zlib.crc32(repr(ranks).encode()):x}/{earlier}", ranks, fail))
        return logs[-1]

    def announce(self, error: ShardwiseError) -> ShardwiseError:
        """End the job with this error, or return the one that it is already ending with."""
        with self._changed:
            if self.verdict is None and self._running:
                self.overlay.broadcast(_VERDICT, "", (type(error).__name__, str(error)))
                self._accept(error)
            return self.verdict or error

    def explain(
        self, operation: Operation, peer: int | None, seconds: float, exception: str | None = None
    ) -> ShardwiseError:
        """The error for a wait that failed after `seconds`. `peer` is a global rank."""
        waiting = Waiting.of(operation, Kind.HOST, seconds)
        failure = FailedWait(waiting, peer, seconds >= self.timeout, exception)
        if not self._running:
            return diagnosis.given_up(self._rank, operation.step, failure, self.timeout, None)
        with self._changed:
            self._failure = self._failure or failure
            if self._running:
                self._review()
            self._changed.wait_for(lambda: self.verdict or not self._running, 4 * ROUND_SECONDS)
            return self.announce(self._given_up(failure, None))

    def warn_if_unwatched(self, pause: Operation, done: threading.Event) -> None:
        """Without the thread no rank is excused from a pause, and no long wait is explained."""
        if not self._running and not done.wait(seconds := min(WARNING_SECONDS, self.timeout / 2)):
            message = diagnosis.unwatched_pause(pause.label, seconds)
            warn_at_user_line((pause.label, pause.lines), message, any_rank=True)

    def delivering(self, error: Exception) -> Exception:
        """Call to raise a failure, so that a thread which has it is not interrupted as well."""
        if error is self.verdict and not activity.in_background():
            self._informed.set()
        return error

    def report_exit(self, error: BaseException | None) -> None:
        """Tell the other ranks that this one is ending, with this exception or none."""
        if not self._running:
            return
        knew = self._informed.is_set()
        self._informed.set()
        with self._changed:
            # Torch's collectives fail when a peer has ended, which is not this rank's fault.
            if error is not None and not knew and collectives.came_from_a_collective(error):
                self._changed.wait_for(lambda: self.verdict or self._endings, STALL_SECONDS)
                if self._endings:
                    self._blame(next(iter(self._endings.values())), None)
                if self.verdict:
                    exits.log_error(self.verdict)
            self._broadcast_exit(error)
        if error is not None and self._has_device and not self._observer.has_left:
            collectives.abort_process_groups(STALL_SECONDS)  # see Note [Abort or destroy]

    def end_process_groups(self, owns_groups: bool) -> None:
        """At exit, before `stop`. See Note [Abort or destroy]."""
        self.report_exit(error := exits.fatal_error(self._inherited_error))
        if error is not None or self.has_failed:
            exits.abort_or_exit()
        elif owns_groups:
            dist.destroy_process_group()

    def stop(self) -> None:
        if self._running:
            with self._changed:
                self._running = False
                self._changed.notify_all()
                self.overlay.hang_up()
            self._thread.join()
            self.overlay.close()
            self._interruption.finish()

    def disown(self) -> None:
        """In a forked child, which has no such thread."""
        if self._running:
            self._running = False
            self.overlay.close()

    # The thread.

    def _run(self) -> None:
        complained = False
        while True:
            neighbours = self.overlay.wait(TICK_SECONDS)
            with self._changed:
                if not self._running:
                    return
                try:
                    for message in self.overlay.receive(neighbours):
                        self._handle(message)
                    self._review()
                except Exception:
                    if not complained:
                        logger.exception("The watchdog failed; a stall may go unexplained.")
                    complained = True

    def _handle(self, message: Message) -> None:
        if message.kind == CLOSED:
            if message.origin not in self._endings:
                self.overlay.broadcast(_ENDED, str(message.origin), (message.origin, None, None))
                self._record_exit(message.origin, None, None)
        elif message.kind == _ENDED:
            rank, status, exception = message.body
            self._record_exit(rank, status and Status.from_json(status), exception)
        elif message.kind == _VERDICT:
            if self.verdict is None:
                self._accept(_ERRORS[message.body[0]](message.body[1]))
        elif message.kind == _WARNED:
            self._warned = time.monotonic()
        elif message.kind == _EXCUSED:
            self._excuse(message.body)
        else:
            self._poll.handle(message)

    def _excuse(self, pauses: list[tuple[str, int, list[int]]]) -> None:
        """See Note [A pause needs no partner]."""
        for key, position, ranks in pauses:
            for log in list(self._observer.logs) if self._rank in ranks else ():
                if log.key == key and log.issued < position:
                    log.excuse()

    def _status(self, marks: dict[str, int]) -> Status:
        return self._observer.status(marks, self.overlay.unreachable(), self._failure)

    def _review(self) -> None:
        if self.verdict:
            self._fail_logs(self.verdict)
            return
        destroying = self._has_device and activity.inspect_training(collectives.is_destroying_world)
        if destroying or self._observer.has_left:
            self._informed.set()
            self._broadcast_exit(None)
        if destroying and (ending := self._blocks_destroying()):
            self._blame(ending, None)
        waits = self._observer.waits(STALL_SECONDS)
        if self._endings:
            self._review_exits(waits)
        if self._failure and self._failure.timed_out and (snapshot := self._poll.recent()):
            self.announce(self._given_up(self._failure, snapshot))
        stalled = bool(waits or self._failure)
        if not self.verdict and (snapshot := self._poll.advance(stalled, self._endings)):
            self._judge(snapshot)

    def _accept(self, error: ShardwiseError) -> None:
        self.verdict = error
        if not self._observer.has_left:
            self._interruption.start(error)
        self._fail_logs(error)
        self._changed.notify_all()

    def _fail_logs(self, error: ShardwiseError) -> None:
        """A background save goes on as long as all of its processes do."""
        killed = any(ending.status is None for ending in self._endings.values())
        for log in list(self._observer.logs):
            if killed or not log.in_background:
                log.fail(error)

    # Ranks that have ended.

    def _broadcast_exit(self, error: BaseException | None) -> None:
        summary = "" if error is None else exits.summary(error)
        if not self._running or self._own_exit or self._own_exit == summary:
            return
        self._own_exit = summary
        status = self._status({})._replace(where="" if error is None else exits.origin(error))
        name = f"{self._rank} {'raised' if summary else 'left'}"
        self.overlay.broadcast(_ENDED, name, (self._rank, status, summary or None))

    def _record_exit(self, rank: int, status: Status | None, exception: str | None) -> None:
        if rank != self._rank and (rank not in self._endings or status):
            self._endings[rank] = RankExit(rank, time.monotonic(), status, exception)
            self._changed.notify_all()

    def _review_exits(self, waits: list[Waiting]) -> None:
        now, failure = time.monotonic(), self._failure
        for ending in self._endings.values():
            age = now - ending.noticed
            if failure and _is_behind(ending, failure):
                self._blame(ending, failure.waiting)
            for waiting in waits:
                if _is_needed(ending, waiting, min(age, waiting.seconds)):
                    self._blame(ending, waiting)
            if self.verdict:
                return
            if age >= FINISH_SECONDS and self._own_exit is None:
                if ending.exception:
                    self._blame(ending, None)
                elif ending.status is None and ending.noticed > self._warned:
                    self._warned = now
                    if all(rank in self._endings for rank in range(self._rank)):
                        logger.warning(diagnosis.vanished(ending, activity.step()))

    def _blocks_destroying(self) -> RankExit | None:
        """A rank that has ended, perhaps without a collective that this one has under way."""
        logs = [log for log in list(self._observer.logs) if log.recent]
        for ending in self._endings.values():
            issued = ending.status.issued if ending.status else {}
            lags = any(issued.get(q.key, 0) < q.issued for q in logs if ending.rank in q.ranks)
            overdue = time.monotonic() - ending.noticed >= FINISH_SECONDS
            if overdue and (lags or not ending.is_clean):
                return ending
        return None

    def _blame(self, needed: RankExit, waiting: Waiting | None) -> ShardwiseError:
        """An earlier failure is the likelier cause of whatever ended after it."""
        failed = [each for each in self._endings.values() if not each.is_clean]
        first = failed[0] if failed else needed
        others = sorted({each.rank for each in (needed, *failed)} - {first.rank})
        return self.announce(diagnosis.lost(first, others, self._rank, activity.step(), waiting))

    # Ranks that are alive.

    def _given_up(self, failure: FailedWait, snapshot: StatusSnapshot | None) -> RankLostError:
        return diagnosis.given_up(self._rank, activity.step(), failure, self.timeout, snapshot)

    def _judge(self, snapshot: StatusSnapshot) -> None:
        if pauses := snapshot.excuse():
            self.overlay.broadcast(_EXCUSED, f"{self._rank}/{time.monotonic()}", pauses)
            self._excuse(pauses)
        if error := diagnosis.fault_in(snapshot, STALL_SECONDS, self.timeout):
            self.announce(error)
            return
        long = [each for _, each in snapshot.waits() if each.seconds >= WARNING_SECONDS]
        seconds, now = max((each.seconds for each in long), default=0), time.monotonic()
        if self._warned < now - seconds and (culprits := snapshot.culprits(long)):
            self._warned = now
            self.overlay.broadcast(_WARNED, f"{self._rank}/{now}")
            logger.warning(diagnosis.slow(snapshot, culprits, seconds, self.timeout))


def _is_behind(ending: RankExit, failure: FailedWait) -> bool:
    if ending.rank == failure.peer or not ending.is_clean:
        return True
    return _is_needed(ending, failure.waiting, math.inf)


def _is_needed(ending: RankExit, waiting: Waiting, seconds: float) -> bool:
    """Whether a wait that has outlasted the rank by `seconds` is in vain."""
    if not waiting.members >> ending.rank & 1:
        return False
    if ending.status is None:
        return seconds >= FINISH_SECONDS
    if waiting.kind == Kind.BACKGROUND:  # that rank's own background thread may still come
        return False
    patience = FINISH_SECONDS if waiting.kind == Kind.TORCH else STALL_SECONDS
    return ending.status.lags(waiting) and seconds >= patience
