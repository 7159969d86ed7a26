"""Split parameters whose parts are sharded in turn: reads, edits, copies and custom functions."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.engine.test_tensor_parallel import on_grid, split_model
from tests.params.checks import case
from tests.support.training import (
    Product,
    assert_same_gradients,
    assert_same_weights,
    loss_of,
    sgd,
    sharded,
    small_model,
    train,
)


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_reads_edits_and_copies(transport):
    def job(world):
        for stage in 2, 3:
            plain, (model, _) = small_model(), sharded(split_model(), stage=stage)
            twin = copy.deepcopy(model)
            loss_of(model, [world.data_rank]).backward()
            loss_of(plain, range(world.data_size)).backward()
            results = []
            for each in model, plain:
                weight = each[0].weight
                with torch.no_grad():
                    weight.add_(weight.grad, alpha=0.5)
                    weight[30] = weight.grad[1]
                    weight.grad[2].zero_()
                    results.append([weight.norm(), weight.tolist(), (weight.grad.T @ weight).sum()])
            with case(f"stage {stage}"):
                torch.testing.assert_close(*results)
                assert_same_weights(model, plain)
                assert_same_gradients(model, plain)
                torch.testing.assert_close(loss_of(twin, [0]), loss_of(small_model(), [0]))
                assert_same_weights(twin, small_model(), 0)

    on_grid(job, transport=transport)


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_a_custom_function_saves_a_split_weight_at_stage_3(transport):
    def with_function(model, recompute):
        def product(inputs):
            return Product.apply(inputs.mul(2).add_(1), model[2].weight)

        def recomputed(inputs):
            return checkpoint(product, inputs, use_reentrant=False)

        model[2].forward = recomputed if recompute else product
        return model

    def job(world):
        for recompute in False, True:
            plain = with_function(small_model(), recompute)
            model, optimizer = sharded(with_function(split_model(), recompute))
            train(model, optimizer, [world.data_rank])
            train(plain, sgd(plain.parameters()), range(world.data_size))
            assert_same_weights(model, plain, 1e-5)
        model, optimizer = sharded(with_function(split_model(), False))
        loss = loss_of(model, [world.data_rank])
        train(model, optimizer, [world.data_rank], steps=1)
        with pytest.raises(sw.ShardwiseError, match="modified"):
            loss.backward()

    on_grid(job, transport=transport)
