"""Looks into torch's own process groups from another thread, and breaks them off."""

import contextlib
import threading
import time
import traceback
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shardwise._torch.gloo import interrupt_group

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_DESTROY = distributed_c10d.destroy_process_group.__code__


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


def _backends(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def collectives_issued(group: dist.ProcessGroup) -> int:
    """Gloo also counts sends and receives, so equal progress need not give equal numbers."""
    try:
        return sum(backend._get_sequence_number_for_group() for backend in _backends(group))
    except (RuntimeError, AttributeError):  # a backend that does not count
        return 0


def abort_process_groups(patience: float) -> bool:
    """Side by side, because one NCCL communicator's abort may wait for another's.

    Returns whether they ended in time. They stay registered, so a later destroy still works.
    """
    threads = [
        threading.Thread(target=_abort, args=(group, backend), name="shardwise-abort", daemon=True)
        for group in process_groups()
        for backend in _backends(group)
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
    inside = files[-1:] == [distributed_c10d.__file__]
    return isinstance(error, dist.DistError) or (inside and isinstance(error, RuntimeError))
