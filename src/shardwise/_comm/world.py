"""The ranks of a job, and how a process joins them."""

import atexit
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ParamSpec

import torch
import torch.distributed as dist

from shardwise._comm.agreement import require_same
from shardwise._comm.group import Group
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._torch.distributed import LocalStore, serves

Arguments = ParamSpec("Arguments")

_FORKED = (
    "This process was forked from a rank and cannot use its parent's world. Call Shardwise only "
    "in the ranks themselves, or start them before the first Shardwise call."
)
_DESTROYED = (
    "The process group that this model or optimizer was sharded over has been destroyed. Take "
    "full_state_dict(model) before destroying it, and shard again in the new group."
)


@dataclass(frozen=True)
class World:
    """This process's place in the job. Split data by `data_rank` and `data_size`."""

    rank: int
    size: int
    device: torch.device
    data_rank: int
    data_size: int
    tensor_rank: int
    tensor_size: int

    @property
    def is_main(self) -> bool:
        return self.rank == 0


@dataclass
class _Membership:
    world: World
    default_group: dist.ProcessGroup
    made_default_group: bool
    timeout: float
    shared_memory: bool
    forked: bool = False
    groups: dict[dist.ProcessGroup | str, Group] = field(default_factory=dict)
    _grids: dict[int, tuple[dist.ProcessGroup, dist.ProcessGroup]] = field(default_factory=dict)

    def grid(self, tensor_size: int) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
        """This rank's tensor group, of neighbours, and its data group. Every rank calls it."""
        if tensor_size not in self._grids:
            ranks = range(self.world.size)
            rows = [list(ranks[first : first + tensor_size]) for first in ranks[::tensor_size]]
            columns = [list(ranks[first::tensor_size]) for first in range(tensor_size)]
            self._grids[tensor_size] = self._own_among(rows), self._own_among(columns)
        return self._grids[tensor_size]

    def _own_among(self, partition: list[list[int]]) -> dist.ProcessGroup:
        if len(partition) == 1:
            return self.default_group
        own: dist.ProcessGroup
        own, _ = dist.new_subgroups_by_enumeration(partition, timedelta(seconds=self.timeout))
        return own

    def group(self, process_group: dist.ProcessGroup) -> Group:
        if process_group not in self.groups:
            group = self.groups[process_group] = Group(process_group, self.timeout)
            options = [
                ("shared_memory", repr(self.shared_memory)),
                ("device", self.world.device.type),
                ("tensor_parallel", repr(self.world.tensor_size)),
            ]
            require_same(group, "init", options, "Give init() the same options on every rank.")
            if self.shared_memory and group.size > 1 and self.world.device.type == "cpu":
                group.use_shared_memory()
        return self.groups[process_group]


_membership: _Membership | None = None


