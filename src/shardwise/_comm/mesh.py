"""The ranks of a job as one mesh with named axes, and the groups along them.

Ranks are numbered by replica, then by shard, then by expert-, context- and tensor-parallel rank.
So the groups that communicate most are neighbours, which a launcher puts on one host.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.agreement import require_same
from shardwise._comm.group import Group
from shardwise._comm.launcher import check_connections, making_groups, spread_over_devices
from shardwise._comm.replicas import ReplicatedGroup
from shardwise._comm.stopping import StopDecision
from shardwise._comm.watchdog.watchdog import Watchdog
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._torch.communicators import group_of_one
from shardwise._torch.distributed import RankGrid

Axes = tuple[str, ...]

EXPERT_AXES = ("expert",)
CONTEXT_AXES = ("context",)
TENSOR_AXES = ("tensor",)
DATA_AXES = ("replicate", "shard", "expert")  # ranks that differ along these have other batches
SHARD_AXES = ("shard", "expert", "context")  # along these, by default, other shards
GRADIENT_AXES = ("replicate", *SHARD_AXES)  # along these, by default, gradients are averaged
SAME_BATCH_AXES = ("context", "tensor")
SAME_EXPERTS_AXES = ("shard", *SAME_BATCH_AXES)  # these shard a rank's experts further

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
    context_rank: int = 0
    context_size: int = 1
    expert_rank: int = 0
    expert_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def mesh(self) -> DeviceMesh:
        """For your own use. Its axes: "replicate", "shard", "expert", "context" and "tensor"."""
        if (mesh := Mesh.live()) is None or mesh.world != self:
            raise ShardwiseError(
                "This World is not that of the running job, so it has no mesh. Its process group "
                "may have been destroyed. Use the World that shardwise.init() returns."
            )
        return mesh.device_mesh


class ContextGroup(Group):
    """The ranks that split one batch's sequence; see Note [Gradients on a context group]."""


class ExpertGroup(Group):
    """The data ranks that divide each layer's experts. Each has a batch of its own."""


class Options(NamedTuple):
    """The arguments of `init`, but for the device."""

    tensor_parallel: int
    context_parallel: int
    expert_parallel: int
    replicas: int
    timeout: float
    shared_memory: bool
    watchdog: bool


