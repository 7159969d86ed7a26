"""Any mix of manual splits trains as one process does."""

import random
from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._layout.ownership import Ownership
from shardwise._tensor.split import Split
from tests.support.ranks import run_ranks
from tests.tensor.checks import assert_close, assert_same_model, in_one_group, with_splits
from tests.tensor.models import SmallNet, assert_trains_alike, build


def mixed_classifier(world):
    plain = build("classifier")
    dims = {
        "bert.embeddings.word_embeddings.weight": 0,
        "bert.embeddings.position_embeddings.weight": -1,
        "bert.embeddings.token_type_embeddings.weight": 0,  # two rows
        "classifier.weight": -1,
    }
    assert_trains_alike(with_splits(plain, dims), plain)


def random_splits(world, make_model, seed):
    """Every matrix, and half of the vectors."""
    rng, plain = random.Random(seed * 10 + world.size), make_model()
    dims = {
        name: rng.randrange(param.dim())
        for name, param in plain.named_parameters()
        if param.dim() > 1 or rng.random() < 0.5
    }
    assert_trains_alike(with_splits(plain, dims), plain, steps=2)


def layers_without_rules(world):
    """They gather, and their own writes, such as max_norm's, reach the parts."""
    torch_layers = [
        (nn.Embedding(7, 3, max_norm=0.5), torch.tensor([1, 1, 6])),
        (nn.Sequential(nn.Conv1d(3, 5, 2), nn.BatchNorm1d(5)), torch.randn(2, 3, 4).double()),
        (nn.utils.parametrizations.weight_norm(nn.Linear(3, 5)), torch.randn(2, 3).double()),
    ]
    for plain, x in torch_layers:
        model = with_splits(plain.double(), {name: 0 for name, _ in plain.named_parameters()})
        for each in (model, plain):
            each(x).sin().sum().backward()
        assert_same_model(model, plain)


def the_first_ranks_values_win(world):
    param = nn.Parameter(torch.arange(6.0).view(2, 3) + world.rank)
    sw.split(param, 1)
    assert isinstance(param, nn.Parameter)
    assert param.shape == (2, 3)
    assert torch.equal(
        param.local_tensor, torch.arange(6.0).view(2, 3).tensor_split(world.size, 1)[world.rank]
    )
    assert_close([param], [torch.arange(6.0).view(2, 3)])


@pytest.mark.parametrize(
    ("size", "transport"), [(1, "shared"), (2, "gloo"), (3, "lazy"), (4, "shared")]
)
def test_manual_splits(size, transport):
    family = ["t5", "gpt2", "llama", "classifier"][size - 1]
    in_one_group(
        size,
        the_first_ranks_values_win,
        mixed_classifier,
        layers_without_rules,
        *(partial(random_splits, make_model=SmallNet, seed=seed) for seed in range(5)),
        partial(random_splits, make_model=partial(build, family), seed=0),
        transport=transport,
    )


def test_a_large_tensor_is_joined_in_rounds():
    def job(_rank):
        sw.init(tensor_parallel=3, device="cpu")
        whole = torch.arange(7 * 13 * 5003 * 11, dtype=torch.int32).view(7, 13, 5003, 11)
        runs = [(0, 1000), (1, 3), (0, 4000)]  # the last rank has no part
        split = Split(current_mesh().tensor(), 2, Ownership.of(runs))
        before = split.group.collectives
        assert torch.equal(split.gather(split.scatter(whole), "join"), whole)
        return split.group.collectives - before

    assert run_ranks(3, job, transport=None) == [8] * 3
