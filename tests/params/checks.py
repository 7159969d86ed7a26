"""What the tests of sharded parameters share."""

import contextlib

import pytest
import torch

import shardwise as sw

on_both_paths = pytest.mark.parametrize("transport", ["shared", "lazy"])


def refused(match="gathered"):
    return pytest.raises(sw.ShardwiseError, match=match)


@contextlib.contextmanager
def case(name):
    """Names the failing case of a loop that shares one set of ranks."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in case {name}")
        raise


def all_sharded(model):
    return all(map(sw.is_sharded, model.parameters()))


def assert_same_bits(model, plain):
    torch.testing.assert_close(
        dict(sw.full_state_dict(model)), dict(plain.state_dict()), rtol=0, atol=0
    )
