"""The ranks that are planned for, and which of their traffic leaves a host."""

from dataclasses import dataclass

import torch

from shardwise._tools.plan.hardware import Rates
from shardwise._tools.plan.report import HEADROOM
from shardwise._tools.plan.update import Update


@dataclass(frozen=True, eq=False)
class Transfer:
    """What one rank sends in a collective of `size` ranks, whose numbers are `stride` apart."""

    nbytes: int
    size: int
    stride: int
    is_all_to_all: bool = False


@dataclass(frozen=True)
class Job:
    ranks: int
    hosts: int
    memory: int | None
    on_cpu: bool
    shared_memory: bool
    reduce_dtype: torch.dtype | None
    update: Update
    rates: Rates

    @property
    def usable_bytes(self) -> int:
        assert self.memory is not None
        return int(self.memory * (1 - HEADROOM))

    @property
    def offload(self) -> str:
        return "disk" if self.on_cpu else "cpu"

    @property
    def on_host(self) -> int:
        return self.ranks // self.hosts

    def within(self, nbytes: int, size: int, replicas: int) -> Transfer:
        """Among the `size` ranks of a replica that shard a bucket."""
        return Transfer(nbytes, size, self.ranks // replicas // size)

    def across(self, shard_bytes: int, replicas: int) -> Transfer:
        """The all-reduce of a shard among the replicas."""
        nbytes = 2 * shard_bytes * (replicas - 1) // replicas
        return Transfer(nbytes, replicas, self.ranks // replicas)

    def network_load(self, transfer: Transfer) -> float:
        """The bytes that leave a host for each byte that a rank sends, when all groups do so."""
        size, stride = transfer.size, transfer.stride
        if size == 1 or size * stride <= self.on_host:
            return 0
        if transfer.is_all_to_all:
            return self.on_host * (size - max(1, self.on_host // stride)) / (size - 1)
        return min(stride, self.on_host)  # each group's ring leaves the host once
