"""Loss scaling with our scaler and with torch's."""

import itertools
import logging

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.engine import custom_optimizers as custom
from tests.engine.test_precision import STAGES, adamw, backward_through_copies, loss
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, sgd, sharded, small_model

FP16 = torch.float16


@STAGES
def test_all_ranks_skip_together_and_clipping_sees_true_gradients(stage, transport, caplog):
    def job(world):
        kinds = sw.GradScaler, torch.amp.GradScaler
        for kind, make in itertools.product(kinds, (sgd, adamw, custom.Lars)):
            scaler, masters = (
                kind(world.device.type, init_scale=256, growth_interval=2),
                small_model(),
            )
            model, optimizer = sharded(small_model(), make, stage=stage, compute_dtype=FP16)
            reference, scales = make(masters.parameters()), []
            for step in range(3):
                scales.append(scaler.get_scale())
                # One element overflows on one rank, and lies in one rank's shard.
                factor = torch.tensor([torch.inf if step == 0 and world.rank else 1, 1, 1, 1, 1])
                hook = model[4].bias.register_hook(lambda grad, by=factor: grad * by.to(grad))
                scaler.scale(loss(model, world.rank, step)).backward()
                hook.remove()
                if step:
                    backward_through_copies(masters, FP16, step, scales[-1])
                if step == 2:
                    scaler.unscale_(optimizer)
                    expected = nn.utils.clip_grad_norm_(masters.parameters(), 0.1)
                    torch.testing.assert_close(optimizer.clip_grad_norm_(0.1), expected)
                scaler.step(optimizer)
                scaler.update()
                reference.step()
                optimizer.zero_grad()
                reference.zero_grad()
            assert [*scales, scaler.get_scale()] == [256, 128, 128, 256]
            assert_same_weights(model, masters)
        return sum("skipping" in record.message for record in caplog.records)

    caplog.set_level(logging.WARNING)
    assert run_ranks(2, job, transport=transport) == [3, 0]


def test_the_original_and_the_sharded_optimizer_are_unscaled_once():
    def job(world):
        model, masters, scaler = small_model(), small_model(), sw.GradScaler(init_scale=64)
        original = sgd(model.parameters())
        optimizer = sw.shard(model, original, stage=2)
        scaler.scale(loss(model, world.rank, 0)).backward()
        scaler.unscale_(optimizer)
        scaler.step(original)
        backward_through_copies(masters, torch.float32, 0)
        sgd(masters.parameters()).step()
        assert_same_weights(model, masters)

    run_ranks(2, job)


def test_gradients_kept_in_fp16_are_unscaled_in_fp32_or_refused():
    def job(world, stage):
        model, scaler = nn.Linear(131, 1, bias=False), sw.GradScaler(init_scale=2**24)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = sw.shard(model, optimizer, stage=stage, compute_dtype=FP16, reduce_dtype=FP16)
        scaler.scale(model(torch.ones(131)).float() * 2**-30).backward()
        scaler.step(optimizer)
        return sw.full_state_dict(model)["weight"].unique().item()

    assert run_ranks(2, job, 2) == [-(2**-30)] * 2
    with pytest.raises(sw.ShardwiseError, match="flush the small ones"):
        run_ranks(2, job, 1)


def test_ranks_with_different_scales_are_refused():
    def job(world):
        model, optimizer = sharded(small_model(), stage=2)
        scaler = sw.GradScaler(init_scale=2 + 2 * world.rank)
        scaler.scale(loss(model, world.rank, 0)).backward()
        with pytest.raises(sw.DivergenceError, match="loss scale: rank 0 has 2, rank 1 has 4"):
            scaler.step(optimizer)

    run_ranks(2, job)
