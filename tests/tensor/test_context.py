"""Context parallelism trains ten families as one process does.

SHARDWISE_ALL_CASES=1 runs every family on every layout, at every stage.
"""

import functools

import pytest

from tests.support.sampling import EVERYTHING
from tests.tensor.context_cases import FAMILIES, on_ranks, trains_alike

LAYOUTS = {
    "3": (3, {"context_parallel": 3}),
    "4": (4, {"context_parallel": 4}),
    "2 x 2 data": (4, {"context_parallel": 2}),
    "2 x 2 tensor": (4, {"context_parallel": 2, "tensor_parallel": 2}),
    "2": (2, {"context_parallel": 2}),
}


def family_matches(family, stage, world):
    shapes = [(11, "padded"), (7, "packed"), (2, "full")][: 3 if world.context_size > 2 else 2]
    report = trains_alike(world, family, shapes, stage=stage)
    assert report.cuts
    if family == "mamba":
        assert set(report.methods) == {"convolution", "scan"}
    elif world.tensor_size == 1:
        assert not report.gathers, str(report)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_families_match_one_process(layout):
    size, options = LAYOUTS[layout]
    turn = list(LAYOUTS).index(layout)
    checks = [
        functools.partial(family_matches, family, stage)
        for number, family in enumerate(FAMILIES)
        for stage in (1, 2, 3)
        if EVERYTHING or (stage == 1 + (number + turn) % 3 and number % len(LAYOUTS) == turn)
    ]
    on_ranks(size, checks, **options)
