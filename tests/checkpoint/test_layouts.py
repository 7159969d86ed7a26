"""Saved on one layout and loaded on another, a run goes on as if it had not stopped."""

import functools
import itertools

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.checkpoint.jobs import adamw, assert_same_bits
from tests.support.ranks import run_ranks
from tests.support.training import (
    SMALL_BUCKET_MB,
    assert_same_weights,
    batch,
    sgd,
    sharded,
    small_model,
    train,
)

BATCHES = 6  # in a step, on any number of ranks
PLAN = {"0.weight": 0, "0.bias": 0, "2.weight": 1, "4.weight": 0}


def muon_beside_adamw(params):
    params = list(params)
    matrices, rest = ([p for p in params if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, ns_steps=0), adamw(rest)]


OPTIMIZERS = {"adamw": adamw, "sgd": sgd, "muon": muon_beside_adamw}
OPTIMIZERS["adafactor"] = torch.optim.Adafactor
# Ranks, tensor-parallel size, transport, stages. Stage 0 is a plain model and optimizer.
WORLDS = {
    "one": (1, 1, "shared", (0,)),
    "two lazy": (2, 1, "lazy", (1, 3)),
    "three": (3, 1, "shared", (2, 3)),
    "two by two": (4, 2, "gloo", (3,)),
    "split": (2, 2, "shared", (0, 1)),
}


def in_world(name, job):
    size, tensor_size, transport, stages = WORLDS[name]

    def work(_):
        world = sw.init(tensor_parallel=tensor_size, shared_memory=transport == "shared")
        for stage, kind in itertools.product(stages, OPTIMIZERS):
            job(world, stage, kind)

    run_ranks(size, work, transport=transport if tensor_size == 1 else None, timeout=120)


def build(kind, stage=0, split=False, seed=0):
    model = small_model(seed, torch.float64)  # so that Muon's bf16 rounds alike on all layouts
    if split:
        sw.tensor_parallel(model, PLAN)
    if stage:
        return sharded(model, OPTIMIZERS[kind], stage=stage)
    return model, OPTIMIZERS[kind](model.parameters())


def advance(model, optimizer, steps, data_rank=0, data_size=1):
    for step in steps:
        own = [batch(n, step, torch.float64) for n in range(data_rank, BATCHES, data_size)]
        inputs, targets = map(torch.cat, zip(*own, strict=True))
        (model(inputs) - targets).square().mean().backward()
        for each in optimizer if isinstance(optimizer, list) else [optimizer]:
            each.step()
            each.zero_grad()
    return model


@functools.cache
def uninterrupted(kind):
    return advance(*build(kind), range(3))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")

    def save(name, world, stage, kind):
        model, optimizer = build(kind, stage, world.tensor_size > 1)
        advance(model, optimizer, range(2), world.data_rank, world.data_size)
        sw.save(folder / kind / f"{name}, stage {stage}", model, optimizer)

    for name in WORLDS:
        in_world(name, functools.partial(save, name))
    return folder


@pytest.mark.parametrize("name", WORLDS)
def test_every_layout_continues_from_every_other(saved, name):
    expected = {kind: uninterrupted(kind) for kind in OPTIMIZERS}

    def resume(world, stage, kind):
        model, optimizer = build(kind, stage, world.tensor_size > 1, seed=1)
        paths = sorted((saved / kind).iterdir())
        assert len(paths) == 8
        if kind != "adamw":  # the others take turns, which keeps this short
            paths = paths[(stage + world.size) % 4 :: 4]
        for path in paths:  # from the second on, over state that exists
            sw.load(path, model, optimizer)
            advance(model, optimizer, [2], world.data_rank, world.data_size)
            assert_same_weights(model, expected[kind], 1e-11)

    in_world(name, resume)


