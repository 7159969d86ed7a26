"""One engine's steps on the modelled device, until they repeat."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.imagined import Job
from benchmarks.timeline.memory import Memory
from benchmarks.timeline.streams import Device, Network
from benchmarks.timeline.tracer import tracing
from shardwise._tools.plan.hardware import H100, Rates

LEARNING_STEPS = 2  # in which an engine makes its state and learns its order
_MOST_STEPS = 8


@dataclass(frozen=True)
class Step:
    tokens: int
    network: Network
    seconds: float
    exposed: tuple[float, ...]  # the compute stream's idle seconds in forward, backward and update
    collectives: list[tuple[str, int, float, float, float]]  # kind, bytes, ready, start, end
    held_bytes: int  # after forward
    peak_bytes: int


def replay(
    engine: str,
    build: Callable[[], nn.Module],
    job: Job,
    batches: Sequence[tuple[int, int]],
    networks: Sequence[Network],
    rates: Rates = H100,
    **options: object,
) -> list[Step]:
    """A steady step for each shape of batch and each network. `options` are `shard`'s."""
    device, memory, steps = Device(networks, job.ranks // job.replicas, rates), Memory(), []
    with job.joined(), tracing(device, memory):
        model = build()
        trainer = _Trainer(job, model, job.shard(engine, model, **options), device, memory)
        with timely_collection():
            for _ in range(LEARNING_STEPS):
                trainer.step(torch.zeros(batches[0], dtype=torch.int64))
            for shape in batches:
                steps += trainer.steady_step(torch.zeros(shape, dtype=torch.int64))
    return steps


@contextlib.contextmanager
def timely_collection() -> Iterator[None]:
    """Python frees cycles only when told to, so that the bytes are the same in every run."""
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.unfreeze()


@dataclass
class _Trainer:
    job: Job
    model: nn.Module
    optimizer: Optimizer
    device: Device
    memory: Memory

    def steady_step(self, batch: Tensor) -> list[Step]:
        """One that inherits as much unfinished communication as it leaves to the next."""
        for _ in range(_MOST_STEPS):
            before, steps, after = self.device.backlog(), self.step(batch), self.device.backlog()
            pairs = zip(before, after, strict=False)
            if len(before) == len(after) and all(math.isclose(*p, abs_tol=1e-9) for p in pairs):
                return steps
        raise RuntimeError(f"The steps do not repeat after {_MOST_STEPS} of them.")

    def step(self, batch: Tensor) -> list[Step]:
        device, memory = self.device, self.memory
        gc.collect()
        device.transfers.clear()
        memory.peak, start, idle = memory.held, device.compute.time, [device.idle()]
        loss = self.job.loss(self.model, batch)
        idle.append(device.idle())
        held = memory.held
        loss.backward()
        idle.append(device.idle())
        self.optimizer.step()
        self.optimizer.zero_grad()
        idle.append(device.idle())
        return [
            Step(
                batch.numel(),
                network,
                device.compute.time[i] - start[i],
                tuple(max(0.0, idle[phase + 1][i] - idle[phase][i]) for phase in range(3)),
                [
                    (each.kind, each.nbytes, *(time[i] - start[i] for time in each.times))
                    for each in device.transfers
                ],
                held,
                memory.peak,
            )
            for i, network in enumerate(device.networks)
        ]
