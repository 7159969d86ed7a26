"""Memory as Linux counts it, read from outside the ranks and in the same way for every engine.

A job's memory is its ranks' anonymous memory plus the growth of the host's shared memory. Shared
pages so count once, however many ranks map them, and also while none does. Other programs that
take or free shared memory during a run disturb the figure.
"""

import contextlib
import subprocess
from time import sleep

import psutil

SAMPLE_SECONDS = 0.01


def anonymous_bytes(process: psutil.Process) -> int:
    info = process.memory_info()
    return info.rss - info.shared  # psutil's "shared" is mapped files and shared memory


def shared_bytes() -> int:
    return psutil.virtual_memory().shared


def held_by(ranks: list[psutil.Process], shared_by_others: int) -> int:
    return sum(map(anonymous_bytes, ranks)) + shared_bytes() - shared_by_others


def watch_peak(launcher: subprocess.Popen[bytes], ranks: int) -> int:
    """Wait for a launcher that has just started; return the peak memory of its ranks together."""
    shared_before = shared_bytes()
    children: list[psutil.Process] = []
    peak = 0
    while launcher.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            # Listing processes is slow, so it stops once all ranks are there.
            if len(children) < ranks:
                children = psutil.Process(launcher.pid).children()
            peak = max(peak, held_by(children, shared_before))
        sleep(SAMPLE_SECONDS)
    return peak