class Odd(nn.Module):
    """Tied, frozen, unused, scalar, empty, integer and channels_last parameters, and chance."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(3, 11, 3).to(memory_format=torch.channels_last)
        self.norm, self.drop = nn.BatchNorm2d(11), nn.Dropout(0.3)
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(11, 11) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scale, self.empty = nn.Parameter(torch.rand(())), nn.Parameter(torch.empty(0, 3))
        self.codes = nn.Parameter(torch.randint(9, (5,)), requires_grad=False)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, images):
        self.calls += 1
        hidden = self.drop(self.norm(self.conv(images))).mean((2, 3))
        return self.frozen(self.tied(self.first(hidden))) * self.scale + self.empty.sum()


def train_on_noise(model, optimizer):
    for _ in range(2):
        model(torch.randn(4, 3, 5, 5)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = {k: v for k, v in sw.full_state_dict(model).items() if torch.is_tensor(v)}
    return weights | {f"own {k}": v.clone() for k, v in model.named_buffers()} | {"n": model.calls}


def fused(params):
    return torch.optim.AdamW([p for p in params if p.is_floating_point()], fused=True)


@pytest.mark.parametrize(("size", "transport"), [(3, "shared"), (2, "lazy")])
def test_the_same_layout_continues_with_the_same_bits(tmp_path, size, transport):
    bf16 = {"compute_dtype": torch.bfloat16}
    cases = [(adamw, {"stage": stage, **more}) for stage in (1, 2, 3) for more in ({}, bf16)]
    cases += [(adamw, {"step_in_backward": True}), (torch.optim.NAdam, {}), (fused, None)]
    cases += [(torch.optim.Adagrad, {}), (torch.optim.Adafactor, bf16)]

    def job(world):
        for make, options in cases[:: 2 if transport == "lazy" else 1]:
            models = [Odd(seed) for seed in (0, 1)]
            if make is torch.optim.Adafactor:  # which divides by the size
                models[0].empty.requires_grad_(False), models[1].empty.requires_grad_(False)
            first, second = (
                (model, make(model.parameters()))
                if options is None
                else sharded(model, make, **options)
                for model in models
            )
            torch.manual_seed(0 if options is None else world.rank)
            train_on_noise(*first)
            sw.save(tmp_path / "run", *first)
            expected = train_on_noise(*first)
            for pair in second, first:
                with torch.inference_mode(pair is second):
                    sw.load(tmp_path / "run", *pair)
                assert_same_bits(train_on_noise(*pair), expected)

    run_ranks(size, job, transport=transport)


def test_odd_parameters_and_their_state_arrive_whole_in_a_plain_model(tmp_path):
    def save(world):
        model, optimizer = sharded(Odd(0), sgd)
        weights = train_on_noise(model, optimizer)
        optimizer.state.clear()  # the momentum is then the next gradient
        optimizer.param_groups[0].update(weight_decay=0, lr=0)
        model.eval()(torch.randn(4, 3, 5, 5)).sum().backward()
        grads = {name: sw.full_grad(param) for name, param in model.named_parameters()}
        optimizer.step()
        sw.save(tmp_path, model, optimizer)
        return weights, {k: v for k, v in grads.items() if v is not None and v.numel()}

    def load(world):
        model = Odd(1)
        optimizer = sgd(model.parameters())
        sw.load(tmp_path, model, optimizer)
        named = dict(model.named_parameters())
        assert_same_bits(named, {name: weights[name] for name in named})
        momenta = {
            k: optimizer.state[p]["momentum_buffer"]
            for k, p in named.items()
            if p in optimizer.state
        }
        assert_same_bits(momenta, grads)
        assert momenta["conv.weight"].stride() == model.conv.weight.stride()

    weights, grads = run_ranks(3, save)[0]
    run_ranks(1, load)


def test_masters_keep_their_bits_through_other_precisions(tmp_path):
    def job(world):
        model, optimizer = sharded(small_model(), adamw)
        expected = sw.full_state_dict(train(model, optimizer, [world.rank], 1))
        for stage, dtype in (1, torch.bfloat16), (3, torch.float16), (2, None):
            sw.save(tmp_path, model, optimizer)
            model, optimizer = sharded(small_model(1), adamw, stage=stage, compute_dtype=dtype)
            sw.load(tmp_path, model, optimizer)
            assert_same_bits(sw.full_state_dict(model), expected)
            with sw.gathered(model):
                assert torch.equal(model[0].weight.to("cpu", dtype), expected["0.weight"].to(dtype))
            moments = [state["exp_avg"] for state in optimizer.state.values()]
            assert {moment.dtype for moment in moments} == {torch.float32}

        model = small_model(1, torch.bfloat16).requires_grad_(False)
        sw.shard(model, adamw(model.parameters()), bucket_mb=SMALL_BUCKET_MB)
        sw.load(tmp_path, model.requires_grad_(True))
        assert_same_bits(sw.full_state_dict(model), expected)

    run_ranks(2, job)


def test_ranks_that_share_random_numbers_still_do_on_another_layout(tmp_path):
    def save(world):
        model = small_model()
        torch.manual_seed(10 + world.rank)
        sw.save(tmp_path, model)
        return torch.rand(()).item()

    def load(rank):
        world, model = sw.init(tensor_parallel=2), small_model()
        draws = []
        for seed in 0, world.data_rank:
            torch.manual_seed(seed)
            sw.load(tmp_path, model)
            draws.append(torch.rand(()).item())
        return draws

    first, second = run_ranks(2, save)
    assert run_ranks(4, load, transport=None) == [[first, first]] * 2 + [[first, second]] * 2


def test_a_rank_resumes_its_batch_on_another_axis(tmp_path):
    def job(_, axis, source):
        world, model = sw.init(**{f"{axis}_parallel": 2}), nn.BatchNorm1d(2)
        torch.manual_seed(100 + world.data_rank)
        found = None
        if source:
            extra = sw.load(tmp_path / source, model)
            seed = torch.initial_seed()
            found = seed, extra["batch"], int(model.running_mean[0])
        torch.manual_seed(10 + world.data_rank)
        model.running_mean.fill_(world.data_rank)
        sw.save(tmp_path / axis, model, extra={"batch": world.data_rank})
        return found

    def resumed(axis, source):
        return run_ranks(4, job, axis, source, transport=None)

    own = [(10, 0, 0)] * 2 + [(11, 1, 1)] * 2
    resumed("tensor", None)
    assert resumed("context", "tensor") == own
    assert resumed("expert", "context") == [(seed, 0, 0) for seed in (10, 11, 102, 103)]
    assert resumed("tensor", "expert") == [(seed, 0, 0) for seed, _, _ in own]


def test_submodules_that_are_sharded_over_different_groups(tmp_path):
    def make(seed):
        return nn.ModuleDict({name: small_model(seed + n) for n, name in enumerate("abc")})

    def work(_):
        rank, model = sw.init().rank, make(0)
        pairs = [torch.distributed.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        _, over_all = sharded(model["a"], adamw, stage=3)
        over_pair = sw.DistributedFusedAdam(model["b"].parameters(), process_group=pairs[rank % 2])
        sw.save(tmp_path / "saved", model, [over_all, over_pair])

    def check(_):
        sw.load(tmp_path / "saved", model := make(5))
        assert_same_bits(model.state_dict(), make(0).state_dict())

    run_ranks(4, work)
    run_ranks(1, check)
