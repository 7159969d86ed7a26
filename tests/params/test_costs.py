"""Memory, traffic and work at stage 3, by counting."""

import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._params.param import Bucket
from tests.params.checks import case, on_both_paths
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, batch, sgd, small_model

WIDTH = 101
BLOCK_BYTES = 4 * 2 * (WIDTH + 1) * WIDTH
RUNNERS = {
    "plain": lambda block, hidden: block(hidden),
    "checkpoint": lambda block, hidden: checkpoint(block, hidden, use_reentrant=False),
    "reentrant": lambda block, hidden: checkpoint(block, hidden, use_reentrant=True),
}


class Tower(nn.Module):
    def __init__(self, depth, runner="plain"):
        super().__init__()
        torch.manual_seed(0)
        self.run = RUNNERS[runner]
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
            for _ in range(depth)
        )

    def forward(self, hidden):
        for block in self.blocks:
            hidden = hidden + self.run(block, hidden)
        return hidden


def step(model, optimizer):
    model(torch.randn(3, WIDTH, requires_grad=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


class WholeBuffers:
    """Follows every buffer the size of a bucket, gathered weights and gradients alike."""

    def __init__(self):
        self.alive = self.peak = self.made = 0
        allocate = Bucket.new_whole
        Bucket.new_whole = lambda bucket, dtype: self._follow(allocate(bucket, dtype))

    def _follow(self, buffer):
        self.made += 1
        self._change(buffer.nbytes)
        weakref.finalize(buffer.untyped_storage(), self._change, -buffer.nbytes)
        return buffer

    def _change(self, nbytes):
        self.alive += nbytes
        self.peak = max(self.peak, self.alive)


@on_both_paths
def test_a_rank_holds_its_share_and_a_few_units(transport):
    depth = 24

    def job(world):
        buffers = WholeBuffers()
        for runner in RUNNERS:
            model = Tower(depth, runner)
            optimizer = sw.shard(model, torch.optim.AdamW(model.parameters()))
            for number in range(3):
                with case((runner, number)):
                    buffers.peak = 0
                    step(model, optimizer)
                    assert BLOCK_BYTES < buffers.peak < 8 * BLOCK_BYTES
                    assert buffers.alive < 1.1 * BLOCK_BYTES  # a transport may keep its last job
            stats = optimizer.stats()
            held = sum(stats[f"{kind}_bytes"] for kind in ("weight", "master", "gradient", "state"))
            assert held == pytest.approx(4 * depth * BLOCK_BYTES / world.size, rel=0.05)

    run_ranks(3, job, transport=transport)


@pytest.mark.parametrize(("transport", "times_ddp"), [("shared", 0.5), ("lazy", 1.5)])
def test_traffic(transport, times_ddp):
    def job(world):
        for runner in RUNNERS:
            model = Tower(12, runner)
            optimizer = sw.shard(model, sgd(model.parameters()))
            for number in range(3):
                before = optimizer.stats()
                step(model, optimizer)
                ddp = 2 * (world.size - 1) * before["weight_bytes"]
                with case((runner, number)):
                    sent = optimizer.stats()["bytes_sent"] - before["bytes_sent"]
                    assert 0.85 * times_ddp * ddp < sent <= times_ddp * ddp

    run_ranks(2, job, transport=transport)


class Tied(Tower):
    def __init__(self):
        super().__init__(8)
        self.first, self.last = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.last.weight = self.first.weight

    def forward(self, hidden):
        return self.last(super().forward(self.first(hidden.detach())))


def test_a_unit_that_the_pass_returns_to_is_gathered_once():
    def job(world):
        model = Tied()
        optimizer = sw.shard(model, sgd(model.parameters()), units=[model.first, *model.blocks])
        step(model, optimizer)
        labels, gather = [], sw._comm.group.Group.all_gather
        sw._comm.group.Group.all_gather = lambda group, label, *tensors: (
            labels.append(label) or gather(group, label, *tensors)
        )
        step(model, optimizer)
        return sum("first.weight" in label for label in labels)

    assert run_ranks(2, job, transport="lazy") == [1, 1]


def test_the_next_unit_is_on_its_way_in_both_directions():
    def job(world):
        model = Tower(8)
        optimizer = sw.shard(model, sgd(model.parameters()))
        step(model, optimizer)
        events, gather = [], sw._comm.group.Group.all_gather

        def record(group, label, *tensors):
            events.append(label.split(".0.weight")[0])
            return gather(group, label, *tensors)

        sw._comm.group.Group.all_gather = record
        model.blocks[3][0].register_forward_hook(lambda *_: events.append("forward"))
        model.blocks[3][0].register_full_backward_pre_hook(lambda *_: events.append("backward"))
        step(model, optimizer)
        assert events[events.index("forward") - 1] == "gather blocks.4"
        assert events[events.index("backward") - 1] == "gather blocks.2"

    run_ranks(2, job, transport="lazy")


@on_both_paths
def test_work_is_linear_in_depth(transport):
    def calls(function, *args):
        count = 0

        def profile(*_):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        result = function(*args)
        sys.setprofile(None)
        return count, result

    def set_up(depth):
        with sw.sharded_init():
            model = Tower(depth)
        return model, sw.shard(model, sgd(model.parameters()))

    def costs(depth):
        set_up_calls, job = calls(set_up, depth)
        step(*job)
        return set_up_calls, calls(step, *job)[0]

    def job(world):
        costs(1)  # imports and caches
        for shallow, deep in zip(costs(5), costs(50), strict=True):
            assert deep < 10.5 * shallow

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_a_generator_a_critic_and_a_teacher(transport):
    def play(ranks, wrap):
        maker, critic, teacher = small_model(0), nn.Linear(5, 1), small_model(1)
        teacher.requires_grad_(False)
        wrap(teacher, None)
        optimizers = {each: wrap(each, sgd(each.parameters())) for each in (maker, critic)}

        def critic_loss(inputs):
            return (critic(maker(inputs).detach()) - critic(teacher(inputs))).tanh().mean()

        def maker_loss(inputs):
            made = maker(inputs)
            return (
                critic(made).tanh().mean() + teacher[4](teacher[3](made.repeat(1, 5)[:, :23])).std()
            )

        for number in range(3):
            for player, loss in (critic, critic_loss), (maker, maker_loss):
                optimizers[player].zero_grad()
                (sum(loss(batch(rank, number)[0]) for rank in ranks) / len(ranks)).backward()
                optimizers[player].step()
        return maker, critic, teacher

    def job(world):
        plain = play(range(world.size), lambda model, optimizer: optimizer)
        for pair in zip(play([world.rank], sw.shard), plain, strict=True):
            assert_same_weights(*pair)

    run_ranks(3, job, transport=transport)
