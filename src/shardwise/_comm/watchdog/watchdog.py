"""A thread in each rank that turns a hang into an error which says who is where.

Note [One verdict]
The first rank to find that the job cannot go on broadcasts the error, and all raise that one. It
travels ahead of the news that its finder has exited, so survivors are never blamed. A rank that
has ended is not yet a verdict: it may have done all that the others need from it.
"""

import math
import threading
import time

from shardwise._comm.watchdog import activity, diagnosis, exits, inquiry
from shardwise._comm.watchdog.census import Census
from shardwise._comm.watchdog.interruption import Interruption
from shardwise._comm.watchdog.observer import Observer
from shardwise._comm.watchdog.overlay import CLOSED, Message, Overlay
from shardwise._comm.watchdog.status import Ending, Kind, Status, Trouble, Waiting
from shardwise._errors import DivergenceError, RankLostError, ShardwiseError
from shardwise._log import logger
from shardwise._torch.collectives import abort_process_groups, came_from_a_collective

TICK_SECONDS = 0.25
STALL_SECONDS = 1.0  # a wait this long starts an inquiry
SETTLE_SECONDS = 2.5  # to finish an operation in which a rank took part before it ended
WARNING_SECONDS = 30.0

_VERDICT, _ENDED, _WARNED = "verdict", "ended", "warned"
_ERRORS = {kind.__name__: kind for kind in (DivergenceError, RankLostError)}


