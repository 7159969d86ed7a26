"""Many checks in one set of ranks, and what they log."""

import contextlib
import logging
import traceback
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise import _log


def run_checks(world, checks):
    """Run each `check(world)`, and report all that fail."""
    failures = []
    for check in checks:
        torch.manual_seed(0)
        try:
            check(world)
        except (sw.DivergenceError, sw.RankLostError) as error:
            raise AssertionError("\n".join([*failures, f"{check}: {error}"])) from error
        except (Exception, pytest.fail.Exception):
            failures.append(f"{check}\n{traceback.format_exc(limit=-7)}")
    assert not failures, "\n".join(failures)


def record_warnings():
    """A list that gets what this rank logs from now on."""
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    _log.logger.addHandler(handler)
    return said


@contextlib.contextmanager
def warnings():
    """What is logged in the block, even if it has been said before."""
    _log._said.clear()
    with mock.patch.object(_log.logger, "handlers", list(_log.logger.handlers)):
        yield record_warnings()
