import concurrent.futures

import pytest
import torch.distributed as dist

import shardwise as sw
from shardwise._comm.launcher import fresh_keys


def test_each_attempt_gets_keys_of_its_own_whatever_an_earlier_one_left():
    store = dist.HashStore()

    def attempt(rank):
        return fresh_keys(store, rank, 3, timeout=60).add("came", 1)

    for _ in range(2):
        store.add("shardwise/tickets", 1)  # a rank that was killed while it waited
        with pytest.raises(sw.RankLostError, match="Only 1 of 3 ranks"):
            fresh_keys(store, 0, 3, timeout=0.01)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert sorted(pool.map(attempt, range(3))) == [1, 2, 3]
