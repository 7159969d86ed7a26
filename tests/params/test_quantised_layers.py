"""Formats without a tensor class of their own, and what loaders do only on accelerators."""

import logging
import sys
import weakref

import bitsandbytes as bnb
import pytest
import torch
from torch import nn

import shardwise as sw
from tests.params import quantised as q
from tests.params.quantised import eager  # noqa: F401 (fixture)
from tests.params.test_states import Quantised
from tests.support import devices
from tests.support.ranks import run_ranks


class InBuffers(nn.Module):
    """As GPTQ's and AWQ's layers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("qweight", torch.zeros(8, 64, dtype=torch.int32))
        self.register_buffer("scales", torch.ones(2, 64, dtype=torch.float16))


def test_codes_in_buffers_are_logged_with_their_size(caplog):
    def job(world):
        model = nn.Sequential(nn.Embedding(4, 4), InBuffers(), nn.Identity())
        model[0].register_buffer("position_ids", torch.zeros(1, 99, dtype=torch.int64))
        model[2].register_buffer("mask", torch.ones(9, 9, dtype=torch.uint8))
        with caplog.at_level(logging.WARNING, "shardwise"):
            sw.shard(model, None, stage=3)
        return caplog.text

    assert "1.qweight and 1 more (2,304 bytes) stay whole" in run_ranks(2, job)[0]


class Float8Linear(nn.Linear):
    """As transformers' FP8 layers, which take a wider weight to be dequantised."""

    def __init__(self):
        super().__init__(8, 8)
        codes = (self.weight.detach() * 300).to(torch.float8_e4m3fn)
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.weight_scale_inv = nn.Parameter(torch.tensor(1 / 300), requires_grad=False)

    def forward(self, inputs):
        scale = self.weight_scale_inv if self.weight.itemsize == 1 else 1
        return nn.functional.linear(inputs, (self.weight.float() * scale).to(inputs), self.bias)


def test_8_bit_floats_are_not_cast():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(Float8Linear())

    def job(world):
        plain, inputs = make(), torch.ones(2, 8, dtype=torch.bfloat16)
        plain[0].bias.data = plain[0].bias.bfloat16()
        for stage in 2, 3:
            model = make()
            sw.shard(model, q.sgd(model), stage=stage, compute_dtype=torch.bfloat16)
            assert torch.equal(model(inputs), plain(inputs))
        with sw.sharded_init(dtype=torch.bfloat16):
            model = make()
        torch.testing.assert_close(model(inputs), plain(inputs), atol=0.02, rtol=0)

    run_ranks(2, job, transport="gloo")


def test_an_8_bit_embedding_keeps_no_whole_copy():
    def job(world):
        model = bnb.nn.Embedding8bit(9, 64).to("cpu")
        wanted = model(tokens := torch.arange(9))
        whole = weakref.ref(model.weight.untyped_storage())
        sw.shard(model, None, stage=3)
        assert whole() is None
        assert torch.equal(model(tokens), wanted)

    run_ranks(2, job, transport="gloo")


def test_no_room_is_reserved_for_the_whole_model(tmp_path):
    base = q.save_base(tmp_path, layers=1)

    def job(world):
        calls, library = [], sys.modules["transformers.modeling_utils"]
        assert callable(library.caching_allocator_warmup)
        library.caching_allocator_warmup = lambda *_: calls.append(1)  # it skips CPUs by itself
        q.load_sharded(base, "nf4")
        assert not calls
        q.load(base, "nf4")
        assert calls

    run_ranks(1, job)


def test_a_weight_on_another_ranks_device_is_refused():
    def job(world):
        other = torch.device(world.device.type, 1 - world.device.index)
        with pytest.raises(sw.ShardwiseError, match="device_map="), sw.sharded_init():
            nn.Linear(4, 4, device=other)

    if devices.cards == 1:
        pytest.skip("there is no other device")
    run_ranks(2, job, transport="simulated")


def test_codes_may_have_a_dtype_that_nccl_lacks():
    def job(world):
        all_to_all = torch.distributed.all_to_all_single

        def like_nccl(received, *args, **kwargs):
            assert received.dtype != torch.int16
            return all_to_all(received, *args, **kwargs)

        torch.distributed.all_to_all_single = like_nccl
        codes = torch.arange(200, dtype=torch.int16).view(2, 100)
        with sw.sharded_init():
            model = nn.Linear(100, 2)
            model.weight = nn.Parameter(Quantised(codes, torch.ones(2, 1)), requires_grad=False)
        with sw.gathered(model):
            assert torch.equal(model.weight.codes, codes)

    run_ranks(2, job, transport="simulated")
