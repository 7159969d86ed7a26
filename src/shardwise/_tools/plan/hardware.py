"""How fast the hardware is assumed to be, for `plan` and for the stream model in `benchmarks`."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from shardwise._errors import ArgumentError
from shardwise._settings import require_number


@dataclass(frozen=True)
class Link:
    bandwidth: float  # bytes a second; the "bus bandwidth" of NCCL's tests
    latency: float  # seconds a collective

    def seconds(self, bytes_sent: float) -> float:
        return self.latency + bytes_sent / self.bandwidth


@dataclass(frozen=True)
class Rates:
    """Sustained, and by default those of an H100 in 16 bits. None has been measured on one."""

    matmul_tflops: float = 650
    attention_tflops: float = 350
    memory_gb_s: float = 2600
    link_gb_s: float = 360  # between the ranks of a host
    link_latency_us: float = 25
    network_gb_s: float = 100  # what a host can send to the others
    network_latency_us: float = 60
    pcie_gb_s: float = 25  # between a rank and host memory, in each direction
    host_memory_gb_s: float = 25  # a rank's share, in an offloaded update
    disk_gb_s: float = 2  # a rank's share, reads and writes together

    def __str__(self) -> str:
        """As `corrected` reads them."""
        return ", ".join(f"{name}={rate:g}" for name, rate in dataclasses.asdict(self).items())

    def corrected(self, given: object) -> "Rates":
        """`given` maps some names to rates, or is text such as "matmul_tflops=250,link_gb_s=20"."""
        if isinstance(given, str):
            pairs = [each.partition("=") for each in given.split(",")]
            given = {name.strip(): _number(text) for name, _, text in pairs}
        if not isinstance(given, Mapping):
            raise ArgumentError(
                f'rates must be a dict such as {{"matmul_tflops": 250}}, not {given!r}.'
            )
        known = dataclasses.asdict(self)
        for name, rate in given.items():
            if name not in known:
                raise ArgumentError(f"There is no rate {name!r}. Choose from {', '.join(known)}.")
            if name.endswith("latency_us"):
                require_number(name, rate, lambda x: 0 <= x < math.inf, "a number of microseconds")
            else:
                require_number(name, rate, lambda x: 0 < x < math.inf, "a positive number")
        return dataclasses.replace(self, **{name: float(rate) for name, rate in given.items()})

    def streaming(self, nbytes: float) -> float:
        """The seconds of a kernel that only reads and writes so much."""
        return nbytes / (1e9 * self.memory_gb_s)

    @property
    def link(self) -> Link:
        return Link(1e9 * self.link_gb_s, 1e-6 * self.link_latency_us)

    @property
    def network(self) -> Link:
        return Link(1e9 * self.network_gb_s, 1e-6 * self.network_latency_us)


def _number(text: str) -> float | str:
    with contextlib.suppress(ValueError):
        return float(text)
    return text


H100 = Rates()
CPU_CORE = Rates(0.1, 0.05, 10, 3, 100, 0.6, 300)  # its link is shared memory


def assumed_rates(on_cpu: bool, shared_memory: bool, dtype: torch.dtype) -> Rates:
    if not on_cpu:  # by default, fp32 does not use the tensor cores
        wide = dataclasses.replace(H100, matmul_tflops=50, attention_tflops=30)
        return wide if dtype.itemsize > 2 else H100
    gloo = {"link_gb_s": CPU_CORE.network_gb_s, "link_latency_us": CPU_CORE.network_latency_us}
    return CPU_CORE if shared_memory else CPU_CORE.corrected(gloo)
