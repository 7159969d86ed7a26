"""The GPU report gets few runs on a GPU, so all that can run without one is rehearsed here."""

import contextlib
import io
import json
import sys
import time
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

import shardwise as sw
from benchmarks.gpu_report import __main__ as command_line
from benchmarks.gpu_report import features, interleave, parts, rates, runner
from benchmarks.gpu_report.operators import NO_OPERATOR, kernel_seconds
from shardwise._tools.plan.hardware import H100
from tests.support import devices
from tests.support.commands import run_command
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the report needs Linux")
MACHINE = {"kind": "cuda", "count": 1, "description": "a made-up card"}


def cells(report, title):
    line = next(line for line in report.splitlines() if line.startswith(f"| {title} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_a_rehearsal_writes_the_report(tmp_path):
    devices.require_simulator()
    path = tmp_path / "report.md"
    options = "--rehearse", "--layers", 1, "-k", "test_collectives", "--workers", 1
    program = "-m", "benchmarks.gpu_report", "llama", "kernel", "tests", "--output", path
    run = run_command(sys.executable, *program, *options, cwd=runner.ROOT, timeout=550)
    report = path.read_text("utf-8")
    assert run.returncode == 0, run.stderr + report
    assert report.count(": done after") == report.count("no figure is a GPU's") == 3
    assert "Measured" not in report
    for held, peak in zip(cells(report, "GB after")[:2], cells(report, "peak GB"), strict=False):
        assert 0 < float(held) < float(peak)
    assert "All 3,000 elements" in report
    assert "1 passed" in report


def rehearse(feature):
    tokens = command_line.REHEARSAL_SIZES["tokens"] if feature == "memory" else 16
    features.main([feature, "--tokens", str(tokens), "--tiny"])


@pytest.mark.parametrize(
    "feature", ["experts", "loss", "memory", "heads", "keys"] if EVERYTHING else ["experts"]
)
def test_a_feature_is_rehearsed_against_a_plain_run(feature, simulated_ranks, capfd):
    rehearse(feature)
    assert capfd.readouterr().out.count("| ok |") >= 2


@pytest.mark.skipif(not EVERYTHING, reason="set SHARDWISE_ALL_CASES")
def test_a_limit_just_below_full_recomputation_holds_or_is_refused(simulated_ranks):
    """At this length the estimate of forward is above that of backward, which is too low."""
    features.main(["memory", "--tokens", "32", "--tiny"])


def test_a_wrong_gradient_fails_its_part(simulated_ranks, monkeypatch, capfd):
    def faulty(model, *args, shard=sw.shard, **options):
        if options.get("chunked_loss"):
            model.model.norm.register_forward_hook(
                lambda _, __, out: out + (out - out.detach()) / 10
            )
        return shard(model, *args, **options)

    monkeypatch.setattr(sw, "shard", faulty)
    with pytest.raises(SystemExit, match="check failed"):
        rehearse("loss")
    output = capfd.readouterr().out
    assert cells(output, "none")[-1] == "ok" and "WRONG" in cells(output, "chunked_loss")[-1]


def test_the_rates_stand_beside_the_assumed_ones_in_a_form_that_plan_takes(simulated_ranks):
    def job(_rank):
        devices.stop_placing()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            rates.main(["--layers", "1", "--tokens", "16", "--tiny"])
        return output.getvalue()

    [text] = run_ranks(1, job, transport=None)
    assert cells(text, "matmul_tflops")[0] == "650"
    assert cells(text, "link_gb_s")[:2] == ["360", "not timed"]
    corrected = H100.corrected(text.partition("`--rates ")[2].partition("`")[0])
    assert corrected.memory_gb_s == pytest.approx(float(cells(text, "memory_gb_s")[1]), rel=0.01)
    assumed, own = (cells(text, f"estimated at {each}")[0] for each in ("the", "this"))
    assert float(own) > float(assumed)


@pytest.fixture
def report(monkeypatch, tmp_path):
    """Runs the command with programs that give what the test says; returns the report."""
    path = tmp_path / "report.md"

    def run(*arguments, answer=None):
        def python(self, module, *words, **_):
            return json.dumps(MACHINE) if module.endswith("machine") else answer(self, *words)

        monkeypatch.setattr(runner.Runner, "python", python)
        try:
            command_line.main([*arguments, "--output", str(path)])
        except SystemExit as failure:
            return f"{failure}\n{path.read_text('utf-8')}"
        return path.read_text("utf-8")

    run.path = path
    return run


def figures(scale, loss=11.0):
    numbers = {"step": 0.5, "host": 0.1, "held": 40e9, "peak": 50e9, "reserved": 60e9}
    operators = {"aten::mm": 0.3, "aten::copy_": 0.1 / scale**2}
    scaled = {key: scale * value for key, value in numbers.items()}
    return json.dumps(scaled | {"loss": loss, "operators": operators})


def test_a_gpus_figures_are_compared(report):
    text = report("llama", answer=lambda _, engine, *__: figures(2 if engine == "stage3" else 1))
    assert "Measured on a made-up card" in text
    assert cells(text, "step ms") == ["500", "1000", "2.000x"]
    assert cells(text, "kernel ms") == ["400", "325", "0.812x"]
    assert cells(text, "peak GB") == ["50", "100", "2.000x"]
    assert text.index("aten::copy_") < text.index("aten::mm")
    assert "failed: llama" in report("llama", answer=lambda *_: figures(1, float("nan")))


def test_a_failure_loses_no_other_figure_and_a_part_replaces_only_its_own_section(report):
    def answer(self, first, *_):
        if first == "fsdp2":
            raise runner.ProgramError("out of memory")
        self.warnings.append("a slower kernel")
        return figures(1) if first == "stage3" else "the kernel agrees"

    text = report("llama", "training", "kernel", answer=answer)
    assert text.startswith("These parts failed: llama\n")
    assert cells(text, "step ms") == ["500"]
    assert "out of memory" in text and "a slower kernel" in text and "not run" in text
    text = report("llama", answer=lambda *_: figures(1))
    assert "FAILED" not in text and "out of memory" not in text and "the kernel agrees" in text


def test_unreadable_output_or_a_failed_program_costs_only_its_own_figures(report):
    def answer(_, first, *__):
        if first == "heads":
            raise runner.ProgramError("it crashed")
        return f"the table of {first}"

    text = report("llama", "sequence", "experts", answer=answer)
    assert text.startswith("These parts failed: llama, sequence\n")
    assert all(each in text for each in ("it crashed", "table of keys", "table of experts"))


def test_the_command_keeps_to_its_total_time(report):
    def answer(self, *_):
        return f"{self._deadline - time.monotonic():.0f} s left"

    text = report("loss", "--total-seconds", "100", answer=answer)
    assert 0 < int(text.partition(" s left")[0].split()[-1]) <= 100 - runner.GRACE_SECONDS
    assert "The chunked loss: done" in report("loss", "--total-seconds", "1", answer=None)


def test_another_file_is_not_overwritten(report):
    report.path.write_text("my notes")
    assert report("kernel").endswith("Choose another --output.\nmy notes")


@pytest.mark.parametrize(
    ("summary", "outcome"),
    [
        ("9 passed, 2 skipped in 440.02s (0:07:20)", "done"),
        ("1 failed, 9 passed in 440.02s (0:07:20)", "FAILED"),
        ("no tests ran in 440.02s (0:07:20)", "FAILED"),
    ],
)
def test_the_suite_may_run_out_of_time_but_not_fail(report, summary, outcome):
    def answer(*_):
        raise runner.OutOfTimeError(runner.quoted(summary))

    assert f"{parts.PARTS['suite'].title}: {outcome}" in report("suite", answer=answer)


def test_the_suite_reaches_every_file_and_test_before_any_second_case():
    def item(name):
        marker = {"skip": "shared" in name or None}.get
        fixture = SimpleNamespace(scope="module" if "saved" in name else "function")
        fixtures = SimpleNamespace(name2fixturedefs={"fixture": [fixture]})
        return SimpleNamespace(
            nodeid=name, path=name[0], get_closest_marker=marker, _fixtureinfo=fixtures
        )

    names = "a:saved a:x[shared] a:x[1] a:x[2] a:y b:z[1] b:z[2]"
    items = list(map(item, names.split()))
    interleave.pytest_collection_modifyitems(items)
    order = " ".join(each.nodeid for each in items)
    assert order == "a:x[shared] a:x[1] b:z[1] a:y a:x[2] b:z[2] a:saved"


STUBBORN = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if child := os.fork():
    print("started", child)
    open(os.environ["READY"], "w").close()
time.sleep(300)
"""


def test_a_program_that_hangs_is_ended_with_its_ranks_and_quoted(tmp_path, monkeypatch):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    ready, wait = tmp_path / "ready", runner.Runner._wait

    def wait_once_ready(self, process):
        while not ready.exists() and process.poll() is None:
            time.sleep(0.01)
        return wait(self, process)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(runner.Runner, "_wait", wait_once_ready)
    with pytest.raises(runner.OutOfTimeError, match="started") as failure:
        runner.Runner(0, rehearsal=False).python("stubborn", READY=str(ready))
    child = int(str(failure.value).partition("started")[2].split()[0])
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_each_kernel_counts_once_and_a_fake_collectives_not_at_all():
    def on_host(name, launched=0, parent=None):
        event = FunctionEvent(1, name, 0, 0, 1)
        if launched:
            event.append_kernel("kernel", 0, launched)
        event.cpu_parent = parent
        return event

    def on_device(length, **options):
        return FunctionEvent(2, "kernel", 0, 5, 5 + length, device_type=DeviceType.CUDA, **options)

    gather = on_host("c10d::_allgather_base_")
    events = [gather, on_host("aten::copy_", 7, gather), on_host("aten::copy_", 20)]
    events += [on_host("Command Buffer Full", 300, gather), on_host("aten::mm", 300)]
    events += [*map(on_device, (7, 20, 300, 4000)), on_device(9999, is_user_annotation=True)]
    expected = {"aten::copy_": 20e-6, "aten::mm": 300e-6, NO_OPERATOR: 4000e-6}
    assert kernel_seconds(events) == pytest.approx(expected)
