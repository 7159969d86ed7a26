"""Large host buffers are reused, and never at the price of a higher peak."""

import random

import pytest

from shardwise._memory import buffer_pool as pool

PAGE = 4096


@pytest.fixture
def made(monkeypatch):
    """The size of each new mapping."""
    sizes, make = [], pool.new_mapping
    monkeypatch.setattr(pool, "new_mapping", lambda size: sizes.append(size) or make(size))
    return sizes


def held(spares):
    return sum(each.size for each in (*spares._leased, *spares._returned, *spares._free)) // PAGE


def test_a_steady_step_maps_nothing(made):
    spares = pool.BufferPool()
    for _ in range(3):
        large = spares.lease(10 * PAGE)
        for _ in range(5):
            blocks = [spares.lease(2 * PAGE) for _ in range(3)]
            del blocks
        del large
        spares.end_step()
    assert made == [10 * PAGE] + [2 * PAGE] * 3


def test_spare_buffers_never_raise_the_peak():
    spares = pool.BufferPool()
    for pages in 10, 3, 4, 9, 2:
        spares.lease(pages * PAGE)
        assert held(spares) <= 10


def test_what_a_step_did_not_use_is_let_go():
    spares = pool.BufferPool()
    spares.lease(10 * PAGE)
    spares.end_step()
    assert held(spares) == 10
    spares.end_step()
    assert held(spares) == 0


def test_a_large_buffer_serves_smaller_ones_in_turn(made):
    spares = pool.BufferPool()
    for _ in range(3):
        spares.lease(40 * PAGE)
        blocks = [spares.lease(3 * PAGE - 1) for _ in range(12)]
        del blocks
        spares.end_step()
    assert made == [40 * PAGE]


def test_few_buffers_are_kept_when_no_step_follows():
    spares = pool.BufferPool()
    buffers = [spares.lease(PAGE) for _ in range(30)]
    del buffers
    assert held(spares) == pool._MOST_FREE


def test_a_part_that_stays_in_use_does_not_keep_the_rest():
    spares = pool.BufferPool()
    spares.lease(10 * PAGE)[:] = b"\1" * 10 * PAGE
    kept = spares.lease(PAGE)
    spares.release()
    assert kept.obj[:] == b"\1" * PAGE + bytes(9 * PAGE)  # pages that went back read as zeros


def test_buffers_in_use_keep_their_contents():
    spares, chance, live = pool.BufferPool(), random.Random(0), {}
    for turn in range(2000):
        mark = chance.randrange(1, 20)
        live[mark] = spares.lease(chance.randrange(1, 12 * PAGE))
        live[mark][:] = bytes([mark]) * len(live[mark])
        for gone in chance.sample(sorted(live), len(live) * (turn % 23 == 0)):
            del live[gone]
        if turn % 7 == 0:
            spares.end_step()
        assert all(bytes(view).count(mark) == len(view) for mark, view in live.items())
