"""Tiny mixtures of experts, from transformers and written by hand, and their one-process oracle."""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardwise as sw
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.support.training import SMALL_BUCKET_MB, assert_same_gradients, assert_same_weights, sgd

WIDTH, EXPERTS, WORDS = 16, 5, 31
TEXT = {
    "vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2,
    "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "use_cache": False,
}  # fmt: skip
FAMILIES = {
    "Mixtral": {"num_local_experts": EXPERTS, "output_router_logits": True},
    "Qwen3Moe": {"num_experts": 3, "moe_intermediate_size": 8, "norm_topk_prob": True},
    "DeepseekV3": {
        "n_routed_experts": 6, "moe_intermediate_size": 8, "n_group": 2, "topk_group": 1,
        "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 8,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
    },
    "GptOss": {"num_local_experts": EXPERTS, "head_dim": 8, "sliding_window": 4},
}  # fmt: skip
# Imported once, before the ranks are forked.
CLASSES = {name: getattr(transformers, f"{name}ForCausalLM") for name in FAMILIES}


def family(name, implementation="grouped_mm", **changes):
    torch.manual_seed(0)
    options = TEXT | FAMILIES[name] | changes | {"experts_implementation": implementation}
    model = CLASSES[name](CLASSES[name].config_class(**options))
    for key, param in model.named_parameters():
        if key.endswith("_bias"):
            nn.init.normal_(param, std=0.2)
    return model


class StackedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = EXPERTS
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 7) / 4)
        self.bias = nn.Parameter(torch.randn(EXPERTS, 7))
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, 7) / 4)
        self.gain = nn.Parameter(torch.ones(WIDTH))  # shared by all

    def one(self, x, e):
        return F.linear((x @ self.up[e] + self.bias[e]).tanh(), self.down[e]) * self.gain

    def forward(self, x, weights, chosen):
        return mix(x, weights, chosen, self.n, self.one)


class Renormalising(StackedExperts):
    """A token's choices depend on each other."""

    def forward(self, x, weights, chosen):
        return super().forward(x, weights / weights.sum(-1, keepdim=True), chosen)


class Indexed(StackedExperts):
    def forward(self, x, chosen):
        hidden = torch.einsum("td,tkdh->tkh", x, self.up[chosen]) + self.bias[chosen]
        return torch.einsum("tkh,tkdh->tkd", hidden.tanh(), self.down[chosen])


def mix(x, weights, chosen, experts, run):
    out = torch.zeros_like(x)
    for e in range(experts):
        tokens, slots = torch.where(chosen == e)
        if len(tokens):
            out = out.index_add(0, tokens, run(x[tokens], e) * weights[tokens, slots, None])
    return out


def _mlp():
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))


class Layer(nn.Module):
    def __init__(self, kind, only):
        super().__init__()
        self.kind, self.only, self.router = kind, only, nn.Linear(WIDTH, EXPERTS)
        if kind == "listed":
            self.experts = nn.ModuleList(_mlp() for _ in range(EXPERTS))
        else:
            self.experts = {"renormalising": Renormalising, "indexed": Indexed}.get(
                kind, StackedExperts
            )()

    def forward(self, inputs):
        x, experts = inputs.flatten(0, -2), self.experts
        scores = self.router(x).softmax(-1)
        weights, chosen = scores.topk(2)
        if self.only is not None:
            weights, chosen = scores[:, self.only, None], torch.full_like(chosen[:, :1], self.only)
        if self.kind == "listed":
            out = mix(x, weights, chosen, EXPERTS, lambda rows, e: experts[e](rows))
        elif self.kind == "looped":
            out = mix(x, weights, chosen, EXPERTS, experts.one)
        elif self.kind == "indexed":
            out = (experts(x, chosen) * weights[..., None]).sum(1)
        elif self.kind == "dense":
            hidden = torch.bmm(x.expand(EXPERTS, -1, -1), experts.up) + experts.bias[:, None]
            out = torch.einsum("eth,edh,te->td", hidden.tanh(), experts.down, scores)
        else:
            out = experts(x, weights, chosen=chosen)
        return inputs + out.view_as(inputs)


KINDS = ("stacked", "indexed", "renormalising", "listed", "looped", "dense")


class ByHand(nn.Module):
    def __init__(self, kind="stacked", only=None):
        """With `only`, all tokens choose that expert."""
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Layer(kind, only) for _ in range(2))

    def forward(self, input_ids, labels, skipped=()):
        x = self.embed(input_ids)
        for number, layer in enumerate(self.layers):
            x = x if number in skipped else layer(x)
        return {"loss": F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())}


def loss_of(model, rank, step=0, **options):
    """Ranks differ in their tokens and in how many they have."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    ids = torch.randint(3, WORDS, (2, 5 + rank), generator=generator, device="cpu")
    ids = ids.to(next(model.parameters()).device)
    return model(input_ids=ids, labels=ids, **options)["loss"]


def divide(model):
    sw.expert_parallel(model, experts="experts" if isinstance(model, ByHand) else None)
    return model


def pair(make, make_optimizer=sgd, prepare=divide, **options):
    """A divided, sharded model and a plain one, each with its optimizer."""
    plain = make()
    model = prepare(copy.deepcopy(plain))
    options.setdefault("bucket_mb", SMALL_BUCKET_MB)
    optimizer = sw.shard(model, make_optimizer(model.parameters()), **options)
    return model, optimizer, plain, make_optimizer(plain.parameters())


def step_both(world, both, step=0, loss=loss_of, clip=None, gradients=False):
    model, optimizer, plain, plain_optimizer = both
    loss(model, world.data_rank, step).backward()
    for rank in range(world.data_size):
        (loss(plain, rank, step) / world.data_size).backward()
    if gradients:
        assert_same_gradients(model, plain, 1e-5)
    if clip:
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        torch.testing.assert_close(clip(model, optimizer), expected)
    for each in optimizer, plain_optimizer:
        each.step()
        each.zero_grad()


def check(world, make, steps=2, loss=loss_of, clip=None, **options):
    both = pair(make, **options)
    for step in range(steps):
        gradients = not step and not options.get("step_in_backward")
        step_both(world, both, step, loss, clip, gradients)
    assert_same_weights(both[0], both[2], 1e-5)
    return both


def on_ranks(job, size=2, transport="gloo", run=run_ranks, **axes):
    """By default every rank holds other experts."""
    axes.setdefault("expert_parallel", size)

    def start(_rank):
        return job(sw.init(device="cpu", shared_memory=transport == "shared", **axes))

    simulates = devices.simulating or (transport == "simulated" and not devices.cards)
    if simulates:
        devices.require_simulator()
    with mock.patch.object(devices, "simulating", simulates):
        return run(size, start, transport=None, timeout=300 if EVERYTHING else 60)
