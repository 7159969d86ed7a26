"""Run a job under one engine, in processes of its own."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.training.job import Job, Run
from benchmarks.training.memory import watch_peak


class EngineError(Exception):
    """An engine's ranks failed. The message holds their output."""


def launch(engine: str, job: Job) -> Run:
    """Returns when every rank has exited, so that the next engine starts on a quiet host."""
    environment = os.environ | {
        "OMP_NUM_THREADS": str(job.threads),
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(job.ranks)]
        command += ["-m", f"{__package__}.rank", engine]
        command += [json.dumps(dataclasses.asdict(job)), folder]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as launcher:
            try:
                peak = watch_peak(launcher, job.ranks)
            finally:
                launcher.terminate()
        if launcher.returncode:
            log.seek(0)
            raise EngineError(f"{engine} failed:\n{log.read()}")
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(job.ranks)]
    by_step = zip(*(rank["seconds"] for rank in ranks), strict=True)
    return Run(
        losses=[rank["losses"] for rank in ranks],
        # A rank that ends one step early waits in the next, so the slowest would count that twice.
        step_seconds=[statistics.fmean(seconds) for seconds in by_step],
        peak_bytes=peak - sum(rank["import_bytes"] for rank in ranks),
    )
