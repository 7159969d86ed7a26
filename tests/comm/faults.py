"""What the tests of stalled and broken jobs share."""

import inspect
import logging
import os
import signal
import time

import psutil

import shardwise as sw
from shardwise._comm.watchdog import exits, watchdog
from tests.support.training import sharded, small_model, train


def hurry():
    """Call in a rank. The time allowed for answers stays, since the machine may be loaded."""
    watchdog.TICK_SECONDS, watchdog.STALL_SECONDS, watchdog.FINISH_SECONDS = 0.02, 0.1, 0.5
    exits.GRACE_SECONDS = 0.2


def after_two_steps(world, stage=2):
    """A function that trains on."""
    hurry()
    model, optimizer = sharded(small_model(), stage=stage)
    train(model, optimizer, [world.data_rank], steps=2)
    return lambda steps=1: train(model, optimizer, [world.data_rank], steps)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def log_to(path):
    logging.getLogger("shardwise").addHandler(logging.FileHandler(path))


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def gather_at(folder, world):
    """A barrier of files. In one of ours, a slow rank could hear of a failure that follows it."""
    (folder / f"ready-{world.rank}").touch()
    wait_until(lambda: len(list(folder.glob("ready-*"))) == world.size)


def line_with(function, text):
    """As an error names it."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(index for index, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{number}"


def message(outcome, kind=sw.RankLostError):
    assert type(outcome) is kind, repr(outcome)
    return str(outcome)


def row(text, ranks):
    return next(line for line in text.splitlines() if line.startswith(f"  {ranks}: "))
