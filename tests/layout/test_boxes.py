import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise._layout.boxes import Box, boxes_of_run

SHAPES = st.lists(st.integers(0, 5), max_size=4).map(tuple)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def numbered(shape):
    return torch.arange(math.prod(shape)).view(shape), Box((0,) * len(shape), shape)


def ordered_pair(data, most):
    return sorted(data.draw(st.integers(0, most)) for _ in range(2))


@seeded
@given(SHAPES, st.data())
def test_a_run_is_a_few_boxes_with_its_elements_in_order(shape, data):
    numbers, whole = numbered(shape)
    start, stop = ordered_pair(data, numbers.numel())
    boxes = list(boxes_of_run(shape, start, stop))
    found = [n for box in boxes for n in numbers[box.within(whole)].flatten().tolist()]
    assert found == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@seeded
@given(SHAPES, st.data())
def test_an_overlap_holds_the_elements_of_both(shape, data):
    numbers, whole = numbered(shape)

    def draw():
        spans = [ordered_pair(data, size) for size in shape]
        box = Box(tuple(a for a, _ in spans), tuple(b - a for a, b in spans))
        return box, numbers[box.within(whole)]

    (first, ours), (second, theirs) = draw(), draw()
    overlap = first.overlap(second)
    found = ours[overlap.within(first)].flatten().tolist() if overlap else []
    assert found == sorted(set(ours.flatten().tolist()) & set(theirs.flatten().tolist()))
    assert (overlap is None) == (not found)
