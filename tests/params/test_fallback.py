"""An operator that cannot work on shards gathers its operands, and writes back what it changed."""

import copy
import io
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.params.checks import all_sharded, assert_same_bits, case, refused
from tests.support.comparison import compare, each_step
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import (
    assert_same_gradients,
    assert_same_weights,
    loss_of,
    sharded,
    small_model,
    train,
)

READS = {
    "norm": lambda t: t.norm(),
    "mean of rows": lambda t: t.mean(0),
    "element": lambda t: t[3, 4].item(),
    "rows": lambda t: t[2:9:3].clone(),
    "mask": lambda t: t[t > 0],
    "iteration": lambda t: [row.sum() for row in t[:3]],
    "product": lambda t: t.T @ t,
    "joined": lambda t: torch.cat([t.flatten(), t.reshape(-1)]),
    "transposed": lambda t: t.t().contiguous().view(-1)[:40] + torch.arange(40.0),
    "broadcast": lambda t: t * torch.arange(2.0).view(2, 1, 1),
    "two results": lambda t: tuple(t.max(1)),
    "singular values": torch.linalg.svdvals,
    "tolist": lambda t: t.tolist(),
    "numpy": lambda t: torch.tensor(t.detach().cpu().numpy(), device=t.device),
    "copied from": lambda t: torch.zeros(t.shape).add_(t),
    "as integers": lambda t: (t.detach().view(torch.int32)[1] < 0).tolist(),
    "foreach": lambda t: list(torch._foreach_sub([torch.ones(t.shape)], [t])),
    "format": lambda t: float(f"{t[0, 0]:.7f}"),
}


def _two_views(tensor):
    first, second, whole = tensor[0], tensor[:, 1], tensor.view(-1)
    first.mul_(2)
    second.add_(first.sum())
    first.sub_(whole[14])


def _random(tensor):
    torch.manual_seed(3)
    nn.init.trunc_normal_(tensor[5:], std=0.1)


WRITES = {
    "setitem": lambda t: t.__setitem__(1, 0),
    "row": lambda t: t[3].zero_(),
    "data of row": lambda t: t[1].data.zero_(),
    "row of data": lambda t: t.data.T[2].fill_(0.5),
    "augmented": lambda t: t.__setitem__(2, t[2].__imul__(3)),
    "from another row": lambda t: t[0].copy_(t[1]),
    "mask": lambda t: t.__setitem__(t > 0, 0.25),
    "chunks": lambda t: [part.add_(index) for index, part in enumerate(t.chunk(3))],
    "several views": _two_views,
    "diagonal": lambda t: t.fill_diagonal_(1),
    "index_fill_": lambda t: t.index_fill_(1, torch.tensor([0, 5]), 2),
    "renorm_": lambda t: t.renorm_(2, 0, 0.01),
    "centred": lambda t: t.sub_(t.mean(1, keepdim=True)),
    "out": lambda t: torch.mm(torch.ones(37, 2), torch.ones(2, 13), out=t.detach()),
    "operator": lambda t: torch.ops.aten.tril_(t),
    "foreach": lambda t: torch._foreach_addcmul_([t[1], t], [t[2], t], [t[3], t], [0.5, 2]),
    "random": _random,
}
in_both_modes = pytest.mark.parametrize(
    ("transport", "size", "mode"), [("shared", 3, torch.inference_mode), ("lazy", 2, torch.no_grad)]
)


def after_backward(world, **options):
    plain, (model, _) = small_model(), sharded(small_model(), **options)
    loss_of(plain, range(world.size)).backward()
    loss_of(model, [world.rank]).backward()
    return model, plain


@in_both_modes
def test_reads_give_one_process_s_values(transport, size, mode):
    def job(world):
        model, plain = after_backward(world)
        uses = (mode, lambda p: p), (torch.enable_grad, lambda p: p.data), (mode, lambda p: p.grad)
        for name, read in READS.items():
            for context, pick in uses:
                with case(name), context():
                    got, expected = (read(pick(each[0].weight)) for each in (model, plain))
                    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-6)
        assert all_sharded(model)
        assert_same_bits(model, plain)

    run_ranks(size, job, transport=transport)


