"""Large host buffers are reused, and never at the price of a higher peak."""

import pytest

from shardwise._memory import spares as pool

PAGE = 4096


@pytest.fixture
def made(monkeypatch):
    """The size of each new mapping."""
    sizes, make = [], pool.new_mapping
    monkeypatch.setattr(pool, "new_mapping", lambda size: sizes.append(size) or make(size))
    return sizes


def held(spares):
    return sum(map(len, spares._mappings)) // PAGE


def test_a_steady_step_maps_nothing(made):
    spares = pool.Spares()
    for _ in range(3):
        large = spares.lease(10 * PAGE)
        for _ in range(5):
            blocks = [spares.lease(2 * PAGE) for _ in range(3)]
            del blocks
        del large
        spares.end_step()
    assert made == [10 * PAGE] + [2 * PAGE] * 3


def test_spare_buffers_never_raise_the_peak():
    spares = pool.Spares()
    for pages in 10, 3, 4, 9, 2:
        spares.lease(pages * PAGE)
        assert held(spares) <= 10


def test_what_a_step_did_not_use_is_let_go():
    spares = pool.Spares()
    spares.lease(10 * PAGE)
    spares.end_step()
    assert held(spares) == 10
    spares.end_step()
    assert held(spares) == 0
