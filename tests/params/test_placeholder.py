"""Every use of a partitioned parameter is right or loud."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.params.checks import all_sharded, assert_same_bits, on_both_paths, refused
from tests.support.ranks import run_ranks
from tests.support.training import (
    Product,
    assert_same_gradients,
    assert_same_weights,
    batch,
    loss_of,
    sharded,
    small_model,
    train,
)


def pair():
    return sharded(small_model())[0], small_model()


def each_case(cases, check):
    """Report all failing cases at once."""
    failures = {}
    for name, use in cases.items():
        try:
            check(use)
        except (Exception, pytest.fail.Exception) as error:
            failures[name] = f"{type(error).__name__}: {error}"[:300]
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())


@on_both_paths
def test_looking_at_a_parameter_never_communicates(transport):
    def job(world):
        model, optimizer = sharded(small_model())

        def traffic():
            return optimizer.stats()["collectives"], current_mesh().all.exchanges

        weight, before = model[0].weight, traffic()
        assert isinstance(weight, nn.Parameter)
        assert (weight.shape, weight.numel(), weight.stride()) == ((37, 13), 481, (13, 1))
        assert "Sharded parameter" in f"{weight} {weight.data!r} {model.state_dict()}"
        assert "nan" not in f"{weight} {weight.data!r} {model.state_dict()}"
        assert torch.equal(torch.zeros_like(weight), torch.zeros(37, 13))
        assert torch.ones(1).double().to(weight).dtype == torch.float32
        assert model.to("cpu").float()[0].weight is weight
        shard = sw.local_shard(weight).clone()
        assert traffic() == before
        weight.tolist()  # which does communicate, in both ways
        assert all(now > then for now, then in zip(traffic(), before, strict=True))
        return shard

    pieces = run_ranks(3, job, transport=transport)
    assert torch.equal(torch.cat(pieces), small_model()[0].weight.flatten())


REFUSED = {
    "tensor": lambda m: torch.tensor(m[0].weight),
    "tensor of data": lambda m: torch.tensor(m[0].weight.data),
    "as_tensor": lambda m: torch.as_tensor(m[0].weight.data, dtype=torch.float64),
    "asarray": lambda m: torch.asarray(m[0].weight.data, copy=True),
    "Tensor": lambda m: torch.Tensor(m[0].weight.data).sum(),
    "as_subclass": lambda m: m[0].weight.data.as_subclass(torch.Tensor).sum(),
    "assigned as data": lambda m: [setattr(t := torch.ones(37), "data", m[0].bias.data), t + 1],
    "dlpack": lambda m: torch.from_dlpack(m[0].weight.data),
    "storage": lambda m: m[0].weight.untyped_storage(),
    "copy": lambda m: copy.copy(m[0].weight),
    "pickle": pickle.dumps,
    "save": lambda m: torch.save(m.state_dict(), io.BytesIO()),
    "cast": lambda m: m.double(),
    "meta": lambda m: m.to("meta"),
    "share_memory": lambda m: m.share_memory(),
    "other shape": lambda m: setattr(m[0].weight, "data", torch.ones(3)),
    "new parameter": lambda m: nn.Parameter(m[0].weight.data).sum(),
    "parameter of parameter": lambda m: nn.Parameter(m[0].weight).sum(),
}


@on_both_paths
def test_uses_of_its_memory_raise_and_change_nothing(transport):
    def check(use):
        model, plain = pair()
        with refused():
            use(model)
        assert all_sharded(model)
        assert_same_bits(model, plain)

    run_ranks(2, lambda world: each_case(REFUSED, check), transport=transport)


def _augmented(model):
    model[0].weight -= 0.5
    model[0].bias.data *= 3
    model[2].bias.data /= 7


EDITS = {
    "mul_": lambda m: m[0].weight.mul_(0.5).add_(1),
    "zero_": lambda m: m[2].weight.data.zero_(),
    "clamp_": lambda m: m[2].weight.clamp_(-0.05, max=0.02),
    "copy_": lambda m: m[0].weight.copy_(torch.arange(481.0).view(13, 37).T / 500),
    "broadcast": lambda m: m[0].weight.mul_(torch.arange(13.0)),
    "mask": lambda m: m[0].weight.masked_fill_(torch.arange(13) > 5, 0),
    "augmented": _augmented,
    "assign": lambda m: setattr(m[0].bias, "data", torch.arange(37.0)),
    "everything": lambda m: m[0].bias.__setitem__(slice(None), torch.arange(37.0)),
    "another parameter": lambda m: m[2].bias.add_(m[3].weight, alpha=2),
    "constant_": lambda m: nn.init.constant_(m[0].weight, 0.25),
    "zeros_": lambda m: nn.init.zeros_(m[0].weight),
    "state_dict": lambda m: m.state_dict()["0.bias"].fill_(2),
    "load_state_dict": lambda m: m.load_state_dict(small_model(seed=1).state_dict()),
    "foreach": lambda m: torch._foreach_mul_(list(m.parameters()), 0.5),
}


@on_both_paths
def test_simple_edits_reach_the_slices(transport):
    def check(edit):
        model, plain = pair()
        loss_of(model, [0])  # leaves units gathered
        with torch.no_grad():
            edit(model), edit(plain)
        assert_same_bits(model, plain)
        assert torch.equal(loss_of(model, [0]), loss_of(plain, [0]))

    def job(world):
        each_case(EDITS, check)
        model, plain = pair()
        with pytest.raises(sw.DivergenceError, match="same edit"):
            model[0].weight.data.add_(world.rank)
        assert_same_bits(model, plain)

    run_ranks(3, job, transport=transport)


@on_both_paths
def test_a_moving_average_of_another_sharded_model(transport):
    def job(world):
        (model, plain), average, plain_average = pair(), small_model(1), small_model(1)
        sw.shard(average, None, units=[nn.LayerNorm])  # another layout
        for target, source in (average, model), (plain_average, plain):
            with torch.no_grad():
                torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), 0.25)
        assert_same_weights(average, plain_average, 1e-7)

    run_ranks(3, job, transport=transport)


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.inputs, ctx.weight = inputs, weight
        return inputs @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight, grad.T @ ctx.inputs


def _gradient_penalty(model, inputs):
    grads = torch.autograd.grad(model(inputs).square().sum(), model.parameters(), create_graph=True)
    return sum(grad.square().mean() for grad in grads) / 1000


def _third_order(model, inputs):
    value = model(inputs.requires_grad_())
    for _ in range(2):
        (value,) = torch.autograd.grad(value.square().mean(), inputs, create_graph=True)
    return value.square().sum()


def _inside(function):
    def use(model, inputs):
        model[2].forward = lambda hidden: function.apply(hidden, model[2].weight)
        return model(inputs).square().mean()

    return use


LOSSES = {
    "penalty": lambda m, x: m(x).mean() + sum(p.square().mean() for p in m.parameters()),
    "head": lambda m, x: F.linear(m[0](x), m[0].weight.T).square().mean(),
    "rows": lambda m, x: (m[0].weight[1:3] @ x.T).square().mean(),
    "joined": lambda m, x: torch.cat([p.view(-1) for p in m.parameters()]).norm(),
    "vector": lambda m, x: nn.utils.parameters_to_vector(m.parameters()).norm(),
    "anchor": lambda m, x: (m[2].bias - m[3].weight.detach()).square().mean(),
    "own forward": lambda m, x: m[0].forward(x).square().mean(),
    "function": lambda m, x: Product.apply(m[0](x), m[2].weight).square().mean(),
    "stashing function": lambda m, x: Stashing.apply(m[0](x), m[2].weight).square().mean(),
    "function inside": _inside(Product),
    "stashing function inside": _inside(Stashing),
    "gradient penalty": _gradient_penalty,
    "third order": _third_order,
    "twice": lambda m, x: m(x).mean() * m(2 * x).mean(),
    "functional_call": lambda m, x: torch.func.functional_call(
        m, {name: 2 * p for name, p in m.named_parameters()}, x
    ).mean(),
    "vmap": lambda m, x: torch.vmap(m)(x).square().mean(),
    "autocast": lambda m, x: torch.autocast("cpu")(m)(x).float().square().mean(),
}


@on_both_paths
def test_differentiable_uses_gather(transport):
    def job(world):
        def check(loss):
            model, plain = pair()
            loss(model, batch(world.rank)[0]).backward()
            for rank in range(world.size):
                (loss(plain, batch(rank)[0]) / world.size).backward()
            assert_same_gradients(model, plain)
            assert all_sharded(model)

        each_case(LOSSES, check)

    run_ranks(2, job, transport=transport)


WRITES_IN_FORWARD = {
    "clamp_": lambda layer: layer.weight.data.clamp_(-0.1, 0.1),
    "assign": lambda layer: setattr(layer.weight, "data", layer.weight.data * 0.5),
    "row": lambda layer: layer.weight.data[1].zero_(),
    "data of row": lambda layer: layer.weight[1].data.zero_(),
    "data of data": lambda layer: layer.weight.data.T[2].data.zero_(),
    "numpy": lambda layer: layer.weight.detach().numpy()[3].fill(0.1),
    "data of a function's view": lambda layer: torch.narrow(layer.weight, 0, 1, 2).data.mul_(0.5),
}


@on_both_paths
def test_writes_in_forward_are_kept(transport):
    def job(world):
        def check(write):
            (model, optimizer), (plain, plain_optimizer) = sharded(small_model()), _plain()
            for each in model, plain:
                each[2].register_forward_pre_hook(lambda layer, _: (write(layer), None)[1])
            train(model, optimizer, [world.rank])
            for step in range(3):  # one forward pass a step, as on a rank
                inputs, targets = map(torch.cat, zip(batch(0, step), batch(1, step), strict=True))
                F.mse_loss(plain(inputs), targets).backward()
                plain_optimizer.step()
                plain_optimizer.zero_grad()
            assert_same_weights(model, plain)

        each_case(WRITES_IN_FORWARD, check)

    run_ranks(2, job, transport=transport)


@pytest.mark.parametrize("transport", ["lazy", "simulated"])
def test_an_uncounted_write_that_begins_later_is_found_and_logged(transport, caplog):
    def write(layer, _):
        torch.narrow(layer.bias, 0, 0, len(layer.bias)).data.fill_(1)

    def job(world):
        model, _ = pair()
        with torch.no_grad():
            loss_of(model, [0])
            model[2].register_forward_pre_hook(write)
            for _ in range(15):
                loss_of(model, [0])
        assert sw.full_state_dict(model)["2.bias"].eq(1).all()
        return caplog.text.count("Forward writes to 2.bias")

    assert run_ranks(2, job, transport=transport) == [1, 1]


def _plain():
    model = small_model()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


@on_both_paths
def test_inference_mode_between_steps(transport):
    def job(world):
        (model, optimizer), (plain, plain_optimizer) = sharded(small_model()), _plain()
        for step in range(2):
            with torch.inference_mode():
                torch.testing.assert_close(loss_of(model, [0]), loss_of(plain, [0]))
                with sw.gathered(model, modifier_rank=1):
                    model[0].bias.mul_(0.5)
                model[2].bias.add_(1)
                sw.full_state_dict(model)
            plain[0].bias.data.mul_(0.5), plain[2].bias.data.add_(1)
            train(model, optimizer, [world.rank], 1, step)
            train(plain, plain_optimizer, range(world.size), 1, step)
        assert_same_weights(model, plain)

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_stale_graphs_and_views_raise(transport):
    def job(world):
        model, optimizer = sharded(small_model())
        row, loss = model[0].weight[1], loss_of(model, [world.rank])
        train(model, optimizer, [world.rank], steps=1)
        with refused("before the parameter changed"):
            row.sum()
        with refused("modified"):
            loss.backward()

    run_ranks(2, job, transport=transport)


def test_the_state_dict_of_a_frozen_split_model():
    def job(_rank):
        sw.init(tensor_parallel=2, device="cpu")
        model = nn.Linear(3, 5).requires_grad_(False)
        sw.split(model.weight, 0)
        sw.shard(model, None)
        assert model.state_dict()["weight"].shape == (5, 3)

    run_ranks(2, job, transport=None)
