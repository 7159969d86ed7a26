"""Bad arguments to `shard` and `GradScaler`."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import shardwise as sw
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, batch, one_process, sgd, small_model, train


def test_shard_refuses_them_and_changes_nothing():
    def job(world):
        model = small_model()
        optimizer = sgd(model.parameters())
        for name, value in [
            ("step_in_backward", "false"),
            ("step_in_backward", "false" if world.rank else False),
            ("cast_inputs", "no"),
            ("cast_inputs", torch.bfloat16),
            ("stage", np.array([1, 2])),
            ("compute_dtype", np.zeros(2)),
            ("offload", np.zeros(2)),
            ("bucket_mb", True),
            *[("recompute", value) for value in ("all", 2, -0.5, math.nan, np.zeros(2))],
            *[("memory", value) for value in ("70", 70, 0.9, True, "much", "-1GB", np.zeros(2))],
            ("units", lambda name, module: True),
        ]:
            with pytest.raises(sw.ShardwiseError, match=name.partition("_mb")[0]):
                sw.shard(model, optimizer, **{name: value})
        with pytest.raises(sw.ShardwiseError, match="another model's"):
            sw.shard(model, sgd(small_model().parameters()))
        optimizer = sw.shard(model, optimizer, step_in_backward=0, cast_inputs=np.True_)
        assert_same_weights(train(model, optimizer, [world.rank]), one_process(world.size))

    run_ranks(2, job)


def test_an_optimizer_of_other_weights_must_get_gradients():
    def job(world):
        for uses_head in True, False:
            model, head = small_model(), nn.Linear(5, 1)
            optimizer = sw.shard(model, sgd(head.parameters()), stage=2)
            before, outputs = head.bias.detach().clone(), model(batch(world.rank)[0])
            (head(outputs) if uses_head else outputs).sum().backward()
            if uses_head:
                optimizer.step()
                assert head.bias != before
            else:
                with pytest.raises(sw.ShardwiseError, match="another model"):
                    optimizer.step()

    run_ranks(2, job)


def test_the_scaler_refuses_them():
    def job(world):
        bad = {
            "device": [1024, 1024.0, "gpu0", nn.Linear(1, 1)],
            "init_scale": [0, -1, math.nan, math.inf, 1e39, "1024", None],
            "growth_factor": [1, math.nan],
            "backoff_factor": [0, 1],
            "growth_interval": [0, 2.5, math.inf],
            "enabled": ["false"],
        }
        for name, value in ((name, value) for name, values in bad.items() for value in values):
            with pytest.raises(sw.ShardwiseError, match=name):
                sw.GradScaler(**{name: value})
        scaler = sw.GradScaler("cpu", np.float32(8), growth_interval=1e3)
        assert scaler.scale(torch.ones(())) == 8
        for method in scaler.step, scaler.unscale_, scaler.update, scaler.set_growth_factor:
            with pytest.raises(sw.ShardwiseError, match=r"takes an optimizer|must be"):
                method(0)
        assert not sw.GradScaler(init_scale=0, enabled=False).is_enabled()

    run_ranks(1, job)
