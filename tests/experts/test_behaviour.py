"""What is sent, what the host waits for, what a user sees, and what is refused."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._comm.group import Group
from tests import simulated
from tests.experts.models import EXPERTS, ByHand, divide, loss_of, on_ranks, pair, step_both
from tests.experts.test_composition import checkpointed, mixtral
from tests.support import devices
from tests.support.training import assert_same_weights


def only_tokens_travel(world):
    """Experts of any size cost the same bytes."""
    for stage in 1, 2, 3:
        sent = []
        for width in 8, 64:
            model, optimizer, *_ = pair(partial(mixtral, intermediate_size=width), stage=stage)
            for layer in model.model.layers:  # the same routes, whatever the experts compute
                layer.mlp.experts.register_forward_pre_hook(
                    lambda _, a: (a[0], torch.arange(a[1].numel()).view_as(a[1]) % EXPERTS, a[2])
                )
            before = optimizer.stats()
            with mock.patch.object(Group, "_issue", autospec=True, side_effect=Group._issue) as spy:
                loss_of(model, world.rank).backward()
                optimizer.clip_grad_norm_(1.0)
                optimizer.step()
            labels = [call.args[2] for call in spy.call_args_list if call.args[0].size > 1]
            assert not [each for each in labels if "_proj" in each and "experts" in each]
            sent.append(optimizer.stats()["bytes_sent"] - before["bytes_sent"])
        assert sent[0] == sent[1]
    # Each of two layers routes 20 slots of rank 0 and 24 of rank 1, in turn to five experts.
    assert optimizer.stats()["tokens_received"] == 2 * [12 + 15, 8 + 9][world.rank]


def names_and_shapes(world):
    plain = ByHand()
    model = divide(copy.deepcopy(plain))
    weight, whole = model.layers[0].experts.up, plain.layers[0].experts.up
    assert [(n, p.shape) for n, p in model.named_parameters()] == [
        (n, p.shape) for n, p in plain.named_parameters()
    ]
    assert torch.equal(sw.local_shard(weight), whole.split(3)[world.rank])
    torch.testing.assert_close(loss_of(model, world.rank), loss_of(plain, world.rank))
    with sw.gathered(model), torch.no_grad():
        if world.is_main:  # alone
            torch.testing.assert_close(loss_of(model, 0), loss_of(plain, 0))
    gc.disable()
    sw.shard(model, None)
    dead = weakref.ref(model.layers[0].experts)
    del model
    assert dead() is None
    gc.enable()


def edits(world):
    both = model, _, plain, _ = pair(ByHand, stage=1)
    for step in range(2):
        with torch.no_grad():
            for each in model, plain:
                each.layers[0].experts.up.mul_(0.5)
        step_both(world, both, step)
    assert_same_weights(model, plain, 1e-5)


def ways_to_name_experts(world):
    choices = {
        "stacked": [lambda m: [each.experts for each in m.layers], lambda m: "layers.*.experts"],
        "listed": [lambda m: nn.Sequential, lambda m: type(m.layers[0])],
        "looped": [lambda m: ["up", "down"]],
    }
    for kind, ways in choices.items():
        for way in ways:
            model = ByHand(kind)
            sw.expert_parallel(model, experts=way(model))
            weight = next(model.layers[1].experts.parameters())
            assert sw.is_sharded(weight)
            assert not sw.is_sharded(model.layers[1].router.weight)


def dropout_in_a_listed_expert(world):
    """Backward runs the expert again, and must draw the same mask."""
    model = ByHand("listed", only=4)
    layer = model.layers[0]
    layer.experts[4] = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5))
    nn.init.zeros_(layer.experts[4][0].weight), nn.init.ones_(layer.experts[4][0].bias)
    optimizer = sw.shard(divide(model), torch.optim.SGD(model.parameters()))
    inputs = torch.zeros(3, 16)
    outputs = [layer(inputs) for _ in range(2)]
    assert not torch.equal(*outputs)
    outputs[0].sum().backward()
    total = outputs[0].detach().sum(0).cpu()
    torch.distributed.all_reduce(total)
    torch.testing.assert_close(sw.full_grad(layer.experts[4][0].bias), total / world.size)
    optimizer.step()


def refusals(world):
    with pytest.raises(sw.ShardwiseError, match="has no module that stacks"):
        sw.expert_parallel(nn.Linear(2, 2))
    for wrong, message in ("nothing", "matches nothing"), ("head", "neither lists"), (3, "matches"):
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.expert_parallel(ByHand(), experts=wrong)
    flattened = ByHand()
    for layer in flattened.layers:
        layer.experts = nn.ParameterDict({"up": layer.experts.up.detach().flatten(0, 1)})
    for experts in None, "experts":
        with pytest.raises(sw.ShardwiseError, match=r"flattened into one matrix.*stack them"):
            sw.expert_parallel(flattened, experts=experts)
    with pytest.raises(sw.ShardwiseError, match="divided already"):
        divide(model := divide(ByHand("listed")))
    with pytest.raises(sw.ShardwiseError, match="only while the module that lists it"):
        model.layers[0].experts[0](torch.ones(16))
    with pytest.raises(sw.ShardwiseError, match=r"autograd\.grad"):
        torch.autograd.grad(
            model.layers[0](torch.ones(1, 16)).sum(),
            list(model.layers[0].parameters()),
            allow_unused=True,
        )
    with pytest.raises(sw.ShardwiseError, match="sharded already"):
        divide(pair(ByHand, prepare=lambda model: model)[0])
    model = divide(mixtral())
    model.register_forward_pre_hook(
        lambda m, _: torch.ones(16) @ m.model.layers[0].mlp.experts.down_proj
    )
    with pytest.raises(sw.ShardwiseError, match="outside of their layer"):
        loss_of(model, 0)


JOBS = [
    *(only_tokens_travel, names_and_shapes, edits),
    *(ways_to_name_experts, dropout_in_a_listed_expert, refusals),
]


def test_two_ranks():
    on_ranks(lambda world: [job(world) for job in JOBS])


def waits(world):
    """Two passes through two layers. `batched_mm` itself never waits."""
    batched = partial(mixtral, "batched_mm")
    for make in (
        partial(checkpointed, True, batched),
        partial(checkpointed, False, batched),
        batched,
    ):
        model, optimizer, plain, _ = pair(make, recompute=make is batched)
        batches = torch.randint(3, 31, (2, 2, 5))

        def forward(model, batches=batches):
            before = simulated.host_waits()
            loss = sum(model(input_ids=each, labels=each).loss for each in batches)
            return loss, simulated.host_waits() - before

        for _ in range(3):
            loss, count = forward(model)
            before = simulated.host_waits()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert simulated.host_waits() == before
        assert count == forward(plain)[1] + 4


@pytest.mark.skipif(bool(devices.cards), reason="only the simulated device counts its waits")
def test_the_host_waits_once_a_layer_and_only_in_forward():
    on_ranks(waits, transport="simulated")
