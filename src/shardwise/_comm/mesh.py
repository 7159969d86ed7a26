"""The groups that a rank belongs to, each made when it is first needed.

Ranks are numbered by replica, then by slice, then by tensor part. So the groups that talk most
are neighbours, which a launcher puts on one host.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise._comm import loader_workers
from shardwise._comm.agreement import require_same
from shardwise._comm.group import Group
from shardwise._comm.launcher import check_connections, making_groups, spread_over_devices
from shardwise._comm.replicated_group import ReplicatedGroup
from shardwise._comm.stopping import StopDecision
from shardwise._comm.watchdog import supervision
from shardwise._errors import ArgumentError, ShardwiseError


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


@dataclass(eq=False)
class Mesh:
    world: World
    replicas: int
    default_group: dist.ProcessGroup
    made_default_group: bool
    timeout: float
    shared_memory: bool
    forked: bool = False
    shards_over_others: bool = False  # some optimizer's process group is not the data ranks
    stop: StopDecision = field(init=False)
    groups: dict[dist.ProcessGroup | str, Group] = field(default_factory=dict)
    _lines: dict[tuple[int, int], dist.ProcessGroup] = field(default_factory=dict)
    _undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _installed: set[object] = field(default_factory=set)

    def connect(self, device_is_guess: bool) -> None:
        """All at once, so that later one group can start working without the others."""
        options = [
            ("shared_memory", repr(self.shared_memory)),
            ("device", self.world.device.type),
            ("tensor_parallel", repr(self.world.tensor_size)),
            ("replicas", repr(self.replicas)),
        ]
        supervision.stop()  # that of an init() which failed
        everyone = self.groups[self.default_group] = Group(self.default_group, self.timeout)
        require_same(everyone, "init", options, "Give init() the same options on every rank.")
        if everyone.size > 1 and not everyone.is_fake:
            share, device = functools.partial(everyone.all_gather_object, "init"), self.world.device
            supervision.start(
                everyone.rank, everyone.size, self.timeout, device.type != "cpu", share
            )
            if device.type != "cpu":
                device = spread_over_devices(device, device_is_guess, everyone.rank, share)
                self.world = replace(self.world, device=device)
        self._speed_up(everyone)
        tensor = self.tensor() if self.world.tensor_size > 1 else None
        self.stop = StopDecision(everyone, tensor, self.sharding().with_replicas)
        loader_workers.prepare()

    def close(self, reason: str) -> None:
        with self._undo:
            for group in self.groups.values():
                group.close(reason)
            supervision.stop()

    def on_close(self, undo: Callable[[], object]) -> None:
        """Call `undo` when the world ends: the latest first, and even if another one raises."""
        self._undo.callback(undo)

    def install_once(self, key: object, install: Callable[[], Callable[[], object]]) -> None:
        """Call `install` once for each key in this world. It returns what undoes it at the end."""
        if key not in self._installed:
            self.on_close(install())
            self._installed.add(key)

    def of(self, process_group: dist.ProcessGroup) -> Group:
        if process_group not in self.groups:
            self.groups[process_group] = self._speed_up(Group(process_group, self.timeout))
        return self.groups[process_group]

    @property
    def all(self) -> Group:
        return self.of(self.default_group)

    def tensor(self, size: int | None = None) -> Group:
        """The ranks that split a tensor; by default as many as `init` was told."""
        size = self.world.tensor_size if size is None else size
        require_divisor(size, self.world.size)
        return self.of(self._line(1, size))

    def batch(self) -> Group:
        """The ranks with other batches, whose gradients are averaged with this one's."""
        if self.shards_over_others:
            raise ShardwiseError(
                "An optimizer here averages over a process_group of its own, and not over all data "
                "ranks. Add up the counts in that group yourself, with "
                "torch.distributed.all_reduce."
            )
        return self.sharding().with_replicas

    def holders(self, group: Group) -> Group:
        """The ranks that hold one model between them, if `group` shards its local tensors."""
        return self.all if self.world.tensor_size > 1 else group

    def sharding(self, process_group: dist.ProcessGroup | None = None) -> Group:
        """The ranks to shard over: the mesh's own, or those of a user's process group."""
        if process_group is not None:
            if not isinstance(process_group, dist.ProcessGroup):
                raise ArgumentError(
                    "process_group must be a torch process group that includes this rank, "
                    f"not {process_group!r}."
                )
            self.shards_over_others |= process_group.size() != self.world.data_size
            return self.of(process_group)
        stride, size = self.world.tensor_size, self.world.data_size
        everyone = self.of(self._line(stride, size))
        if self.replicas == 1:
            return everyone
        if "replica" not in self.groups:
            slices = size // self.replicas
            # Each has a channel of its own, even where its ranks are those of another group.
            across = self._speed_up(Group(self._line(stride * slices, self.replicas), self.timeout))
            self.groups["across replicas"] = across
            own = ReplicatedGroup(self._line(stride, slices), self.timeout, across, everyone)
            self.groups["replica"] = self._speed_up(own)
        return self.groups["replica"]

    def background(self) -> Group:
        if "background" not in self.groups:
            self.groups["background"] = Group(self.default_group, self.timeout)
        return self.groups["background"]

    def _line(self, stride: int, size: int) -> dist.ProcessGroup:
        """The `size` ranks, `stride` apart, that this one is among. Every rank calls it."""
        if size == self.world.size:
            return self.default_group
        if (stride, size) not in self._lines:
            self.groups[self.default_group].all_gather_object(
                f"form groups of {size}"
            )  # torch's wait is mute
            blocks = range(0, self.world.size, stride * size)
            firsts = [block + offset for block in blocks for offset in range(stride)]
            lines = [list(range(first, first + stride * size, stride)) for first in firsts]
            with making_groups(self.world.device):
                own, _ = dist.new_subgroups_by_enumeration(lines, timedelta(seconds=self.timeout))
            check_connections(own, self.world.device, self.timeout)
            self._lines[stride, size] = own
        return self._lines[stride, size]

    def _speed_up(self, group: Group) -> Group:
        if self.shared_memory and group.size > 1 and self.world.device.type == "cpu":
            group.use_shared_memory()
        return group


def require_divisor(tensor_size: object, ranks: int) -> None:
    if type(tensor_size) is not int or tensor_size < 1 or ranks % tensor_size:
        raise ArgumentError(
            f"A tensor-parallel group of {tensor_size!r} ranks does not fit a job of {ranks}. "
            "Choose a divisor of the number of ranks, or launch more of them with torchrun."
        )
