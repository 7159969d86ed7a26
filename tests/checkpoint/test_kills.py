"""A rank is killed in the middle of a save. `make kill-test` does so 150 times.

The moment is a randomly chosen line of the checkpoint code, so a failure can be repeated.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

import shardwise as sw
from shardwise._checkpoint import commit, runs
from shardwise._checkpoint.storage import locate
from tests.checkpoint.jobs import adamw, assert_same_bits
from tests.support.ranks import RankDiedError, rank_outcomes, run_ranks
from tests.support.training import INPUTS, OUTPUTS, batch, sharded

KILLS = int(os.environ.get("SHARDWISE_KILLS", 6))


def trace_lines(visit):
    """Call `visit` before each line of the code that touches files."""

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (commit.__file__, runs.__file__):
            return None
        if event == "line":
            visit((Path(frame.f_code.co_filename).name, frame.f_code.co_name, frame.f_lineno))
        return trace

    sys.settrace(trace)
    threading.settrace(trace)


def new_job(seed):
    torch.manual_seed(seed)
    return sharded(torch.nn.Linear(INPUTS, OUTPUTS * 7, bias=False), adamw)


def contents(model, optimizer):
    return sw.full_state_dict(model) | {
        k: v.clone() for k, v in optimizer.state[model.weight].items()
    }


def save_twice(world, run, overwrite, background=False, visit=lambda _: None):
    """Returns what this rank held at each save."""
    (model, optimizer), held = new_job(0), []
    for name in "step-1", "step-1" if overwrite else "step-2":
        model(batch(world.rank)[0]).square().sum().backward()
        optimizer.step()
        if held:
            trace_lines(visit)
        options = {"extra": len(held), "keep": 1, "background": background}
        if handle := sw.save(str(run / name), model, optimizer, **options):
            handle.wait()
        held.append(contents(model, optimizer))
    sys.settrace(None)
    return held


def rehearse(world, run):
    """Also returns the lines that this rank runs, without and with overwriting."""
    lines = [], []
    for overwrite in False, True:
        held = save_twice(world, run / str(overwrite), overwrite, visit=lines[overwrite].append)
    return held, lines


def recover(world, run, held):
    job = new_job(1)
    assert sw.latest_checkpoint(str(run))
    for path in filter(sw.latest_checkpoint, (str(run / name) for name in sorted(run.listing()))):
        which = sw.load(path, *job)
        assert_same_bits(contents(*job), held[world.rank][which])
    sw.save(str(run / "step-1"), job[0], keep=1)
    assert len((run / "step-1").listing()) == 4
    assert not (run / "step-2").listing()


@pytest.mark.parametrize(("where", "kills"), [("disk", KILLS), ("bucket", KILLS // 2)])
def test_no_checkpoint_is_lost(where, kills, tmp_path, request):
    root = locate(request.getfixturevalue("bucket").url if where == "bucket" else tmp_path)
    held, lines = zip(*run_ranks(2, rehearse, root), strict=True)

    def recover_and_crash(world, number, victim):
        if number:
            recover(world, root / str(number - 1), held)
        chance, overwrite, background = random.Random(number), number % 2, number % 5 == 4
        # Each line is as likely as any other, or the loops would get all the kills.
        line = chance.choice(sorted(set(lines[victim][overwrite])))
        visits = iter(range(chance.randrange(lines[victim][overwrite].count(line))))

        def visit(here):
            if world.rank == victim and here == line and next(visits, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        save_twice(world, root / str(number), overwrite, background, visit)

    for number in range(kills):
        victim = int(number % 3 == 2)
        outcomes = rank_outcomes(2, recover_and_crash, number, victim)
        assert isinstance(outcomes[victim], RankDiedError), (number, outcomes)
        assert isinstance(outcomes[1 - victim], sw.RankLostError | None), (number, outcomes)
    run_ranks(2, recover, root / str(kills - 1), held)
