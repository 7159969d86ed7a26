"""Two hosts of two ranks each."""

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.support.hosts import two_hosts
from tests.support.training import assert_same_weights, one_process, sharded, small_model, train


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"replicas": 2, "tensor_parallel": 2}])
def test_training_matches_one_process(options):
    def job(rank):
        world = sw.init(device="cpu", **options)
        for stage in 1, 2, 3:
            model = small_model(seed=rank)
            if world.tensor_size > 1:
                sw.tensor_parallel(model, example_inputs=torch.zeros(7, 13))
            train(*sharded(model, stage=stage), [world.data_rank])
            assert_same_weights(model, one_process(world.data_size))

    with two_hosts() as hosts:
        hosts.run(job)


@pytest.mark.parametrize(("replicas", "models_sent"), [(2, 1), (1, 3)])
def test_only_what_must_cross_between_hosts_does(replicas, models_sent):
    """Unreplicated, two ranks send two others a quarter each in two gathers and a reduction."""

    def job(rank):
        sw.init(device="cpu", replicas=replicas)
        model = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 1000))
        optimizer = sw.shard(model, torch.optim.SGD(model.parameters()), units=[model])
        current_mesh().all.all_gather_object("start")
        before = hosts.bytes_on_the_cable()
        current_mesh().all.all_gather_object("counted")
        model(torch.ones(1, 1000)).sum().backward()
        optimizer.step()
        current_mesh().all.all_gather_object("end")
        return (hosts.bytes_on_the_cable() - before) / sum(p.nbytes for p in model.parameters())

    with two_hosts() as hosts:
        assert 1 <= hosts.run(job)[0] < models_sent + 0.1


def test_ranks_of_one_host_do_not_use_the_network():
    def loopback_bytes():
        with open("/proc/self/net/dev") as table:
            return next(int(line.split()[1]) for line in table if "lo:" in line)

    def job(rank):
        sw.init(device="cpu")
        whole, before = torch.empty(4 << 20), loopback_bytes()
        current_mesh().all.all_gather("test", whole, torch.full((1 << 20,), float(rank))).wait()
        assert whole.view(4, -1).mean(1).tolist() == [0, 1, 2, 3]
        return loopback_bytes() - before

    with two_hosts() as hosts:
        assert max(hosts.run(job)) < 1 << 20
