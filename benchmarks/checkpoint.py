"""Time to save and load a model with AdamW state, against FSDP2's distributed checkpoint.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.checkpoint

Both libraries run in the same processes and take turns to go first. Both sync their files to
disk, and both load from the page cache into a model and an optimizer state that already exist.
Only Shardwise verifies checksums. Every load follows a training step, which it must undo exactly.

With `--model tensors` it saves 20,000 tiny parameters and their state, which shows the cost of each
tensor. `--without-fsdp2` saves most of the time that this takes.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwise as sw
from benchmarks.training import models
from benchmarks.training.engines import ADAMW, plain_step
from benchmarks.training.models import ManyParameters, SmallBlock, first_of_type, make_batch

# What is timed, what it is compared with, and the largest ratio that meets the target.
COMPARISONS = [
    ("Shardwise save", "FSDP2 save", 1.2),
    ("Shardwise load", "FSDP2 load", 1.2),
    ("Shardwise background pause", "Shardwise step", 1.0),
]


def many_tensors() -> torch.nn.Module:
    model = ManyParameters()
    model.blocks = torch.nn.ModuleList(SmallBlock(width=16, depth=99) for _ in range(101))
    return model


MODELS = {**models.MODELS, "tensors": many_tensors}


class Shardwise:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.optimizer = sw.shard(model, torch.optim.AdamW(model.parameters(), **ADAMW))

    def save(self, path: Path, **options: Any) -> Any:
        return sw.save(path, self.model, self.optimizer, **options)

    def load(self, path: Path) -> None:
        sw.load(path, self.model, self.optimizer)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        return sw.local_shard(tensor)


class FSDP2:
    """As PyTorch's tutorial on distributed checkpoints does it."""

    def __init__(self, model: torch.nn.Module) -> None:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in first_of_type(model, torch.nn.ModuleList):
            fully_shard(block, mesh=mesh)
        self.model = fully_shard(model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def _state(self) -> dict[str, Any]:
        weights, state = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": state}

    def save(self, path: Path) -> None:
        dcp.save(self._state(), checkpoint_id=path)

    def load(self, path: Path) -> None:
        dcp.load(state := self._state(), checkpoint_id=path)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def fingerprint(library: Shardwise | FSDP2) -> list[int]:
    """Of the bits of this rank's weights and optimizer state."""
    params = list(library.model.parameters())
    states = [library.optimizer.state[param] for param in params]
    tensors = params + [state[key] for state in states for key in sorted(state)]
    flat = (library.local(tensor).detach().contiguous().view(-1) for tensor in tensors)
    return [zlib.crc32(values.view(torch.uint8).numpy()) for values in flat]


class Clock:
    """Wall time until the last rank is done, and the CPU time of all ranks."""

    def __init__(self) -> None:
        self.wall: dict[str, list[float]] = defaultdict(list)
        self.cpu: dict[str, list[float]] = defaultdict(list)

    def time(self, name: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        dist.barrier()
        start, cpu_start = time.perf_counter(), time.process_time()
        result = work(*args, **kwargs)
        own = time.perf_counter() - start, time.process_time() - cpu_start
        dist.all_gather_object(times := [own] * dist.get_world_size(), own)
        self.wall[name].append(max(wall for wall, _ in times))
        self.cpu[name].append(sum(cpu for _, cpu in times))
        if dist.get_rank() == 0:
            wall, cpu = self.wall[name][-1], self.cpu[name][-1]
            print(f"{name}: {wall:.2f} s, CPU {cpu:.2f} s", file=sys.stderr)
        return result


def measure(library: Shardwise | FSDP2, batch: torch.Tensor, path: Path, clock: Clock) -> None:
    name, step = type(library).__name__, plain_step(library.model, library.optimizer)

    def train_and_return(saved: list[int]) -> None:
        clock.time(f"{name} step", step, batch)
        trained = fingerprint(library)
        clock.time(f"{name} load", library.load, path)
        if not trained != saved == fingerprint(library):
            raise SystemExit(f"{name} did not load what it saved.")
        if dist.get_rank() == 0:
            shutil.rmtree(path)

    clock.time(f"{name} save", library.save, path)
    train_and_return(fingerprint(library))
    if isinstance(library, Shardwise):
        clock.time(f"{name} background pause", library.save, path, background=True).wait()
        train_and_return(fingerprint(library))


def report(clock: Clock) -> None:
    print(f"{'Seconds':28}{'median':>8}{'range':>14}{'CPU':>8}")
    for name, seconds in sorted(clock.wall.items()):
        median, cpu = statistics.median(seconds), statistics.median(clock.cpu[name])
        print(f"{name:28}{median:8.2f}{f'{min(seconds):.2f}-{max(seconds):.2f}':>14}{cpu:8.2f}")
    for ours, other, target in (each for each in COMPARISONS if each[1] in clock.wall):
        wall, cpu = (
            statistics.median(times[ours]) / statistics.median(times[other])
            for times in (clock.wall, clock.cpu)
        )
        verdict = "met" if wall <= target else "missed"
        print(f"{ours} / {other}: {wall:.2f} (CPU time {cpu:.2f}); target {target} {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--tokens", type=int, default=128, help="a rank and step")
    parser.add_argument("--repetitions", type=int, default=4, help="after one to warm up")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    parser.add_argument("--without-fsdp2", action="store_true")
    options = parser.parse_args()
    world = sw.init(device="cpu")
    libraries = []
    for kind in [Shardwise] if options.without_fsdp2 else [Shardwise, FSDP2]:
        torch.manual_seed(0)
        model = MODELS[options.model]()
        batch = make_batch(model, options.tokens, world.rank)
        libraries.append(library := kind(model))
        plain_step(model, library.optimizer)(batch)  # makes the optimizer's state

    with tempfile.TemporaryDirectory(dir=options.folder) as own_folder:
        dist.broadcast_object_list(folders := [own_folder])
        clock = Clock()
        for each_clock in Clock(), *[clock] * options.repetitions:
            libraries.reverse()
            for library in libraries:
                measure(library, batch, Path(folders[0], "checkpoint"), each_clock)
        dist.barrier()
    if world.is_main:
        report(clock)


if __name__ == "__main__":
    main()
