"""Turns a signal to any rank into a decision that all ranks take at the same step.

Note [A request to stop]
A handler only notes the request, which then rides on meetings that take place anyway. Only those
count that every rank awaits on the spot, so all have heard the same at the same place. With tensor
parallelism a step has no meeting of all ranks: the request crosses the tensor-parallel group when
forward starts, and what that group has agreed on crosses the data-parallel group at the step.
A call that follows no such meeting holds its own, and all ranks know whether it does.
"""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from shardwise._comm import loader_workers
from shardwise._comm.group import Group, Rider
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
        self._met = self._announced = False
        self._tensor_reason, self._tensor_met = "", False
        if tensor is not None and tensor is not everyone:
            tensor.rider = Rider(lambda: _requested, self._hear_tensor_group)
            data.rider = Rider(lambda: (self._tensor_reason, self._tensor_met), self._hear)
        everyone.rider = Rider(lambda: (_requested, True), self._hear)

    def _hear_tensor_group(self, reasons: list[Any]) -> None:
        self._tensor_reason, self._tensor_met = max(reasons), True

    def _hear(self, news: list[Any]) -> None:
        self.reason = self.reason or max(reason for reason, _ in news)
        self._met = self._met or any(met for _, met in news)

    def decide(self) -> bool:
        if not self.reason and (not self._met or self._everyone.size == 1):
            self._everyone.all_gather_object("should_stop()")
        self._met = self._tensor_met = False
        if self.reason and not self._announced:
            self._announced = True
            warn(f"A rank got {self.reason}, so should_stop() is now true on all of them.")
        return bool(self.reason)


# A child must die when it is terminated, even in the instant before its handlers are put back.


def _hold_signals() -> None:
    _before_fork.mask = None
    if _listening:
        _before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _release_signals() -> None:
    if _before_fork.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _before_fork.mask)


def _forget_in_child() -> None:
    global _requested, _listening
    _requested, _listening = "", False
    for number in STOP_SIGNALS:
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.earlier or signal.SIG_DFL)
    _release_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_forget_in_child
    )
