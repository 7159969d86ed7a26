"""Run a program that starts ranks of its own."""

import os
import subprocess
from pathlib import Path

from tests.support.ranks import LOOPBACK_INTERFACE

STARTUP = Path(__file__).with_name("startup")


def run_command(*words, timeout=240, cwd=None):
    """Like `subprocess.run` with captured text, but a launcher gets to end its ranks."""
    command = [str(word) for word in words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, "PYTHONUTF8": "1"}
    paths = os.environ.get("PYTHONPATH"), str(STARTUP)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, env=environment, cwd=cwd, **pipes) as process:
        try:
            output = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # SIGKILL would leave the ranks behind
    return subprocess.CompletedProcess(command, process.returncode, *output)
