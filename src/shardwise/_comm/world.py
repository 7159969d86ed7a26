"""The start and the end of this process's world: `init`, a destroyed process group, and exit."""

import atexit
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
import torch.distributed as dist

from shardwise._comm import loader_workers, stopping
from shardwise._comm.cluster import adopt_task
from shardwise._comm.launcher import is_guess, resolve_device, start_default_group
from shardwise._comm.mesh import Mesh, Options, require_divisor
from shardwise._comm.mesh import World as World
from shardwise._errors import ArgumentError

Arguments = ParamSpec("Arguments")


def _once(start: Callable[Arguments, World]) -> Callable[Arguments, World]:
    """Later calls return the same world. Only the arguments that they spell out can conflict."""

    @functools.wraps(start)
    def init(*args: Arguments.args, **kwargs: Arguments.kwargs) -> World:
        if (current := Mesh.live()) is None:
            return start(*args, **kwargs)
        inspect.signature(start).bind(*args, **kwargs)
        given: dict[str, Any] = dict(kwargs)
        in_force = current.options._asdict() | {"device": current.world.device}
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
    watchdog: bool = True,
    context_parallel: int = 1,
    expert_parallel: int = 1,
) -> World:
    """Join the launcher's ranks, adopt the process group that exists, or make a world of one.

    Args:
        tensor_parallel: How many neighbouring ranks split each tensor and share each batch.
        replicas: How many copies of the sharded state there are. Neighbouring ranks shard each.
        device: By default this rank's accelerator, or the CPU if there is none.
        timeout: Seconds that a rank waits for another before it raises.
        shared_memory: Whether CPU ranks of one host may communicate through shared memory.
        watchdog: Whether a thread, a signal handler and an exception hook report a lost or stuck
            rank within seconds. Without them a wait still raises at `timeout`.
        context_parallel: How many ranks share each batch and split its sequence.
        expert_parallel: How many data-parallel ranks divide each layer's experts.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not dist.is_initialized():
        adopt_task()
    chosen = resolve_device(device)
    if chosen.type != "cpu":
        torch.accelerator.set_device_index(chosen.index)
    made_default_group = not dist.is_initialized()
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if made_default_group else dist.get_world_size()
    sizes = tensor_parallel, context_parallel, expert_parallel, replicas
    options = Options(*sizes, timeout, bool(shared_memory), bool(watchdog))
    _require_fit(options, ranks)
    if made_default_group:
        start_default_group(chosen, timeout)
    mesh = Mesh(options, chosen)
    mesh.made_default_group = made_default_group
    _watch_forks()
    try:
        mesh.connect(is_guess(device))
    except BaseException:
        mesh.init_failed = True  # until the next call, its watchdog can still tell the others why
        raise
    finally:
        Mesh.latest = mesh
    mesh.on_close(loader_workers.install())
    mesh.on_close(mesh.stop.stop_listening)
    return mesh.world


def _require_fit(options: Options, ranks: int) -> None:
    """Each axis divides the ranks that the inner ones have left."""
    require_divisor(options.tensor_parallel, ranks)
    left = ranks // options.tensor_parallel
    for name, unit, advice in (
        ("context_parallel", "tensor-parallel groups" if left < ranks else "ranks", ""),
        ("expert_parallel", "data-parallel ranks", ""),
        ("replicas", "data-parallel ranks", ", usually the number of hosts"),
    ):
        if name == "replicas" and options.expert_parallel > 1:
            unit = "expert-parallel groups"
        if type(size := getattr(options, name)) is not int or size < 1 or left % size:
            raise ArgumentError(
                f"{name}={size!r} does not fit a job of {left} {unit}. Choose a divisor of that "
                f"number{advice}."
            )
        left //= size


def current_mesh(device: torch.device | None = None) -> Mesh:
    """For public entry points, which pass it down. A missing world is made on `device`."""
    if Mesh.live() is None:
        init(device=device)
    assert Mesh.latest is not None
    return Mesh.latest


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


@atexit.register  # at import, so that it runs after the program's own exit handlers
def _exit() -> None:
    if (mesh := Mesh.latest) and not (mesh.forked or mesh.init_failed):
        owns_groups = mesh.made_default_group and mesh.default_group is dist.group.WORLD
        try:
            mesh.watchdog.end_process_groups(owns_groups)
        finally:
            mesh.close("The process is exiting; call Shardwise before that.")


@functools.cache  # Python cannot remove these hooks. Without a world they do nothing.
def _watch_forks() -> None:
    def in_child() -> None:
        if Mesh.latest:
            Mesh.latest.disown()
        stopping.forget_in_child()

    os.register_at_fork(
        before=stopping.block_signals,
        after_in_parent=stopping.unblock_signals,
        after_in_child=in_child,
    )
