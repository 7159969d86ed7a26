"""Apex's constructor and methods."""

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.compat.apex import DistributedFusedAdam
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, loss_of, small_model


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_norms_and_clipping_match_one_process(transport):
    def job(world):
        model, plain = small_model(), small_model()
        optimizer = DistributedFusedAdam(model.parameters(), 0.1, True, (0.5, 0.6), 0.2, False, 0.3)
        reference = torch.optim.Adam(plain.parameters(), 0.1, (0.5, 0.6), 0.2, 0.3)
        for step, part in enumerate([None, 2, None]):
            with optimizer.no_sync(greedy_grad_copy=step == 1):
                loss_of(model, [world.rank], step).backward()
            optimizer.grad_sync()
            assert optimizer.stats()["gradient_bytes"] < sum(p.nbytes for p in plain.parameters())
            loss_of(plain, range(3), step).backward()
            counted = plain[part] if part else plain
            expected = nn.utils.get_total_norm([param.grad for param in counted.parameters()])
            nn.utils.clip_grads_with_norm_(plain.parameters(), 0.1, expected)
            chosen = list(model[part].parameters()) if part else None
            torch.testing.assert_close(optimizer.grad_norm(chosen), expected)
            torch.testing.assert_close(optimizer.clip_grad_norm(0.1, chosen), expected)
            for each in optimizer, reference:
                each.step()
                each.zero_grad()
        assert_same_weights(model, plain)
        with pytest.raises(sw.ShardwiseError, match="belong to this optimizer"):
            optimizer.grad_norm(plain.parameters())

    run_ranks(3, job, transport=transport)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("amsgrad", True),
        ("dtype", torch.float16),
        ("param_sync_dtype", torch.float16),
        ("average_grad_sync", False),
        ("store_params", False),
        ("with_scaled_states", True),
        ("capturable", True),
    ],
)
def test_arguments_that_change_results_are_refused(name, value):
    with pytest.raises(sw.ShardwiseError, match=f"cannot honour {name}={value}"):
        DistributedFusedAdam(small_model(dtype=torch.bfloat16).parameters(), **{name: value})


def test_arguments_that_tune_speed_are_logged_once(caplog):
    def job(world):
        for options in {}, {"pipeline_size": 3}, {"pipeline_size": 4, "nccl_ub": True}:
            DistributedFusedAdam(small_model().parameters(), **options)
        return [record.message.split("`")[1] for record in caplog.records]

    assert run_ranks(2, job) == [["pipeline_size", "nccl_ub"], []]
