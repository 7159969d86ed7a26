"""Turns a signal to any rank into a decision that all ranks take at the same step.

Note [A request to stop]
A handler only records the request, which then piggybacks on host exchanges that take place anyway.
Only blocking ones count, so all ranks learn the same at the same place. With tensor parallelism a
step has no exchange among all ranks: the request crosses the tensor-parallel group when forward
starts, and what that group has agreed on crosses the data-parallel group at the step. A call that
follows no such exchange makes its own, and all ranks know whether it does.
"""

import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from shardwise._comm import loader_workers
from shardwise._comm.group import Group, Piggyback
from shardwise._comm.loader_workers import STOP_SIGNALS
from shardwise._errors import ShardwiseError
from shardwise._log import warn

_requested = ""  # why this rank was asked to stop
_listening = False
_before_fork = threading.local()


def request_stop(reason: str = "a request") -> None:
    """Act as if this rank had got a signal. Any thread or signal handler may call it."""
    global _requested
    _requested = _requested or reason


@dataclass
class _Handler:
    earlier: Callable[[int, FrameType | None], object] | int | None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        request_stop(signal.Signals(number).name)
        if callable(self.earlier):
            self.earlier(number, frame)


def listen() -> None:
    """From now on SIGTERM and SIGUSR1 request a stop. Handlers of the program still run."""
    global _listening
    if threading.current_thread() is threading.main_thread():
        loader_workers.shelter()
        for number in STOP_SIGNALS:
            if not isinstance(earlier := signal.getsignal(number), _Handler):
                signal.signal(number, _Handler(earlier))
        _listening = True
    elif not _listening:
        raise ShardwiseError(
            "Only Python's main thread can start listening for signals. Call "
            "shardwise.should_stop() there once on every rank, before training in another thread."
        )


class StopDecision:
    """See Note [A request to stop]."""

    def __init__(self, everyone: Group, tensor: Group | None, data: Group) -> None:
        self.reason = ""  # the same on all ranks
        self._everyone = everyone
        self._exchanged = self._announced = False
        self._tensor_reason, self._tensor_exchanged = "", False
        if tensor is not None and tensor is not everyone:
            tensor.piggyback = Piggyback(lambda: _requested, self._from_tensor_group)
            data.piggyback = Piggyback(
                lambda: (self._tensor_reason, self._tensor_exchanged), self._receive
            )
        everyone.piggyback = Piggyback(lambda: (_requested, True), self._receive)

    def _from_tensor_group(self, reasons: list[Any]) -> None:
        self._tensor_reason, self._tensor_exchanged = max(reasons), True

    def _receive(self, news: list[Any]) -> None:
        self.reason = self.reason or max(reason for reason, _ in news)
        self._exchanged = self._exchanged or any(exchanged for _, exchanged in news)

    def decide(self) -> bool:
        if not self.reason and (not self._exchanged or self._everyone.size == 1):
            self._everyone.all_gather_object("should_stop()")
        self._exchanged = self._tensor_exchanged = False
        if self.reason and not self._announced:
            self._announced = True
            warn(f"A rank got {self.reason}, so should_stop() is now true on all of them.")
        return bool(self.reason)

    def stop_listening(self) -> None:
        """A job that is stopping keeps its handlers, since a launcher may repeat the signal."""
        if (
            not (_requested or self.reason)
            and threading.current_thread() is threading.main_thread()
        ):
            loader_workers.shelter(False)
            _restore_handlers()


# A forked child must die when it is terminated, even before its handlers are restored.


def block_signals() -> None:
    _before_fork.mask = None
    if _listening:
        _before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def unblock_signals() -> None:
    if _before_fork.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _before_fork.mask)


def forget_in_child() -> None:
    _restore_handlers()
    unblock_signals()


def _restore_handlers() -> None:
    global _requested, _listening
    _requested, _listening = "", False
    for number in STOP_SIGNALS:
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.earlier or signal.SIG_DFL)