class Mesh:
    """The job's axes and groups. A group's first use is collective, unless it has 1 rank or all."""

    latest: ClassVar["Mesh | None"] = None

    def __init__(self, options: Options, device: torch.device) -> None:
        assert dist.group.WORLD is not None
        self.options, self.default_group = options, dist.group.WORLD
        sizes = {
            "replicate": options.replicas,
            "shard": -1,
            "expert": options.expert_parallel,
            "context": options.context_parallel,
            "tensor": options.tensor_parallel,
        }
        self._grid = RankGrid(device.type, sizes)
        rank, size = dist.get_rank(), dist.get_world_size()
        data, tensor, context, expert = (
            (self.coordinate(axes), self.size(axes))
            for axes in (DATA_AXES, TENSOR_AXES, CONTEXT_AXES, EXPERT_AXES)
        )
        self.world = World(rank, size, device, *data, *tensor, *context, *expert)
        self.watchdog = Watchdog(rank, size, options.timeout, device.type != "cpu")
        self.forked = self.init_failed = self.made_default_group = False
        self._shards_over_others = False  # some optimizer's process group is not the data ranks
        self._process_groups = {self._grid.ranks(self._grid.axes): self.default_group}
        self._tensor_grids = {options.tensor_parallel: self._grid}
        self._groups: dict[object, Group] = {}
        self._undo = contextlib.ExitStack()
        self._installed: set[object] = set()

    # The world's life.

    @classmethod
    def live(cls) -> "Mesh | None":
        """The running job's mesh. One whose process group has been destroyed is closed first."""
        mesh = cls.latest
        if mesh and (mesh.init_failed or mesh.default_group is not dist.group.WORLD):
            cls.latest = None
            mesh.close(_DESTROYED)
        elif mesh and mesh.forked:
            raise ShardwiseError(_FORKED)
        return cls.latest

    def connect(self, device_is_guess: bool) -> None:
        """Forms the axes' groups at once, so that later each can be used without other ranks."""
        options, device = self.options._asdict(), self.world.device
        del options["timeout"]  # it may differ between ranks
        facts = [(name, repr(value)) for name, value in options.items()] + [("device", device.type)]
        everyone = self._groups[self.default_group] = self._new_group(self.default_group)
        require_same(everyone, "init", facts, "Give init() the same options on every rank.")
        if everyone.size > 1 and not everyone.is_fake:
            share = functools.partial(everyone.all_gather_object, "init")
            if self.options.watchdog:
                self.watchdog.start(share, self.on_close)
            if device.type != "cpu":
                device = spread_over_devices(device, device_is_guess, everyone.rank, share)
                self.world = replace(self.world, device=device)
        self._with_shared_memory(everyone)
        tensor = self.tensor() if self.world.tensor_size > 1 else None
        if self.world.context_size > 1:
            self.context()
        if self.world.expert_size > 1:
            self.experts(), self.expert_sharding()
        self.stop = StopDecision(everyone, tensor, self.sharding().with_replicas)
        for axis in self._grid.spanning(self._grid.axes):  # or `device_mesh` would communicate
            self._process_group(self._grid, (axis,))

    def close(self, reason: str) -> None:
        with self._undo:
            if not self.forked:
                self.watchdog.report_exit(None)  # before the others see connections close
                for group in self._groups.values():
                    group.close(reason)
                self.watchdog.stop()

    def disown(self) -> None:
        """In a forked child, which would hide its parent's death if it kept the sockets open."""
        self.forked = True
        self.watchdog.disown()
        for group in self._groups.values():
            group.disown(_FORKED)

    def on_close(self, undo: Callable[[], object]) -> None:
        """Call `undo` when the world ends: the latest first, and even if another one raises."""
        self._undo.callback(undo)

    def install_once(self, key: object, install: Callable[[], Callable[[], object]]) -> None:
        """Call `install` once for each key in this world. It returns what undoes it at the end."""
        if key not in self._installed:
            self.on_close(install())
            self._installed.add(key)

    # Along any axes.

    @functools.cached_property
    def device_mesh(self) -> DeviceMesh:
        grid = self._grid
        return grid.with_groups([self._process_group(grid, (axis,)) for axis in grid.axes])

    def size(self, axes: Axes) -> int:
        return len(self._grid.ranks(axes))

    def coordinate(self, axes: Axes) -> int:
        """This rank's index among the ranks that differ from it only along `axes`."""
        return self._grid.ranks(axes).index(self.default_group.rank())

    def group(self, axes: Axes) -> Group:
        """The ranks that differ from this one only along `axes`."""
        return self._group_of(self._process_group(self._grid, axes))

    def group_for(self, shard: Axes, average: Axes) -> Group:
        """The group of a bucket that is sharded along some axes and averaged along those or more.

        The further axes hold replicas. They must be the outer ones, so that the first replica's
        ranks come first among all that average.
        """
        shard, average = self._grid.spanning(shard), self._grid.spanning(average)
        if shard == average:
            return self.group(shard)
        if (shard, average) not in self._groups:
            outer = tuple(axis for axis in average if axis not in shard)
            if outer + shard != average:
                raise ValueError(f"The shard axes {shard} must be the innermost of {average}.")
            everyone = self.group(average)
            # Each has a channel of its own, even where its ranks are those of another group.
            across = self._new_group(self._process_group(self._grid, outer))
            self._groups["across", shard, average] = self._with_shared_memory(across)
            own = ReplicatedGroup(self._process_group(self._grid, shard), across, everyone)
            self._groups[shard, average] = self._with_shared_memory(own)
        return self._groups[shard, average]

    # By purpose.

    @property
    def all(self) -> Group:
        return self._groups[self.default_group]

    def tensor(self, size: int | None = None) -> Group:
        """The neighbouring ranks that split a tensor; by default as many as `init` was told."""
        size = self.world.tensor_size if size is None else size
        require_divisor(size, self.world.size)
        if size not in self._tensor_grids:
            sizes = {"rest": -1, "tensor": size}
            self._tensor_grids[size] = RankGrid(self.world.device.type, sizes)
        return self._group_of(self._process_group(self._tensor_grids[size], TENSOR_AXES))

    def context(self) -> Group:
        """It has a communicator of its own, so attention never queues behind a reduce-scatter."""
        if "context" not in self._groups:
            own = ContextGroup(self._new_process_group(self._grid, CONTEXT_AXES), self.watchdog)
            self._groups["context"] = self._with_shared_memory(own)
        return self._groups["context"]

    def experts(self) -> Group:
        """It has a channel and a communicator of its own, so tokens never queue behind weights."""
        if "experts" not in self._groups:
            own = ExpertGroup(self._process_group(self._grid, EXPERT_AXES), self.watchdog)
            self._groups["experts"] = self._with_shared_memory(own)
        return self._groups["experts"]

    def expert_sharding(self) -> Group:
        """The ranks that hold the same experts as this one."""
        return self.group_for(SAME_EXPERTS_AXES, ("replicate", *SAME_EXPERTS_AXES))

    def batch(self) -> Group:
        """The ranks with other batches, whose gradients are averaged with this one's."""
        if self._shards_over_others:
            raise ShardwiseError(
                "An optimizer here averages over a process_group of its own, and not over all data "
                "ranks. Add up the counts in that group yourself, with "
                "torch.distributed.all_reduce."
            )
        return self.group(DATA_AXES)

    def holders(self, group: Group) -> Group:
        """The ranks that hold one model between them, if `group` shards its local tensors."""
        return self.all if self.world.tensor_size > 1 else group

    def sharding(self, process_group: dist.ProcessGroup | None = None) -> Group:
        """The ranks to shard over: the mesh's own, or those of a user's process group."""
        if process_group is None:
            return self.group_for(SHARD_AXES, GRADIENT_AXES)
        if not isinstance(process_group, dist.ProcessGroup):
            raise ArgumentError(
                "process_group must be a torch process group that includes this rank, "
                f"not {process_group!r}."
            )
        self._shards_over_others |= process_group.size() != self.size(GRADIENT_AXES)
        return self._group_of(process_group)

    def background(self) -> Group:
        """All ranks, for a thread whose operations have no order with those of training."""
        if "background" not in self._groups:
            self._groups["background"] = self._new_group(self.default_group)
        return self._groups["background"]

    def _process_group(self, grid: RankGrid, axes: Axes) -> dist.ProcessGroup:
        if (ranks := grid.ranks(axes)) not in self._process_groups:
            self._process_groups[ranks] = self._new_process_group(grid, axes)
        return self._process_groups[ranks]

    def _new_process_group(self, grid: RankGrid, axes: Axes) -> dist.ProcessGroup:
        ranks, device, timeout = grid.ranks(axes), self.world.device, self.options.timeout
        if len(ranks) == 1:
            return group_of_one(timeout)
        # Torch would wait for a missing rank without naming it.
        self.all.all_gather_object(f"form groups of {len(ranks)}")
        own: dist.ProcessGroup
        with making_groups(device):
            limit = timedelta(seconds=timeout)
            own, _ = dist.new_subgroups_by_enumeration(grid.partition(axes), limit)
        check_connections(own, device, timeout)
        return own

    def _group_of(self, process_group: dist.ProcessGroup) -> Group:
        if process_group not in self._groups:
            self._groups[process_group] = self._with_shared_memory(self._new_group(process_group))
        return self._groups[process_group]

    def _new_group(self, process_group: dist.ProcessGroup) -> Group:
        return Group(process_group, self.watchdog)

    def _with_shared_memory(self, group: Group) -> Group:
        if self.options.shared_memory and group.size > 1 and self.world.device.type == "cpu":
            group.use_shared_memory()
        return group


def require_divisor(size: object, ranks: int) -> None:
    if type(size) is not int or size < 1 or ranks % size:
        raise ArgumentError(
            f"A tensor-parallel group of {size!r} ranks does not fit a job of {ranks}. "
            "Choose a divisor of the number of ranks, or launch more of them with torchrun."
        )
