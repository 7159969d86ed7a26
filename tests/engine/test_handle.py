import math

import pytest
import torch
from torch import nn
from torch.utils._foreach_utils import _foreach_supported_types

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._grads.sharded_grad import ShardedGrad
from shardwise._torch import wrappers
from tests.support.comparison import at_both_stages, compare, each_step
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_gradients, loss_of, sharded, small_model

READINGS = (
    torch.norm,
    torch.mean,
    torch.min,
    torch.count_nonzero,
    lambda grad: grad.data.norm(1).item(),
    lambda grad: grad.detach().float().flatten().abs().max(),
    lambda grad: grad.square().sum(dtype=torch.float64),
    lambda grad: grad.isfinite().all(),
    lambda grad: (grad > 0).any(),
    lambda grad: grad[0].tolist(),
    lambda grad: grad.sum(0),
    lambda grad: torch.cat([grad, grad]),
    lambda grad: torch.zeros(grad.shape).add_(grad),
)


def after_backward(world, stage):
    plain, (model, optimizer) = small_model(), sharded(small_model(), stage=stage)
    loss_of(plain, range(world.size)).backward()
    loss_of(model, [world.rank]).backward()
    return plain, model, optimizer


@at_both_stages
def test_readings_are_those_of_the_whole_gradient(world, stage):
    plain, model, _ = after_backward(world, stage)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_same_gradients(model, plain)
            for read in READINGS:
                for name in "2.weight", "4.bias":
                    got, expected = (read(m.get_parameter(name).grad) for m in (model, plain))
                    torch.testing.assert_close(got, expected, rtol=1e-6, atol=1e-6)


@at_both_stages
def test_clipping_in_any_norm(world, stage):
    for order in 2, 1, 3.5, 0, math.inf, -math.inf:
        plain, model, optimizer = after_backward(world, stage)
        for limit in 0.1, 0.01:
            expected = nn.utils.clip_grad_norm_(plain.parameters(), limit, order)
            torch.testing.assert_close(optimizer.clip_grad_norm_(limit, order), expected)
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.005, order)
        got = nn.utils.clip_grad_norm_(model.parameters(), 0.005, order)
        torch.testing.assert_close(got, expected)
        assert_same_gradients(model, plain, tolerance=1e-7)


def test_edits_that_differ_between_ranks_are_refused():
    def job(world):
        # A scalar on an accelerator gets a warning instead, since reading it would stall.
        scalar = torch.tensor(world.rank, device="cpu")
        factors = world.rank, scalar, torch.full((13,), world.rank)
        for stage, factor in [(1, world.rank), *((2, each) for each in factors)]:
            _, model, optimizer = after_backward(world, stage=stage)
            with pytest.raises(sw.DivergenceError, match="same"):
                model[0].weight.grad.mul_(factor)
                optimizer.step()

    run_ranks(2, job)


def test_a_norm_waits_for_ranks_with_more_backward_passes():
    @each_step
    def uneven(model, optimizer, ranks, step):
        loss_of(model, ranks, step).backward()
        if 1 in ranks:
            (loss_of(model, [1], 10) / len(ranks)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    run_ranks(2, compare, 2, uneven)


@at_both_stages
def test_a_sparse_tensor_can_be_added(world, stage):
    plain, model, _ = after_backward(world, stage)
    for each in plain, model:
        grad = each.get_parameter("2.weight").grad
        grad.add_(torch.eye(*grad.shape).to_sparse())
    assert_same_gradients(model, plain)


@at_both_stages
def test_a_handle_can_become_the_data_of_another_tensor(world, stage):
    results = []
    for model in after_backward(world, stage)[:2]:
        param, square, other = model[2].weight, torch.zeros(1), torch.zeros(23, 37)
        square.data = param.grad.data**2
        param.data = -0.01 * param.grad + param.data
        param.grad = param.grad + 0.5 * param.data
        other.data = param.grad
        param.data, other.data = other.data, param.data
        results.append([square, other, param.detach().clone()])
    torch.testing.assert_close(*results)


def test_torch_knows_sharded_gradients_from_the_first_until_the_world_ends():
    def installed():
        operator = "aten::_has_compatible_shallow_copy_type"
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(operator, "PythonTLSSnapshot")
        is_guarded = has_kernel and ShardedGrad in wrappers._data_listeners()[0]
        return _foreach_supported_types.count(ShardedGrad), is_guarded

    def job(world):
        seen = []
        for stage in 1, 2, 3:
            sharded(small_model(), stage=stage)
            seen.append(installed())
        current_mesh().close("The test ends it.")
        return [*seen, installed()]

    assert run_ranks(1, job) == [[(0, False), (1, True), (1, True), (0, True)]]  # the kernel stays
