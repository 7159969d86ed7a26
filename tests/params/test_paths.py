"""Stage 3 when ranks run different modules: real models and loops, costs, and diagnoses."""

import gc
import inspect

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

import shardwise as sw
from shardwise._comm.turns import turns_of
from shardwise._comm.world import current_mesh
from tests.comm.faults import hurry, line_with, message, row
from tests.params.test_random_paths import STRAIGHT, WIDTH, Block, Net
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import assert_same_weights, sgd


def llava():
    torch.manual_seed(0)
    size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**size, num_hidden_layers=1, image_size=8, patch_size=4),
        text_config=hf.LlamaConfig(**size, num_hidden_layers=2, vocab_size=33),
        image_token_index=32,
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config)


def all_reduce(tensor):
    """Shardwise does not see this one, so the ranks must leave each pass together."""
    dist.all_reduce(tensor, async_op=True).wait()


def net():
    model = Net(0)
    return model, sw.shard(model, sgd(model.parameters()), units=Block)


def loss_on(model, path=STRAIGHT, rank=0):
    return model(torch.full((2, WIDTH), rank + 0.5), path).square().mean()


def images_come_late(world):
    def loss(model, rank, step):
        ids, images = torch.arange(8)[None] + 3 + rank, {}
        if (rank, step) in ((0, 4), (1, 5)):
            ids[:, :4], images = 32, {"pixel_values": torch.ones(1, 3, 8, 8)}
        return model(input_ids=ids, labels=ids, **images).loss

    model, plain = llava(), llava()
    optimizer, reference = sw.shard(model, sgd(model.parameters())), sgd(plain.parameters())
    for step in range(6):
        own = loss(model, world.rank, step)
        all_reduce(own.detach().clone())
        own.backward()
        all_reduce(own.detach().clone())
        (sum(loss(plain, rank, step) for rank in range(2)) / 2).backward()
        for each in optimizer, reference:
            each.step()
            each.zero_grad()
    assert_same_weights(model, plain, 1e-5)

    prompt, length = torch.arange(3, 6)[None], 1 + 3 * world.rank
    options = {"min_new_tokens": length, "max_new_tokens": length}
    assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
    all_reduce(torch.ones(1))
    if world.is_main:
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
    dist.barrier()


def weighted_after_a_lone_evaluation(world):
    (model, optimizer), plain = net(), Net(0)
    if world.is_main:
        loss_on(model)
    sw.weighted(loss_on(model, rank=world.rank), 1 + 2 * world.rank).backward()
    optimizer.step()
    (loss_on(plain, rank=0) / 4 + loss_on(plain, rank=1) * 3 / 4).backward()
    sgd(plain.parameters()).step()
    assert_same_weights(model, plain)


