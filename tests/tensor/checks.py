"""One tensor-parallel group of all ranks, and comparisons of split tensors with plain ones."""

import copy

import torch

import shardwise as sw
from shardwise._tensor.tensor import whole_of
from tests.support.checks import run_checks
from tests.support.lazy_transport import install
from tests.support.ranks import run_ranks


def in_one_group(size, *checks, transport="shared"):
    """Run each `check(world)`, and report all that fail."""

    def job(_rank):
        if transport == "lazy":
            install()
        options = {"shared_memory": transport == "shared", "timeout": 30}
        run_checks(sw.init(tensor_parallel=size, device="cpu", **options), checks)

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
