"""The buckets of one engine may be sharded over different groups of ranks."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from shardwise._comm.mesh import DATA_AXES
from shardwise._comm.world import current_mesh
from shardwise._params.build import Placement
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_gradients,
    assert_same_weights,
    loss_of,
    sgd,
    sharded,
    small_model,
)


def unsharded_group():
    """Each rank holds everything, and all of them average."""
    return current_mesh().group_for((), DATA_AXES)


def with_biases_in(group, **options):
    init = Placement.__init__

    def place(self, *args, **kwargs):
        init(self, *args, **kwargs)
        usual = self.group_of
        vars(self)["group_of"] = lambda param: group if param.dim() == 1 else usual(param)

    with mock.patch.object(Placement, "__init__", place):
        model, optimizer = sharded(small_model(), **options)
    assert {bucket.group.size for bucket in optimizer._engine.gradients.buckets} == {1, 2}
    return model, optimizer


@pytest.mark.parametrize("transport", ["gloo", "lazy"])
def test_gradients_norms_and_weights_are_those_of_one_process(transport):
    def job(world):
        group = unsharded_group()
        for stage, by_torch in itertools.product((1, 2, 3), (False, True)):
            plain, (model, optimizer) = small_model(), with_biases_in(group, stage=stage)
            plain_optimizer = sgd(plain.parameters())
            for step in range(2):
                loss_of(plain, range(2), step).backward()
                loss_of(model, [world.rank], step).backward()
                assert_same_gradients(model, plain)
                if by_torch:
                    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                else:
                    norm = optimizer.clip_grad_norm_(0.01)
                torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.01))
                for each in optimizer, plain_optimizer:
                    each.step()
                    each.zero_grad()
            assert_same_weights(model, plain)

    run_ranks(2, job, transport=transport)


def test_stepping_in_backward():
    def job(world):
        plain = small_model()
        model, optimizer = with_biases_in(unsharded_group(), stage=2, step_in_backward=True)
        loss_of(plain, range(2)).backward()
        loss_of(model, [world.rank]).backward()
        sgd(plain.parameters()).step()
        optimizer.step()
        assert_same_weights(model, plain)

    run_ranks(2, job, transport="gloo")
