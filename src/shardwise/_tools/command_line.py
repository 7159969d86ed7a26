"""`shardwise inspect` and `shardwise export`."""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from shardwise._checkpoint.export import export_checkpoint
from shardwise._checkpoint.folder import explaining_os_errors
from shardwise._checkpoint.manifest import FORMAT_VERSION
from shardwise._checkpoint.metadata import Entry, name_of
from shardwise._checkpoint.reader import Reader
from shardwise._errors import ShardwiseError
from shardwise._tools.progress import Progress, in_units

_DTYPES = ("float32", "bfloat16", "float16", "float64")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "shardwise", description="Work with checkpoints, in one process."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="list and verify a checkpoint")
    export = commands.add_parser("export", help="write a checkpoint's model as safetensors files")
    for command in inspect, export:
        command.add_argument("checkpoint", type=Path, help="a folder that save() wrote")
    export.add_argument("out", type=Path, help="the folder to write to")
    export.add_argument(
        "--dtype", choices=_DTYPES, help="of floating-point tensors (default: as saved)"
    )
    options = parser.parse_args(arguments)
    try:
        with explaining_os_errors(f"read {options.checkpoint}", "Check its permissions."):
            reader = Reader(options.checkpoint)
            if options.command == "inspect":
                _list(reader)
            _verify(reader)
        if options.command == "export":
            root = reader.model_key()
            total = sum(
                _nbytes(entry) for key, entry in reader.entries.items() if key[: len(root)] == root
            )
            with Progress("Exporting", total) as progress:
                export_checkpoint(
                    reader,
                    options.out,
                    options.dtype and getattr(torch, options.dtype),
                    progress.advance,
                )
            print(f"Exported to {options.out}")
    except ShardwiseError as error:
        print(f"shardwise: {error}", file=sys.stderr)
        return 1
    return 0


def _nbytes(entry: Entry) -> int:
    return math.prod(entry.shape) * entry.dtype.itemsize if entry.dtype else 0


def _list(reader: Reader) -> None:
    if manifest := reader.manifest:
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(manifest.created_ns / 1e9))
        print(f"Shardwise checkpoint, format version {FORMAT_VERSION}, saved {when}")
        print(f"Ranks: {manifest.ranks}, in tensor-parallel groups of {manifest.tensor_parallel}")
        print(f"Optimizers: {', '.join(manifest.optimizers) or 'none'}")
    else:
        print("A torch.distributed.checkpoint that Shardwise did not write")
    for key, entry in reader.entries.items():
        dtype = str(entry.dtype).removeprefix("torch.")
        print(f"  {name_of(key)}  " + (f"{dtype} {list(entry.shape)}" if entry.dtype else "value"))


def _verify(reader: Reader) -> None:
    total = sum((reader.path / name).stat().st_size for name in reader.files)
    with Progress("Verifying", total) as progress:
        for name in reader.files:
            reader.verify(name, progress.advance)
    print(f"Verified {len(reader.files)} files, {in_units(total)}")
