"""Runs one training program on sharded ranks and in plain PyTorch, and compares the weights."""

import functools

import pytest

from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, sgd, sharded, small_model


def at_both_stages(check):
    """Make a test of `check(world, stage)`, on ranks over shared memory and the lazy transport."""

    @pytest.mark.parametrize(("transport", "size"), [("shared", 3), ("lazy", 2)])
    def test(transport, size):
        run_ranks(size, lambda world: [check(world, s) for s in (1, 2)], transport=transport)

    return test


def compare(world, stage, program, make_model=small_model):
    """`program(model, optimizer, ranks)` trains on the mean loss of `ranks`."""
    plain = make_model()
    program(plain, sgd(plain.parameters()), range(world.size))
    model, optimizer = sharded(make_model(), stage=stage)
    program(model, optimizer, [world.rank])
    try:
        assert_same_weights(model, plain)
    except AssertionError as error:
        raise AssertionError(f"{program.__name__} at stage {stage}: {error}") from None


def each_step(body):
    """The program that runs `body(model, optimizer, ranks, step)` before each of three updates."""

    @functools.wraps(body)
    def program(model, optimizer, ranks):
        for step in range(3):
            body(model, optimizer, ranks, step)
            optimizer.step()
            optimizer.zero_grad()

    return program
