"""Times work on the accelerator."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from torch import accelerator


class Seconds(NamedTuple):
    issued: float  # by the host
    finished: float  # by the device


def seconds(work: Callable[[], object], repeats: int = 5) -> Seconds:
    """The medians."""
    issued, finished = [], []
    for _ in range(repeats):
        accelerator.synchronize()
        start = time.perf_counter()
        work()
        issued.append(time.perf_counter() - start)
        accelerator.synchronize()
        finished.append(time.perf_counter() - start)
    return Seconds(statistics.median(issued), statistics.median(finished))
