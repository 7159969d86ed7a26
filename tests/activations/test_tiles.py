"""Per-token modules of recomputed blocks run in tiles, and no others."""

import copy
import functools
import random
import types
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Qwen3Config, Qwen3ForCausalLM

import shardwise as sw
from shardwise._activations import tiles
from shardwise._activations.recompute import Recompute
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING


def small_tiles():
    return mock.patch.multiple(tiles, _TILE_ROWS=4, _FEWEST_TILES=2, _TOKENS_PER_FEATURE=0)


def counting_tiled():
    return mock.patch.object(tiles._Tiled, "apply", side_effect=tiles._Tiled.apply)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.kept = function, nn.Linear(6, 6), []
        self.counts, self.gain = types.SimpleNamespace(calls=0), 1
        self.register_buffer("average", torch.ones(()))

    def forward(self, x):
        return self.function(self, self.linear(x).tanh())


def with_own_autocast(layer, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return layer.linear(x).float()


def counting_calls(layer, x):
    layer.counts.calls += 1
    return x


def with_unseen_kernel(_, x):
    with torch._C.DisableTorchFunction():  # as in a C++ extension
        scale = x.abs().max()
    return x / scale


PER_TOKEN = [
    lambda layer, x: x * layer.gain,
    lambda layer, x: nn.functional.linear(x, layer.linear.weight.type_as(x)),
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
    counting_calls,
    with_unseen_kernel,
    lambda layer, x: setattr(layer, "average", layer.average * 0.5) or x,
    lambda _, x: (x * random.random()).cumsum(1),
]


class Block(nn.Module):
    def __init__(self, function, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.gain, self.call = Layer(function), nn.Parameter(torch.randn(6)), call

    def forward(self, x):
        self.layer.gain = self.gain.exp()
        return self.call(self.layer, x)


def runs_in_tiles(make_block, autocast=False):
    """It also checks gradients and effects."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(nn.Sequential(make_block(), make_block()))
    owner, inputs, found = Recompute(models[1], 1.0), torch.randn(2, 9, 6), []
    with small_tiles(), counting_tiled() as tiled:
        for model in models:
            torch.manual_seed(0)
            random.seed(0)
            with torch.autocast(inputs.device.type, torch.bfloat16, autocast):
                output = model(inputs)
            output.sin().sum().backward()
            layer = model[0].layer
            grads = [each.grad for each in model.parameters()]
            found.append([grads, len(layer.kept), layer.counts.calls, layer.average])
    assert owner.count == 2 and not any("forward" in vars(each) for each in model.modules())
    torch.testing.assert_close(*found, **{"atol": 0.1, "rtol": 0.1} if autocast else {})
    return tiled.called


def test_only_per_token_modules_are_tiled():
    def job(_world):
        for number, function in enumerate(PER_TOKEN + OTHERS):
            is_tiled = runs_in_tiles(functools.partial(Block, function))
            assert is_tiled == (function in PER_TOKEN), number

    run_ranks(1, job)


def test_a_trial_under_autocast_leaves_the_weights_their_gradients():
    def job(_world):
        assert not runs_in_tiles(lambda: Block(OTHERS[0]), autocast=True)
        twice = lambda layer, x: layer.linear(layer(x))  # noqa: E731
        assert runs_in_tiles(lambda: Block(PER_TOKEN[0], twice), autocast=True)

    run_ranks(1, job)


def test_a_checkpoint_inside_a_block_is_not_tiled():
    def job(_world):
        def call(layer, x):
            return checkpoint(layer, x, use_reentrant=False).sin().sin()

        assert not runs_in_tiles(lambda: Block(PER_TOKEN[0], call))

    run_ranks(1, job)


def test_compiled_parts_of_a_block():
    def job(_world):
        def block():
            made = Block(PER_TOKEN[0])
            made.layer.compile(backend="eager", fullgraph=True)
            return made

        assert not runs_in_tiles(block)
        function = torch.compile(lambda x: x * x.sigmoid(), backend="eager", fullgraph=True)
        assert runs_in_tiles(lambda: Block(lambda _, x: function(x)))

    run_ranks(1, job)


def test_made_up_values_in_a_global_cannot_be_used():
    def job(_world):
        losses = []
        model = nn.Sequential(*(Block(lambda _, x: losses.append(x) or x) for _ in range(2)))
        owner = Recompute(model, 1.0)
        with small_tiles():
            model(torch.randn(2, 9, 6))
        with pytest.raises(sw.ShardwiseError, match="Layer keeps tensors outside"):
            sum(each.square().mean() for each in losses)
        assert owner.count == 2

    run_ranks(1, job)


@pytest.mark.parametrize(
    ("context", "lora", "units", "modules"),
    [(2, False, None, 5), (1, False, nn.Linear, 4)]
    + [(1, False, None, 5), (2, True, None, 9)] * EVERYTHING,
)
def test_a_sharded_model_trains_as_without_tiles(context, lora, units, modules):
    """`modules` are four norms, the MLP unless it has units inside, and attention's adapters."""

    def job(_rank):
        sw.init(context_parallel=context, shared_memory=False)
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 4, "vocab_size": 19}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        plain = Qwen3ForCausalLM(
            Qwen3Config(num_hidden_layers=2, use_cache=False, **sizes, **heads)
        )
        if lora:
            options = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            plain = get_peft_model(plain, options)
        model, tokens = copy.deepcopy(plain), torch.randint(19, (1, 23))
        if context > 1:
            sw.context_parallel(model)
        ours = sw.shard(
            model, torch.optim.SGD(model.parameters(), 0.5), recompute=True, units=units
        )
        with small_tiles(), counting_tiled() as tiled:
            for each, optimizer in (plain, torch.optim.SGD(plain.parameters(), 0.5)), (model, ours):
                for _ in range(2):
                    each(tokens, labels=tokens).loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
        assert tiled.call_count == 2 * 2 * 2 * modules  # steps, passes, blocks
        with sw.gathered(model):
            for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(param.detach().clone(), expected, atol=1e-5, rtol=1e-5)

    run_ranks(2, job, transport=None)
