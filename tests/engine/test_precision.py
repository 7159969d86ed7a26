"""16-bit training against one process that keeps fp32 masters by hand."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn, optim

import shardwise as sw
from shardwise._params.replicated import bucket
from tests.engine import custom_optimizers as custom
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, batch, sgd, sharded, small_model, train

BF16 = torch.bfloat16
# Two ranks: a mean of two has no order, and one differing bit can round a weight the other way.
STAGES = pytest.mark.parametrize(
    ("stage", "transport"), [(1, "gloo"), (2, "lazy"), (3, "shared"), (3, "lazy")]
)
adamw = functools.partial(optim.AdamW, lr=0.01, eps=1e-3)


def loss(model, rank, step, dtype=torch.float32):
    inputs, targets = batch(rank, step)
    return (model(inputs.to(dtype)).float() - targets).square().mean()


def backward_through_copies(masters, dtype, step, scale=1):
    """Each rank's gradient from a rounded copy, averaged in fp32."""
    for rank in range(2):
        rounded = copy.deepcopy(masters).to(dtype)
        rounded.zero_grad()
        (scale * loss(rounded, rank, step, dtype)).backward()
        for master, param in zip(masters.parameters(), rounded.parameters(), strict=True):
            if param.grad is not None:
                half = param.grad.float() / (2 * scale)
                master.grad = half if master.grad is None else master.grad + half


def step_both(world, model, optimizer, masters, reference, dtype, steps=2, inputs=torch.float32):
    for step in range(steps):
        loss(model, world.rank, step, inputs).backward()
        backward_through_copies(masters, dtype, step)
        for each in optimizer, reference:
            each.step()
            each.zero_grad()
    # A weight that was loaded in 16 bits and never trained has no master.
    weights = {name: value.float() for name, value in sw.full_state_dict(model).items()}
    torch.testing.assert_close(weights, dict(masters.state_dict()), rtol=1e-6, atol=1e-6)


@STAGES
def test_matches_fp32_masters(stage, transport):
    def job(world):
        for dtype, make in itertools.product((BF16, torch.float16), (sgd, adamw, custom.Lars)):
            masters = small_model()
            model, optimizer = sharded(small_model(), make, stage=stage, compute_dtype=dtype)
            assert {param.dtype for param in model.parameters()} == {dtype}
            step_both(world, model, optimizer, masters, make(masters.parameters()), dtype)
            states = [value for state in optimizer.state.values() for value in state.values()]
            assert {value.dtype for value in states} == {torch.float32}
        for options in {}, {"step_in_backward": True}:
            masters = small_model(dtype=BF16).float()
            model, optimizer = sharded(small_model(dtype=BF16), stage=stage, **options)
            step_both(world, model, optimizer, masters, sgd(masters.parameters()), BF16, 2, BF16)

    run_ranks(2, job, transport=transport)


@STAGES
def test_updates_too_small_for_bf16_accumulate(stage, transport):
    def job(world):
        for kind in optim.SGD, optim.Adam, custom.Simple:
            model = nn.Linear(131, 1, bias=False).to(BF16)
            nn.init.ones_(model.weight)
            optimizer = sw.shard(model, kind(model.parameters(), lr=2**-11), stage=stage)
            outputs = []
            for _ in range(9):
                outputs.append(model(torch.eye(131, dtype=BF16)))
                outputs[-1].sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            assert outputs[1].unique().tolist() == [1]
            assert outputs[8].unique().tolist() == [1 - 2**-8]

    run_ranks(2, job, transport=transport)


@STAGES
def test_edits_reach_the_masters_and_frozen_weights_get_theirs(stage, transport):
    def job(world):
        for make, loaded in (sgd, torch.float32), (adamw, BF16), (custom.Lars, BF16):
            model, masters = small_model(dtype=loaded), small_model(dtype=loaded).float()
            for each in model, masters:
                each[0].requires_grad_(False)
            model, optimizer = sharded(model, make, stage=stage, compute_dtype=BF16)
            both = world, model, optimizer, masters, make(masters.parameters()), BF16
            step_both(*both, steps=1)
            for each in model, masters:
                each[0].requires_grad_(True)
                with sw.gathered(each[2].weight, modifier_rank=0), torch.no_grad():
                    each[2].weight[3] = 0.5  # the other rows keep their low bits
                each[4].bias.data.fill_(0.25)
            step_both(*both, steps=1)
            for each in model, masters:
                each.load_state_dict(small_model(seed=1).state_dict())
            step_both(*both, steps=1)

    run_ranks(2, job, transport=transport)


