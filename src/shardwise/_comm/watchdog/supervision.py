"""This process's watchdog, if it has one: its start, its end, and what transports ask of it.

Note [Abort or destroy]
Destroying an NCCL communicator waits for its collectives, and so for ranks that may never issue
theirs. Aborting it waits for nobody, and spoils collectives that others still need. So a rank that
has failed aborts, as soon as its exception is printed: another library's exit handler may destroy
the groups before ours runs. Any other rank destroys, while its watchdog is still there to abort if
that turns out to be in vain. Exit handlers cannot see the status given to `sys.exit`, and a
`finally` block that destroys the groups runs before the exception is seen; both go that way.
Torch's NCCL group holds a lock while it finalizes, which its abort needs too. If the destroy is
stuck there, all that the watchdog can do is to end the process.
"""

import os

import torch.distributed as dist

from shardwise._comm.handshake import Share
from shardwise._comm.watchdog import activity, diagnosis, exits, interruption, neighbours
from shardwise._comm.watchdog.activity import Operation
from shardwise._comm.watchdog.overlay import Overlay
from shardwise._comm.watchdog.status import Kind, Trouble, waiting_for
from shardwise._comm.watchdog.watchdog import Watchdog
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once

_watchdog: Watchdog | None = None


def start(rank: int, size: int, timeout: float, has_device: bool, share: Share) -> None:
    """Every rank calls it."""
    global _watchdog
    try:
        sockets = neighbours.connect(rank, size, share)
    except OSError as error:
        warn_once(
            f"The ranks' watchdogs cannot reach each other ({error}), so some stalls will be "
            "reported only at init(timeout=...). Set GLOO_SOCKET_IFNAME to an interface that all "
            "hosts share."
        )
        return
    _watchdog = Watchdog(Overlay(rank, sockets), size, timeout, has_device)
    interruption.prepare()
    exits.watch(say_farewell)


def say_farewell(error: BaseException | None) -> None:
    if _watchdog:
        _watchdog.say_farewell(error)


def leave(owns_groups: bool) -> None:
    """At exit, before `stop`. See Note [Abort or destroy]."""
    say_farewell(error := exits.fatal_error())
    if error is not None or has_failed():
        interruption.abort_or_exit()
    elif owns_groups:
        dist.destroy_process_group()


def stop() -> None:
    global _watchdog
    if _watchdog:
        _watchdog.stop()
    _watchdog = None
    activity.forget_world()


def has_failed() -> bool:
    return _watchdog is not None and _watchdog.has_failed


def announce(error: ShardwiseError) -> ShardwiseError:
    """End the whole job with this error, or return the one that it is already ending with."""
    return _watchdog.announce(error) if _watchdog else error


def explain(
    operation: Operation,
    rank: int,
    peer: int | None,
    seconds: float,
    timeout: float,
    exception: str | None = None,
) -> ShardwiseError:
    """The error for a wait that failed after `seconds`. `rank` and `peer` are global."""
    waiting = waiting_for(operation, Kind.HOST, seconds)
    trouble = Trouble(waiting, peer, seconds >= timeout, exception)
    if watchdog := _watchdog:
        return watchdog.explain(trouble)
    return diagnosis.given_up(rank, operation.step, trouble, timeout, None)


def delivering(error: Exception) -> Exception:
    """Call to raise a failure, so that a thread which has it is not interrupted as well."""
    if (watchdog := _watchdog) and error is watchdog.verdict and not activity.in_background():
        watchdog.informed.set()
    return error


def _disown_after_fork() -> None:
    """A child that kept the sockets open would hide its parent's death."""
    global _watchdog
    if _watchdog:
        _watchdog.overlay.close()
    _watchdog = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
