"""Experts that are called in unusual ways, or whose choices are not independent."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import moe

import shardwise as sw
from shardwise._experts.asking import Asking
from shardwise._experts.local import is_expert
from tests.experts.models import (
    EXPERTS,
    TEXT,
    WIDTH,
    WORDS,
    ByHand,
    StackedExperts,
    check,
    family,
    loss_of,
    on_ranks,
    pair,
    step_both,
)
from tests.support.sampling import EVERYTHING

OTHERS = {
    "JetMoeForCausalLM": {"num_local_experts": 3, "kv_channels": 4, "num_attention_heads": 4},
    "Llama4ForCausalLM": {"num_local_experts": 3, "intermediate_size_mlp": 8, "head_dim": 8},
    "SwitchTransformersForConditionalGeneration": {
        "d_model": WIDTH, "d_kv": 8, "d_ff": 8, "num_heads": 2, "num_experts": 3, "num_layers": 2,
        "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1,
        "dropout_rate": 0.0, "router_jitter_noise": 0.0, "decoder_start_token_id": 0,
    },
    "DbrxForCausalLM": {
        "d_model": WIDTH, "n_heads": 2, "n_layers": 1,
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 8, "moe_num_experts": 3, "hidden_size": WIDTH},
    },
}  # fmt: skip
CLASSES = {name: getattr(transformers, name) for name in OTHERS}  # before the ranks are forked


def other(name, **changes):
    torch.manual_seed(0)
    common = TEXT if name.startswith(("JetMoe", "Llama4")) else {"vocab_size": WORDS}
    return CLASSES[name](CLASSES[name].config_class(**common | OTHERS[name] | changes))


def other_families(world):
    for number, name in enumerate(OTHERS):
        for stage in (1, 2, 3) if EVERYTHING else (3 - number % 3,):
            _, optimizer, *_ = check(world, partial(other, name), steps=1 + EVERYTHING, stage=stage)
            assert optimizer.stats()["tokens_received"]


def flattened_experts(world):
    """DBRX takes the fast path, also when a rank holds none or stays away, and token by token."""
    for experts, top_k in [(3, 1), (1, 1), (3, 2)][: None if EVERYTHING else 1]:
        sizes = {"moe_num_experts": experts, "moe_top_k": top_k}
        ffn = OTHERS["DbrxForCausalLM"]["ffn_config"] | sizes
        model, _, plain, _ = both = pair(partial(other, "DbrxForCausalLM", ffn_config=ffn))
        with asks() as spy:
            step_both(world, both, gradients=True)
        assert not spy.called
        ids = torch.arange(3, 7)[:, None]
        with torch.no_grad():
            for _ in range(1 + world.rank):
                torch.testing.assert_close(model(ids).logits, plain(ids).logits)
        sw.full_state_dict(model)


def asks():
    return mock.patch.object(Asking, "ask", autospec=True, side_effect=Asking.ask)


class WithCapacity(StackedExperts):
    """In training an expert takes so many tokens at most."""

    def __init__(self, capacity=20):
        super().__init__()
        self.capacity = capacity

    def forward(self, x, weights, chosen):
        if self.training:
            places = nn.functional.one_hot(chosen, self.n).sum(1).cumsum(0).gather(1, chosen)
            weights = weights * (places <= self.capacity)
        return super().forward(x, weights, chosen)


class WithPenalty(StackedExperts):
    def forward(self, x, weights, chosen):
        self.penalty = weights.square().mean()
        return super().forward(x, weights, chosen)


class WithSharedExpert(StackedExperts):
    def forward(self, x, weights, chosen):
        return super().forward(x, weights, chosen) + self.one(x, 0) * weights.sum(-1, keepdim=True)


class WithBalancedGradient(StackedExperts):
    """Only backward depends on the other tokens."""

    def forward(self, x, weights, chosen):
        mean = weights.mean()
        return super().forward(x, weights + mean - mean.detach(), chosen)


class WithOverflowGuard(StackedExperts):
    def forward(self, x, weights, chosen):
        return super().forward(x / (x.detach().abs().max() / 50).clamp(min=1), weights, chosen)


class WithScale(StackedExperts):
    scale = 1.0

    def forward(self, x, weights, chosen):
        return super().forward(x, weights, chosen) * self.scale


class WithBuffer(StackedExperts):
    condition = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.arange(1.0, 1 + EXPERTS) / 4, persistent=False)
        self.register_buffer("renormalises", torch.tensor(0.0))

    def forward(self, x, weights, chosen):
        weights = weights.lerp(weights / weights.sum(-1, keepdim=True), self.renormalises)
        return super().forward(x + self.condition, weights * self.scales[chosen], chosen)


class Member(nn.Linear):
    """Of a list."""

    scale = 1.0

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("shift", torch.zeros(WIDTH), persistent=False)
        self.tokens, self.averages = 0, False

    def forward(self, x):
        self.tokens += len(x)
        if self.averages:
            self.shift.data.lerp_(x.mean(0), 0.1)
        return super().forward(x + self.shift).tanh() * self.scale


def with_members():
    model = ByHand("listed", only=4)
    for layer in model.layers:
        layer.experts[4] = Member()
    return model


def with_experts(kind, only=None):
    model = ByHand(only=only)
    for layer in model.layers:
        layer.experts = kind()
    return model


def capacity(world):
    """The first call, in which it has none, must not decide."""
    both = model, _, _, _ = pair(partial(with_experts, WithCapacity, only=1))
    with torch.no_grad():
        loss_of(model.eval(), world.rank)
    model.train()
    step_both(world, both, gradients=True)


def capacities_of_any_size(world):
    """One process drops tokens only in the last batch. Together the ranks exceed it before."""
    both = model, _, plain, _ = pair(partial(with_experts, partial(WithCapacity, 9000), only=1))

    def loss(model, rank, tokens):
        ids = (torch.arange(tokens[rank]) * (1 + rank) % WORDS)[None]
        return model(ids, ids, skipped=[1])["loss"]

    for tokens in [(5, 6), (5000, 6000), (12000, 6), (4000, 3000)][: None if EVERYTHING else 3]:
        with asks() as spy:
            step_both(world, both, tokens, loss, gradients=True)
        assert spy.called == (sum(tokens) > 9000)
    for each in model, plain:
        each.layers[0].experts.capacity = 8
    step_both(world, both, (5, 6), loss, gradients=True)


def other_ways_to_depend_on_more(world):
    for kind in WithSharedExpert, WithBalancedGradient:
        check(world, partial(with_experts, kind), steps=1)

    def with_an_outlier(model, rank, step):
        with model.embed.register_forward_hook(lambda _, __, out: out * (1 + 99 * rank)):
            return loss_of(model, rank, step) / 100

    def with_own_scale(model, rank, step):
        model.layers[0].experts.scale = 1.0 + rank
        return loss_of(model, rank, step)

    check(world, partial(with_experts, WithOverflowGuard), loss=with_an_outlier, steps=1)
    check(world, partial(with_experts, WithScale), loss=with_own_scale, steps=1)


def buffers_that_differ(world):
    def loss(model, rank, step):
        experts = model.layers[0].experts
        experts.scales.data[1] = 2 + rank * (step == 1)
        experts.renormalises.data.fill_(step == 3)
        if step == 2:  # equal on all ranks, unlike its gradient
            row = model.embed(torch.tensor(rank, device=experts.scales.device))
            experts.condition = row - row.detach()
        value = loss_of(model, rank, step, skipped=[1])
        vars(experts).pop("condition", None)
        return value

    both = pair(partial(with_experts, WithBuffer))
    for step in range(4):
        with asks() as spy:
            step_both(world, both, step, loss, gradients=True)
        assert spy.called == (step > 0)


def attributes_of_listed_experts(world):
    def loss(model, rank, step):
        expert = model.layers[0].experts[4]
        expert.shift.fill_(rank)
        if rank:
            expert.scale = 2.0
        return loss_of(model, rank, step)

    model, *_ = check(world, with_members, loss=loss, steps=1)
    expert = model.layers[0].experts[4]
    assert expert.tokens == 2 * (5 + world.rank)
    expert.averages = True
    with pytest.raises(sw.ShardwiseError, match="writes a tensor to its `shift`"):
        loss_of(model, world.rank)
    expert.averages, expert.scale = False, torch.ones((), requires_grad=True) * 2
    with pytest.raises(sw.ShardwiseError, match="`scale` requires a gradient"):
        loss_of(model, world.rank)


def gemma_4(world):
    """Its patch embedder has a table of three dimensions, and takes indices."""
    sizes = TEXT | {"head_dim": 8, "num_hidden_layers": 1}
    vision = {key: sizes[key] for key in sizes if "token" not in key and "_tok" not in key}
    vision |= {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 4}
    text = sizes | {"global_head_dim": 8, "hidden_size_per_layer_input": 0, "top_k_experts": 2}
    text |= {"enable_moe_block": True, "num_experts": 3, "moe_intermediate_size": 8}

    def make():
        torch.manual_seed(0)
        config = transformers.Gemma4Config(text_config=text, vision_config=vision, image_token_id=3)
        return transformers.Gemma4ForConditionalGeneration(config)

    def loss(model, rank, step):
        ids, image = torch.tensor([[5, 6, 7, 8 + step], [5, 3, 3, 9]])[[rank % 2]], {}
        if rank % 2:
            image["pixel_values"] = torch.arange(96.0).view(1, 8, 12) / 96
            image["image_position_ids"] = torch.tensor([[[at % 4, at // 4] for at in range(8)]])
        return model(input_ids=ids, labels=ids, **image).loss / 10

    model, optimizer, *_ = check(world, make, loss=loss, stage=3)
    assert [name for name, param in model.named_parameters() if is_expert(param)] == [
        f"model.language_model.layers.0.experts.{name}_proj" for name in ("gate_up", "down")
    ]
    assert optimizer.stats()["tokens_received"]


def an_implementation_of_the_users(world):
    def renormalising(module, x, chosen, weights):
        return moe.batched_mm_experts_forward(module, x, chosen, weights / weights.mean())

    moe.ALL_EXPERTS_FUNCTIONS.register("renormalising", renormalising)
    check(world, partial(family, "Qwen3Moe", "renormalising", num_hidden_layers=1), steps=1)


def penalty_of_the_layer(world):
    def loss(model, rank, step):
        return loss_of(model, rank, step) + sum(each.experts.penalty for each in model.layers)

    check(world, partial(with_experts, WithPenalty), loss=loss, steps=1)


JOBS = [
    *(other_families, flattened_experts, capacity, capacities_of_any_size),
    *(other_ways_to_depend_on_more, an_implementation_of_the_users, penalty_of_the_layer),
    *(buffers_that_differ, attributes_of_listed_experts, *[gemma_4] * EVERYTHING),
]


def test_unusual_layers():
    on_ranks(lambda world: [job(world) for job in JOBS])
