"""The ranks that shard one copy of the state, where other ranks hold further copies.

Layouts, gathers and norms concern this replica alone. Means, broadcasts and meetings span all
replicas, so the engine keeps them equal without knowing of them.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.host.channel import Channel
from shardwise._comm.transport import Then, Work


class ReplicatedGroup(Group):
    def __init__(
        self, process_group: dist.ProcessGroup, timeout: float, across: Group, everyone: Group
    ) -> None:
        """`across` has the rank of each replica that holds the same slices as this one."""
        super().__init__(process_group, timeout)
        self._across, self._everyone = across, everyone
        self._within: list[_Mean] = []  # not yet sent across the replicas
        self._all_share_memory = False

    @property
    def with_replicas(self) -> Group:
        return self._everyone

    @property
    def replica(self) -> int:
        return self._across.rank

    @property
    def _meetings(self) -> Channel:
        return self._everyone._meetings

    def use_shared_memory(self) -> None:
        super().use_shared_memory()
        # It decides how stage 3 orders its collectives, which replicas must do alike.
        self._all_share_memory = all(self.all_gather_object("init", super().shares_memory))

    @property
    def shares_memory(self) -> bool:
        return self._all_share_memory

    def reduce_scatter(self, label: str, part: Tensor, whole: Tensor, accumulate: bool) -> Work:
        local = torch.empty_like(part) if accumulate else part
        within = super().reduce_scatter(label, local, whole, accumulate=False)
        self._within.append(_Mean(self, label, within, local, part))
        return self._within[-1]

    def advance_reductions(self) -> None:
        while self._within:
            self._within.pop(0).cross()

    def broadcast(self, label: str, tensor: Tensor, source: int) -> Work:
        """From rank `source` of the first replica."""
        return self._counted(self._everyone, lambda group: group.broadcast(label, tensor, source))

    def sum_across(self, label: str, part: Tensor) -> Work:
        label = f"{label} across replicas"
        return self._counted(self._across, lambda group: group.all_reduce(label, part, part))

    def _counted(self, other: Group, collective: Callable[[Group], Work]) -> Work:
        before = other.bytes_sent
        work = collective(other)
        self.bytes_sent += other.bytes_sent - before
        self.collectives += 1
        return work


class _Mean:
    """Within the replica, then across them. The second half starts when it is advanced."""

    def __init__(
        self, group: ReplicatedGroup, label: str, within: Work, local: Tensor, part: Tensor
    ) -> None:
        share = group.size / group.with_replicas.size

        def cross() -> None:
            total = group.sum_across(label, local.mul_(share))  # first, or fp16 could overflow
            self._across = Then(total, None if local is part else lambda: part.add_(local))

        self._within, self._across = Then(within, cross), Then(None)

    def cross(self) -> None:
        self._within.wait()

    def wait(self) -> None:
        self.cross()
        self._across.wait()
