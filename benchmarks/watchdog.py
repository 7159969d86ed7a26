"""The share of a step's CPU time that goes to watching for stalls. Launch it with torchrun."""

import argparse
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

import shardwise as sw
from benchmarks.training.models import MODELS, make_batch
from shardwise._comm.watchdog import activity


class Clock:
    """Adds up the CPU time of calls. Reading the clock counts too, so the sum is an upper bound."""

    seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start = time.thread_time()
            try:
                return function(*args)
            finally:
                self.seconds += time.thread_time() - start

        return timed


def watchdog_seconds() -> float:
    (thread,) = (each for each in threading.enumerate() if each.name == "shardwise-watchdog")
    assert thread.ident is not None
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["tiny", "many", "gpt2"])
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    world, clock = sw.init(device="cpu", shared_memory=False), Clock()
    recording = {
        activity.CollectiveLog: ["issue"],
        activity.Wait: ["__init__", "__enter__", "__exit__"],
    }
    for owner, names in recording.items():
        for name in names:
            setattr(owner, name, clock.around(getattr(owner, name)))
    for name in args.models:
        model = MODELS[name]()
        batch = make_batch(model, 128, world.rank)
        optimizer = sw.shard(model, torch.optim.AdamW(model.parameters()), stage=3)
        marks = []
        for _ in range(1 + args.steps):
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            marks.append((clock.seconds + watchdog_seconds(), time.process_time()))
        watching, total = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
        if world.is_main:
            print(f"{name}: {watching / total:.2%} of {total / args.steps:.3f} s a step")


if __name__ == "__main__":
    main()
