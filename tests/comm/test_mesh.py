"""The mesh's axes and groups, and `world.mesh` for the user's own collectives."""

import dataclasses
import pickle

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.support import devices
from tests.support.ranks import run_ranks

AXES = "replicate", "shard", "expert", "context", "tensor"
DATA = "replicate", "shard", "expert"


def ranks_of(group):
    return dist.get_process_group_ranks(group.process_group)


@pytest.mark.parametrize(
    ("shape", "start"),
    [
        ((1, 1, 1, 1, 1), "gloo"),
        ((1, 2, 1, 1, 1), "adopted"),
        ((2, 1, 1, 1, 2), "gloo"),
        ((1, 1, 2, 2, 1), "gloo"),
        ((1, 2, 1, 1, 2), "simulated"),
    ],
)
def test_collectives_and_dtensors_work_on_the_worlds_mesh(shape, start):
    grid = torch.arange(torch.Size(shape).numel()).view(shape)
    size = grid.numel()

    def job(rank):
        devices.enter_rank(rank, size, start)
        if start == "adopted":
            dist.init_process_group("gloo")
        names = "expert_parallel", "context_parallel", "tensor_parallel"
        world = sw.init(device="cpu", replicas=shape[0], **dict(zip(names, shape[2:], strict=True)))
        mesh, place = world.mesh, (grid == rank).nonzero()[0].tolist()
        assert (mesh.mesh_dim_names, mesh.shape) == (AXES, shape)
        assert mesh.device_type == world.device.type
        assert mesh is world.mesh
        for dim, axis in enumerate(AXES):
            total = torch.tensor([float(rank)], device=world.device)
            dist.all_reduce(total, group=mesh[axis].get_group())
            assert total.item() == grid.sum(dim, keepdim=True).expand(shape)[tuple(place)]
            assert mesh[axis].get_local_rank() == place[dim]
        assert [world.expert_rank, world.context_rank, world.tensor_rank] == place[2:]
        assert (world.expert_size, world.context_size, world.tensor_size) == shape[2:]
        assert mesh[DATA].mesh.flatten().tolist()[world.data_rank] == rank
        full = torch.arange(12.0, device=world.device).view(4, 3)
        for each, placements in (mesh, [Shard(0)] * 5), (mesh[DATA[:2]], [Replicate(), Shard(0)]):
            spread = distribute_tensor(full, each, placements)
            assert torch.equal((2 * spread).full_tensor(), 2 * full)

    devices.prepare(start)
    run_ranks(size, job, transport=None, timeout=120)


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"tensor_parallel": 2}])
def test_one_rank_alone_can_read_the_mesh(options):
    def job(rank):
        world = sw.init(device="cpu", **options)
        if rank == 1:
            before = current_mesh().all.exchanges
            assert len(world.mesh.get_all_groups()) == 5
            assert current_mesh().all.exchanges == before
        count = torch.ones(1)
        dist.all_reduce(count, group=dist.new_group())  # the ranks still agree on its name
        return count.item()

    assert run_ranks(4, job, transport=None) == [4] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_parallel": 3}, "context_parallel=3 does not fit a job of 4 ranks"),
        ({"context_parallel": 4, "tensor_parallel": 2}, "of 2 tensor-parallel groups"),
        ({"context_parallel": 2, "expert_parallel": 4}, "of 2 data-parallel ranks"),
        ({"expert_parallel": 2, "replicas": 4}, "of 2 expert-parallel groups"),
        ({"expert_parallel": True}, "expert_parallel=True does not fit"),
    ],
)
def test_axes_that_do_not_divide_the_ranks_are_refused(options, message):
    def job(rank):
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.init(device="cpu", **options)

    run_ranks(4, job, transport=None)


def test_a_world_is_still_plain_data():
    def job(world):
        mesh, fields = world.mesh, dataclasses.asdict(world)
        assert sw.World(**fields) == sw.World(*fields.values()) == dataclasses.replace(world)
        assert pickle.loads(pickle.dumps(world)).mesh is mesh
        assert "mesh" not in repr(world)
        with pytest.raises(sw.ShardwiseError, match="has no mesh"):
            _ = dataclasses.replace(world, rank=1).mesh
        dist.destroy_process_group()
        with pytest.raises(sw.ShardwiseError, match="has no mesh"):
            _ = world.mesh
        assert not dist.is_initialized()

    run_ranks(1, job)


def test_axes_give_sizes_coordinates_and_groups_among_fake_ranks_and_tensors():
    def job(_):
        dist.init_process_group("fake", rank=15, world_size=24, store=FakeStore())
        with FakeTensorMode():
            world, mesh = sw.init(device="cpu", replicas=2, tensor_parallel=3), current_mesh()
            assert world.mesh["shard"].size() == 4
            assert [mesh.coordinate((axis,)) for axis in AXES] == [1, 1, 0, 0, 0]
            assert [mesh.size(axes) for axes in (DATA, AXES, ())] == [8, 24, 1]
            assert (world.data_rank, world.data_size, mesh.sharding().rank) == (5, 8, 1)
            assert ranks_of(mesh.group(("tensor", "replicate"))) == [3, 4, 5, 15, 16, 17]
            assert ranks_of(mesh.sharding()) == [12, 15, 18, 21]
            assert ranks_of(mesh.tensor(2)) == [14, 15]
            assert mesh.group(AXES) is mesh.all
            with pytest.raises(ValueError, match="not among"):
                mesh.group(("pipeline",))
            for shard, average in (("replicate",), DATA), (DATA, ("shard",)):
                with pytest.raises(ValueError, match="innermost"):
                    mesh.group_for(shard, average)

    run_ranks(1, job, transport=None)


def test_buckets_can_be_sharded_along_different_axes_and_averaged_along_the_same():
    def job(rank):
        sw.init(device="cpu", replicas=2)
        mesh, full = current_mesh(), torch.arange(8.0)
        assert mesh.group_for(("shard",), DATA) is mesh.sharding()
        assert mesh.group_for(DATA, DATA) is mesh.batch() is mesh.sharding().with_replicas
        shards = []
        for axes in (), ("shard",), DATA:
            group = mesh.group_for(axes, DATA)
            shard = torch.empty(8 // group.size)
            group.reduce_scatter("mean", shard, full + 2 * rank, False).wait()
            assert group.all_gather_object("all", rank) == [0, 1, 2, 3]
            shards.append(shard.tolist())
        return shards

    for rank, shards in enumerate(run_ranks(4, job, transport=None)):
        mean = torch.arange(8.0) + 3
        assert shards == [mean.chunk(count)[rank % count].tolist() for count in (1, 2, 4)]
