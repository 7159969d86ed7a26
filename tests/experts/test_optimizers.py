"""Optimizers that need whole tensors step experts where they are, if that changes nothing."""

import copy
from functools import partial
from unittest import mock

import pytest
import pytorch_optimizer
import torch
import transformers
from torch import nn

import shardwise as sw
from shardwise._adapter_api.optimizers import load_optimizer_state, whole_optimizer_state
from shardwise._optim.expert_probe import separable
from shardwise._tensor.split import Split
from tests.experts.models import ByHand, family, on_ranks, pair, step_both
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.support.training import assert_same_weights


class BatchedMuon(torch.optim.Optimizer):
    """Any leading dimensions are a batch. `twist` may make the update depend on more."""

    def __init__(self, params, twist=None):
        super().__init__(params, {"lr": 0.02})
        self.twist = twist or (lambda param, update: update)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (each for each in group["params"] if each.grad is not None):
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                x = state.setdefault("momentum", torch.zeros_like(param)).lerp_(param.grad, 0.3)
                if param.dim() == 3:
                    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-2)
                    x = 1.5 * x - 0.5 * x @ x.mT @ x
                    rows = state.setdefault("rows", x.new_zeros(*x.shape[:-1], 1))
                    x = x / (1 + rows.add_(x.square().mean(-1, keepdim=True)))
                param.sub_(self.twist(param, x), alpha=group["lr"] / state["step"])


WITH_TOTALS = {
    "a norm": lambda p, u: u / u.norm().clamp(min=1e-3),
    "a clip that is seldom reached": lambda p, u: u / (p.abs().max() / 50).clamp(min=1),
    "a branch that is seldom taken": lambda p, u: u * 0 if p.grad.norm() > 1e30 else u,
}
TWISTS = {
    "the longest side": lambda p, u: u * max(p.shape[:2]) ** 0.5,
    "the shortest side": lambda p, u: u * min(p.shape) ** 0.5,
    "a least size": lambda p, u: u.sign() if p.shape.numel() > 2048 else u,
    "a step without gradient": lambda p, u: u * (0.999 + 0.001 * p.grad.any()),
    "a flattening": lambda p, u: (u.flatten(1) @ u.flatten(1).T @ u.flatten(1)).view_as(u) / 1e3,
    "a total of coupled values": lambda p, u: u / (1 + (u - u.mean(0)).norm()),
    "a size from the shape": lambda p, u: u / (p.norm() / p.shape.numel() ** 0.5 / 9).clamp(min=1),
    "a branch on an element": lambda p, u: u * 0 if p.grad[0, 0, 0] > 1e30 else u,
}


def test_a_trial_tells_whether_experts_are_treated_one_by_one():
    def job(_rank):
        params = [nn.Parameter(torch.zeros(4, 32, 24, device="cpu"))]

        def verdict(twist):
            found = separable(BatchedMuon(params, twist), torch.device("cpu"), params)
            return [uses is not None for uses in found.values()]

        assert verdict(None) == [False]
        assert separable(Lamb(params), torch.device("cpu"), params)
        assert [name for name, each in WITH_TOTALS.items() if verdict(each) != [True]] == []
        assert [name for name, each in TWISTS.items() if verdict(each)] == []

        assert separable(WarmingUp(params), torch.device("cpu"), params)[params[0]] is not None
        if not EVERYTHING:
            return
        params[:] = [nn.Parameter(torch.zeros(3, 300, 280, device="cpu"))]
        tall = WarmingUp(params, lambda update, _: update.shape[1] > update.shape[2])
        assert separable(tall, torch.device("cpu"), params)[params[0]] is not None

    run_ranks(1, job)


class WarmingUp(torch.optim.Optimizer):
    """It couples the experts only in some steps."""

    def __init__(self, params, couples=lambda _, step: step % 500 == 0):
        super().__init__(params, {"step": 0})
        self.couples = couples

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] += 1
            for param in group["params"]:
                update = param.grad.tanh()
                couples = self.couples(update, group["step"])
                param.sub_(update / (1 + update.norm()) if couples else update)