class Watchdog:
    def __init__(self, overlay: Overlay, size: int, timeout: float, has_device: bool) -> None:
        self.overlay, self._rank, self._size = overlay, overlay.rank, size
        self._timeout, self._has_device = timeout, has_device
        self._observer = Observer(self._rank)
        self._inquiry = inquiry.Inquiry(overlay, size, self._status)
        self._endings: dict[int, Ending] = {}  # in the order in which they became known
        self._trouble: Trouble | None = None
        self._warned = -math.inf
        self._farewell: str | None = None  # what was said: an exception, or ""
        self._stopped = False
        self.verdict: ShardwiseError | None = None
        self.informed = threading.Event()  # the training thread has the verdict, or is ending
        self._interruption: Interruption | None = None
        self._changed = threading.Condition()  # guards all of the above
        self._thread = threading.Thread(target=self._run, name="shardwise-watchdog", daemon=True)
        self._thread.start()

    @property
    def has_failed(self) -> bool:
        return bool(self.verdict or self._farewell)

    # For other threads.

    def announce(self, error: ShardwiseError) -> ShardwiseError:
        """Make it the verdict, unless there is one. See Note [One verdict]."""
        with self._changed:
            if self.verdict is None and not self._stopped:
                self.overlay.broadcast(_VERDICT, "", (type(error).__name__, str(error)))
                self._accept(error)
            return self.verdict or error

    def explain(self, trouble: Trouble) -> ShardwiseError:
        """Find out, within seconds, what lies behind a wait that failed."""
        with self._changed:
            self._trouble = self._trouble or trouble
            if not self._stopped:
                self._review()
            self._changed.wait_for(lambda: self.verdict or self._stopped, 4 * inquiry.ROUND_SECONDS)
            return self.announce(self._given_up(trouble, None))

    def say_farewell(self, error: BaseException | None) -> None:
        knew = self.informed.is_set()
        self.informed.set()
        with self._changed:
            # Torch's collectives fail when a peer has ended, which is not this rank's fault.
            if error is not None and not knew and came_from_a_collective(error):
                self._changed.wait_for(lambda: self.verdict or self._endings, STALL_SECONDS)
                if self._endings:
                    self._blame(next(iter(self._endings.values())), None)
                if self.verdict:
                    logger.error("%s: %s", type(self.verdict).__name__, self.verdict)
            self._tell_ending(error)
        if error is not None and self._has_device and not self._observer.has_left:
            abort_process_groups(STALL_SECONDS)  # see Note [Abort or destroy]

    def stop(self) -> None:
        self.say_farewell(None)
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
            self.overlay.hang_up()
        self._thread.join()
        self.overlay.close()
        if self._interruption:
            self._interruption.finish()

    # The thread.

    def _run(self) -> None:
        complained = False
        while True:
            neighbours = self.overlay.wait(TICK_SECONDS)
            with self._changed:
                if self._stopped:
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
                self._note_ending(message.origin, None, None)
        elif message.kind == _ENDED:
            rank, status, exception = message.body
            self._note_ending(rank, status and Status.from_json(status), exception)
        elif message.kind == _VERDICT:
            if self.verdict is None:
                self._accept(_ERRORS[message.body[0]](message.body[1]))
        elif message.kind == _WARNED:
            self._warned = time.monotonic()
        else:
            self._inquiry.handle(message)

    def _status(self, marks: dict[str, int]) -> Status:
        return self._observer.status(marks, self.overlay.unreachable(), self._trouble)

    def _review(self) -> None:
        if self.verdict:
            self._fail_ledgers(self.verdict)
            return
        destroying = self._has_device and activity.is_destroying_groups()
        if destroying or self._observer.has_left:
            self.informed.set()
            self._tell_ending(None)
        if destroying and (ending := self._blocks_destroying()):
            self._blame(ending, None)
        waits = self._observer.waits(STALL_SECONDS)
        if self._endings:
            self._review_endings(waits)
        if self._trouble and self._trouble.timed_out and (census := self._inquiry.recent()):
            self.announce(self._given_up(self._trouble, census))
        if not self.verdict:
            census = self._inquiry.advance(bool(waits or self._trouble), self._endings)
            if census:
                self._judge(census)

    def _accept(self, error: ShardwiseError) -> None:
        self.verdict = error
        if not self._observer.has_left:
            self._interruption = Interruption(error, self.informed, self._has_device)
        self._fail_ledgers(error)
        self._changed.notify_all()

    def _fail_ledgers(self, error: ShardwiseError) -> None:
        """A background save goes on as long as all of its processes do."""
        killed = any(ending.status is None for ending in self._endings.values())
        for ledger in list(activity.ledgers):
            if killed or not ledger.in_background:
                ledger.fail(error)

    # Ranks that have ended.

    def _tell_ending(self, error: BaseException | None) -> None:
        words = "" if error is None else exits.summary(error)
        if self._stopped or self._farewell or self._farewell == words:
            return
        self._farewell = words
        status = self._status({})._replace(where="" if error is None else exits.origin(error))
        name = f"{self._rank} {'raised' if words else 'left'}"
        self.overlay.broadcast(_ENDED, name, (self._rank, status, words or None))

    def _note_ending(self, rank: int, status: Status | None, exception: str | None) -> None:
        if rank != self._rank and (rank not in self._endings or status):
            self._endings[rank] = Ending(rank, time.monotonic(), status, exception)
            self._changed.notify_all()

    def _review_endings(self, waits: list[Waiting]) -> None:
        now, trouble = time.monotonic(), self._trouble
        for ending in self._endings.values():
            age = now - ending.heard
            if trouble and _is_behind(ending, trouble):
                self._blame(ending, trouble.waiting)
            for waiting in waits:
                if _is_needed(ending, waiting, min(age, waiting.seconds)):
                    self._blame(ending, waiting)
            if self.verdict:
                return
            if age >= SETTLE_SECONDS and self._farewell is None:
                if ending.exception:
                    self._blame(ending, None)
                elif ending.status is None and ending.heard > self._warned:
                    self._warned = now
                    if all(rank in self._endings for rank in range(self._rank)):
                        logger.warning(diagnosis.vanished(ending, activity.step()))

    def _blocks_destroying(self) -> Ending | None:
        """A rank that has ended, perhaps without a collective that this one has under way."""
        queues = [ledger for ledger in list(activity.ledgers) if ledger.trail]
        for ending in self._endings.values():
            issued = ending.status.issued if ending.status else {}
            lags = any(issued.get(q.key, 0) < q.issued for q in queues if ending.rank in q.ranks)
            if time.monotonic() - ending.heard >= SETTLE_SECONDS and (lags or not ending.is_clean):
                return ending
        return None

    def _blame(self, needed: Ending, waiting: Waiting | None) -> ShardwiseError:
        """An earlier failure is the likelier cause of whatever ended after it."""
        failed = [each for each in self._endings.values() if not each.is_clean]
        first = failed[0] if failed else needed
        others = sorted({each.rank for each in (needed, *failed)} - {first.rank})
        return self.announce(diagnosis.lost(first, others, self._rank, activity.step(), waiting))

    # Ranks that are alive.

    def _given_up(self, trouble: Trouble, census: Census | None) -> RankLostError:
        return diagnosis.given_up(self._rank, activity.step(), trouble, self._timeout, census)

    def _judge(self, census: Census) -> None:
        if error := diagnosis.fault_in(census, STALL_SECONDS, self._timeout):
            self.announce(error)
            return
        long = [each for _, each in census.waits() if each.seconds >= WARNING_SECONDS]
        seconds, now = max((each.seconds for each in long), default=0), time.monotonic()
        if self._warned < now - seconds and (culprits := census.culprits(long)):
            self._warned = now
            self.overlay.broadcast(_WARNED, f"{self._rank}/{now}")
            logger.warning(diagnosis.slow(census, culprits, seconds, self._timeout))


def _is_behind(ending: Ending, trouble: Trouble) -> bool:
    if ending.rank == trouble.peer or not ending.is_clean:
        return True
    return _is_needed(ending, trouble.waiting, math.inf)


def _is_needed(ending: Ending, waiting: Waiting, seconds: float) -> bool:
    """Whether a wait that has outlasted the rank by `seconds` is in vain."""
    if not waiting.members >> ending.rank & 1:
        return False
    if ending.status is None:
        return seconds >= SETTLE_SECONDS
    if waiting.kind == Kind.BACKGROUND:  # that rank's own background thread may still come
        return False
    patience = SETTLE_SECONDS if waiting.kind == Kind.TORCH else STALL_SECONDS
    return ending.status.lags(waiting) and seconds >= patience
