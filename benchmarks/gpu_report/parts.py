"""The report's parts. Each gives Markdown or raises; none imports torch in this process."""

import functools
import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu_report.runner import OutOfTimeError, ProgramError, Runner, quoted
from benchmarks.training.report import table

EXIT_TESTS = "tests/gpu/test_exits.py"
KERNEL_TESTS = "tests/functional/test_adam_triton.py"
TEST_SECONDS = 300  # after which a test that hangs is named, and the others go on
MOST_OPERATORS = 12


class NotRunError(Exception):
    """This machine cannot run the part."""


@dataclass(frozen=True)
class Setting:
    kind: str  # of device
    cards: int
    layers: int
    tokens: int
    elements: int  # of the kernel's large weight
    keywords: str  # pytest's -k
    workers: int  # pytest's


def default_workers() -> int:
    """A test spends most of its time starting CUDA and NCCL, in up to four ranks."""
    return min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)


def last_json(output: str) -> dict:
    """Libraries may print around it."""
    return json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])


def llama_sizes(runner: Runner, setting: Setting) -> list[object]:
    return ["--layers", setting.layers, "--tokens", setting.tokens] + ["--tiny"] * runner.rehearsal


def llama(runner: Runner, setting: Setting) -> str:
    sizes, results, failures = llama_sizes(runner, setting), {}, []
    for engine in "fsdp2", "stage3":
        try:
            results[engine] = last_json(runner.on_device(f"{__package__}.llama", engine, *sizes))
        except ProgramError as error:
            failures.append(str(error))
    texts = [
        f"{setting.layers} {'tiny ' * runner.rehearsal}layers, {setting.tokens} tokens, bf16 "
        "weights, fp32 reduction. Nothing is communicated: a fake collective is a local copy, "
        "which the step time includes and the kernel time does not. Host time is for issuing a "
        "step of a few tokens. The loss shows only that the kernels worked on finite numbers.",
        *(comparison(results) if results else []),
    ]
    if failures or not all(math.isfinite(each["loss"]) for each in results.values()):
        raise ProgramError("\n\n".join(texts + (failures or ["A loss is not finite."])))
    return "\n\n".join(texts)


def comparison(results: dict[str, dict]) -> list[str]:
    """Tables with a column for each engine."""

    def row(title: str, values: list[float]) -> list[str]:
        ratio = f"{values[-1] / values[0]:.3f}x" if len(values) > 1 and values[0] > 0 else ""
        return [title, *(f"{value:.4g}" for value in values), ratio]

    def figure(key: str, unit: float) -> list[float]:
        return [each[key] / unit for each in results.values()]

    operators = [each["operators"] for each in results.values()]
    rows = [row("step ms", figure("step", 1e-3))]
    if all(operators):  # the profiler sees only a real GPU's kernels
        rows.append(row("kernel ms", [1e3 * sum(each.values()) for each in operators]))
    rows += [
        row("host ms", figure("host", 1e-3)),
        row("GB after forward", figure("held", 1e9)),
        row("peak GB", figure("peak", 1e9)),
        row("reserved GB", figure("reserved", 1e9)),
        [*row("loss", figure("loss", 1))[:-1], ""],
    ]
    tables = [table(["", *results, "ratio"], rows)]
    if all(operators):
        names = sorted(set().union(*operators))
        times = {name: [1e3 * each.get(name, 0) for each in operators] for name in names}
        names.sort(key=lambda name: min(times[name]) - max(times[name]))
        rows = [row(f"`{name}`", times[name]) for name in names[:MOST_OPERATORS]]
        tables.append(table(["kernel ms where they differ most", *results, "ratio"], rows))
    return tables


def kernel(runner: Runner, setting: Setting) -> str:
    interpret = str(int(runner.rehearsal))
    module = f"{__package__}.kernel"
    return runner.on_device(module, "--elements", setting.elements, TRITON_INTERPRET=interpret)


