"""While the job stalls, one of the waiting ranks at a time asks all others where they are.

Any rank can take that part. It waits the longer the higher its number, and holds back while it
hears another ask, so a round costs about N log N small messages however many ranks wait.
"""

import math
import time
from collections.abc import Callable, Collection

from shardwise._comm.watchdog.census import Census
from shardwise._comm.watchdog.overlay import Message, Overlay
from shardwise._comm.watchdog.status import Status

ROUND_SECONDS = 2.0  # for the answers to come, and between questions

QUESTION, ANSWER = "question", "answer"


class Inquiry:
    def __init__(
        self, overlay: Overlay, size: int, status: Callable[[dict[str, int]], Status]
    ) -> None:
        self._overlay, self._size, self._status = overlay, size, status
        self._rounds = 0
        self._answers: dict[int, Status] | None = None
        self._asked = self._heard = -math.inf
        self._wanted_since: float | None = None
        self._latest: Census | None = None

    @property
    def _name(self) -> str:
        return f"{self._overlay.rank}/{self._rounds}"

    def recent(self) -> Census | None:
        """The result of this rank's last round, unless it has stopped asking."""
        return self._latest if time.monotonic() - self._asked < 2 * ROUND_SECONDS else None

    def handle(self, message: Message) -> None:
        if message.kind == QUESTION:
            self._overlay.reply(message, ANSWER, self._status(message.body))
            if self._answers is None or message.origin < self._overlay.rank:
                self._answers, self._heard = None, time.monotonic()
        elif self._answers is not None and message.name == self._name:
            self._answers[message.origin] = Status.from_json(message.body)

    def advance(self, stalled: bool, ended: Collection[int]) -> Census | None:
        """Call it often. It returns the result of a round of this rank's when there is one."""
        now, rank = time.monotonic(), self._overlay.rank
        if not stalled:
            self._wanted_since = self._answers = self._latest = None
            return None
        if (answers := self._answers) is not None:
            if len(answers.keys() | ended) < self._size and now - self._asked < ROUND_SECONDS:
                return None
            answers[rank] = answers[rank]._replace(unreachable=self._overlay.unreachable())
            self._answers, self._latest = None, Census(self._size, answers)
            return self._latest
        self._wanted_since = self._wanted_since or now
        turn = max(self._wanted_since, self._heard + 1.5 * ROUND_SECONDS)
        turn += ROUND_SECONDS / 2 * rank / self._size
        if now >= max(turn, self._asked + ROUND_SECONDS):
            marks = self._latest.marks_to_compare() if self._latest else {}
            self._rounds += 1
            self._asked, self._answers = now, {rank: self._status(marks)}
            self._overlay.broadcast(QUESTION, self._name, marks)
        return None
