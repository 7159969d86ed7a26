"""A simulated accelerator: the torch device "sim", over host memory, and its backend "simccl".

After `install()`, `torch.accelerator` and `sw.init()` find it as they would find CUDA.
"""

from tests.simulated.backend import BACKEND, DEVICE
from tests.simulated.build import NoCompilerError, library
from tests.simulated.communicator import log
from tests.simulated.device import host_waits, install, load, refusing_waits

__all__ = [
    "BACKEND",
    "DEVICE",
    "NoCompilerError",
    "host_waits",
    "install",
    "library",
    "load",
    "log",
    "refusing_waits",
]
