"""`memory=` on expert-parallel ranks, which need not run the same passes."""

from functools import partial
from unittest import mock

import shardwise as sw
from shardwise._activations import peers
from shardwise._comm.mesh import ExpertGroup
from tests.experts.models import ByHand, divide, loss_of, on_ranks, pair
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, sgd


def test_ranks_may_run_different_numbers_of_passes():
    def job(world):
        for stage in 2, 3:
            model, optimizer, plain, stepper = pair(ByHand, stage=stage, memory="1GB")
            for passes in (2, 1), (1, 1), (0, 1):
                for step in range(passes[world.rank]):
                    loss_of(model, world.rank, step).backward()
                for rank, step in ((r, s) for r in range(2) for s in range(passes[r])):
                    (loss_of(plain, rank, step) / 2).backward()
                for each in optimizer, stepper:
                    each.step()
                    each.zero_grad()
            assert_same_weights(model, plain, 1e-5)

    on_ranks(job, run=partial(run_ranks, timeout=20))


def test_ranks_that_have_met_recompute_the_same_blocks():
    def job(world):
        model = divide(ByHand())
        optimizer = sw.shard(model, sgd(model.parameters()), memory="1GB")
        with mock.patch.object(peers, "_exchange", wraps=peers._exchange) as exchange:
            loss_of(model, world.rank).backward()
        optimizer.step()
        assert [type(each.args[0]) for each in exchange.call_args_list] == [ExpertGroup]

    on_ranks(job)
