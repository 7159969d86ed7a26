"""Ordinary PyTorch habits on a split model: each matches one process, or is refused."""

import copy
import dataclasses
import io
from collections import UserDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._tensor.parameter import split_of
from shardwise._torch.tensors import leaves
from tests.support.checks import record_warnings
from tests.support.training import Product
from tests.tensor.checks import assert_close, assert_same_model, in_one_group, with_splits

SPLITS = {"up.weight": 0, "up.bias": 0, "down.weight": 1}
X = torch.linspace(-1, 2, 20, dtype=torch.float64).view(4, 5).sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7).double(), nn.Linear(7, 3).double()

    def forward(self, x, middle=torch.tanh, body=None):
        return body(self, x) if body else self.down(middle(self.up(x)))


def pair():
    plain = Net()
    return with_splits(plain, SPLITS), plain


def like_one_process(program, tolerance=1e-11):
    """`program(model)` may return tensors, which are compared along with weights and gradients."""

    def check(world):
        models, results = pair(), []
        for model in models:
            torch.manual_seed(1)
            results.append([each for each in leaves(program(model)) if each is not None])
        assert_close(*results, tolerance)
        assert_same_model(*models, tolerance)

    check.__qualname__ = repr(program)
    return check


def backward(model, **options):
    output = model(X.to(model.down.bias.dtype), **options)
    assert type(output) is torch.Tensor
    output.square().sum().backward()
    return output


