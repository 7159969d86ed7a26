"""Gloo groups that open a socket only to the ranks they talk to, and how to break them off.

Note [Lazy connections]
The first send or receive between two ranks blocks until they are connected. Their addresses decide
which of them dials, so these waits form no cycle. The other has no timeout. Gloo has no abort
either, but one receive that times out fails everything under way, even a wait to be dialled.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise._torch.distributed import Store, backends_of

_LAZY = "TORCH_GLOO_LAZY_INIT"
_UNUSED_TAG, _GREETING_TAG = 0x5AD, 0x5AC
_INSTANT = timedelta(milliseconds=1)

_connected: weakref.WeakKeyDictionary[dist.ProcessGroup, set[int]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def lazy_connections() -> Iterator[None]:
    """For the Gloo groups that are made inside. Torch takes no argument for it."""
    if _LAZY in os.environ:
        yield
        return
    os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY]


@contextlib.contextmanager
def _threads_do_not_preempt() -> Iterator[None]:
    """Gloo's socket thread spins for a lock, so it must not preempt the lock's holder."""
    with contextlib.ExitStack() as restoring:
        with contextlib.suppress(OSError):  # a sandbox may refuse
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, plain := os.sched_param(0))
                restoring.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, plain)
        yield  # new threads inherit it


def private_gloo_group(store: Store, rank: int, size: int, timeout: float) -> Any:
    """A Gloo group that torch does not list and no other rank must help make."""
    with lazy_connections(), _threads_do_not_preempt():
        return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))


def connect(gloo: Any, peers: Collection[int], timeout: float) -> None:
    """Each of the peers does the same, with this rank among its own."""
    timer = threading.Timer(timeout, interrupt_connecting, [gloo])
    timer.daemon = True
    timer.start()
    try:
        works = [
            call([torch.zeros(1, device="cpu")], peer, _GREETING_TAG)
            for peer in peers
            for call in (gloo.recv, gloo.send)
        ]
        for work in works:
            work.wait()
    finally:
        timer.cancel()


def connect_neighbours(group: dist.ProcessGroup, timeout: float) -> None:
    """For a lazy group of torch's: it shows that Gloo works, and lets `interrupt_group` work."""
    if gloo := _gloo_of(group):
        rank, size = group.rank(), group.size()
        _connected[group] = {(rank + 1) % size, (rank - 1) % size} - {rank}
        connect(gloo, _connected[group], timeout)


def _gloo_of(group: dist.ProcessGroup) -> Any:
    return next((b for b in backends_of(group) if isinstance(b, dist.ProcessGroupGloo)), None)


def interrupt_group(group: dist.ProcessGroup) -> None:
    if gloo := _gloo_of(group):
        interrupt(gloo, _connected.get(group, set(range(group.size())) - {group.rank()}))


def interrupt(gloo: Any, connected: Collection[int]) -> None:
    """It works if one of these connections is still open."""
    for peer in connected:
        _time_out(gloo.recv, peer)


def interrupt_connecting(gloo: Any) -> None:
    """It needs no connection, but dials every rank."""
    _time_out(gloo.recv_anysource)


def _time_out(receive: Callable[..., Any], *peer: int) -> None:
    with contextlib.suppress(RuntimeError):
        receive([torch.empty(1, device="cpu")], *peer, _UNUSED_TAG).wait(_INSTANT)
