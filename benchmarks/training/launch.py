"""Run a job under one engine, in processes of its own."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.training.engines import ENGINES
from benchmarks.training.job import Job, Run
from benchmarks.training.memory import watch_peak

TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class EngineError(Exception):
    """An engine's ranks failed. The message holds their output."""


def launch(engine: str, job: Job) -> Run:
    """Returns when every rank has exited, so that the next engine starts on a quiet host."""
    processes = 1 if ENGINES[engine].alone else job.ranks
    environment = os.environ | {
        "OMP_NUM_THREADS": str(job.threads * job.ranks // processes),
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": job.device,
    }
    if job.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if job.tuned_allocator:
        environment |= TUNED_ALLOCATOR
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(processes)]
        command += ["-m", f"{__package__}.rank", engine]
        command += [json.dumps(dataclasses.asdict(job)), folder]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as launcher:
            try:
                peak = watch_peak(launcher, processes)
            finally:
                launcher.terminate()
        if launcher.returncode:
            log.seek(0)
            raise EngineError(f"{engine} failed:\n{log.read()}")
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(processes)]
    peak -= sum(rank["import_bytes"] for rank in ranks)
    by_step = zip(*(rank["seconds"] for rank in ranks), strict=True)
    return Run(
        losses=[rank["losses"] for rank in ranks],
        # A rank that ends one step early waits in the next, so the slowest would count that twice.
        step_seconds=[statistics.fmean(seconds) for seconds in by_step],
        peak_bytes=peak if job.device == "cpu" else sum(rank["device_bytes"] for rank in ranks),
    )