class Exp(torch.autograd.Function):
    """Saves its output."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def twice(net, x):
    """The weight is used by a custom function and directly."""
    return Product.apply(net.up(x), net.down.weight) + net.down(net.up(x).cos())


def custom_functions(model):
    recomputed = partial(checkpoint, twice, use_reentrant=False)
    backward(model, middle=Exp.apply)
    backward(model, body=twice)
    backward(model, body=recomputed)
    backward(model, middle=lambda h: Exp.apply(h.mul_(0.5)))


def chosen_gradients(model):
    params = list(model.parameters())
    model(X, body=twice).sum().backward(inputs=params[2:])
    unused = torch.autograd.grad(model.up(X).sum(), params, materialize_grads=True)
    return torch.autograd.grad(model(X, body=twice).sum(), params), unused


def higher_order(model):
    x = X.clone().requires_grad_()
    grads = torch.autograd.grad(model(x).square().sum(), [x, model.up.weight], create_graph=True)
    sum(grad.square().sum() for grad in grads).backward()
    return x.grad


def activation_hooks(model):
    kept, seen = [], []

    def keep(h):
        kept.extend([h, h.tanh()])
        return kept[1] + Exp.apply(h)

    loss = model(X, middle=keep).square().sum()
    wanted = torch.autograd.grad(loss, kept, retain_graph=True)
    kept[0].retain_grad()  # after its use
    kept[1].register_hook(lambda grad: seen.append(grad) or grad / grad.norm())
    loss.backward()
    return wanted, seen, kept[0].grad


def parameter_and_module_hooks(model):
    seen = []
    model.up.weight.register_hook(lambda grad: grad / grad.norm())
    model.down.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad * 1))
    model.down.register_full_backward_hook(lambda _, inputs, outputs: seen.extend(inputs))
    backward(model)
    return seen


def checkpointing(model, reentrant):
    again = partial(checkpoint, use_reentrant=reentrant)

    def dropped(h):
        return F.dropout(h.tanh(), 0.4)

    def chain(h):
        h = again(dropped, h)
        h[:2].mul_(2)
        return again(dropped, h.add_(1)) + h

    backward(model, middle=chain)
    backward(model, body=lambda net, x: again(net.down, again(nn.Dropout(0.3), net.up(x))))
    again(partial(model, middle=dropped), X.clone().requires_grad_()).sum().backward()


def idle_ranks_recompute_in_step(world):
    def body(table, weight):
        hidden = F.linear(X, weight)  # ends in an all-reduce
        return hidden + F.embedding(torch.tensor([0], device=world.device), table)

    plain = nn.ParameterList([torch.randn(1, 3).double(), torch.randn(3, 5).double()])
    model = with_splits(plain, {"0": 0, "1": 1})
    for each in (model, plain):
        checkpoint(body, *each, use_reentrant=False).square().sum().backward()
    assert_same_model(model, plain)


def modes(model):
    with torch.inference_mode():
        inferred = model(X, middle=lambda h: h.cumsum_(1).relu_())
    with torch.no_grad():
        quiet = model(X)
    model.up.requires_grad_(False)
    return inferred, quiet, backward(model), model.forward(X)


def conversions(model):
    backward(model)
    model.float().to(X.device).double()
    twin = copy.deepcopy(model)
    backward(twin)
    assert bool(split_of(twin.up.weight)) == bool(split_of(model.up.weight))
    model.zero_grad(set_to_none=False)
    return backward(model), [param.grad for param in twin.parameters()]


def state_dicts(model):
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    first = backward(model)
    model.load_state_dict(Net().state_dict())
    return first, list(model.state_dict().values())


def edits(model):
    nn.init.xavier_uniform_(model.up.weight)
    nn.init.normal_(model.down.weight)
    model.up.weight.data[1].zero_()
    model.down.weight.data.view(-1)[::4] = 0.5
    backward(model)
    for param in model.parameters():
        param.grad /= 2
        param.data = param.data - 0.1 * param.grad
    return sum(param.square().sum() for param in model.parameters())


def train(model, make_optimizer, foreach=None):
    optimizer = make_optimizer([model.up.weight, model.down.weight])
    for _ in range(3):
        model.zero_grad()
        backward(model)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
        nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=foreach)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    return norm


def test_autograd():
    programs = [custom_functions, chosen_gradients, higher_order, activation_hooks]
    programs += [parameter_and_module_hooks, *(partial(checkpointing, reentrant=r) for r in (0, 1))]
    in_one_group(
        2, *map(like_one_process, programs), idle_ranks_recompute_in_step, transport="lazy"
    )


def test_handling_the_model():
    def autocast(model):
        with torch.autocast("cpu", torch.bfloat16):
            return backward(model.float())

    def compiled(model):
        return backward(torch.compile(model, backend="eager"))

    checks = map(like_one_process, [modes, conversions, state_dicts, edits])
    in_one_group(
        3, *checks, like_one_process(autocast, tolerance=2**-6), like_one_process(compiled)
    )


def test_plain_optimizers_and_clipping():
    optim = torch.optim
    kinds = [optim.AdamW, optim.Adafactor, optim.Muon, partial(optim.AdamW, fused=True)]
    listed = [partial(optim.Adam, amsgrad=True), optim.Adafactor, optim.NAdam, optim.RMSprop]
    programs = [partial(train, make_optimizer=kind) for kind in kinds]
    programs += [partial(train, make_optimizer=partial(k, foreach=True)) for k in listed]
    programs += [partial(train, make_optimizer=partial(optim.SGD, momentum=0.9), foreach=True)]
    in_one_group(2, *map(like_one_process, programs))


@dataclasses.dataclass(slots=True)
class Box:
    content: object


class Result(dict):
    pass


def outputs_are_ordinary(world):
    def body(net, x):
        h = net.up(x)
        return {"a": [h, h[:, 0]], "b": Box(Box(h)), "c": SimpleNamespace(h=h), "d": Result(h=h)}

    model, plain = pair()
    output, expected = model(X, body=body), plain.up(X)
    found = [output["a"][0], output["b"].content.content, output["c"].h, output["d"]["h"]]
    found.append(output["a"][1])
    assert {type(each) for each in found} == {torch.Tensor}
    assert_close(found, [expected] * 4 + [expected[:, 0]])


def an_interrupted_forward_leaves_no_trace(world):
    def interrupt(h):
        raise KeyboardInterrupt

    model, _ = pair()
    with pytest.raises(KeyboardInterrupt):
        model(X, middle=interrupt)
    assert type(model.up(X)) is torch.Tensor


def one_rank_trains_a_reference_alone(world):
    model, plain = pair()
    before = current_mesh().tensor().collectives
    if world.is_main:
        train(plain, torch.optim.AdamW)
    assert current_mesh().tensor().collectives == before
    backward(model)


def random_numbers_do_not_drift(world):
    def attend(h):
        heads = h.T[None, :, :, None].expand(-1, -1, -1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)[0, ..., 0].T

    def body(net, x, call):
        return F.dropout(net.down(call(attend, net.up(F.dropout(x)))))

    plain, grads = Net(), []
    for reentrant in (None, False, True):
        model = with_splits(plain, SPLITS)
        torch.manual_seed(world.rank)
        call = (
            (lambda f, h: f(h))
            if reentrant is None
            else partial(checkpoint, use_reentrant=reentrant)
        )
        output = backward(model, body=partial(body, call=call)).detach()
        assert all(
            torch.equal(each, output) for each in current_mesh().tensor().stack("outputs", output)
        )
        grads.append([param.grad for param in model.parameters()])
        assert_close(grads[-1], grads[0])


def a_fallback_is_logged_once(world):
    said = record_warnings()
    model, _ = pair()
    for _ in range(2):
        model(X, middle=lambda h: h.cumprod(1))
    assert ["cumprod" in each for each in said] == [True] * world.is_main


def test_forward_passes():
    in_one_group(
        2,
        outputs_are_ordinary,
        an_interrupted_forward_leaves_no_trace,
        one_rank_trains_a_reference_alone,
        random_numbers_do_not_drift,
        a_fallback_is_logged_once,
    )


def different_batches(world):
    model, _ = pair()
    own = X + world.rank
    array = own.cpu().numpy()
    for batch in (own, X[: 1 + world.rank], UserDict(x=own), Box(own), array, own.tolist()):
        with pytest.raises(sw.DivergenceError, match="same batch"):
            model(batch)
    with pytest.raises(sw.DivergenceError, match="same batch"):
        model(x=own)
    backward(model)


def different_weights(world):
    torch.manual_seed(world.rank)
    with pytest.raises(sw.DivergenceError, match=r"down\.bias.*same seed"):
        pair()[0](X)


def misuse(world):
    model, plain = pair()
    weight, stale = model.up.weight, model.up.weight.detach()[0]
    plain.up.weight.register_hook(print)
    with torch.no_grad():
        weight.zero_()
    refused = {
        "gathered": [weight.data_ptr, lambda: torch.save(weight, io.BytesIO())],
        "needs the values": [lambda: torch.tensor(weight)],
        "out of date": [stale.sum],
        "shape": [weight.t_, lambda: setattr(weight, "data", X)],
        "split already": [lambda: sw.split(weight, 1)],
        "cannot be split along": [lambda: sw.split(plain.down.bias, 1)],
        "takes an nn.Parameter": [lambda: sw.split(X, 0)],
        "gradient hooks": [lambda: sw.split(plain.up.weight, 0)],
        "same order": [lambda: sw.split(plain.down.weight, world.rank)],
        "sparse=False": [lambda: F.embedding(torch.tensor([0]), weight, sparse=True)],
    }
    for message, calls in refused.items():
        for call in calls:
            with pytest.raises(sw.ShardwiseError, match=message):
                call()
    if weight.is_cpu:
        with pytest.raises(ValueError, match="read-only"):
            weight.detach().numpy()[0] = 1


def test_refusals():
    in_one_group(2, different_batches, different_weights, misuse)