class Lamb(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        for param, norm in zip(params, torch._foreach_norm(params) if params else (), strict=True):
            square = self.state[param].setdefault("square", torch.zeros_like(param))
            update = param.grad / (square.lerp_(param.grad.square(), 0.1).sqrt() + 1e-2)
            if (size := update.pow(2).mean().sqrt().item() * update.numel() ** 0.5) > 0:
                self.state[param]["trust"] = trust = norm.clamp(0, 10) / size
                param.sub_(update * trust, alpha=0.02)


def test_only_totals_travel_for_adafactor_and_lamb(tmp_path):
    makers = [torch.optim.Adafactor]
    if EVERYTHING:
        makers += [Lamb, partial(torch.optim.Adafactor, foreach=True), transformers.Adafactor]
        makers += [partial(pytorch_optimizer.Lamb, eps=1e-3), pytorch_optimizer.LARS]

    def job(world, resumes):
        for number, make_optimizer in enumerate(makers):
            offload = "cpu" if world.device.type != "cpu" and number % 2 else None
            both = model, optimizer, plain, reference = pair(
                lambda: family("Mixtral", num_hidden_layers=1), make_optimizer, offload=offload
            )
            if resumes:
                sw.load(tmp_path / str(number), model, optimizer)
                saved = torch.load(tmp_path / f"{number}.pt")
                plain.load_state_dict(saved[0])
                reference.load_state_dict(saved[1])
            with mock.patch.object(Split, "gather", side_effect=AssertionError("experts travel")):
                for step in range(2):
                    step_both(world, both, step)
            assert_same_weights(model, plain, 1e-5)
            if not resumes:
                sw.save(tmp_path / str(number), model, optimizer)
            if not resumes and world.is_main:
                torch.save((plain.state_dict(), reference.state_dict()), tmp_path / f"{number}.pt")

    on_ranks(partial(job, resumes=False))
    if EVERYTHING:
        on_ranks(partial(job, resumes=True), 4, "simulated", expert_parallel=2)


def a_step_that_the_trial_has_not_seen(world):
    def twist(param, update):
        return update.flip(0) if update.norm() < 1e-20 and param.norm() > 1e6 else update

    model, optimizer, *_ = pair(ByHand, partial(BatchedMuon, twist=twist))
    with torch.no_grad():
        model.layers[0].experts.up.fill_(1e6)
    sum(param.sum() * 0 for param in model.parameters()).backward()
    before = sw.full_state_dict(model)
    with pytest.raises(sw.ShardwiseError, match=r"`flip` to layers.*No weight has changed"):
        optimizer.step()
    torch.testing.assert_close(sw.full_state_dict(model), before, rtol=0, atol=0)


def few_experts():
    """The layers keep two of theirs, so that a third rank has none."""
    model = ByHand(only=1)
    for layer in model.layers:
        layer.experts.n = 2
        for name in "up", "bias", "down":
            setattr(layer.experts, name, nn.Parameter(getattr(layer.experts, name).data[:2]))
    return model


MAKERS = {"stacked": ByHand, "listed": partial(ByHand, "listed"), "few": few_experts}


def trains_and_resumes(world, folder, load, save):
    for number, (name, make) in enumerate(list(MAKERS.items())[not EVERYTHING :]):
        both = model, optimizer, plain, reference = pair(
            make, BatchedMuon, stage=1 + (number + world.size) % 3
        )
        if load:
            sw.load(folder / f"{load}-{name}", model, optimizer)
            saved = torch.load(folder / f"{load}-{name}.pt")
            plain.load_state_dict(saved[0])
            reference.load_state_dict(saved[1])
        with mock.patch.object(Split, "gather", side_effect=AssertionError("experts were sent")):
            step_both(world, both, len(save))
        sw.save(folder / f"{save}-{name}", model, optimizer)
        states = plain.state_dict(), reference.state_dict()
        if world.is_main:
            torch.save(states, folder / f"{save}-{name}.pt")
        whole = whole_optimizer_state(optimizer)["state"]
        if world.is_main:
            torch.testing.assert_close(whole, states[1]["state"], check_device=False)
        load_optimizer_state(optimizer, copy.deepcopy(states[1]))
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        step_both(world, both, 9)
        assert_same_weights(model, plain, 1e-5)
        if name != "listed" and world.size == world.expert_size:
            weight = model.layers[0].experts.up
            held = len(torch.arange(len(weight)).tensor_split(world.size)[world.rank])
            assert len(optimizer.state[weight]["rows"]) == held


def test_experts_are_stepped_where_they_are_and_resume_on_any_layout(tmp_path):
    layouts = [(2, {}), (3, {})]
    if EVERYTHING:
        layouts += [(4, {"expert_parallel": 2}), (2, {"expert_parallel": 1})]
        layouts += [(4, {"expert_parallel": 2, "replicas": 2}), (2, {"transport": "simulated"})]
    for number, (size, options) in enumerate(layouts):
        job = partial(
            trains_and_resumes, folder=tmp_path, load="a" * number, save="a" * (number + 1)
        )
        on_ranks(job, size, **options)


@pytest.mark.parametrize("offload", [None, "cpu"][: 1 + EVERYTHING])
def test_weights_that_fail_the_trial_are_gathered(offload):
    def twist(param, update):
        return update / (1 + update.norm(dim=0)) if param.dim() == 2 else update

    def job(world):
        both = pair(ByHand, partial(BatchedMuon, twist=twist), offload=offload)
        with mock.patch.object(Split, "gather", autospec=True, side_effect=Split.gather) as spy:
            for step in range(2):
                step_both(world, both, step)
        assert {call.args[1].dim() for call in spy.call_args_list} == {2}
        assert_same_weights(both[0], both[2], 1e-5)
        a_step_that_the_trial_has_not_seen(world)

    on_ranks(job)