def rates(runner: Runner, setting: Setting) -> str:
    return runner.on_device(f"{__package__}.rates", *llama_sizes(runner, setting))


def features(names: list[str], runner: Runner, setting: Setting) -> str:
    sizes = ["--tokens", setting.tokens] + ["--tiny"] * runner.rehearsal
    forking = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # see Note [A parent without CUDA]
    texts, failed = [], False
    for name in names:
        try:
            texts.append(runner.python(f"{__package__}.features", name, *sizes, **forking))
        except ProgramError as error:
            texts, failed = [*texts, str(error)], True
    texts.append(
        "Stage 3 in bf16, with AdamW; the figures are the first rank's, from the third step on. "
        "The error is that of the worst gradient against plain PyTorch in fp32, as a multiple of "
        "plain bf16's own."
    )
    if failed:
        raise ProgramError("\n\n".join(texts))
    return "\n\n".join(texts)


def pytest(runner: Runner, setting: Setting, *arguments: str, workers: int) -> str:
    options = ["--simulated" if runner.rehearsal else "--gpu", "--timeout", TEST_SECONDS]
    options += ["-q", "-rfEs", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    options += ["--continue-on-collection-errors"]  # a missing package costs only its own tests
    options += ["--numprocesses", workers, "--maxschedchunk", 1] if workers > 1 else []
    options += ["-k", setting.keywords] if setting.keywords else []
    return quoted(runner.python("pytest", *options, *arguments))


def tests(runner: Runner, setting: Setting) -> str:
    files = "tests/gpu", KERNEL_TESTS, "--deselect", EXIT_TESTS
    return pytest(runner, setting, *files, workers=setting.workers)


def exits(runner: Runner, setting: Setting) -> str:
    return pytest(runner, setting, EXIT_TESTS, workers=1)  # they share one set of jobs


def suite(runner: Runner, setting: Setting) -> str:
    options = ["--deselect", "tests/gpu", "--deselect", KERNEL_TESTS]
    options += ["-p", f"{__package__}.interleave", "-rfE"]  # hundreds are skipped
    try:
        return pytest(runner, setting, *options, workers=setting.workers)
    except OutOfTimeError as error:
        summary = re.findall(r"^\d.* in [\d.]+s.*", str(error), re.MULTILINE)
        if not summary or "passed" not in summary[-1] or re.search("failed|error", summary[-1]):
            raise
        return f"Not all of them fit: {error}"


def training(runner: Runner, setting: Setting) -> str:
    if runner.rehearsal:  # its launcher cannot start simulated devices
        job = ["--model", "tiny", "--tokens", setting.tokens, "--steps", 2]
    elif setting.cards > 1:
        job = ["--device", setting.kind, "--ranks", setting.cards, "--model", "llama"]
        job += ["--tokens", setting.tokens, "--steps", 20]
    else:
        raise NotRunError("It needs two GPUs.")
    return runner.python("benchmarks.training", "--bf16", "--engines", "stage3", "fsdp2", *job)


@dataclass(frozen=True)
class Part:
    title: str
    run: Callable[[Runner, Setting], str]
    seconds: int = 440  # after which it is stopped


# In the order of their worth to someone with little time.
PARTS = {
    "llama": Part("Llama-3-8B as the first of eight fake ranks", llama),
    "rates": Part("The rates that the estimates assume", rates, 180),
    "loss": Part("The chunked loss", functools.partial(features, ["loss"]), 180),
    "memory": Part("A memory limit", functools.partial(features, ["memory"]), 240),
    "sequence": Part("A split sequence", functools.partial(features, ["heads", "keys"]), 240),
    "experts": Part("Expert parallelism", functools.partial(features, ["experts"]), 240),
    "kernel": Part("The Triton Adam kernel", kernel),
    "tests": Part("The GPU tests", tests),
    "exits": Part("Aborts, and exits after an exception", exits),
    "training": Part("A small Llama on all GPUs", training),
    "suite": Part("As many of the other tests as fit", suite),
}
