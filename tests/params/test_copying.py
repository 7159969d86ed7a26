"""Copies of a sharded model, and the averages that are built on them."""

import copy

import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import swa_utils

import shardwise as sw
from shardwise._params.rounded_copies import RoundedCopy
from tests.params.checks import all_sharded, assert_same_bits, case, on_both_paths
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_weights,
    loss_of,
    one_process,
    sgd,
    sharded,
    small_model,
    train,
)


@on_both_paths
def test_a_copy_is_sharded_and_independent(transport):
    def job(world):
        model, optimizer = sharded(small_model())
        before = optimizer.stats()["bytes_sent"]
        twin = copy.deepcopy(model)
        assert optimizer.stats()["bytes_sent"] == before
        assert all_sharded(twin)
        train(model, optimizer, [world.rank])
        assert_same_bits(twin, small_model())

        whole = []
        twin[2].register_forward_pre_hook(
            lambda *_: whole.append(["Sharded" not in repr(twin[i].weight) for i in (0, 2, 4)])
        )
        assert torch.equal(loss_of(twin, [0]), loss_of(small_model(), [0]))
        assert whole[-1] == [False, True, False]

        train(*sharded(copy.deepcopy(twin), stage=2), [world.rank])
        train(*sharded(twin), [world.rank])
        for each in model, twin:
            assert_same_weights(each, one_process(world.size))

    run_ranks(3, job, transport=transport)


@on_both_paths
def test_ties_frozen_weights_masters_and_parts_of_a_unit(transport):
    def build():
        model = small_model().append(nn.Linear(5, 5)).append(nn.Linear(5, 5))
        model[6].weight = model[5].weight
        model[0].bias.requires_grad_(False).data.copy_(torch.arange(37.0) / 8)
        return model

    def job(world):
        model, _ = sharded(build(), compute_dtype=torch.bfloat16, units=[])
        twin, layer = copy.deepcopy(model), copy.deepcopy(model[2])
        assert twin[6].weight is twin[5].weight is not model[5].weight
        assert [param.requires_grad for param in twin[0].parameters()] == [True, False]
        assert torch.equal(loss_of(twin, [0]), loss_of(model, [0]))
        assert torch.equal(sw.full_state_dict(twin)["0.weight"], build()[0].weight.cpu())
        assert torch.equal(layer(torch.ones(37)), model[2](torch.ones(37)))
        assert_same_bits(layer, build()[2])

        state = copy.deepcopy(model.state_dict())
        assert {type(value) for value in state.values()} == {RoundedCopy}
        assert torch.equal(state["2.bias"], build()[2].bias.bfloat16())

    run_ranks(2, job, transport=transport)


AVERAGES = {
    "swa": {},
    "swa, many at once": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
    "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.7)},
    "ema, many at once": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7), "use_buffers": True},
}


def averaged(model, optimizer, ranks, **options):
    average = swa_utils.AveragedModel(model, **options)
    for step in range(3):
        average.update_parameters(train(model, optimizer, ranks, 1, step))
    return average


def test_torch_s_averaged_model(tmp_path):
    def job(world):
        for name, options in AVERAGES.items():
            plain = small_model()
            expected = averaged(plain, sgd(plain.parameters()), range(world.size), **options)
            for stage in 1, 2, 3:
                with case(f"{name} at stage {stage}"):
                    model, optimizer = sharded(small_model(), stage=stage)
                    average = averaged(model, optimizer, [world.rank], **options)
                    torch.testing.assert_close(loss_of(average, [0]), loss_of(expected, [0]))
        assert_same_weights(average, expected)

        sw.save(tmp_path / "saved", average)
        sw.load(tmp_path / "saved", resumed := swa_utils.AveragedModel(model))
        assert_same_weights(resumed, expected)
        sw.export(tmp_path / "exported", average.module)
        exported = load_file(tmp_path / "exported" / "model.safetensors")
        torch.testing.assert_close(exported, dict(expected.module.state_dict()), check_device=False)

    run_ranks(2, job)


def test_an_average_in_16_bits_adds_up_in_its_masters():
    def job(world):
        model, _ = sharded(small_model(), compute_dtype=torch.bfloat16)
        plain, update = small_model(), swa_utils.get_ema_multi_avg_fn(0.999)
        averages = [swa_utils.AveragedModel(each, multi_avg_fn=update) for each in (model, plain)]
        for average, each in zip(averages, (model, plain), strict=True):
            for _ in range(4):
                average.update_parameters(each)
                each[0].weight.data.mul_(1.25)
        assert_same_weights(*averages, 1e-7)

    run_ranks(2, job)
