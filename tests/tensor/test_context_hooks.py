"""Gradient hooks and custom functions are right or loud under context parallelism."""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._activations import tiles
from shardwise._activations.recompute import Recompute
from shardwise._tensor.tensor import whole_of
from tests.support.checks import warnings
from tests.tensor.context_cases import (
    assert_same_weights,
    batch,
    build,
    loss_of,
    on_ranks,
    sgd,
)
from tests.tensor.context_twins import Conditioned, close, twins, values
from tests.tensor.context_twins import sampled as sampled


def gradients(model):
    return [param.grad for param in model.parameters()]


def hooks_get_the_gradient(world):
    """Of inputs, whole outputs, tensors after the last split one, and unsharded parameters."""
    results = []
    with warnings() as said:
        for each in twins(Conditioned()):
            seen, tokens = {}, values(0).requires_grad_()

            def clamp(tensor, name, seen=seen):
                tensor.register_hook(lambda grad: seen.setdefault(name, grad).clamp(-0.01, 0.01))

            clamp(each.last.weight, "weight"), clamp(tokens, "input")
            each.head.register_forward_hook(lambda _m, _args, out, clamp=clamp: clamp(out, "head"))
            each.last.register_forward_hook(lambda _m, _args, out, clamp=clamp: clamp(out, "last"))
            scores, latent = each(tokens)
            clamp(latent, "latent"), latent.retain_grad()
            (scores.square().sum() + latent.sum() / 1000).backward()
            results.append([seen, tokens.grad, latent.grad, gradients(each)])
    close(*results)
    assert not [each for each in said if "hook" in each or "different losses" in each]


def hooks_on_terms_warn(world):
    """Also on one rank alone, as loggers put them."""
    kept = []
    habits = {
        "none": lambda model: None,
        "weight": lambda model: model.last.weight.register_hook(lambda grad: None),
        "hook": lambda model: model.latent.register_forward_hook(
            lambda _m, _args, out: out.register_hook(lambda grad: None) and None
        ),
        "retained": lambda model: model.latent.register_forward_hook(
            lambda _m, _args, out: out.retain_grad()
        ),
        "later": lambda model: model.latent.register_forward_hook(
            lambda _m, _args, out: kept.append(out)
        ),
        "module": lambda model: model.latent.register_full_backward_hook(lambda *_: None),
    }
    for name, habit in habits.items():
        model, plain = twins(Conditioned())
        model.forward = lambda tokens, forward=model.forward: forward(tokens)[0]
        optimizer, theirs = sw.shard(model, sgd(model), stage=2), sgd(plain)
        if world.rank == 1:
            habit(model)
        with warnings() as said:
            loss = model(values(0)).sum()
            for each in kept:
                each.retain_grad()
            loss.backward()
        kept.clear()
        assert len(said) == (world.rank == 1 and name != "none"), (name, said)
        assert all("this rank's term" in each for each in said)
        plain(values(0))[0].sum().backward()
        optimizer.step(), theirs.step()
        assert_same_weights(model, plain)


class Clamping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-3, 1e-3)


def functions_get_the_gradient(world):
    """Custom autograd functions do, and so the backward hooks of modules."""
    results = []
    for each in twins(build("llama")):
        seen = []
        each.model.layers[0].mlp.register_full_backward_hook(
            lambda _m, *grads, seen=seen: seen.append(grads)
        )
        each.model.layers[1].self_attn.o_proj.register_forward_hook(
            lambda _m, _args, out: Clamping.apply(out).sin()
        )
        with warnings() as said:
            loss_of(each, batch("llama", 0)).backward()
        assert "hook" not in str(said)
        results.append([seen, gradients(each)])
    close(*results)


class Bending(Clamping):
    @staticmethod
    def backward(ctx, grad):
        return (3 * grad).sin()


class Quantising(Conditioned):
    """Each `place` has a backward that is not linear, on a tensor that is whole."""

    def forward(self, tokens, place):
        def at(name, tensor):
            return Bending.apply(tensor) if name == place else tensor

        weight = at("weight", self.first.weight).t()
        tokens = F.linear(self.last(tokens), weight, self.earlier).tanh()
        scale = self.head(at("pooled", self.latent(tokens.mean(1))).sin())[:, None]
        if place == "loss":
            scores = self.head(Bending.apply(tokens.mean(1)))
            scale = F.cross_entropy(scores, torch.arange(3, device=scores.device)) * scale
        if place == "checkpoint":
            return checkpoint(self.norm, tokens, Bending.apply(scale), use_reentrant=True)
        return self.norm(tokens, scale)


