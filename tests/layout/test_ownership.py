"""Ownership against the plain list of each index's owner."""

import math
import random
from itertools import pairwise

import torch

from shardwise._layout.ownership import Ownership, after_reshape


def owners(ownership):
    return [rank for rank, length in ownership.runs for _ in range(length)]


def from_owners(ranks):
    return Ownership.of((rank, 1) for rank in ranks)


def test_balanced_and_chunked_cut_as_torch_does():
    for size in range(1, 12):
        for ranks in range(1, 6):
            indices = torch.arange(size)
            for ours, parts in (
                (Ownership.balanced(size, ranks), indices.tensor_split(ranks)),
                (Ownership.chunked(size, ranks), indices.chunk(ranks)),
            ):
                assert owners(ours) == [rank for rank, part in enumerate(parts) for _ in part]


def test_arithmetic_matches_lists():
    rng = random.Random(0)
    for _ in range(200):
        ranks = rng.choices(range(3), k=rng.randrange(9))
        ownership, (first, stop) = from_owners(ranks), rng.choices(range(9), k=2)
        assert ownership.between(first, stop) == from_owners(ranks[first:stop])
        assert ownership + ownership == from_owners(ranks * 2)
        assert ownership.stretched(2) == from_owners(rank for rank in ranks for _ in range(2))
        for rank, start, stored, length in ownership.placed():
            assert ranks[start : start + length] == [rank] * length
            assert ranks[:start].count(rank) == stored


def spread(ownership, shape, dim):
    """Each element's owner, in memory order."""
    line = torch.tensor(owners(ownership)).view(-1, *[1] * (len(shape) - dim - 1))
    return line.expand(shape).flatten().tolist()


def test_a_reshape_keeps_every_element_with_its_owner():
    rng, kept = random.Random(0), 0
    for _ in range(1000):
        factors = rng.choices([1, 2, 2, 3, 5], k=5)
        shape = (factors[0], factors[1] * factors[2], factors[3] * factors[4])
        if rng.random() < 0.5:
            rng.shuffle(factors)
        cuts = [0, *sorted(rng.choices(range(6), k=rng.randrange(4))), 5]
        new_shape = tuple(math.prod(factors[a:b]) for a, b in pairwise(cuts))
        dim = rng.randrange(3)
        ownership = Ownership.balanced(shape[dim], rng.randint(1, 4))
        if found := after_reshape(shape, dim, ownership, new_shape):
            kept += 1
            assert spread(found[1], new_shape, found[0]) == spread(ownership, shape, dim)
    assert kept > 500


def test_heads_stay_split_only_if_no_rank_cuts_one():
    assert after_reshape((2, 12), 1, from_owners([0] * 8 + [1] * 4), (2, 3, 4)) == (
        1,
        from_owners([0, 0, 1]),
    )
    assert after_reshape((2, 12), 1, Ownership.balanced(12, 2), (2, 3, 4)) is None