@in_both_modes
def test_writes_reach_the_shards(transport, size, mode):
    def job(world):
        model, plain = after_backward(world)
        weight, expected = model[0].weight, plain[0].weight
        start = expected.detach().clone()
        for name, write in WRITES.items():
            with case(name):
                with mode():
                    for tensor in weight, weight.grad, expected, expected.grad:
                        write(tensor.copy_(start))
                torch.testing.assert_close(sw.full_grad(weight), expected.grad)
                torch.testing.assert_close(model[0](torch.eye(13)), plain[0](torch.eye(13)))
        assert_same_weights(model, plain)
        assert_same_gradients(model, plain)

    run_ranks(size, job, transport=transport)


def test_channels_last_and_complex_weights():
    def build():
        torch.manual_seed(0)
        conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        return nn.ParameterList([conv.weight, torch.randn(9, 3, 3, 3, dtype=torch.cfloat)])

    def job(world):
        (model, _), plain = sharded(build()), build()
        for each in model, plain:
            sum(param.abs().pow(3).sum() for param in each).backward()
            for tensor in (tensor for param in each for tensor in (param.data, param.grad)):
                tensor[1, :, 2].copy_(tensor.reshape(-1)[7:10] + tensor.conj()[2, 1, 0])
                tensor.real[3].neg_()
        assert_same_weights(model, plain)
        assert_same_gradients(model, plain)

    run_ranks(3, job)


@each_step
def sharpness_aware(model, _, ranks, step):
    loss_of(model, ranks, step).backward()
    with torch.no_grad():
        norm = torch.stack([param.grad.norm() for param in model.parameters()]).norm()
        moves = [param.grad * (0.05 / norm) for param in model.parameters()]
        torch._foreach_add_(list(model.parameters()), moves)
    model.zero_grad()
    loss_of(model, ranks, step).backward()
    for param, move in zip(model.parameters(), moves, strict=True):
        param.data.sub_(move)


@each_step
def descent_by_hand(model, _, ranks, step):
    loss_of(model, ranks, step).backward()
    for param in model.parameters():
        param.data = param.data - 0.1 * param.grad
        param.grad.add_(param.data, alpha=0.01)


@each_step
def assigned_projections(model, _, ranks, step):
    loss_of(model, ranks, step).backward()
    weight = model[0].weight
    weight.grad = weight.grad @ torch.eye(13).flip(0)
    model[2].bias.grad = model[3].weight.grad.clone()


def elastic_penalty(model, optimizer, ranks):
    loss_of(model, ranks).backward()
    anchors = [(param.grad.square(), param.detach().clone()) for param in model.parameters()]
    for step in range(3):
        optimizer.zero_grad()
        pairs = zip(model.parameters(), anchors, strict=True)
        penalty = sum((fisher * (param - old).square()).sum() for param, (fisher, old) in pairs)
        (loss_of(model, ranks, step) + 10 * penalty).backward()
        optimizer.step()


def kept_view(model, optimizer, ranks):
    row = model[0].weight.data[2]
    for step in range(3):
        train(model, optimizer, ranks, 1, step)
        row.div_(row.norm())


@pytest.mark.parametrize(("transport", "stage"), [("shared", 2), ("lazy", 3)])
def test_loops_that_combine_weights_and_gradients(transport, stage):
    def job(world):
        for program in sharpness_aware, descent_by_hand, assigned_projections, elastic_penalty:
            compare(world, stage, program)
        compare(world, stage, kept_view)

    run_ranks(2, job, transport=transport)


def test_finished_ranks_follow_a_gather():
    def edit(model):
        model[0].weight.grad[1] = model[0].weight.grad.t()[:, 2].tolist()[0]

    def job(world):
        plain, (model, optimizer) = small_model(), sharded(small_model(), stage=2)
        with optimizer.join():
            for _ in range(world.rank):
                loss_of(model, [1]).backward()
                edit(model)
        (loss_of(plain, [1]) / 2).backward()
        edit(plain)
        assert_same_gradients(model, plain)

    run_ranks(2, job)


