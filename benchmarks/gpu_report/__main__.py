"""Run what only a GPU can show, and write one Markdown report.

It needs no installation and no network. Each part runs in processes of its own for less than 8
minutes, and replaces only its own section of the report, so parts can be run singly.
"""

import argparse
import math
import re
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks.gpu_report.parts import PARTS, NotRunError, Setting, default_workers, last_json
from benchmarks.gpu_report.runner import GRACE_SECONDS, ProgramError, Runner, quoted

TITLE = "# Shardwise GPU report"
FAILED = "FAILED"
PROBE_SECONDS, LEAST_SECONDS = 120, 20
SIZES = {"layers": 32, "tokens": 4096, "elements": 2**31 + 2**24 + 37}
REHEARSAL_SIZES = {"layers": 2, "tokens": 64, "elements": 3000}
_SECTION = re.compile(r"^<!-- part (\S+) -->\n", re.MULTILINE)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    add("--output", type=Path, help="gpu-report.md, or gpu-rehearsal.md")
    add("--rehearse", action="store_true", help="on the simulated device, with small sizes")
    add("--seconds", type=int, help="after which a part is stopped; each has its own default")
    add("--total-seconds", type=int, default=math.inf, help="within which the command ends")
    add("--layers", type=int, help="of Llama-3-8B; all 32 need a card of 80 GB")
    add("--tokens", type=int, help=f"in a sequence; {SIZES['tokens']}")
    add("--elements", type=int, help="for the kernel, at 18 bytes each; just over 2^31")
    add("-k", dest="keywords", default="", help="only the tests that match, as for pytest")
    add("--workers", type=int, default=default_workers(), help="tests that run side by side")
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    for name, size in (REHEARSAL_SIZES if args.rehearse else SIZES).items():
        if getattr(args, name) is None:
            setattr(args, name, size)
    if any(
        each is not None and each < 1
        for each in (args.seconds, args.total_seconds, args.layers, args.elements, args.workers)
    ):
        parser.error(
            "--seconds, --total-seconds, --layers, --elements and --workers must be at least 1"
        )
    if args.tokens < 2:
        parser.error("--tokens must be at least 2, for one of them to have a label")
    args.output = args.output or Path("gpu-rehearsal.md" if args.rehearse else "gpu-report.md")
    return args


def read_sections(path: Path) -> dict[str, str]:
    text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    if text and not text.startswith(TITLE):
        sys.exit(f"{path} is not a GPU report, and would be lost. Choose another --output.")
    _, *fields = _SECTION.split(text)
    return dict(zip(fields[::2], map(str.strip, fields[1::2]), strict=True))


def write_sections(path: Path, sections: dict[str, str]) -> None:
    texts = [f"<!-- part {name} -->\n{sections[name]}" for name in PARTS if name in sections]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join([TITLE, *texts]) + "\n", "utf-8")


def run_part(name: str, runner: Runner, setting: Setting) -> tuple[str, str]:
    """How it ended, and its Markdown."""
    try:
        outcome, body = "done", PARTS[name].run(runner, setting)
    except NotRunError as error:
        outcome, body = "not run", str(error)
    except ProgramError as error:
        outcome, body = FAILED, str(error)
    except Exception:  # such as output that cannot be read; the other parts are still wanted
        outcome, body = FAILED, quoted(traceback.format_exc())
    if runner.warnings:
        body += "\n\nOn standard error:\n\n" + quoted("\n".join(runner.warnings))
    return outcome, body


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    deadline = time.monotonic() + args.total_seconds - GRACE_SECONDS
    try:
        sections = read_sections(args.output)
        probe = Runner(PROBE_SECONDS, args.rehearse)
        machine = last_json(probe.on_device(f"{__package__}.machine"))
        write_sections(args.output, sections)  # fail before the work, if at all
    except (OSError, ProgramError) as error:
        sys.exit(str(error))
    origin = "A rehearsal, and no figure is a GPU's:" if args.rehearse else "Measured on"
    where = f"{origin} {machine['description']}; {time.strftime('%Y-%m-%d')}."
    choices = args.layers, args.tokens, args.elements, args.keywords, args.workers
    setting, failed = Setting(machine["kind"], machine["count"], *choices), []
    for name in dict.fromkeys(args.parts or PARTS):
        print(f"{name}: ", end="", flush=True)
        start = time.monotonic()
        if deadline - start < LEAST_SECONDS:
            print("not started, since --total-seconds are used up")
            continue
        allowed = min(args.seconds or PARTS[name].seconds, deadline - start)
        outcome, body = run_part(name, Runner(allowed, args.rehearse), setting)
        failed += [name] if outcome == FAILED else []
        outcome += f" after {time.monotonic() - start:.0f} s"
        sections[name] = f"## {PARTS[name].title}: {outcome}\n\n{where}\n\n{body}"
        write_sections(args.output, sections)
        print(outcome)
    print(f"The report is in {args.output}.")
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:  # either must end the running part's processes
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted. The report has the parts that had finished.")
