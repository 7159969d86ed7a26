"""Looks into torch's own process groups from another thread, and breaks them off."""

import contextlib
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shardwise._torch.closures import Function
from shardwise._torch.communicators import is_twin
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.distributed import backends_of
from shardwise._torch.gloo import interrupt_group

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_MESSAGES = ("send", "recv", "recv_anysource", "monitored_barrier")  # methods of a group
_DESTROY = distributed_c10d.destroy_process_group.__code__

_discounts = weakref.WeakKeyDictionary[dist.ProcessGroup, int]()


def blocking_collective(frame: FrameType | None) -> tuple[str, dist.ProcessGroup] | None:
    """The collective in which a thread with this innermost frame waits, and its group."""
    if frame is None or frame.f_code.co_filename != distributed_c10d.__file__:
        return None
    name = frame.f_code.co_name
    if not name.startswith(_COLLECTIVES) or "object" in name or frame.f_locals.get("async_op"):
        return None
    group = frame.f_locals.get("group") or dist.group.WORLD
    return (name, group) if isinstance(group, dist.ProcessGroup) else None


def is_destroying_world(frame: FrameType | None) -> bool:
    """Whether a thread with this innermost frame is in `destroy_process_group()` of all groups."""
    while frame is not None and frame.f_code is not _DESTROY:
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("group") in (None, dist.group.WORLD)


def process_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def collectives_issued(group: dist.ProcessGroup) -> int:
    """Gloo also counts sends and receives, so equal progress need not give equal numbers."""
    try:
        return sum(backend._get_sequence_number_for_group() for backend in backends_of(group))
    except (RuntimeError, AttributeError):  # a backend that does not count
        return 0


def position_in(group: dist.ProcessGroup) -> int:
    """`collectives_issued`, less what `discount_messages` leaves out."""
    return collectives_issued(group) - _discounts.get(group, 0)


def discount_messages() -> Callable[[], object]:
    """From here on, equal progress gives equal positions. Every rank calls it. Returns the undo."""
    _discounts.update({g: collectives_issued(g) for g in process_groups() if not is_twin(g)})
    undo = contextlib.ExitStack()
    undo.callback(_discounts.clear)
    for name in _MESSAGES:
        undo.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
        setattr(dist.ProcessGroup, name, _discounted(name))
    return undo.close


def _discounted(name: str) -> Function:
    method = getattr(dist.ProcessGroup, name)

    def message(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        before = collectives_issued(group)
        work = method(group, *args, **kwargs)
        _discounts[group] = _discounts.get(group, 0) + collectives_issued(group) - before
        return work

    # For a subclass in Python, pybind11 calls it again unless the frame has the method's name.
    message.__code__ = message.__code__.replace(co_name=name)
    return compiled_only_inline(message)


def abort_process_groups(patience: float) -> bool:
    """Side by side, because one NCCL communicator's abort may wait for another's.

    Returns whether they ended in time. They stay registered, so a later destroy still works.
    """
    threads = [
        threading.Thread(target=_abort, args=(group, backend), name="shardwise-abort", daemon=True)
        for group in process_groups()
        for backend in backends_of(group)
    ]
    deadline = time.monotonic() + patience
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler
            thread.run()
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


def _abort(group: dist.ProcessGroup, backend: Any) -> None:
    if isinstance(backend, dist.ProcessGroupGloo):
        interrupt_group(group)
    else:
        with contextlib.suppress(RuntimeError, AttributeError):
            backend.abort()


def came_from_a_collective(error: BaseException) -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = files[-1:] in ([distributed_c10d.__file__], [__file__])
    return isinstance(error, dist.DistError) or (inside and isinstance(error, RuntimeError))
