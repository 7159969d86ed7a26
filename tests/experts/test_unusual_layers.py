"""Experts that are called in unusual ways, or whose choices are not independent."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn

import shardwise as sw
from tests.experts.models import (
    EVERYTHING,
    TEXT,
    WIDTH,
    WORDS,
    ByHand,
    StackedExperts,
    check,
    loss_of,
    on_ranks,
    pair,
    step_both,
)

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


def other(name):
    torch.manual_seed(0)
    common = TEXT if name.startswith(("JetMoe", "Llama4")) else {"vocab_size": WORDS}
    return CLASSES[name](CLASSES[name].config_class(**common | OTHERS[name]))


def other_families(world):
    *found, flattened = OTHERS
    for number, name in enumerate(found):
        for stage in (1, 2, 3) if EVERYTHING else (3 - number,):
            _, optimizer, *_ = check(world, partial(other, name), steps=1 + EVERYTHING, stage=stage)
            assert optimizer.stats()["tokens_received"]
    for experts in None, "experts":
        with pytest.raises(sw.ShardwiseError, match="leave out expert_parallel"):
            sw.expert_parallel(other(flattened), experts=experts)


class WithCapacity(StackedExperts):
    """In training an expert takes 20 tokens at most."""

    def forward(self, x, weights, chosen):
        if self.training:
            places = nn.functional.one_hot(chosen, self.n).sum(1).cumsum(0).gather(1, chosen)
            weights = weights * (places <= 20)
        return super().forward(x, weights, chosen)


class WithPenalty(StackedExperts):
    def forward(self, x, weights, chosen):
        self.penalty = weights.square().mean()
        return super().forward(x, weights, chosen)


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


def penalty_of_the_layer(world):
    def loss(model, rank, step):
        return loss_of(model, rank, step) + sum(each.experts.penalty for each in model.layers)

    check(world, partial(with_experts, WithPenalty), loss=loss, steps=1)


JOBS = [other_families, capacity, penalty_of_the_layer]


def test_unusual_layers():
    on_ranks(lambda world: [job(world) for job in JOBS])
