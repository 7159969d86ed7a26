"""Blocks in which parameters are whole."""

import copy

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.params.checks import all_sharded, assert_same_bits, case, on_both_paths, refused
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, loss_of, sgd, sharded, small_model, train


@on_both_paths
def test_any_rank_may_edit_at_any_stage(transport):
    def job(world):
        for stage in 1, 2, 3:
            (model, optimizer), plain = sharded(small_model(), stage=stage), small_model()
            plain_optimizer = sgd(plain.parameters())
            for modifier in range(world.size):
                with case((stage, modifier)):
                    with sw.gathered(model[2], modifier_rank=modifier):
                        model[2].weight.data[modifier] = world.rank / 10
                        model[2].bias.data = torch.full((23,), world.rank / 10)
                    plain[2].weight.data[modifier] = plain[2].bias.data[:] = modifier / 10
                    train(model, optimizer, [world.rank], 1, modifier)
                    train(plain, plain_optimizer, range(world.size), 1, modifier)
                    assert_same_weights(model, plain)

    run_ranks(3, job, transport=transport)


@on_both_paths
def test_an_edit_reaches_the_master_and_spares_its_other_bits(transport):
    def job(world):
        for stage in 2, 3:
            model, _ = sharded(small_model(), stage=stage, compute_dtype=torch.bfloat16)
            with sw.gathered(model, modifier_rank=1), torch.no_grad():
                model[0].weight[20] = world.rank
            plain = small_model()
            plain[0].weight.data[20] = 1
            assert_same_bits(model, plain)

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_mistakes_raise_on_every_rank_and_change_nothing(transport):
    def job(world):
        model, optimizer = sharded(small_model())
        with refused("modifier_rank"), sw.gathered(model):
            if world.rank == 1:
                model[0].weight.data[3, 3] = 0
        with refused("shape"), sw.gathered(model, modifier_rank=0):
            model[0].bias.data = torch.ones(3)
        with pytest.raises(KeyError), sw.gathered(model, modifier_rank=0):
            model[0].bias.data.zero_()
            raise KeyError
        with refused("Step after"), sw.gathered(model):
            optimizer.step()
        with refused("rank below 2"), sw.gathered(model, modifier_rank=2):
            pass
        with refused("not its .data"), sw.gathered(model[0].weight.data):
            pass
        with pytest.raises(sw.DivergenceError), sw.gathered(model[2 * world.rank]):
            pass
        assert all_sharded(model)
        assert_same_bits(model, small_model())

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_blocks_nest_also_while_a_model_is_built(transport):
    def edit(model, rank):
        with sw.gathered(model):
            with sw.gathered(model[0], modifier_rank=0):
                model[0].weight.data[0] = 1 + rank
                with sw.gathered([model[0].weight, model[4].bias], modifier_rank=1):
                    model[0].weight.data[1] = model[4].bias.data[1] = 1 + rank
            assert not any(map(sw.is_sharded, model.parameters()))

    def job(world):
        plain = small_model()
        plain[0].weight.data[0] = 1
        plain[0].weight.data[1] = plain[4].bias.data[1] = 2
        with sw.sharded_init():
            early, late = small_model(), small_model()
            edit(late, world.rank)
        sharded(early)
        edit(early, world.rank)
        for model in early, late:
            assert all_sharded(model)
            assert_same_bits(model, plain)

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_one_rank_may_run_or_copy_a_gathered_model(transport):
    def job(world):
        (model, _), expected = sharded(small_model()), loss_of(small_model(), [0])
        with sw.gathered(model), torch.no_grad():
            twin = copy.deepcopy(model)
            if world.rank == 1:
                assert torch.equal(loss_of(model, [0]), expected)
        assert type(twin[0].weight) is nn.Parameter
        if world.is_main:
            assert torch.equal(loss_of(twin, [0]), expected)

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_backward_after_the_block(transport):
    def job(world):
        (model, _), plain = sharded(small_model()), small_model()
        with sw.gathered(model):
            loss, penalty = loss_of(model, [0]), model[0].weight.square().sum()
        loss.backward(), loss_of(plain, [0]).backward()
        torch.testing.assert_close(sw.full_grad(model[0].weight), plain[0].weight.grad)
        with refused():
            penalty.backward()

    run_ranks(2, job, transport=transport)


def test_inspection_takes_parameters_and_their_stand_ins():
    def job(world):
        model, optimizer = sharded(small_model())
        for inspect in sw.local_shard, sw.is_sharded, sw.full_grad:
            for wrong in model, model.parameters(), optimizer, "0.weight", 3:
                with refused(rf"{inspect.__name__}\(\) takes one parameter"):
                    inspect(wrong)
        for wrong in optimizer, "0.weight", model.named_parameters(), model.parameters:
            with refused("takes a module"), sw.gathered(wrong):
                pass
        with refused("main_only"):
            sw.full_state_dict(model, main_only="no")
        stand_in = model.state_dict()["0.weight"]
        assert sw.is_sharded(stand_in)
        assert torch.equal(sw.local_shard(stand_in), sw.local_shard(model[0].weight))

    run_ranks(2, job)
