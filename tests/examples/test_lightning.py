"""The Lightning examples learn and resume, on ranks that we start and that Lightning starts."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path

import psutil
import pytest

from tests.integrations.lightning_jobs import on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses(output):
    return {int(n): float(loss) for n, loss in re.findall(r"epoch (\d+): loss ([\d.]+)", output)}


def run(script, *arguments):
    sys.argv = [str(each) for each in (EXAMPLES / script, *arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return losses(output.getvalue())


def run_alone(*words):
    """As `python script.py` is: no launcher has set a variable, and Lightning starts rank 1."""
    for name in list(os.environ):
        if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith(("TORCHELASTIC", "MASTER")):
            del os.environ[name]
    found = run(*words)
    (other,) = psutil.Process().children()
    other.wait()
    return found


@pytest.mark.parametrize(
    ("script", "start"),
    [("lightning_trainer.py", (1, run_alone)), ("lightning_fabric.py", (2, run))],
    ids=["Trainer", "Fabric"],
)
def test_an_example_learns_and_resumes(script, start, tmp_path):
    first = on_ranks(*start, script, "--epochs", 1, "--output", tmp_path)[0]
    second = on_ranks(2, run, script, "--epochs", 3, "--output", tmp_path, "--stage", 2)[0]
    assert (list(first), list(second)) == ([0], [1, 2])
    assert second[2] < first[0] / 2
