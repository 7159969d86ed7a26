"""Each rank takes a random path in each step of stage 3, and the result is one process's.

SHARDWISE_ALL_CASES=1 runs every case on every transport, with several seeds.
"""

import contextlib
import functools
import random
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.support.training import assert_same_weights

SEEDS = range(3 if EVERYTHING else 1)
BLOCKS, WIDTH = 4, 5
STRAIGHT = tuple(range(BLOCKS))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Net(nn.Module):
    def __init__(self, seed, reentrant=None):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.reentrant = reentrant

    def forward(self, x, path):
        x = self.first(x)
        for index in path:
            block = self.blocks[index]
            if self.reentrant is not None and torch.is_grad_enabled():
                block = functools.partial(checkpoint, block, use_reentrant=self.reentrant)
            x = block(x)
        return self.last(x)


class Case(NamedTuple):
    options: dict = {}  # noqa: RUF012  (never changed)
    reentrant: bool | None = None
    second: int | None = None  # the stage of a second model with an optimizer of its own
    stage: int = 3  # of the first; a frozen reference is always at stage 3

    @property
    def in_backward(self):
        return "step_in_backward" in self.options


CASES = {
    "plain": Case(),
    "recompute": Case({"recompute": True}),
    "reentrant checkpoints": Case(reentrant=True),
    "two optimizers": Case(second=3),
    "step in backward": Case({"step_in_backward": True}),
    "stage 2 beside a reference": Case(stage=2),
}
MORE_CASES = {
    "checkpoints": Case(reentrant=False),
    "small buckets": Case({"bucket_mb": 2**-14}),
    "step in backward and recompute": Case({"step_in_backward": True, "recompute": True}),
}


def random_path(rng):
    kind = rng.choice(["straight", "skip", "skip", "shuffle", "any"])
    if kind == "any":
        return tuple(rng.choices(STRAIGHT, k=rng.randrange(6)))
    if kind == "shuffle":
        return tuple(rng.sample(STRAIGHT, BLOCKS))
    return tuple(index for index in STRAIGHT if kind == "straight" or rng.random() < 0.6)


def random_actions(rng, case):
    """What one rank does in one step."""
    kinds = ["train", "train", "train", "evaluate", "reference", "forward", "input gradient"]
    actions = [(rng.choice(kinds), random_path(rng)) for _ in range(rng.choice([0, 1, 1, 2, 3]))]
    if case.in_backward:  # it allows one backward pass a step, and nothing after it
        actions = [each for each in actions if each[0] not in ("train", "input gradient")]
        actions += [("train", random_path(rng))] * (rng.random() < 0.8)
    if case.reentrant:
        actions = [each for each in actions if each[0] != "input gradient"]
    if case.stage == 2:  # there a reference is served until backward begins
        actions = [each for each in actions if each[0] == "reference"]
        actions += [("train", random_path(rng))] * (rng.random() < 0.8)
    if case.second:
        trains = ["train", "train both", "train second"]
        actions = [(rng.choice(trains) if k == "train" else k, path) for k, path in actions]
    return actions


def random_steps(seed, case, size):
    """A plan is repeated until it is replayed as a script, and then some ranks leave it."""
    rng, steps = random.Random(seed), []
    for plan in [[("train", STRAIGHT)]] * size, [random_actions(rng, case) for _ in range(size)]:
        steps += [plan] * 4
        for _ in range(3):
            steps.append([random_actions(rng, case) if rng.random() < 0.6 else a for a in plan])
    return steps


def act(models, kind, path, x, weight):
    """Returns what the pass computed."""
    first, second, reference = models
    if kind in ("evaluate", "reference"):
        with torch.inference_mode() if len(path) % 2 else torch.no_grad():
            return (first if kind == "evaluate" else reference)(x, path)
    if kind == "input gradient":
        x = x.clone().requires_grad_()
        return torch.autograd.grad(first(x, path).square().mean(), x)[0]
    y = x if kind == "train second" else first(x, path)
    y = second(y, path[::-1]) if kind in ("train both", "train second") else y
    if kind != "forward":
        (y.square().mean() * weight).backward()
    return y.detach()


def check(world, case, seed):
    def build():
        models = [Net(0, case.reentrant), Net(1), Net(2).requires_grad_(False)]
        # Decay shows a gradient of zeros where there should be none.
        sgd = functools.partial(torch.optim.SGD, lr=0.02, momentum=0.5, weight_decay=0.1)
        return models, [sgd(model.parameters()) for model in models[: 2 if case.second else 1]]

    (plain, stock), (models, optimizers) = build(), build()
    units = {"units": Block} if case.stage == 3 else {}
    optimizers[0] = sw.shard(models[0], optimizers[0], stage=case.stage, **units, **case.options)
    if case.second:
        optimizers[1] = sw.shard(models[1], optimizers[1], units=Block)
    sw.shard(models[2], None, units=Block)
    models[2](torch.ones(1, WIDTH), STRAIGHT)
    for step, plan in enumerate(random_steps(seed, case, world.size)):
        for rank, actions in enumerate(plan):
            for index, (kind, path) in enumerate(actions):
                x = torch.arange(2.0 * WIDTH).view(2, WIDTH).add(step + 7 * rank + index).sin()
                expected = act(plain, kind, path, x, 1 / world.size)
                if rank == world.rank:
                    torch.testing.assert_close(act(models, kind, path, x, 1), expected)
        if step % 3 == 0 and case.stage == 3:
            dist.all_reduce(torch.ones(1))
        for optimizer in (*stock, *optimizers):
            optimizer.step()
            optimizer.zero_grad()
    for model, reference in zip(models[: len(stock)], plain, strict=False):
        assert_same_weights(model, reference, 1e-5)


def check_all(world, names):
    cases = CASES | MORE_CASES
    for seed in SEEDS:
        for index, name in enumerate(names if len(SEEDS) == 1 else cases):
            with noting(f"{name}, seed {seed}"):
                check(world, cases[name], f"{seed} {index} {world.size}")


@contextlib.contextmanager
def noting(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


@pytest.mark.parametrize(
    ("transport", "size", "names"),
    [
        ("lazy", 2, ["reentrant checkpoints", "stage 2 beside a reference"]),
        ("gloo", 3, ["two optimizers", "step in backward"]),
        ("simulated", 2, ["recompute", "step in backward"]),
    ],
)
def test_random_paths_match_one_process(transport, size, names):
    run_ranks(size, check_all, names, transport=transport, timeout=60 * len(SEEDS))


def test_random_paths_with_replicas():
    def job(_rank):
        check_all(sw.init(device="cpu", replicas=2, shared_memory=False), ["plain"])

    run_ranks(4, job, transport=None, timeout=60 * len(SEEDS))