def test_masters_keep_the_bits_of_elements_that_did_not_change():
    def job(world):
        (model, _), plain = sharded(small_model(), compute_dtype=torch.bfloat16), small_model()
        for each in model, plain:
            each[0].weight.data[3].zero_()
            each[2].weight.data[:, 1] = 2
        assert_same_bits(model, plain)
        assert model[0].weight.data.clone().equal(plain[0].weight.bfloat16())

    run_ranks(3, job)


def test_rank_0_s_random_numbers_win():
    def job(world):
        (model, _), plain = sharded(small_model(), compute_dtype=torch.bfloat16), small_model()
        for each, seed in (model, world.rank), (plain, 0):
            torch.manual_seed(seed)
            each[0].reset_parameters()
            nn.init.xavier_normal_(each[2].weight)
        assert_same_bits(model, plain)

    run_ranks(3, job)


def test_what_is_sent():
    def job(world):
        model, optimizer = sharded(small_model(), bucket_mb=1, units=[])
        loss_of(model, [world.rank]).backward()
        weight, row, before = model[0].weight, model[0].weight.data[1], optimizer.stats()
        with torch.no_grad():
            weight.add_(weight.grad, alpha=0.1)
            weight.grad.t().mul_(2)
        assert "view of=0.weight" in repr(weight.grad[0])
        assert "has since changed" in f"{row}"
        assert optimizer.stats()["collectives"] == before["collectives"]
        model[4].bias.data.sum()
        assert optimizer.stats()["bytes_sent"] - before["bytes_sent"] == 5 * 4  # not its bucket

    run_ranks(2, job, transport="lazy")


def test_it_is_logged_once_when_it_has_become_costly(caplog):
    def job(world):
        model = nn.Linear(1024, 1024)
        sw.shard(model, None)
        with caplog.at_level(logging.WARNING, "shardwise"):
            model.bias.data.norm()
            assert not caplog.messages
            for _ in range(9):
                model.weight.data.norm()
        return caplog.messages

    (message,), others = run_ranks(2, job)
    assert "`norm`" in message
    assert ".py" in message.splitlines()[-1]
    assert not others


@pytest.mark.parametrize(
    "use", [lambda m: m[0].weight.data.norm(), lambda m: m[0].weight.grad[0].sum(), copy.deepcopy]
)
def test_a_call_on_one_rank_is_diagnosed(use):
    def job(world):
        model, optimizer = sharded(small_model())
        loss_of(model, [world.rank]).backward()
        if world.is_main:
            use(model)
        optimizer.step()

    for outcome in rank_outcomes(2, job, transport="lazy"):
        assert isinstance(outcome, sw.DivergenceError)
        assert "0.weight" in str(outcome)


def test_what_cannot_be_written_back_raises_and_changes_nothing():
    def job(world):
        model, plain = after_backward(world)
        weight = model[0].weight
        for tensor in weight.data, weight.grad, weight.data[1], weight.grad[1]:
            with pytest.raises(sw.DivergenceError, match="same edit on every rank"):
                tensor[0] = world.rank
            with refused("shape or memory"):
                tensor.unsqueeze_(0)
            if tensor.is_cpu:  # the simulated backend is called past the dispatcher
                with refused("leave the call out"):
                    dist.all_reduce(tensor)
                with pytest.raises(ValueError, match="read-only"):
                    tensor.numpy().fill(0)
        with refused("no_grad"):
            weight[0] = 0
        with refused("full_grad"):
            torch.save(weight.grad[0], io.BytesIO())
        earlier = weight.data.view(-1)
        weight.data = weight.data.clone()
        with refused("before the parameter changed"):
            earlier.sum()
        assert_same_bits(model, plain)
        assert_same_gradients(model, plain)

    run_ranks(2, job)
