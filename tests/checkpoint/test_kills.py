"""A rank is killed in the middle of a save. `make kill-test` does so 100 times.

The moment is a randomly chosen line of the checkpoint code, so a failure can be repeated.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest

import shardwise as sw
from shardwise._checkpoint import folder, writer
from tests.checkpoint.jobs import assert_same_bits, names_in, trained
from tests.support.ranks import RankDiedError, rank_outcomes, run_ranks
from tests.support.training import train

KILLS = int(os.environ.get("SHARDWISE_KILLS", 6))


def trace_lines(visit):
    """Call `visit` before each line of the code that touches files."""

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (folder.__file__, writer.__file__):
            return None
        if event == "line":
            visit((Path(frame.f_code.co_filename).name, frame.f_code.co_name, frame.f_lineno))
        return trace

    sys.settrace(trace)
    threading.settrace(trace)


def save_twice(world, run, overwrite, background, visit):
    model, optimizer = trained(world)
    sw.save(run / "first", model, optimizer, extra=1)
    train(model, optimizer, [world.rank], 1, first_step=1)
    trace_lines(visit)
    path = run / ("first" if overwrite else "second")
    if handle := sw.save(path, model, optimizer, extra=2, keep=1, background=background):
        handle.wait()


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    """Those that each rank runs, for a save that overwrites and for one that does not."""

    def job(world, run, overwrite):
        visited = []
        save_twice(world, run, overwrite, False, visited.append)
        return visited

    return [run_ranks(2, job, tmp_path_factory.mktemp("run"), each) for each in (False, True)]


@pytest.mark.parametrize("seed", range(KILLS))
def test_no_checkpoint_is_lost(tmp_path, lines, seed):
    chance, overwrite, background = random.Random(seed), seed % 2, seed % 5 == 4
    victim = int(seed % 3 == 2)
    # Each line is as likely as any other, or the loops would get all the kills.
    line = chance.choice(sorted(set(lines[overwrite][victim])))
    visits = iter(range(chance.randrange(lines[overwrite][victim].count(line))))

    def crash(world):
        def visit(here):
            if world.rank == victim and here == line and next(visits, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        save_twice(world, tmp_path, overwrite, background, visit)

    def resume(world):
        model, optimizer = trained(world, seed=1)
        steps = sw.load(sw.latest_checkpoint(tmp_path), model, optimizer)
        train(model, optimizer, [world.rank], 3 - steps, first_step=steps)
        assert_same_bits(sw.full_state_dict(model), sw.full_state_dict(trained(world, 3)[0]))
        for path in tmp_path.glob("[!.]*"):  # complete or absent
            sw.load(path, model, optimizer)
        sw.save(tmp_path / "first", model, optimizer, keep=1)

    outcomes = rank_outcomes(2, crash)
    assert isinstance(outcomes[victim], RankDiedError), line
    assert isinstance(outcomes[1 - victim], sw.RankLostError | None), line
    run_ranks(2, resume)
    assert names_in(tmp_path) == ["first"]
    assert len(names_in(tmp_path / "first")) == 4
