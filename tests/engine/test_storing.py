"""Gradients reach their places in a bucket, and leave the other places alone."""

import pytest
import torch
from torch import nn

from shardwise._grads.buffers import store_in_bucket
from shardwise._layout.buckets import BucketLayout
from shardwise._params.param import ShardedParam


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("absent", [(), (1,), (0, 4), (2, 3, 8)])
def test_any_selection_of_gradients_is_stored(dtype, absent):
    shapes = [(3, 5), (64,), (), (0, 2), (7,), (70, 70), (2, 9), (5, 2), (4, 3)]
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    values[6] = values[6].t()  # a parameter that is not row-major
    params = [nn.Parameter(value) for value in values]
    values[7] = values[7].t().contiguous().t()  # a gradient that does not lie like its parameter
    layout = BucketLayout([param.numel() for param in params], ranks=3)
    sparams = [ShardedParam(param, "weight") for param in params]
    for sparam, start in zip(sparams, layout.starts, strict=True):
        sparam.start = start
    gradients = [*values[:-1], values[-1].to_sparse()]
    whole = torch.full((layout.size,), -7.0)

    chosen = [index for index in reversed(range(len(sparams))) if index not in absent]
    store_in_bucket(whole, {sparams[index]: gradients[index] for index in chosen})

    for index, (sparam, value) in enumerate(zip(sparams, values, strict=True)):
        expected = value.float() if index in chosen else torch.full(sparam.shape, -7.0)
        assert torch.equal(sparam.in_bucket(whole), expected)


def test_many_gradients_of_one_shape_are_stored_together():
    values = [torch.randn(shape).bfloat16() for shape in [(5, 13), (7,), (64,), (7,)] * 30]
    sparams = [ShardedParam(nn.Parameter(value), "weight") for value in values]
    layout = BucketLayout([value.numel() for value in values], ranks=3)
    for sparam, start in zip(sparams, layout.starts, strict=True):
        sparam.start = start
    values[4] = values[4].t().contiguous().t()
    gradients = dict(zip(sparams, values, strict=True))
    del gradients[sparams[9]]
    whole = torch.full((layout.size,), -7.0)

    store_in_bucket(whole, gradients)

    for sparam in sparams:
        expected = gradients.get(sparam, torch.full(sparam.shape, -7.0))
        assert torch.equal(sparam.in_bucket(whole), expected.float())