class Scaling(nn.Sequential):
    def forward(self, tokens, scale):
        return super().forward(tokens * scale)


def functions_on_whole_tensors_get_the_gradient(world):
    for place in "weight", "pooled", "loss", "checkpoint", "earlier":
        results, plain = [], Quantising(Scaling(nn.Linear(4, 4)))
        model = copy.deepcopy(plain)
        if world.tensor_size > 1:
            sw.split(model.head.weight, 0)
        sw.context_parallel(model)
        with warnings() as said:
            for each in model, plain:
                bias = each.first.bias
                each.earlier = Bending.apply(bias) if place == "earlier" else bias * 1
                each(values(0), place).sin().sum().backward()
                results.append([whole_of(grad) for grad in gradients(each)])
        close(*results, msg=lambda text, place=place: f"{place}: {text}")
        assert not world.is_main or place == "checkpoint" or "Bending on whole" in str(said)


def functions_on_own_tokens_warn(world):
    class ClampingExperts(nn.Linear):
        def forward(self, tokens, top_k_index=None, top_k_weights=None):
            weight = Clamping.apply(self.weight) if place == "inside" else self.weight
            return F.linear(tokens, weight, self.kept)

    model, _ = twins(nn.Sequential(nn.Linear(4, 4), ClampingExperts(4, 4)))
    model[0].register_forward_hook(lambda _m, _args, out: out * Clamping.apply(model[0].bias))
    for place in "inside", "before", "elsewhere":
        model[1].kept = 2 * (Clamping.apply(model[1].bias) if place == "before" else model[1].bias)
        with warnings() as said:
            model(values(0))
        assert ("Clamping, whose result it uses" in str(said)) == (place != "elsewhere"), place


def functions_before_tiles_get_the_gradient(world):
    class Kept(nn.Linear):
        def forward(self, tokens):
            return F.linear(tokens, self.weight, self.kept).tanh()

    results, blocks = [], [nn.Sequential(Kept(4, 4)) for _ in range(2)]
    for each in twins(nn.Sequential(*blocks)):
        owner = Recompute(each, 1.0)
        for [layer] in each:
            layer.kept = Bending.apply(layer.bias)
        small = mock.patch.multiple(tiles, _TILE_ROWS=4, _FEWEST_TILES=2, _TOKENS_PER_FEATURE=0)
        with small, warnings() as said:
            each(values(0)).sin().sum().backward()
        assert not world.is_main or "runs in tiles" in str(said)
        owner.remove()
        results.append(gradients(each))
    close(*results)


def trains_what_is_not_the_models(world):
    """A vector that a hook adds, and a head and a memory that the loop applies."""
    results = []
    for each in twins(build("llama", auto=transformers.AutoModel)):
        torch.manual_seed(1)
        vector, head, memory = (torch.randn(n, 24, requires_grad=True) for n in (1, 3, 5))
        scaled = torch.randn(24, requires_grad=True)
        each.layers[0].mlp.register_forward_hook(lambda _m, _args, out, by=vector: out + by)
        each.layers[1].mlp.register_forward_hook(lambda _m, _args, out, by=scaled: out + 2 * by)
        hidden = each(batch("llama", 0)["input_ids"]).last_hidden_state
        hidden = F.scaled_dot_product_attention(hidden, memory[None], memory[None])
        torch.einsum("bld,cd->blc", hidden, head).sin().mean().backward()
        results.append([vector.grad, scaled.grad, head.grad, memory.grad])
    close(*results)


def test_hooks_are_right_or_loud():
    checks = [hooks_get_the_gradient, hooks_on_terms_warn, functions_get_the_gradient]
    checks += [functions_on_whole_tensors_get_the_gradient, functions_on_own_tokens_warn]
    checks += [functions_before_tiles_get_the_gradient]
    on_ranks(2, [*checks, trains_what_is_not_the_models], context_parallel=2)


def test_functions_before_a_split_layer_get_the_gradient():
    checks = [functions_on_whole_tensors_get_the_gradient]
    on_ranks(4, checks, context_parallel=2, tensor_parallel=2)
