"""`shardwise plan`, `shardwise inspect` and `shardwise export`."""

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn

from shardwise._checkpoint.export import export_checkpoint
from shardwise._checkpoint.export_plan import DTYPES
from shardwise._checkpoint.metadata import name_of
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.stages import explaining_os_errors
from shardwise._checkpoint.storage import locate
from shardwise._errors import ShardwiseError
from shardwise._tools.plan.hardware import H100
from shardwise._tools.plan.planner import plan

QUIET_SECONDS = 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"shardwise: {message}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "plan":
            _say(_run_plan(options))
            return 0
        with explaining_os_errors(f"read {options.checkpoint}", "Check the path or URL."):
            reader = Reader(options.checkpoint)
            if options.command == "inspect":
                _say("\n".join(_listing(reader)))
            _verify(reader)
        if options.command == "export":
            _export(reader, options.out, options.dtype)
    except ShardwiseError as error:
        print("shardwise:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "shardwise", description="Plan a job or work with checkpoints, in one process."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_plan_arguments(commands.add_parser("plan", help="predict memory, traffic and time"))
    inspect = commands.add_parser("inspect", help="list and verify a checkpoint")
    export = commands.add_parser("export", help="write a checkpoint's model as safetensors files")
    for command in inspect, export:
        command.add_argument("checkpoint", help="a folder or URL that save() wrote")
    export.add_argument("out", help="the folder or URL to write to")
    export.add_argument("--dtype", choices=DTYPES, help="for floating point (default: as saved)")
    return parser


def _say(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `head` has seen enough; the exit status still gives the verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _listing(reader: Reader) -> Iterator[str]:
    if manifest := reader.manifest:
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(manifest.created_ns / 1e9))
        yield f"Shardwise checkpoint, format version {manifest.format_version}, saved {when}"
        yield f"Ranks: {manifest.ranks}, in groups of {manifest.tensor_parallel} that share a batch"
        yield f"Optimizers: {', '.join(manifest.optimizers) or 'none'}"
    else:
        yield "A torch.distributed.checkpoint that Shardwise did not write"
    for key, entry in reader.entries.items():
        dtype = str(entry.dtype).removeprefix("torch.")
        yield f"  {name_of(key)}  " + (f"{dtype} {list(entry.shape)}" if entry.dtype else "value")


def _verify(reader: Reader) -> None:
    total = sum(reader.sizes.values())
    with _Progress("Verifying") as progress:
        for name in reader.files:
            reader.verify(name, lambda nbytes: progress.advance(nbytes, total))
    _say(f"Verified {len(reader.files)} files, {_in_units(total)}")


def _export(reader: Reader, out: str, dtype: str | None) -> None:
    with _Progress("Exporting") as progress:
        recipe = export_checkpoint(reader, locate(out), DTYPES.get(dtype or ""), progress.advance)
    _say(f"Exported to {out}")
    if recipe.caveat:
        _say(recipe.caveat)
    if reader.manifest is None:
        _say("The checkpoint holds no configuration. For from_pretrained, add a config.json.")


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Predict memory and traffic, estimate the time, and choose a strategy."
    parser.argument_default = argparse.SUPPRESS  # the defaults are those of `plan`
    add = parser.add_argument
    add("model", help="a hub name, a folder, a config.json, or a parameter count such as 7.5B")
    add("--ranks", type=int, metavar="N", help="on all hosts together (default: 1)")
    add("--memory", metavar="SIZE", help="that one rank may use, such as 80GB or 24GiB")
    add("--batch-size", type=int, metavar="N", help="of one forward pass on a rank (default: 1)")
    add("--sequence-length", "--seq-len", type=int, metavar="N", help="(default: up to 2048)")
    add("--checkpointing", action="store_true", help="the same as --recompute")
    add("--chunked-loss", action=argparse.BooleanOptionalAction, help="(default: where needed)")
    share = "of the blocks; 0 for none, all if left out (default: as few as needed)"
    add("--recompute", nargs="?", type=float, const=True, metavar="SHARE", help=share)
    add("--lora", type=int, metavar="RANK", help="train only adapters on the linear layers")
    add("--compute-dtype", "--dtype", metavar="DTYPE", help="bf16 (default), fp16 or fp32")
    add("--reduce-dtype", "--grad-dtype", metavar="DTYPE", help="of gradients (default: fp32)")
    add(
        "--optimizer",
        metavar="NAME",
        help="in torch.optim, sgd-momentum or adamw8bit (default: adamw)",
    )
    add("--device", metavar="KIND", help="gpu (default) or cpu")
    add("--no-shared-memory", dest="shared_memory", action="store_false", help="for CPU ranks")
    add("--hosts", type=int, metavar="N", help="with several, replicas are considered (default: 1)")
    for kind in "tensor", "context", "expert":
        add(f"--{kind}-parallel", type=int, metavar="N", help="(default: where it helps)")
    rates = f"of your hardware, in place of any of these (an H100's): {H100}"
    add("--rates", metavar="NAME=NUMBER,...", action="append", help=rates)
    add("--json", action="store_true", help="print JSON, with sizes in bytes")


def _run_plan(options: argparse.Namespace) -> str:
    arguments = {key: value for key, value in vars(options).items() if key != "command"}
    as_json = arguments.pop("json", False)
    if "rates" in arguments:
        arguments["rates"] = ",".join(arguments["rates"])
    # Its advice is for a training run, and would bury the one line of an error.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    result = plan(**arguments)
    return json.dumps(result.to_dict(), indent=2) if as_json else str(result)


class _Progress:
    """On stderr, after `QUIET_SECONDS`: one changing line on a terminal, else a line at times."""

    def __init__(self, what: str) -> None:
        self._what, self._done = what, 0
        self._live = sys.stderr.isatty()
        self._next, self._shown = time.monotonic() + QUIET_SECONDS, False

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and self._live:
            print(file=sys.stderr)

    def advance(self, nbytes: int, total: int) -> None:
        self._done += nbytes
        has_finished = self._done - nbytes < total <= self._done
        if time.monotonic() >= self._next or (self._shown and has_finished):
            self._next, self._shown = time.monotonic() + (0.2 if self._live else 5), True
            line = f"{self._what}: {min(1, self._done / max(1, total)):.0%} of {_in_units(total)}"
            sys.stderr.write(f"\r{line}" if self._live else f"{line}\n")
            sys.stderr.flush()


def _in_units(nbytes: int) -> str:
    for unit, size in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes} bytes"
