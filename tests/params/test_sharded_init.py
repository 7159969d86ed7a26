"""Models that are partitioned as they are built."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.params.checks import all_sharded, assert_same_bits, case, on_both_paths, refused
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_weights,
    loss_of,
    one_process,
    sharded,
    small_model,
    train,
)


class Habits(nn.Module):
    """Initialises its layers late, through views, and from each other."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 5, padding_idx=2)
        first_row = self.table.weight.data[0]
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
        self.head = nn.Linear(5, 11)
        self.head.weight = self.table.weight
        self.count = nn.Parameter(torch.arange(3), requires_grad=False)
        self.extra = nn.ParameterList([torch.randn(()), torch.randn(0, 3), torch.randn(3, 7).T])
        first_row.fill_(3)
        for layer in self.layers:
            nn.init.orthogonal_(layer.weight)
            layer.bias.data[1:3] = torch.rand(2)
        self.layers[0].weight.data = self.layers[1].weight.data * 2
        nn.init.trunc_normal_(self.layers[2].weight, a=-0.1, b=0.1)


MODELS = {
    "habits": Habits,
    "copied layers": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(6, 2, 7, batch_first=True), 3
    ),
    "transformer": lambda: nn.Transformer(6, 2, 2, 1, 7, batch_first=True),
    "a copy": lambda: copy.deepcopy(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7))),
    "lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 5, 3)),
    "old weight_norm": lambda: nn.utils.weight_norm(nn.LSTM(3, 5, 2), "weight_ih_l0"),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.GRU(3, 5), "weight_ih_l0"),
    "cast inside": lambda: small_model(dtype=torch.float64),
    "from meta": lambda: _from_meta(),
}


def _from_meta():
    model = nn.Sequential(*(nn.Linear(3, 3, device="meta") for _ in range(3)))
    for layer in model.to_empty(device="cpu"):
        layer.reset_parameters()
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("size", "transport"), [(1, "gloo"), (2, "lazy"), (3, "shared")])
def test_weights_have_the_bits_of_ordinary_construction_on_rank_zero(size, transport):
    def job(world):
        for name, make in MODELS.items():
            for dtype in None, torch.bfloat16:
                with case((name, dtype)):
                    torch.manual_seed(world.rank)
                    with sw.sharded_init(dtype=dtype):
                        model = make()
                    torch.manual_seed(0)
                    plain = make()
                    for param in plain.parameters():
                        if dtype and param.is_floating_point():
                            param.data = param.data.to(dtype)
                    assert all(
                        sw.is_sharded(p) == p.is_floating_point() for p in model.parameters()
                    )
                    assert not any("__deepcopy__" in vars(p) for p in model.parameters())
                    sw.shard(model, None)
                    assert_same_bits(model, plain)

    run_ranks(size, job, transport=transport)


def test_it_starts_the_group_and_leaves_later_modules_alone():
    def job(rank):
        with pytest.raises(KeyError), sw.sharded_init():
            unfinished = nn.Linear(3, 5)
            raise KeyError
        assert dist.get_world_size() == 2
        assert type(copy.deepcopy(unfinished).weight) is nn.Parameter
        with sw.sharded_init(dtype=torch.float64):
            with sw.sharded_init(dtype=torch.float16):
                inner = small_model()
            with sw.sharded_init():
                plain_inner = nn.Linear(3, 5)
            outer = nn.Linear(3, 5)
            assert torch.tensor([3]).dtype == torch.int64
        assert all(map(all_sharded, (inner, plain_inner, outer)))
        assert {param.dtype for param in inner.parameters()} == {torch.float16}
        assert plain_inner.weight.dtype == outer.weight.dtype == torch.float64
        assert all(type(param) is nn.Parameter for param in small_model().parameters())

    run_ranks(2, job, transport=None)


def test_only_the_latest_parameters_are_whole():
    def job(world):
        with sw.sharded_init():
            layers = nn.ModuleList([nn.Linear(5, 5)])
            for _ in range(4):
                layers += [nn.Linear(5, 5), copy.deepcopy(layers[-1])]
                assert sum(not sw.is_sharded(param) for param in layers.parameters()) <= 2

    run_ranks(2, job)


@on_both_paths
def test_cast_call_and_then_shard_at_every_stage(transport):
    def job(world):
        for stage in 1, 2, 3:
            with sw.sharded_init():
                model = small_model(seed=world.rank)
            identities = list(map(id, model.parameters()))
            plain = small_model(dtype=torch.float64)
            assert torch.equal(loss_of(model.double().to("cpu"), [1]), loss_of(plain, [1]))
            assert all_sharded(model.float())
            assert list(map(id, model.parameters())) == identities
            train(*sharded(model, stage=stage), [world.rank])
            assert_same_weights(model, one_process(world.size))

    run_ranks(3, job, transport=transport)


@pytest.mark.parametrize(("size", "replicas"), [(3, 1), (4, 2)])
def test_shard_sends_only_what_changes_owner(size, replicas):
    def job(rank):
        world = sw.init(device="cpu", shared_memory=False, replicas=replicas)
        groups = {current_mesh().sharding(), current_mesh().sharding().with_replicas}
        for stage in 3, 2:
            with sw.sharded_init():
                model = small_model(seed=rank)
            before = sum(group.bytes_sent for group in groups)
            _, optimizer = sharded(model, stage=stage)
            sent = sum(group.bytes_sent for group in groups) - before
            if stage == 3:  # gathering would send a slice to each other rank
                assert sent <= 1.2 * optimizer.stats()["weight_bytes"]
            assert_same_weights(train(model, optimizer, [rank]), one_process(world.size))

    run_ranks(size, job, transport=None)


def test_another_memory_format_and_the_meta_device():
    def job(world):
        models = []
        for building in sw.sharded_init(), contextlib.nullcontext():
            torch.manual_seed(0)
            with building:
                models.append(nn.Conv2d(3, 5, 3))
            models[-1].to(memory_format=torch.channels_last)
        model, plain = models
        assert all_sharded(model)
        assert model.weight.stride() == plain.weight.stride()
        assert_same_bits(model, plain)
        assert type(model.to("meta").weight) is nn.Parameter

    run_ranks(2, job)


def test_mistakes_are_named():
    def job(world):
        with refused("floating-point"), sw.sharded_init(dtype=torch.int8):
            pass
        with refused("after the `sharded_init`"), sw.sharded_init():
            sharded(small_model())
        with pytest.raises(sw.DivergenceError), sw.sharded_init():
            _kept = nn.Linear(3, 5 + world.rank)

    run_ranks(2, job)
