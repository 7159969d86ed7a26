"""One tensor-parallel group of all ranks, and comparisons of split tensors with plain ones."""

import copy
import traceback

import pytest
import torch

import shardwise as sw
from shardwise._tensor.tensor import whole_of
from tests.support.lazy_transport import install
from tests.support.ranks import run_ranks


def in_one_group(size, *checks, transport="shared"):
    """Run each `check(world)`, and report all that fail."""

    def job(_rank):
        if transport == "lazy":
            install()
        options = {"shared_memory": transport == "shared", "timeout": 30}
        world, failures = sw.init(tensor_parallel=size, device="cpu", **options), []
        for check in checks:
            torch.manual_seed(0)
            try:
                check(world)
            except (sw.DivergenceError, sw.RankLostError) as error:
                raise AssertionError("\n".join([*failures, f"{check}: {error}"])) from error
            except (Exception, pytest.fail.Exception):
                failures.append(f"{check}\n{traceback.format_exc(limit=-4)}")
        assert not failures, "\n".join(failures)

    run_ranks(size, job, transport=None, timeout=120)


def wholes(tensors):
    return [None if each is None else whole_of(each.detach()) for each in tensors]


def assert_close(actual, expected, tolerance=1e-11):
    """For lists of tensors. The default suits float64."""
    torch.testing.assert_close(wholes(actual), wholes(expected), rtol=tolerance, atol=tolerance)


def assert_same_model(model, plain, tolerance=1e-11):
    assert_close(model.parameters(), plain.parameters(), tolerance)
    assert_close(*([param.grad for param in m.parameters()] for m in (model, plain)), tolerance)


def with_splits(plain, dims):
    model = copy.deepcopy(plain)
    for name, dim in dims.items():
        sw.split(model.get_parameter(name), dim)
    return model
