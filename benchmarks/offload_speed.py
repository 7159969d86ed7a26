"""Time of `optimizer.step()` with offload="disk", beside plain reads and writes of as many bytes.

    python benchmarks/offload_speed.py FOLDER        (or under torchrun)

A step reads and writes each offloaded byte once, and also computes AdamW. The plain copies only
read a file in the same folder and write it back, from front to back, and they take turns with the
steps. All start with nothing of their file in the page cache, and end when the disk has taken the
last write and the cache is empty again. None asks the disk to flush a cache of its own.
"""

import argparse
import ctypes
import mmap
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shardwise as sw

MIB = 2**20
BLOCK = 8 * MIB
TARGET = 1.3
WRITE_AND_WAIT = 7  # all flags of sync_file_range


def plain_file(folder: Path, nbytes: int, flags: int = 0) -> int:
    descriptor = os.open(folder, os.O_RDWR | os.O_TMPFILE | flags, 0o600)
    os.posix_fallocate(descriptor, 0, nbytes)
    block = mmap.mmap(-1, BLOCK)
    block.write(os.urandom(BLOCK))
    for start in range(0, nbytes, BLOCK):
        os.pwrite(descriptor, memoryview(block)[: nbytes - start], start)
    leave_cache(descriptor)
    return descriptor


def leave_cache(descriptor: int) -> None:
    whole = ctypes.c_int64(0)
    if ctypes.CDLL(None).sync_file_range(descriptor, whole, whole, WRITE_AND_WAIT):
        os.fdatasync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def read_and_write(descriptor: int, nbytes: int, block: mmap.mmap) -> None:
    for start in range(0, nbytes, BLOCK):
        count = os.preadv(descriptor, [block], start)
        os.pwrite(descriptor, memoryview(block)[:count], start)
    leave_cache(descriptor)


def disk_traffic() -> tuple[int, int]:
    """The bytes that this process has had read from disks and written to them, as Linux counts."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["read_bytes"]), int(counts["write_bytes"])


def measure(work: Callable[[], object]) -> tuple[float, int, int]:
    """Seconds until the last rank is done, and the bytes that this one read and wrote."""
    dist.barrier()
    before, start = disk_traffic(), time.perf_counter()
    work()
    dist.barrier()
    seconds, after = time.perf_counter() - start, disk_traffic()
    return seconds, after[0] - before[0], after[1] - before[1]


def report(results: dict[str, list[tuple[float, int, int]]]) -> None:
    print(f"{'':20}{'seconds':>8}{'range':>12}{'MiB read':>10}{'written':>9}   step / this")
    steps = [seconds for seconds, *_ in results["step"]]
    for name, rounds in results.items():
        seconds, read, written = zip(*rounds, strict=True)
        ratios = [step / each for step, each in zip(steps, seconds, strict=True)]
        print(
            f"{name:20}{statistics.median(seconds):8.2f}{min(seconds):7.2f}-{max(seconds):.2f}"
            f"{statistics.median(read) / MIB:10.0f}{statistics.median(written) / MIB:9.0f}"
            f"   {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        )
    print(f"The target is at most {TARGET}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--bf16", action="store_true", help="puts fp32 masters on disk too")
    parser.add_argument("--steps", type=int, default=8, help="after two to warm up")
    options = parser.parse_args()
    world = sw.init(device="cpu")
    torch.manual_seed(0)
    layers = (torch.nn.Linear(options.width, options.width) for _ in range(options.layers))
    model = torch.nn.Sequential(*layers)
    optimizer = sw.shard(
        model,
        torch.optim.AdamW(model.parameters()),
        offload="disk",
        offload_dir=options.folder,
        compute_dtype=torch.bfloat16 if options.bf16 else None,
    )
    model(torch.randn(2, options.width)).sum().backward()  # every step uses these gradients
    optimizer.step()
    nbytes = int(optimizer.stats()["offloaded_bytes"]) // mmap.PAGESIZE * mmap.PAGESIZE
    plain = partial(read_and_write, nbytes=nbytes, block=mmap.mmap(-1, BLOCK))
    works = {
        "step": optimizer.step,
        "read and write": partial(plain, plain_file(options.folder, nbytes)),
        "the same, O_DIRECT": partial(plain, plain_file(options.folder, nbytes, os.O_DIRECT)),
    }
    results: dict[str, list[tuple[float, int, int]]] = {name: [] for name in works}
    for number in range(1 + options.steps):
        for name in reversed(works) if number % 2 else works:
            results[name].append(measure(works[name]))
    if world.is_main:
        print(f"{nbytes / MIB:.0f} MiB on disk for each of {world.size} ranks")
        report({name: rounds[1:] for name, rounds in results.items()})


if __name__ == "__main__":
    main()
