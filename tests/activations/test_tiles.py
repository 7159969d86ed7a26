"""Per-token modules of recomputed blocks run in tiles, and no others."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import Qwen3Config, Qwen3ForCausalLM

import shardwise as sw
from shardwise._activations import tiles
from shardwise._activations.recompute import Recompute
from tests.support.ranks import run_ranks


def small_tiles():
    return mock.patch.multiple(tiles, _TILE_ROWS=4, _FEWEST_TILES=2, _TOKENS_PER_FEATURE=0)


def counting_tiled():
    return mock.patch.object(tiles._Tiled, "apply", side_effect=tiles._Tiled.apply)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.kept = function, nn.Linear(6, 6), []

    def forward(self, x):
        return self.function(self, self.linear(x).tanh())


def with_own_autocast(layer, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return layer.linear(x).float()


PER_TOKEN = [
    lambda _, x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(),
    lambda layer, x: layer.linear(x) * (1 + layer.linear.bias.float()),
    lambda _, x: nn.functional.layer_norm(x, (6,)),
]
OTHERS = [
    lambda _, x: x.cumsum(1),
    lambda _, x: x - x.mean(1, keepdim=True),
    lambda _, x: x / x.shape[1],
    lambda _, x: x + torch.ones(9, 6, device=x.device).cumsum(0),
    lambda _, x: nn.functional.dropout(x),
    lambda _, x: x * torch.rand(6, device=x.device),
    lambda _, x: x * x.detach(),
    lambda layer, x: layer.kept.append(x) or x,
    lambda layer, x: setattr(layer, "last", x) or x,
    with_own_autocast,
]


def test_only_per_token_modules_are_tiled():
    def job(_world):
        for function in PER_TOKEN + OTHERS:
            plain = nn.Sequential(*(nn.Sequential(Layer(function)) for _ in range(2)))
            model, inputs = copy.deepcopy(plain), torch.randn(2, 9, 6)
            owner = Recompute(model, 1.0)
            with small_tiles(), counting_tiled() as tiled:
                for each in plain, model:
                    torch.manual_seed(0)
                    each(inputs).sin().sum().backward()
            assert owner.count == 2 and tiled.called == (function in PER_TOKEN)
            torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
            assert len(model[0][0].kept) == len(plain[0][0].kept)
            assert not any("forward" in vars(each) for each in model.modules())

    run_ranks(1, job)


@pytest.mark.parametrize("context", [1, 2])
def test_a_sharded_model_trains_as_without_tiles(context):
    def job(_rank):
        sw.init(context_parallel=context, shared_memory=False)
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 4, "vocab_size": 19}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        plain = Qwen3ForCausalLM(
            Qwen3Config(num_hidden_layers=2, use_cache=False, **sizes, **heads)
        )
        model, tokens = copy.deepcopy(plain), torch.randint(19, (1, 23))
        if context > 1:
            sw.context_parallel(model)
        ours = sw.shard(model, torch.optim.SGD(model.parameters(), 0.5), recompute=True)
        with small_tiles(), counting_tiled() as tiled:
            for each, optimizer in (plain, torch.optim.SGD(plain.parameters(), 0.5)), (model, ours):
                for _ in range(2):
                    each(tokens, labels=tokens).loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
        assert tiled.call_count == 2 * 2 * 2 * 5  # steps, passes, blocks; four norms and the MLP
        with sw.gathered(model):
            for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(param.detach().clone(), expected, atol=1e-5, rtol=1e-5)

    run_ranks(2, job, transport=None)
