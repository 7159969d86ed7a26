import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from tests.support.comparison import at_both_stages
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_weights,
    loss_of,
    one_process,
    sharded,
    small_model,
    train,
)

SGD_OPTIONS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


def tied_and_frozen():
    model = small_model().extend([nn.Linear(5, 5), nn.Linear(5, 5)])
    model[-1].weight = model[-2].weight
    model[2].bias.requires_grad_(False)
    return model


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=not isinstance(value, nn.Module))


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_the_same_data_gives_the_bits_of_plain_adamw(transport):
    def job(_):
        plain = one_process(1, torch.optim.AdamW, 10, tied_and_frozen)
        for stage in 1, 2:
            model = tied_and_frozen()
            optimizer = sw.ShardedOptimizer(model.parameters(), torch.optim.AdamW, stage=stage)
            assert_same_weights(train(model, optimizer, [0], steps=10), plain, tolerance=0)

    run_ranks(2, job, transport=transport)


@at_both_stages
def test_a_resumed_run_has_the_same_bits(world, stage):
    def start():
        return sharded(small_model(), torch.optim.AdamW, stage=stage)

    straight = train(*start(), [world.rank], steps=4)
    (first, saver), (model, optimizer) = start(), start()
    train(first, saver, [world.rank], steps=2)
    model.load_state_dict(through_a_file(first.state_dict()))
    state = through_a_file(saver.state_dict())
    optimizer.load_state_dict(state)
    train(model, optimizer, [world.rank], steps=2, first_step=2)
    assert_same_weights(model, straight, tolerance=0)

    _, other_layout = sharded(small_model(), torch.optim.SGD, stage=stage)
    next_rank = state | {"shardwise": state["shardwise"] | {"rank": world.rank + 1}}
    for loader, saved, reason in [
        (other_layout, state, "another layout"),
        (optimizer, next_rank, "shards of rank"),
        (optimizer, torch.optim.AdamW(small_model().parameters()).state_dict(), "not the state"),
    ]:
        with pytest.raises(sw.CheckpointError, match=reason):
            loader.load_state_dict(saved)


def test_a_model_in_a_ddp_wrapper():
    def job(world):
        for stage, average, views in (1, True, False), (1, False, True), (2, False, False):
            model = DistributedDataParallel(small_model(), gradient_as_bucket_view=views)
            options = SGD_OPTIONS | {"stage": stage, "average_gradients": average}
            optimizer = sw.ShardedOptimizer(model.parameters(), torch.optim.SGD, **options)
            assert_same_weights(train(model, optimizer, [world.rank]).module, one_process(2))

    run_ranks(2, job)


def test_sharded_gradients_in_a_ddp_wrapper_are_refused(caplog):
    def job(world):
        model = DistributedDataParallel(small_model())
        optimizer = sw.ShardedOptimizer(model.parameters(), torch.optim.SGD, stage=2)
        # On an accelerator's thread torch loses the error, so it is logged too.
        kinds = RuntimeError if world.device.type == "cpu" else (RuntimeError, SystemError)
        with pytest.raises(kinds) as raised:
            train(model, optimizer, [world.rank])
        return caplog.text if raised.type is SystemError else str(raised.value)

    assert "average_gradients=False" in run_ranks(2, job)[0]


@at_both_stages
def test_copies_are_independent_plain_models(world, stage):
    model, optimizer = sharded(small_model(), stage=stage)
    loss_of(model, [world.rank]).backward()
    copies = copy.deepcopy(model), through_a_file(model)
    optimizer.step()
    for each in copies:
        train(each, torch.optim.SGD(each.parameters(), **SGD_OPTIONS), [0])
        assert_same_weights(each, one_process(1), tolerance=0)
    assert_same_weights(model, one_process(world.size, steps=1))


def test_save_pretrained_writes_the_trained_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    def job(world):
        config = GPT2Config(vocab_size=31, n_embd=9, n_head=3, n_layer=1)
        model, optimizer = sharded(GPT2LMHeadModel(config), stage=2)
        ids = torch.arange(7)[None] + world.rank
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        model.save_pretrained(tmp_path)
        torch.distributed.barrier()
        assert_same_weights(model, GPT2LMHeadModel.from_pretrained(tmp_path), tolerance=0)

    run_ranks(2, job)


@at_both_stages
def test_a_modifiers_edit_reaches_every_rank(world, stage):
    model, _ = sharded(small_model(), stage=stage)
    with sw.gathered(model[0], modifier_rank=1):
        nn.init.constant_(model[0].bias, world.rank)
    assert sw.full_state_dict(model)["0.bias"].tolist() == [1] * 37


def test_a_dropped_model_is_freed_with_its_optimizer():
    def job(world):
        for stage in 1, 2:
            model, optimizer = sharded(small_model(), stage=stage)
            loss_of(train(model, optimizer, [world.rank]), [world.rank]).backward()
            held = model[0].weight, optimizer, optimizer._engine.gradients.buckets[0]
            references = list(map(weakref.ref, held))
            del model, optimizer, held
            gc.collect()
            gc.collect()  # what autograd held is let go by the first pass
            assert [reference() for reference in references] == [None] * 3

    run_ranks(2, job)


def test_the_first_difference_between_ranks_is_named():
    def job(world):
        for width, lr, stage, subject in [
            (3 + world.rank, 0.1, 1, "differ in weight"),
            (3, 0.1 + world.rank, 1, "lr of group 0"),
            (3, 0.1, 1 + world.rank, "option stage"),
        ]:
            model = nn.Linear(width, 2)
            with pytest.raises(sw.DivergenceError, match=subject):
                sw.shard(model, torch.optim.SGD(model.parameters(), lr), stage=stage)

    run_ranks(2, job)
