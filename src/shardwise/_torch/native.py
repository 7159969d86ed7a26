"""Builds our few lines of C and C++ for this processor and this torch, at first use."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from shardwise._errors import ShardwiseError

_COMPILERS = {".c": ("CC", "cc"), ".cpp": ("CXX", "c++")}


def compile_library(source: Path, flags: Sequence[str]) -> ctypes.CDLL:
    variable, default = _COMPILERS[source.suffix]
    command = [*shlex.split(os.environ.get(variable) or default), "-shared", "-fPIC", str(source)]
    # A build takes a few seconds at most, and no cache means nothing stale or shared.
    try:
        with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
            command += [*flags, "-o", library := f"{folder}/{source.stem}.so"]
            result = subprocess.run(command, capture_output=True, text=True, timeout=60)
            if result.returncode:
                raise ShardwiseError(f"{command[0]} failed: {result.stderr.strip()[-300:]}")
            return ctypes.CDLL(library)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ShardwiseError(f"{command[0]} failed: {error}") from error


def compile_for_c10(source: Path) -> ctypes.CDLL:
    """C++ that uses torch's core library."""
    root = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    paths = [f"-isystem{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    return compile_library(source, ["-std=c++20", "-O1", abi, *paths, "-lc10"])
