"""The operations that take turns, by number, and what serves each; see Note [Taking turns]."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardwise._comm.scripts import Step
from shardwise._comm.votes import Service
from shardwise._comm.watchdog.watchdog import Watchdog
from shardwise._errors import DivergenceError, ShardwiseError

_MOST_SERVED = 2  # results that a rank keeps of turns it only served, in case it wants them next


class Services:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._alive = weakref.WeakValueDictionary[int, Any]()
        self._numbers = itertools.count()
        self._held: dict[int, Any] = {}
        self._served: deque[Callable[[], object]] = deque()
        self.passes: set[int] = set()  # those of a `PassService`
        self.final: set[int] = set()

    def add(self, service: Service) -> int:
        self._alive[number := next(self._numbers)] = service
        return number

    def among(self, numbers: Iterable[int]) -> dict[int, Any]:
        """Those that this rank has not freed."""
        return {n: service for n in numbers if (service := self._alive.get(n)) is not None}

    def __getitem__(self, number: int) -> Any:
        if (service := self._alive.get(number)) is None:
            raise self.discarded("a model")
        return service

    def hold(self, numbers: set[int]) -> set[int]:
        """Keep just these alive, for a script that may need them. Returns those already freed."""
        self._held = self.among(numbers)
        return numbers - self._held.keys()

    def can_serve_in_forward(self, steps: list[Step]) -> bool:
        """Whether a rank could serve these, and still call zero_grad() afterwards."""
        able = {n for n, service in self.among(self.passes).items() if service.can_set_aside}
        return all(argument == 0 or number in able for number, argument in steps)

    def serve(self, step: Step, in_forward: bool) -> None:
        number, argument = step
        with torch.inference_mode(False), torch.no_grad():
            if in_forward and number in self.passes:
                self[number].set_aside(argument)
            elif free := self[number].serve(argument):
                self._served.append(free)
        self.free_served(keep=_MOST_SERVED)

    def free_served(self, keep: int) -> None:
        while len(self._served) > keep:
            self._served.popleft()()

    def discarded(self, what: str) -> ShardwiseError:
        """Ends the job, since this rank cannot serve a turn."""
        error = DivergenceError(
            f"Some ranks use {what}, which others have discarded, and need their shards of it. "
            "Keep a sharded model on every rank for as long as any rank runs it."
        )
        return self._watchdog.announce(error)
