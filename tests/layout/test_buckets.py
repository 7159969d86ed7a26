from hypothesis import given
from hypothesis import strategies as st

from shardwise._layout.buckets import ALIGNMENT, BucketLayout, aligned, pack
from shardwise._layout.owners import assign_owners

SIZES = st.lists(st.integers(0, 700), max_size=12)
RANKS = st.integers(1, 9)


@given(SIZES, RANKS)
def test_every_element_has_one_owner_and_one_place(sizes, ranks):
    layout, places = BucketLayout(sizes, ranks), []
    for index, size in enumerate(sizes):
        elements = []
        for rank in range(ranks):
            in_tensor, in_shard, length = layout.shard_range(index, rank)
            assert in_tensor % ALIGNMENT == in_shard % ALIGNMENT == 0
            assert in_shard + length <= layout.shard_size
            elements += range(in_tensor, in_tensor + length)
            places += [(rank, in_shard + offset) for offset in range(length)]
        assert elements == list(range(size))
    assert len(set(places)) == len(places)
    assert layout.shard_size <= sum(map(aligned, sizes)) / ranks + ALIGNMENT


@given(SIZES, st.integers(0, 2000))
def test_buckets_keep_the_order_and_the_capacity(sizes, capacity):
    buckets = pack(sizes, capacity)
    assert [index for bucket in buckets for index in bucket] == list(range(len(sizes)))
    for bucket in buckets:
        assert len(bucket) == 1 or sum(aligned(sizes[index]) for index in bucket) <= capacity


@given(SIZES, RANKS)
def test_owners_differ_by_at_most_one_tensor(sizes, ranks):
    loads = [0] * ranks
    owned = list(zip(sizes, assign_owners(sizes, loads), strict=True))
    assert loads == [sum(size for size, owner in owned if owner == r) for r in range(ranks)]
    assert max(loads) - min(loads) <= max(sizes, default=0)
