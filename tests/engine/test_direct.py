"""Weight gradients that are written straight into the bucket."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise._grads import cpu_direct
from tests.support.comparison import at_both_stages, compare, each_step
from tests.support.training import sharded


@pytest.fixture(autouse=True)
def every_weight_is_large(monkeypatch):
    monkeypatch.setattr(cpu_direct, "SMALLEST_WEIGHT", 1)


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(31, 11, padding_idx=3),
        nn.Linear(11, 11),
        nn.ReLU(inplace=True),
        nn.Linear(11, 31, bias=False),
    )
    model[3].weight = model[0].weight
    return model


def loss(forward, ranks, step):
    seeds = [torch.Generator().manual_seed(10 * step + rank) for rank in ranks]
    batches = [torch.randint(9, (2, 7), generator=seed) for seed in seeds]
    return sum(forward(ids).float().sin().mean() for ids in batches) / len(ranks)


@each_step
def accumulating(model, optimizer, ranks, step):
    loss(model, ranks, step).backward()
    loss(model, ranks, step + 5).backward()


@each_step
def hooked(model, optimizer, ranks, step):
    with model[1].weight.register_hook(lambda grad: 2 * grad):
        loss(model, ranks, step).backward()


@each_step
def penalised(model, optimizer, ranks, step):
    for rank in ranks:
        value = loss(model, [rank], step)
        grads = torch.autograd.grad(value, list(model.parameters()), create_graph=True)
        ((value + 0.1 * sum(grad.square().sum() for grad in grads)) / len(ranks)).backward()


@each_step
def checkpointed(model, optimizer, ranks, step):
    def forward(ids):
        return checkpoint(model[1:], model[0](ids), use_reentrant=step == 1)

    loss(forward, ranks, step).backward()


@each_step
def autocast(model, optimizer, ranks, step):
    for rank in ranks if step == 0 else ():  # later steps would round other weights
        with torch.autocast("cpu"):
            value = loss(model, [rank], step)
        value.backward()
    optimizer.param_groups[0]["lr"] = 0.1 / len(ranks)
    optimizer.param_groups[0]["weight_decay"] = 0


@each_step
def cast_there_and_back(model, optimizer, ranks, step):
    loss(model.double().float(), ranks, step).backward()


@each_step
def frozen_after_forward(model, optimizer, ranks, step):
    value = loss(model.requires_grad_(True), ranks, step)
    model[1].requires_grad_(False)
    value.backward()


@each_step
def retried(model, optimizer, ranks, step):
    hidden = model[:3](torch.arange(4))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[3](hidden).sum().backward()
    model.zero_grad()
    loss(model, ranks, step).backward()


@each_step
def compiled(model, optimizer, ranks, step):
    loss(torch.compile(model, backend="aot_eager"), ranks, step).backward()


@at_both_stages
def test_the_result_is_autograds(world, stage):
    programs = [accumulating, hooked, penalised, checkpointed, autocast]
    programs += [cast_there_and_back, frozen_after_forward, retried]
    for program in programs + [compiled] * (world.size == 2):
        compare(world, stage, program, tied_model)


@at_both_stages
def test_autograd_makes_no_weight_gradient(world, stage):
    model, _ = sharded(tied_model(), stage=stage)
    delivered = []
    for layer in model[:2]:
        torch.autograd.graph.get_gradient_edge(layer.weight).node.register_prehook(delivered.extend)
    loss(model, [world.rank], 0).backward()
    assert delivered == [None, None]
