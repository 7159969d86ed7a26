"""The ranks of a job, and how a process joins them."""

import atexit
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
import torch.distributed as dist

from shardwise._comm import stopping
from shardwise._comm.cluster import adopt_task
from shardwise._comm.launcher import is_guess, resolve_device, start_default_group
from shardwise._comm.mesh import Mesh, require_divisor
from shardwise._comm.mesh import World as World
from shardwise._comm.watchdog import supervision
from shardwise._errors import ArgumentError, ShardwiseError

Arguments = ParamSpec("Arguments")

_FORKED = (
    "This process was forked from a rank and cannot use its parent's world. Call Shardwise only "
    "in the ranks themselves, or start them before the first Shardwise call."
)
_DESTROYED = (
    "The process group that this model or optimizer was sharded over has been destroyed. Take "
    "full_state_dict(model) before destroying it, and shard again in the new group."
)


_mesh: Mesh | None = None


def _current() -> Mesh | None:
    global _mesh
    if _mesh and _mesh.default_group is not dist.group.WORLD:
        if not _mesh.forked:
            _mesh.close(_DESTROYED)
        _mesh = None
    if _mesh and _mesh.forked:
        raise ShardwiseError(_FORKED)
    return _mesh


def _once(join: Callable[Arguments, World]) -> Callable[Arguments, World]:
    """Later calls return the same world. Only the arguments that they spell out can conflict."""

    @functools.wraps(join)
    def init(*args: Arguments.args, **kwargs: Arguments.kwargs) -> World:
        if (current := _current()) is None:
            return join(*args, **kwargs)
        inspect.signature(join).bind(*args, **kwargs)
        given: dict[str, Any] = dict(kwargs)
        in_force = {
            "tensor_parallel": current.world.tensor_size,
            "replicas": current.replicas,
            "timeout": current.timeout,
            "shared_memory": current.shared_memory,
            "device": current.world.device,
        }
        if (device := given.pop("device", None)) is not None:
            given["device"] = resolve_device(device)
        for name, value in given.items():
            if value != in_force[name]:
                raise ArgumentError(
                    f"init({name}={value!r}) conflicts with the world that exists, which has "
                    f"{name}={in_force[name]!r}. Call init() once, before any other Shardwise call."
                )
        return current.world

    return init


@_once
def init(
    *,
    tensor_parallel: int = 1,
    replicas: int = 1,
    device: torch.device | str | int | None = None,
    timeout: float = 600,
    shared_memory: bool = True,
) -> World:
    """Join the launcher's ranks, adopt the process group that exists, or make a world of one.

    Args:
        tensor_parallel: How many neighbouring ranks split each tensor and share each batch.
        replicas: How many copies of the sharded state there are. Neighbouring ranks shard each.
        device: By default this rank's accelerator, or the CPU if there is none.
        timeout: Seconds that a rank waits for another before it raises.
        shared_memory: Whether CPU ranks of one host may communicate through shared memory.
    """
    global _mesh
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not dist.is_initialized():
        adopt_task()
    chosen = resolve_device(device)
    if chosen.type != "cpu":
        torch.accelerator.set_device_index(chosen.index)
    made_default_group = not dist.is_initialized()
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if made_default_group else dist.get_world_size()
    require_divisor(tensor_parallel, ranks)
    if type(replicas) is not int or replicas < 1 or ranks // tensor_parallel % replicas:
        raise ArgumentError(
            f"replicas={replicas!r} does not fit a job of {ranks // tensor_parallel} data-parallel "
            "ranks. Choose a divisor of that number, usually the number of hosts."
        )
    if made_default_group:
        start_default_group(chosen, timeout)
    rank, size, default_group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    assert default_group is not None
    data_rank, tensor_rank = divmod(rank, tensor_parallel)
    data_size = size // tensor_parallel
    world = World(rank, size, chosen, data_rank, data_size, tensor_rank, tensor_parallel)
    mesh = Mesh(world, replicas, default_group, made_default_group, timeout, bool(shared_memory))
    mesh.connect(is_guess(device))
    _mesh = mesh
    return mesh.world


def current_mesh(device: torch.device | None = None) -> Mesh:
    """For public entry points, which pass it down. A missing world is made on `device`."""
    if _current() is None:
        init(device=device)
    assert _mesh is not None
    return _mesh


def should_stop() -> bool:
    """True on all ranks at the same call, once any of them has got SIGTERM or SIGUSR1.

    From the first call on, these signals no longer end the process. Every rank calls it at the
    same places. After an optimizer step it costs nothing, and elsewhere one small exchange.
    """
    mesh = current_mesh()
    stopping.listen()
    return mesh.stop.decide()


def stop_reason() -> str:
    """Like `should_stop()`, but it sets no handler, and gives a signal's name, a reason or ""."""
    stop = current_mesh().stop
    return stop.reason if stop.decide() else ""


def _disown_after_fork() -> None:
    if _mesh:
        _mesh.forked = True
        for group in _mesh.groups.values():
            group.disown(_FORKED)


@atexit.register
def _leave() -> None:
    if _mesh and not _mesh.forked:
        current = _mesh.default_group is dist.group.WORLD
        try:
            supervision.leave(owns_groups=current and _mesh.made_default_group)
        finally:
            _mesh.close("The process is exiting; call Shardwise before that.")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
