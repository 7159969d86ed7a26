"""Update strategies follow each bucket's own group, and gather state as one process holds it."""

import pytest
import torch
from torch import optim

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._grads.gradients import AveragedElsewhere
from shardwise._optim.state_dict import whole_state_dict
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.build import Placement
from shardwise._settings import Settings
from tests.support.ranks import run_ranks
from tests.support.training import loss_of, small_model, train

KINDS = optim.AdamW, optim.Adafactor  # one for each strategy


def assert_whole_state(adapter, reference):
    """Every rank calls it."""
    everyone = current_mesh().all
    state = whole_state_dict(everyone, adapter)["state"]
    expected = reference.state_dict()["state"] if everyone.rank == 0 else {}
    torch.testing.assert_close(state, expected, rtol=1e-10, atol=1e-10)


def test_the_buckets_of_one_optimizer_may_have_different_groups():
    def compare(world, kind):
        mesh, settings = current_mesh(), Settings(stage=1)
        model, plain = small_model(dtype=torch.float64), small_model(dtype=torch.float64)
        optimizer, reference = kind(model.parameters()), kind(plain.parameters())
        train(model, optimizer, [0], steps=1)  # so that there is state to shard
        train(plain, reference, [0], steps=1)
        pair, in_pairs = mesh.tensor(2), {*model[2].parameters(), *model[3].parameters()}
        adapter = OptimizerAdapter(optimizer, mesh.all, world.device, settings, [0] * world.size)
        placement = Placement(
            mesh,
            lambda param: pair if param in in_pairs else mesh.all,
            world.device,
            settings.bucket_size(False),
            dtype_of=lambda param: param.dtype,
            is_trained=lambda param: True,
        )
        gradients = AveragedElsewhere(mesh.all)
        gradients.add(placement.replicate({p: name for name, p in model.named_parameters()}))
        adapter.add(list(adapter.groups()))

        for each in model, plain:
            loss_of(each, [1]).backward()
        reference.step()
        with torch.no_grad():
            adapter.update(adapter.groups(), gradients)
        for sparam, expected in zip(adapter.groups(), plain.parameters(), strict=True):
            torch.testing.assert_close(sparam.bucket.master_shard(sparam), sparam.cut(expected))
        assert_whole_state(adapter, reference)

    run_ranks(4, lambda world: [compare(world, kind) for kind in KINDS])


@pytest.mark.parametrize("layout", [{"tensor_parallel": 2}, {"replicas": 2}], ids=str)
def test_whole_state_is_that_of_one_process(layout):
    def job(_rank):
        world = sw.init(device="cpu", **layout)
        for kind in KINDS:
            model, plain = small_model(dtype=torch.float64), small_model(dtype=torch.float64)
            if world.tensor_size > 1:
                sw.tensor_parallel(model, {"0.weight": 0, "0.bias": 0, "2.weight": 1})
            optimizer = sw.shard(model, kind(model.parameters()), stage=2, bucket_mb=0.004)
            reference = kind(plain.parameters())
            train(model, optimizer, [world.data_rank])
            train(plain, reference, range(world.data_size))
            assert_whole_state(optimizer._engine.adapters[0], reference)

    run_ranks(4, job, transport=None)


def test_a_trainable_parameter_that_is_not_known_is_refused():
    def job(world):
        model = small_model()
        optimizer = sw.shard(model, optim.SGD(model.parameters()), stage=1)
        (adapter,) = optimizer._engine.adapters
        first, *known = adapter.groups()
        with pytest.raises(sw.ShardwiseError, match="was not sharded with it"):
            adapter.groups(known)
        first.param.requires_grad_(False)
        assert list(adapter.groups(known)) == known

    run_ranks(1, job)
