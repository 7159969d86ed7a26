"""The group of a bucket that is sharded within a replica, and averaged over all replicas."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.transport import Then, Work


class ReplicatedGroup(Group):
    """The ranks that shard one copy of the state, where other ranks hold further copies (HSDP).

    Layouts, all-gathers and norms concern this replica alone. Means, broadcasts and host exchanges
    span all replicas, so the engine keeps them equal without knowing of them.
    """

    def __init__(self, process_group: dist.ProcessGroup, across: Group, everyone: Group) -> None:
        """`across` has the rank of each replica that holds the same shards as this one."""
        super().__init__(process_group, everyone._watchdog)
        self._across, self._everyone, self.replica = across, everyone, across.rank
        self._within: list[Work] = []  # not yet sent across the replicas
        self._all_share_memory = False

    @property
    def with_replicas(self) -> Group:
        return self._everyone

    def use_shared_memory(self) -> None:
        super().use_shared_memory()
        # It decides how stage 3 orders its collectives, which replicas must do alike.
        self._all_share_memory = all(self.all_gather_object("init", super().shares_memory))

    @property
    def shares_memory(self) -> bool:
        return self._all_share_memory

    def reduce_scatter(self, label: str, shard: Tensor, full: Tensor, accumulate: bool) -> Work:
        """Within the replica, then across them. The second half starts when it is advanced."""
        local = torch.empty_like(shard) if accumulate else shard
        across = Then(None, (lambda: shard.add_(local)) if accumulate else None)

        def start_across() -> None:
            local.mul_(self.size / self._everyone.size)  # before the sum, or fp16 could overflow
            name = f"{label} across replicas"
            across.work = self._counted(self._across, lambda g: g.all_reduce(name, local, local))

        within = Then(super().reduce_scatter(label, local, full, accumulate=False), start_across)
        self._within.append(within)
        halves: list[Work] = [within, across]
        return SimpleNamespace(wait=lambda: [half.wait() for half in halves])

    def advance_reductions(self) -> None:
        while self._within:
            self._within.pop(0).wait()

    def broadcast(self, label: str, tensor: Tensor, source: int) -> Work:
        """From rank `source` of the first replica."""
        return self._counted(self._everyone, lambda group: group.broadcast(label, tensor, source))

    def _counted(self, other: Group, collective: Callable[[Group], Work]) -> Work:
        before = other.bytes_sent
        work = collective(other)
        self.bytes_sent += other.bytes_sent - before
        self.collectives += 1
        return work