class Reduce(torch.autograd.Function):
    """Collectives in both directions, as in SyncBatchNorm. They leave the values alone."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x.clone())
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad.clone())
        return grad


def collectives_inside_the_model(world):
    def path(rank, step):
        return STRAIGHT if (rank, step) in ((0, 5), (1, 6)) else (2, 3)

    (model, optimizer), plain = net(), Net(0)
    reference = sgd(plain.parameters())
    for block in model.blocks[2:]:
        block.register_forward_hook(lambda _module, _args, output: Reduce.apply(output))
    for step in range(8):
        loss_on(model, path(world.rank, step), world.rank).backward()
        (sum(loss_on(plain, path(rank, step), rank) for rank in range(2)) / 2).backward()
        for each in optimizer, reference:
            each.step()
            each.zero_grad()
    assert_same_weights(model, plain, 1e-5)


def costs(world):
    """A rank that skips units sends what one on the whole path sends, and no more often."""
    group = current_mesh().sharding()

    def counts():
        return torch.tensor([group.exchanges - group.unawaited, group.collectives], device="cpu")

    def steady_step(path):
        model, optimizer = net()
        for _ in range(6):
            before = counts()
            loss_on(model, path).backward()
            optimizer.step()
            optimizer.zero_grad()
        return (counts() - before).tolist()

    # It waits at the end of forward and of backward, and in the step.
    assert steady_step(STRAIGHT) == [3, 13]
    assert steady_step(STRAIGHT if world.is_main else (0, 3)) == [3 if world.is_main else 4, 13]

    # As in a GAN, one model's forward comes before two different backward passes.
    (first, one), (second, other) = net(), net()
    for _ in range(6):
        before, x = counts(), first(torch.ones(WIDTH), STRAIGHT)
        for inputs, optimizer in (x.detach(), other), (x, one):
            second(inputs, STRAIGHT).sum().backward()
            optimizer.step()
    assert (counts() - before)[0] == 3 + 2 + 2


def another_kind_of_operation(world):
    """As a layer of experts would be: all ranks take part, also those without tokens."""

    class Layer:
        def __init__(self):
            self.sums = []

        def serve(self, argument, tokens=0.0):
            total = torch.empty(1)
            group.all_reduce(f"layer {argument}", total, torch.full((1,), tokens)).wait()
            self.sums.append((argument, total.item()))

    group, layer, (model, optimizer) = current_mesh().sharding(), Layer(), net()
    turns = turns_of(current_mesh(), group)
    operation = turns.add(layer, "layer")

    def run_layer(block, _args):
        with turns.turn(operation, index := list(model.blocks).index(block)):
            layer.serve(index, 1.0 + world.rank)

    for block in model.blocks:
        block.register_forward_pre_hook(run_layer)
    for _ in range(5):
        layer.sums.clear()
        loss_on(model, (0, 1, 2) if world.is_main else (0, 2)).backward()
        optimizer.step()
    assert layer.sums == [(0, 3.0), (1, 1.0), (2, 3.0)]


@pytest.mark.parametrize("transport", ["gloo", "simulated"])
def test_programs_whose_ranks_differ(transport):
    def job(world):
        costs(world)
        collectives_inside_the_model(world)
        images_come_late(world)
        weighted_after_a_lone_evaluation(world)
        another_kind_of_operation(world)

    run_ranks(2, job, transport=transport)


def test_ranks_that_are_out_of_step_are_told_where_each_is(tmp_path):
    def job(world):
        model, optimizer = net()
        before = [sw.local_shard(param).clone() for param in model.parameters()]
        try:
            if world.is_main:
                sw.save(tmp_path / "step", model)
            loss_on(model).backward()
            optimizer.step()
        finally:
            assert all(map(torch.equal, before, map(sw.local_shard, model.parameters())))

    for outcome in rank_outcomes(2, job, transport="gloo"):
        text = message(outcome, sw.DivergenceError)
        assert "save" in row(text, "rank 0")
        assert "step" in row(text, "rank 1")


def test_an_extra_step_is_diagnosed():
    def job(world):
        hurry()
        model, optimizer = net()
        for _ in range(5 + world.is_main):
            loss_on(model).backward()
            optimizer.step()
        dist.barrier()

    for outcome in rank_outcomes(2, job, transport="gloo"):
        text = message(outcome, sw.DivergenceError)
        assert "step of optimizer 1" in row(text, "rank 0")
        assert line_with(job, "dist.barrier()") in row(text, "rank 1")


def test_a_collective_that_shardwise_cannot_see_is_diagnosed():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(), Block()])

        def forward(self, x, depth):
            for block in self.blocks[:depth]:
                x = block(x)
            unseen(x.detach())

    def unseen(tensor):
        inspect.unwrap(dist.all_reduce)(tensor)

    def job(world):
        hurry()
        sw.shard(model := Summing(), None, units=Block)
        model(torch.ones(WIDTH), 1 + world.rank)

    for outcome in rank_outcomes(2, job, transport="gloo"):
        text = message(outcome, sw.DivergenceError)
        assert "torch.distributed.all_reduce" in row(text, "rank 0")
        assert "gather blocks.1" in row(text, "rank 1")


def test_a_model_that_another_rank_has_discarded_is_an_error():
    def job(world):
        model, _ = net()
        if world.is_main:
            loss_on(model)
        del model, _
        gc.collect()
        dist.barrier()

    for outcome in rank_outcomes(2, job, transport="gloo"):
        assert "discarded" in message(outcome, sw.DivergenceError)