@STAGES
def test_reduce_dtype(stage, transport):
    def job(world):
        means = {}
        for reduce_dtype in None, BF16:
            options = {"stage": stage, "compute_dtype": BF16, "reduce_dtype": reduce_dtype}
            model, optimizer = sharded(nn.Linear(131, 1), custom.Simple, **options)
            before = sw.full_state_dict(model)["weight"]
            model(torch.full((131,), [1.0, 2**-10][world.rank])).backward()
            grad = sw.full_grad(model.weight)
            means[reduce_dtype] = grad.unique().item()
            optimizer.step()
            after = sw.full_state_dict(model)["weight"]
            torch.testing.assert_close(after, before - 0.05 * grad.float().cpu(), rtol=0, atol=1e-7)
        assert means == {None: 0.5 + 2**-11, BF16: 0.5}

    run_ranks(2, job, transport=transport)


class Mixed(nn.Module):
    _keep_in_fp32_modules = ("exact",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(13, 9), nn.BatchNorm1d(9)
        self.second, self.exact, self.inexact = nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 5)
        self.offset = nn.Buffer(torch.rand(9))

    def forward(self, inputs, cast=lambda tensor, dtype: tensor):
        hidden = self.norm(self.first(cast(inputs, BF16))) + self.offset
        hidden = self.exact(cast(self.second(cast(hidden, BF16)), torch.float32))
        return self.inexact(cast(hidden, BF16))


@STAGES
def test_marked_modules_statistics_and_buffers_stay_fp32(stage, transport):
    def job(world):
        model, _optimizer = sharded(Mixed(), stage=stage, compute_dtype=BF16)
        plain = Mixed()
        for layer in plain.first, plain.second, plain.inexact:
            layer.to(BF16)
        dtypes = [{n: v.dtype for n, v in each.state_dict().items()} for each in (model, plain)]
        assert dtypes[0] == dtypes[1]
        inputs = batch(world.rank)[0]
        for autocast in False, True:
            with torch.autocast(world.device.type, BF16, enabled=autocast):
                outputs, expected = model(inputs=inputs), plain(inputs, torch.Tensor.to)
            assert torch.equal(outputs, expected)
            outputs.sum().backward()
        assert torch.equal(model.norm.running_var, plain.norm.running_var)

    run_ranks(2, job, transport=transport)


@STAGES
def test_autocast_on_fp32_weights_even_around_the_step(stage, transport):
    def job(world):
        model, optimizer = sharded(small_model(), custom.Lars, stage=stage)
        plain = small_model()
        reference = custom.Lars(plain.parameters())
        for step in range(2):
            for rank in range(2):
                with torch.autocast(world.device.type, BF16):
                    half = loss(plain, rank, step) / 2
                half.backward()
            with torch.autocast(world.device.type, BF16):
                loss(model, world.rank, step).backward()
                optimizer.step()
            reference.step()
        assert_same_weights(model, plain)

    run_ranks(2, job, transport=transport)


def test_t5_keeps_its_marked_layers():
    from transformers import T5Config, T5ForConditionalGeneration

    def job(world):
        config = T5Config(
            vocab_size=33, d_model=16, d_kv=4, d_ff=24, num_layers=1, dropout_rate=0.0
        )
        config.decoder_start_token_id = 0
        ids = torch.arange(1, 8)[None]
        for stage, dtype in (2, torch.float16), (3, BF16):
            model = T5ForConditionalGeneration(config)
            model, optimizer = sharded(model, adamw, stage=stage, compute_dtype=dtype)
            for name, param in model.named_parameters():
                assert param.dtype == (torch.float32 if ".wo." in name else dtype)
            losses = []
            for _ in range(3):
                losses.append(model(ids, labels=ids).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            assert losses[2] < losses[1] < losses[0]

    run_ranks(2, job)


def test_input_casts_follow_a_copy_that_is_cast_back():
    def job(world):
        model, _optimizer = sharded(small_model(), stage=2, compute_dtype=BF16)
        inputs = batch(0)[0]
        expected = small_model(dtype=BF16).float()(inputs)
        assert torch.equal(copy.deepcopy(model).float()(inputs), expected)

    run_ranks(1, job)


@pytest.mark.parametrize("stage", [1, 2])
def test_masters_are_merged_with_the_weights_only_once_data_has_escaped(stage, monkeypatch):
    merges, merge = [], bucket.merge
    monkeypatch.setattr(bucket, "merge", lambda *args: merges.append(None) or merge(*args))

    def job(world):
        model, optimizer = sharded(small_model(), stage=stage, compute_dtype=torch.bfloat16)
        train(model, optimizer, [world.rank])
        assert not merges
        model[0].bias.data.zero_()
        train(model, optimizer, [world.rank], steps=1)
        assert len(merges) == 1

    run_ranks(2, job)
