"""What the checkpoint tests train, and how they look at the outcome."""

import contextlib

import pytest
import torch
import torch.distributed.checkpoint  # slow; pay once, not in every rank

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.support.training import sharded, small_model, train


def adamw(params):
    """The large eps keeps rounding from being amplified."""
    return torch.optim.AdamW(params, lr=0.01, eps=0.01)


def trained(world, steps=1, seed=0, **options):
    model, optimizer = sharded(small_model(seed), adamw, **options)
    return train(model, optimizer, [world.data_rank], steps), optimizer


def assert_same_bits(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def on_main(world, action, *args):
    """While the other ranks wait."""
    current_mesh().all.all_gather_object("before")
    if world.is_main:
        action(*args)
    current_mesh().all.all_gather_object("after")


@contextlib.contextmanager
def refused(model, match):
    before = sw.full_state_dict(model)
    with pytest.raises(sw.CheckpointError, match=match):
        yield
    assert_same_bits(sw.full_state_dict(model), before)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
