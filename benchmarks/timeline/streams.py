"""Streams, events and collectives that only keep time.

The host is infinitely fast, and kernels on different streams do not slow each other. A rank has
one link, on which collectives run one at a time in the order of their issue, whatever their
communicator. Only traffic between replicas can be given a second one. A time is a tuple with one
entry for each network, so that one trace serves all of them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from shardwise._tools.plan.hardware import H100, Link, Rates

Times = tuple[float, ...]


@dataclass(frozen=True)
class Network(Link):
    across: "Network | None" = None  # a link of their own for collectives that span replicas


@dataclass(frozen=True)
class Collective:
    methods: tuple[str, ...]  # of a process group, in the torch versions that we support
    payload: int  # which argument is the whole tensor
    passes: int = 1  # around the ring


COLLECTIVES = {
    "all-gather": Collective(("all_gather_single", "_allgather_base"), 0),
    "reduce-scatter": Collective(("reduce_scatter_single", "_reduce_scatter_base"), 1),
    "all-reduce": Collective(("allreduce",), 0, passes=2),
    "all-to-all": Collective(("all_to_all_single", "alltoall_base"), 1),
    "broadcast": Collective(("broadcast",), 0),
}


@dataclass
class Transfer:
    kind: str
    nbytes: int
    times: tuple[Times, Times, Times]  # when its input is ready, when it starts and when it ends


class Event:
    def __init__(self, device: "Device") -> None:
        self._device, self.time = device, device.zero

    def record(self, stream: "Stream | None" = None) -> "Event":
        self.time = (stream or self._device.current).time
        return self

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or self._device.current).wait_event(self)


class Stream:
    def __init__(self, device: "Device") -> None:
        self._device, self.time = device, device.zero
        device.streams.append(self)

    def wait_event(self, other: "Event | Stream") -> None:
        self.time = tuple(map(max, self.time, other.time))

    wait_stream = wait_event

    def record_event(self, event: Event | None = None) -> Event:
        return (event or Event(self._device)).record(self)


class Work:
    """As with NCCL, it holds its tensors until `wait`, which delays the current stream."""

    def __init__(self, done: Event, tensors: list[Tensor]) -> None:
        self._done, self._tensors = done, tensors

    def wait(self) -> bool:
        self._done.wait()
        self._tensors = []
        return True


class Device:
    def __init__(
        self, networks: Sequence[Network], ranks_in_replica: int, rates: Rates = H100
    ) -> None:
        self.rates = rates
        self.networks, self.zero = networks, (0.0,) * len(networks)
        self._ranks_in_replica = ranks_in_replica
        self.streams: list[Stream] = []
        self.compute = self.current = Stream(self)
        self.busy = 0.0  # seconds of kernels on the compute stream
        self.transfers: list[Transfer] = []
        self._link, self._second_link = Stream(self), Stream(self)

    def launch(self, seconds: float) -> None:
        self.current.time = tuple(time + seconds for time in self.current.time)
        if self.current is self.compute:
            self.busy += seconds

    def communicate(self, kind: str, nbytes: int, ranks: Sequence[int]) -> Event:
        """It starts once the link is free and the current stream has done what it holds."""
        share = 1 if kind == "broadcast" else (len(ranks) - 1) / len(ranks)
        sent = COLLECTIVES[kind].passes * share * nbytes
        link, networks = self._link, self.networks
        if max(ranks) >= self._ranks_in_replica and networks[0].across:
            link, networks = self._second_link, [network.across for network in networks]
        link.wait_stream(self.current)
        start = link.time
        link.time = tuple(
            time + network.seconds(sent) for time, network in zip(start, networks, strict=True)
        )
        self.transfers.append(Transfer(kind, nbytes, (self.current.time, start, link.time)))
        return link.record_event()

    def idle(self) -> Times:
        return tuple(time - self.busy for time in self.compute.time)

    def backlog(self) -> list[float]:
        """By how much each stream will outlast the compute stream."""
        return [
            max(0.0, time - now)
            for stream in self.streams
            for time, now in zip(stream.time, self.compute.time, strict=True)
        ]

    @contextlib.contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Stand in for the CPU's streams and for the collectives of every process group."""
        streams = {
            "Stream": lambda *_, **__: Stream(self),
            "Event": lambda *_, **__: Event(self),
            "current_stream": lambda *_: self.current,
            "stream": self.on,
        }
        methods = {
            name: self._method(kind)
            for kind, collective in COLLECTIVES.items()
            for name in collective.methods
            if hasattr(dist.ProcessGroup, name)
        }
        with (
            mock.patch.multiple(torch.cpu, **streams),
            mock.patch.multiple(dist.ProcessGroup, **methods),
        ):
            yield

    def _method(self, kind: str):
        def issue(group: dist.ProcessGroup, *args: object) -> Work:
            tensors = [each for each in tree_leaves(args) if torch.is_tensor(each)]
            nbytes = tensors[COLLECTIVES[kind].payload].nbytes
            return Work(
                self.communicate(kind, nbytes, dist.get_process_group_ranks(group)), tensors
            )

        return issue
