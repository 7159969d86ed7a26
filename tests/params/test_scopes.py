"""Forward passes that take unusual paths through a partitioned model."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._params.stage3.runtime import runtime
from tests.params.checks import all_sharded, case, on_both_paths
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_gradients,
    assert_same_weights,
    batch,
    loss_of,
    one_process,
    sharded,
    small_model,
    train,
)

LAYERS = {
    "encoder": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(6, 2, 7, dropout=0, batch_first=True), 2
    ),
    "lstm": lambda: nn.LSTM(6, 5, 2),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 5)),
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(6, 5)),
    "batch_norm": lambda: nn.Sequential(nn.Conv1d(3, 5, 3), nn.BatchNorm1d(5).eval()),
}


@on_both_paths
def test_layers_that_read_weights_in_their_own_ways(transport):
    def output(model, rank):
        inputs = torch.randn(2, 3, 6, generator=torch.Generator().manual_seed(rank))
        return model(inputs)[0].sin().mean()

    def job(world):
        for name, make in LAYERS.items():
            with case(name):
                torch.manual_seed(0)
                with sw.sharded_init():
                    model = make()
                torch.manual_seed(0)
                plain = make()
                torch.testing.assert_close(output(model, 0), output(plain, 0))
                sharded(model, units=lambda module: True)
                output(model, world.rank).backward()
                (sum(output(plain, rank) for rank in range(world.size)) / world.size).backward()
                assert_same_gradients(model, plain)
                with torch.no_grad():
                    torch.testing.assert_close(output(model.eval(), 0), output(plain.eval(), 0))

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_training_goes_on_after_a_forward_pass_raised(transport):
    def job(world):
        for error in KeyError, KeyboardInterrupt:

            def fail(*_, error=error):
                raise error

            with case(error):
                model, optimizer = sharded(small_model())
                with model[2].register_forward_pre_hook(fail), pytest.raises(error):
                    loss_of(model, [world.rank])
                train(model, optimizer, [world.rank])
                assert all_sharded(model)
                assert_same_weights(model, one_process(world.size))

    run_ranks(2, job, transport=transport)


def test_function_transforms_inside_gathered():
    def job(world):
        (model, _), point = sharded(small_model()), batch(world.rank)[0][0]
        with sw.gathered(model):
            jacobian = torch.func.jacrev(model)(point)
        assert torch.equal(jacobian, torch.func.jacrev(small_model())(point))

    run_ranks(2, job)


@on_both_paths
def test_submodules_open_nothing_inside_their_block_and_work_on_their_own(transport):
    def build():
        return nn.Sequential(nn.Sequential(small_model(), nn.Tanh()))

    def job(world):
        (model, _), plain, inputs = sharded(build()), build(), batch(world.rank)[0]
        depths = []
        model[0][0][0].register_forward_pre_hook(lambda *_: depths.append(len(runtime._scopes)))
        with torch.no_grad():
            for name in "", "0.0", "0.0.0", "":
                with case(name):
                    actual, expected = (each.get_submodule(name)(inputs) for each in (model, plain))
                    assert torch.equal(actual, expected)
                    assert all_sharded(model)
        assert depths == [2, 1, 1, 2]  # the model and its block, or the module that was called

    run_ranks(2, job, transport=transport)


class PartlyRecomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = small_model()

    def forward(self, inputs):
        return checkpoint(self.layers, inputs, use_reentrant=False)


@on_both_paths
def test_a_checkpoint_inside_a_unit(transport):
    def job(world):
        model, optimizer = sharded(PartlyRecomputed(), units=PartlyRecomputed)
        train(model, optimizer, [world.rank])
        assert_same_weights(model, one_process(world.size, make_model=PartlyRecomputed))

    run_ranks(2, job, transport=transport)
