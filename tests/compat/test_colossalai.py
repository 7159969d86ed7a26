"""ColossalAI's tensor interface, used as its own tests of 2022 use it."""

import copy
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise.compat import colossalai
from shardwise.compat.colossalai import (
    ColoInitContext,
    ColoParameter,
    ColossalaiOptimizer,
    ColoTensor,
    ComputePattern,
    ComputeSpec,
    ProcessGroup,
    ShardSpec,
    get_current_device,
)
from tests.support.ranks import LOOPBACK, run_ranks
from tests.tensor.models import SmallNet, batch_for, build

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="the ranks share a host")


def launch(rank, size, config=None):
    colossalai.launch(config or {}, rank, size, LOOPBACK, int(os.environ["MASTER_PORT"]), "nccl")


def split(param, dim, group):
    param.set_process_group(group)
    spec = ShardSpec([dim], [group.tp_world_size()])
    param.set_tensor_spec(spec, ComputeSpec(ComputePattern.TP1D))


def checkpointed_classifier():
    model = build("classifier").train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    model.gradient_checkpointing_enable()
    return model


def train_beside_a_reference(rank, size, make_model, dims):
    torch.manual_seed(1)
    with ColoInitContext(device=get_current_device()):
        model = make_model()
    torch.manual_seed(1)
    plain = make_model() if rank == 0 else None
    group = ProcessGroup(tp_degree=size)
    for name, dim in dims.items():
        split(model.get_parameter(name), dim, group)
    dim_of = {model.get_parameter(name): dim for name, dim in dims.items()}
    models = [model.to(get_current_device()), plain][: 2 if plain else 1]
    optimizers = [ColossalaiOptimizer(torch.optim.SGD(m.parameters(), 0.02, 0.9)) for m in models]
    for step in range(3):
        batch, losses = batch_for(model, step), []
        dist.broadcast(batch["input_ids"], 0, group=group.tp_process_group())
        for each, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            losses.append(each(**batch)["loss"])
            optimizer.backward(losses[-1])
            before = current_mesh().tensor(size).collectives
            optimizer.step()
            assert current_mesh().tensor(size).collectives == before
        if plain:
            close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)
            close(*losses)
            for param, whole in zip(model.parameters(), plain.parameters(), strict=True):
                cut = partial(torch.chunk, chunks=size if param in dim_of else 1)
                dim = dim_of.get(param, 0)
                assert isinstance(param, ColoParameter)
                assert torch.allclose(param, cut(whole, dim=dim)[0], rtol=1e-5, atol=1e-5)
                close(param.data, cut(whole, dim=dim)[0])
                close(param.grad, cut(whole.grad, dim=dim)[0])


@pytest.mark.parametrize("size", [1, 4])
def test_training_matches_a_reference_on_one_rank(size):
    small = {"embed.weight": -1, "up.weight": 0, "up.bias": 0, "down.weight": -1, "head.weight": 0}
    bert = {
        "bert.embeddings.word_embeddings.weight": 0,
        "bert.embeddings.token_type_embeddings.weight": -1,
        "bert.encoder.layer.0.output.dense.weight": -1,
        "classifier.weight": 0,
    }

    def job(rank):
        launch(rank, size)
        train_beside_a_reference(rank, size, SmallNet, small)
        train_beside_a_reference(rank, size, checkpointed_classifier, bert)

    run_ranks(size, job, transport=None)


def test_the_context_changes_only_the_class_and_needs_no_launch(tmp_path):
    def job(_):
        plain = build("bert")
        plain.save_pretrained(tmp_path)
        with ColoInitContext(lazy_memory_allocate=False, device=get_current_device()):
            model = type(plain).from_pretrained(tmp_path)
        assert not dist.is_initialized()
        torch.testing.assert_close(dict(model.named_parameters()), dict(plain.named_parameters()))
        for param in (*model.parameters(), *copy.deepcopy(model).parameters()):
            assert isinstance(param, ColoParameter) and isinstance(param, ColoTensor)
            assert param.is_model_data() and param.process_group.tp_world_size() == 1
        assert model.cls.predictions.decoder.weight is model.get_input_embeddings().weight
        assert type(nn.Linear(1, 1).weight) is nn.Parameter

    run_ranks(1, job, transport=None)


def test_groups_parts_and_refusals():
    def job(rank):
        with pytest.raises(sw.ShardwiseError, match="cannot honour"):
            launch(rank, 4, {"parallel": {"pipeline": 2}})
        launch(rank, 4)
        with ColoInitContext():
            layer = nn.Linear(3, 5)
        weight, whole = layer.weight, layer.weight.detach().clone()
        if rank == 3:
            assert weight.process_group.tp_process_group().size() == 1
        with pytest.raises(sw.ShardwiseError, match="does not fit"):
            ProcessGroup(tp_degree=3)
        with pytest.raises(sw.ShardwiseError, match="set_process_group"):
            weight.set_tensor_spec(ShardSpec([0], [2]))
        pair = [ProcessGroup(tp_degree=2) for _ in range(3)][-1]
        assert (pair.tp_local_rank(), pair.tp_process_group().size()) == (rank % 2, 2)
        split(weight, 0, pair)
        assert torch.equal(weight, whole.chunk(2)[rank % 2])
        with pytest.raises(sw.ShardwiseError, match="another group"):
            weight.set_process_group(ProcessGroup(tp_degree=4))
        twin = copy.deepcopy(layer).double()
        twin.load_state_dict(layer.state_dict())
        output = twin(torch.eye(3).double())
        torch.testing.assert_close(output, whole.T.double() + twin.bias)
        (grad,) = torch.autograd.grad(output.sum(), twin.weight)
        assert torch.equal(grad, torch.ones_like(twin.weight))
        optimizer = ColossalaiOptimizer(torch.optim.SGD(layer.parameters(), lr=1))
        torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
        assert optimizer.optim.param_groups[0]["lr"] == 0.5

    run_ranks(4, job, transport=None)


def test_clipping_sees_all_parts_and_an_optimizer_that_cannot_gets_a_warning(caplog):
    def job(rank):
        launch(rank, 2)
        with ColoInitContext(device=get_current_device()):
            model = nn.Linear(6, 5)
        plain, inputs = copy.deepcopy(model), torch.randn(3, 6)
        split(model.weight, 0, ProcessGroup(tp_degree=2))
        norms = []
        for each in model, plain:
            each(inputs).square().sum().backward()
            norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1))
        torch.testing.assert_close(*norms)
        torch.testing.assert_close(model.weight.grad, plain.weight.grad.chunk(2)[rank])
        torch.optim.Adam(model.parameters()).step()
        assert "whole tensors" not in caplog.text
        torch.optim.Muon([model.weight]).step()
        return "depends on whole tensors" in caplog.text

    assert run_ranks(2, job, transport=None) == [True, False]
