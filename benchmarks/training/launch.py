"""Run a job under one engine, or under several in turn, each in processes of its own."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.training import memory
from benchmarks.training.engines import ENGINES
from benchmarks.training.job import Job, Run
from benchmarks.training.turns import Turns

TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class EngineError(Exception):
    """An engine's ranks failed. The message holds their output."""


def launch(engine: str, job: Job) -> Run:
    """Returns when every rank has exited, so that the next engine starts on a quiet host."""
    ranks = _Ranks(engine, job)
    with ranks.running():
        ranks.peak = memory.watch_peak(ranks.launcher, ranks.count)
        return ranks.result()


def launch_in_turn(engines: Sequence[str], job: Job) -> list[Run]:
    """All jobs stay alive and take each step in turn, so a slow spell of the host hits them all."""
    jobs = [_Ranks(engine, job, in_turn=True) for engine in engines]
    with contextlib.ExitStack() as stack:
        for ranks in jobs:
            stack.enter_context(ranks.running())
        for ranks in jobs:
            ranks.wait_until_idle()  # they have imported everything
        steps = job.warm_up + job.steps
        for turn in range(1 + steps):  # the first sets the engine up
            print(f"step {turn} of {steps}" if turn else "setting up", file=sys.stderr)
            for ranks in jobs[:: -1 if turn % 2 else 1]:  # so that a drift favours none
                ranks.take_turn()
        for ranks in jobs:
            ranks.turns.give()
        return [ranks.result() for ranks in jobs]


class _Ranks:
    def __init__(self, name: str, job: Job, in_turn: bool = False) -> None:
        """`name` is an engine, or ENGINE@CHECKOUT for the Shardwise of another checkout."""
        self._name, self._job, self._in_turn = name, job, in_turn
        self._engine, _, self._checkout = name.partition("@")
        self.count = 1 if ENGINES[self._engine].alone else job.ranks
        self.peak = 0
        self._shared_bytes = 0  # by which the host's shared memory has grown in this job's turns

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if self._in_turn:
                self.turns = Turns(self._folder, self.count)
                stack.callback(self.turns.close)
            command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(self.count)]
            command += ["-m", f"{__package__}.rank", self._engine]
            command += [json.dumps(dataclasses.asdict(self._job)), str(self._folder)]
            log = stack.enter_context((self._folder / "log").open("w"))
            self.launcher = stack.enter_context(
                subprocess.Popen(command, env=self._environment(), stdout=log, stderr=log)
            )
            stack.callback(self.launcher.terminate)
            yield

    def _environment(self) -> dict[str, str]:
        job = self._job
        environment = os.environ | {
            "OMP_NUM_THREADS": str(job.threads * job.ranks // self.count),
            "GLOO_SOCKET_IFNAME": "lo",
            "DS_ACCELERATOR": job.device,
        }
        if job.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if job.tuned_allocator:
            environment |= TUNED_ALLOCATOR
        if self._checkout:
            paths = os.path.join(self._checkout, "src"), environment.get("PYTHONPATH")
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return environment

    def wait_until_idle(self) -> None:
        while self._is_busy():
            pass

    def take_turn(self) -> None:
        others = memory.shared_bytes() - self._shared_bytes
        processes = psutil.Process(self.launcher.pid).children()
        self.turns.give()
        busy = True
        while busy:
            busy = self._is_busy()
            with contextlib.suppress(psutil.NoSuchProcess):
                self.peak = max(self.peak, memory.held_by(processes, others))
        self._shared_bytes = memory.shared_bytes() - others

    def _is_busy(self) -> bool:
        if self.launcher.poll() is not None:
            raise self._failure()
        return not self.turns.all_idle(memory.SAMPLE_SECONDS)

    def _failure(self) -> EngineError:
        return EngineError(f"{self._name} failed:\n{(self._folder / 'log').read_text()}")

    def result(self) -> Run:
        if self.launcher.wait():
            raise self._failure()
        files = [self._folder / f"{rank}.json" for rank in range(self.count)]
        ranks = [json.loads(file.read_text()) for file in files]
        peak = self.peak - sum(rank["import_bytes"] for rank in ranks)
        if self._job.device != "cpu":
            peak = sum(rank["device_bytes"] for rank in ranks)
        by_step = zip(*(rank["seconds"] for rank in ranks), strict=True)
        # A rank that ends one step early waits in the next, so the slowest would count that twice.
        # In turn, the ranks start each step together.
        duration = max if self._in_turn else statistics.fmean
        return Run([rank["losses"] for rank in ranks], list(map(duration, by_step)), peak)
