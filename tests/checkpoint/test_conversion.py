"""A traced conversion, stored as JSON and replayed, does what the function does."""

import json

import pytest
import torch

from shardwise._checkpoint.conversion import NotARearrangement, decode_steps, encode_steps, trace
from tests.checkpoint.exports import assert_identical

SHAPES = {"a": (4, 6, 5), "b": (4, 6, 5)}
ORDER = torch.tensor([3, 0, 2, 1])
REARRANGEMENTS = {
    "renamed": lambda a, b: [b, a],
    "experts": lambda a, b: [*(e for half in a.chunk(2, 1) for e in half.contiguous()), *b],
    "fused": lambda a, b: [torch.cat([a, b], dim=-1)],
    "stacked": lambda a, b: torch.stack([a, b], 2).split([1, 3]),
    "transposed": lambda a, b: [a.transpose(1, 2).contiguous(), b.permute(2, 0, 1)],
    "rotary": lambda a, b: [a.view(4, 3, 2, 5).transpose(1, 2).reshape(24, 5), b.flatten()],
    "interleaved": lambda a, b: [torch.cat([a[:, ::2], b[:, 1::2]]), a[:, 1::2], b[:, ::2]],
    "indexed": lambda a, b: [a[ORDER], b.transpose(0, 1).index_select(1, ORDER)],
    "copied twice": lambda a, b: [a.clone()[:1], a.clone()[1:], b],
    "padded": lambda a, b: [torch.cat([a, a.new_zeros(3, 6, 5)]), b],
}


def on_a_state_dict(function):
    return lambda state: {str(n): value for n, value in enumerate(function(**state))}


def stored(function):
    tensors = {name: torch.empty(shape, device="meta") for name, shape in SHAPES.items()}
    return json.loads(json.dumps(encode_steps(trace(on_a_state_dict(function), tensors))))


@pytest.mark.parametrize("case", REARRANGEMENTS)
def test_replaying_and_undoing(case):
    torch.manual_seed(0)
    state = {name: torch.randn(shape[::-1]).permute(2, 1, 0) for name, shape in SHAPES.items()}
    steps, made = decode_steps(stored(REARRANGEMENTS[case]), SHAPES), {}
    for inputs, outputs, layout in steps:
        values = [state[name] for name in inputs]
        made.update(zip(outputs, layout.apply(values) if layout else values, strict=True))
    plain = {name: value.contiguous() for name, value in state.items()}
    assert_identical(made, on_a_state_dict(REARRANGEMENTS[case])(plain))
    for inputs, outputs, layout in steps:
        values = [made[name] for name in outputs]
        values = layout.undo(values, [SHAPES[name] for name in inputs]) if layout else values
        assert_identical(zip(inputs, values, strict=True), {name: state[name] for name in inputs})


OTHERS = {
    "calls aten.add": lambda a, b: [a + 1, b],
    "calls aten._to_copy": lambda a, b: [a.half(), b],
    "calls aten.view.dtype": lambda a, b: [a.view(torch.int32), b],
    "adds values": lambda a, b: [torch.cat([a, torch.ones(1, 6, 5)]), b],
    "makes up 2": lambda a, b: [a, b, torch.ones(1)],
    "loses b": lambda a, b: [a],
}


@pytest.mark.parametrize("reason", OTHERS)
def test_anything_but_moving_elements_is_refused(reason):
    with pytest.raises(NotARearrangement, match=reason):
        stored(OTHERS[reason])


def test_a_conversion_that_does_not_fit_is_not_decoded():
    fields = stored(REARRANGEMENTS["experts"])
    assert decode_steps(fields, SHAPES)
    for shapes in SHAPES | {"a": (3, 6, 5)}, SHAPES | {"c": (1,)}, {"a": SHAPES["a"]}:
        assert decode_steps(fields, shapes) is None
    for damage in {"layouts": []}, {"layouts": 1}, {"steps": fields["steps"] * 2}, {"steps": [[]]}:
        assert decode_steps(fields | damage, SHAPES) is None