def _current() -> _Membership | None:
    global _membership
    if _membership and _membership.default_group is not dist.group.WORLD:
        if not _membership.forked:
            for group in _membership.groups.values():
                group.close(_DESTROYED)
        _membership = None
    if _membership and _membership.forked:
        raise ShardwiseError(_FORKED)
    return _membership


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
            "replicas": 1,
            "timeout": current.timeout,
            "shared_memory": current.shared_memory,
            "device": current.world.device,
        }
        if (device := given.pop("device", None)) is not None:
            given["device"] = _resolve_device(device)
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
        replicas: Copies of the sharded state. Only 1 is supported.
        device: By default this rank's accelerator, or the CPU if there is none.
        timeout: Seconds that a rank waits for another before it raises.
        shared_memory: Whether CPU ranks of one host may communicate through shared memory.
    """
    global _membership
    if replicas != 1:
        raise ArgumentError(f"init(replicas={replicas!r}) is not supported; leave it at 1.")
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    chosen = _resolve_device(device)
    if chosen.type != "cpu":
        torch.accelerator.set_device_index(chosen.index)
    made_default_group = not dist.is_initialized()
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if made_default_group else dist.get_world_size()
    _require_divisor(tensor_parallel, ranks)
    if made_default_group:
        _start_default_group(chosen, timeout)
    rank, size, default_group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    assert default_group is not None
    data_rank, tensor_rank = divmod(rank, tensor_parallel)
    data_size = size // tensor_parallel
    world = World(rank, size, chosen, data_rank, data_size, tensor_rank, tensor_parallel)
    membership = _Membership(world, default_group, made_default_group, timeout, bool(shared_memory))
    membership.group(default_group)
    if tensor_parallel > 1:  # now, so that later one group can start working without the others
        for process_group in membership.grid(tensor_parallel):
            membership.group(process_group)
    _membership = membership
    return world


def _require_divisor(tensor_size: object, ranks: int) -> None:
    if type(tensor_size) is not int or tensor_size < 1 or ranks % tensor_size:
        raise ArgumentError(
            f"A tensor-parallel group of {tensor_size!r} ranks does not fit a job of {ranks}. "
            "Choose a divisor of the number of ranks, or launch more of them with torchrun."
        )


def _joined(device: torch.device | None = None) -> _Membership:
    if _current() is None:
        init(device=device)
    assert _membership is not None
    return _membership


def world_group() -> Group:
    membership = _joined()
    return membership.group(membership.default_group)


def data_group(
    process_group: dist.ProcessGroup | None = None, device: torch.device | None = None
) -> Group:
    """The ranks to shard over. If there is no world yet, it is made on `device`."""
    membership = _joined(device)
    if process_group is None:
        size = membership.world.tensor_size
        process_group = membership.default_group if size == 1 else membership.grid(size)[1]
    if not isinstance(process_group, dist.ProcessGroup):
        raise ArgumentError(
            "process_group must be a torch process group that includes this rank, "
            f"not {process_group!r}."
        )
    return membership.group(process_group)


def background_group() -> Group:
    """All ranks again, for a thread that works while training goes on."""
    membership = _joined()
    if "background" not in membership.groups:
        membership.groups["background"] = Group(membership.default_group, membership.timeout)
    return membership.groups["background"]


def tensor_group(size: int | None = None) -> Group:
    """The ranks that split a tensor; by default as many as `init` was told."""
    membership = _joined()
    size = membership.world.tensor_size if size is None else size
    _require_divisor(size, membership.world.size)
    return membership.group(membership.grid(size)[0])


def _resolve_device(device: torch.device | str | int | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        # A device without a collective backend of its own (Apple's) cannot serve several ranks.
        usable = accelerator is not None and accelerator.type != "mps"
        if accelerator and usable and dist.group.WORLD is not None:
            usable = serves(dist.group.WORLD, accelerator.type)
        device = accelerator if accelerator and usable else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device={device!r} names no device of this machine: {error}") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or chosen.type != accelerator.type:
        raise ArgumentError(f"There is no {chosen.type} device here. Leave device=None.")
    index = chosen.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    if index >= (count := torch.accelerator.device_count()):
        raise ArgumentError(
            f"This rank needs {chosen.type}:{index}, but the host has {count} such devices. "
            "Start one rank for each device, or pass init(device=...)."
        )
    return torch.device(chosen.type, index)


def _start_default_group(device: torch.device, timeout: float) -> None:
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    limit = timedelta(seconds=timeout)
    launcher = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("RANK", "0") == "0":
        dist.init_process_group(backend, store=LocalStore(), rank=0, world_size=1, timeout=limit)
    elif missing := [name for name in launcher if name not in os.environ]:
        raise ShardwiseError(
            f"This process looks like one of several ranks, but {' and '.join(missing)} is not "
            "set. Launch it with torchrun, or unset RANK and WORLD_SIZE to run it alone."
        )
    else:
        dist.init_process_group(backend, timeout=limit)


def _disown_after_fork() -> None:
    if _membership:
        _membership.forked = True
        for group in _membership.groups.values():
            group.disown(_FORKED)


@atexit.register
def _leave() -> None:
    if _membership and not _membership.forked:
        for group in _membership.groups.values():
            group.close("The process is exiting; call Shardwise before that.")
        if _membership.made_default_group and _membership.default_group is dist.group.WORLD:
            dist.destroy_process_group()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
