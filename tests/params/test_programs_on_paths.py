"""What a program does around a stage-3 model: errors, threads, collectives and other models.

SHARDWISE_ALL_CASES=1 runs each program on both transports.
"""

import copy
import inspect
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce

import shardwise as sw
from shardwise._comm.mesh import Mesh
from shardwise._comm.world import current_mesh
from tests.params.test_paths import loss_on, net
from tests.params.test_random_paths import STRAIGHT, WIDTH, Block, Net
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.support.training import assert_same_weights, sgd

LEARNED = 5  # steps after which passes are replayed
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Generator(Net):
    def generate(self, length, between=lambda: None):
        x = torch.ones(WIDTH)
        for _ in range(length):
            x = self(x, STRAIGHT).detach()
            between()
        return x


def follow(model, optimizer, plain, reference, loss, world):
    """One step of both. `loss` takes a model and a rank."""
    loss(model, world.rank).backward()
    (sum(loss(plain, rank) for rank in range(world.size)) / world.size).backward()
    for each in optimizer, reference:
        each.step()
        each.zero_grad()


def straight(model, rank):
    return loss_on(model, rank=rank)


def fail(*_):
    raise MemoryError


def failing(model, place, in_backward):
    """As when memory runs out."""
    module = model.get_submodule(place)
    if not in_backward:
        return module.register_forward_hook(fail)

    def arm(_module, _args, output):
        output.register_hook(fail)

    return module.register_forward_hook(arm)


@program
def batches_are_skipped_after_errors(world):
    (model, optimizer), plain = net(), Net(0)
    both = model, optimizer, plain, sgd(plain.parameters())
    for in_backward in False, True:
        for _ in range(LEARNED):
            follow(*both, straight, world)
        with failing(model, "blocks.1", in_backward), pytest.raises(MemoryError):
            straight(model, world.rank).backward()
        optimizer.zero_grad()
    follow(*both, straight, world)
    assert_same_weights(model, plain, 1e-5)


@program
def gradients_are_discarded_after_an_early_error(world):
    """A replayed backward pass raises after a gather, and before any gradient."""

    class Scaled(Net):
        def __init__(self):
            super().__init__(0)
            self.frozen = nn.Sequential(Block(), Block(), Block()).requires_grad_(False)

        def forward(self, x, path):
            return self.frozen(super().forward(x, path))

    model, plain = Scaled(), Scaled()
    optimizer = sw.shard(model, sgd(model.parameters()), units=Block)
    for _ in range(LEARNED + 2):
        straight(model, world.rank).backward()
    with failing(model, "last", in_backward=True), pytest.raises(MemoryError):
        straight(model, world.rank).backward()
    all_reduce(torch.ones(1))
    optimizer.zero_grad()
    follow(model, optimizer, plain, sgd(plain.parameters()), straight, world)
    assert_same_weights(model, plain, 1e-5)


@program
def one_rank_fails_at_the_end_of_forward(world):
    (model, optimizer), plain = net(), Net(0)
    reference = sgd(plain.parameters())
    for _ in range(LEARNED):
        follow(model, optimizer, plain, reference, straight, world)
    if world.is_main:
        with failing(model, "last", in_backward=False), pytest.raises(MemoryError):
            loss_on(model)
    else:
        loss_on(model)
    all_reduce(torch.ones(1))  # imported before `shard`
    follow(model, optimizer, plain, reference, straight, world)
    assert_same_weights(model, plain, 1e-5)


@program
def ranks_spell_a_collective_differently(world):
    _kept = net()
    group, values = current_mesh().sharding(), [None, None]
    before = group.exchanges
    (all_reduce if world.is_main else dist.all_reduce)(torch.ones(1))
    dist.all_gather_object(values, world.rank)
    assert (values, group.exchanges - before) == ([0, 1], 2)


@program
def the_main_rank_goes_first(world):
    model, _ = net()
    if not world.is_main:
        dist.barrier()
    sw.Sampler(range(8), batch_size=2)
    if world.is_main:
        dist.barrier()
    loss_on(model)


@program
def one_rank_generates_on_a_thread(world):
    sw.shard(model := Generator(0), None, units=Block)
    expected = Generator(0).generate(2 + world.rank)
    if world.is_main:
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(placed(world, model.generate), 2).result()
    else:
        result = model.generate(3)
    dist.barrier()
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(copy.deepcopy(model).generate(2 + world.rank), expected)


@program
def a_thread_generates_with_a_plain_model(world):
    sw.shard(model := Generator(0), None, units=Block)
    plain, group = pickle.loads(pickle.dumps(Generator(0))), current_mesh().sharding()
    began, may_end = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(
            placed(world, plain.generate), 1, lambda: (began.set(), may_end.wait())
        )
        began.wait()
        loss_on(model)
        before = group.exchanges
        may_end.set()
        waiting.result()
    assert group.exchanges == before


@program
def stage_2_branches_before_a_frozen_model(world):
    (critic, plain_critic), model, plain = (
        (Net(1).requires_grad_(False) for _ in "ab"),
        Net(0),
        Net(0),
    )
    sw.shard(critic, None, units=Block)
    optimizer = sw.shard(model, sgd(model.parameters()), stage=2, bucket_mb=2**-14)

    def loss(each, rank):
        y = each(torch.full((2, WIDTH), rank + 0.5), (0, 1) if rank else STRAIGHT)
        return (critic if each is model else plain_critic)(y, STRAIGHT).square().mean()

    reference = sgd(plain.parameters())
    for _ in range(LEARNED):
        follow(model, optimizer, plain, reference, loss, world)
    assert_same_weights(model, plain, 1e-5)


@program
def one_rank_adds_a_loss_with_step_in_backward(world):
    """Forward stays the same on all ranks."""

    class TwoHeads(Net):
        def __init__(self):
            super().__init__(0)
            self.extra = Block()

        def forward(self, x):
            x = self.blocks[1](self.blocks[0](self.first(x)))
            return self.extra(x).square().mean(), self.blocks[2](x).square().mean()

    def loss(each, rank):
        extra, usual = each(torch.full((2, WIDTH), rank + 0.5))
        return usual + extra if (rank, step) == (1, LEARNED + 1) else usual

    model, plain = TwoHeads(), TwoHeads()
    optimizer = sw.shard(model, sgd(model.parameters()), units=Block, step_in_backward=True)
    reference = sgd(plain.parameters())
    for step in range(LEARNED + 3):  # noqa: B007  (`loss` reads it)
        follow(model, optimizer, plain, reference, loss, world)
    assert_same_weights(model, plain, 1e-5)


@program
def two_models_on_different_groups(world):
    (first, optimizer), second, plain = net(), Net(1), nn.ModuleList([Net(0), Net(1)])
    group = dist.new_group([0, 1])
    other = sw.DistributedFusedAdam(
        second.parameters(), eps=0.1, weight_decay=0, process_group=group
    )
    model, reference = nn.ModuleList([first, second]), sgd(plain[0].parameters())
    adam = torch.optim.Adam(plain[1].parameters(), eps=0.1)

    def loss(each, rank):
        y = each[0](torch.full((2, WIDTH), rank + 0.5), STRAIGHT)
        return each[1](y, STRAIGHT).square().mean()

    for _ in range(LEARNED):
        follow(model, optimizer, plain, reference, loss, world)
        for each in other, adam:
            each.step()
            each.zero_grad()
        dist.barrier(group)
    for pair in zip(model, plain, strict=True):
        assert_same_weights(*pair, 1e-5)


def placed(world, function):
    """A new thread has no default device."""

    def call(*args):
        with world.device:
            return function(*args)

    return call


@pytest.mark.parametrize(
    ("job", "transport"),
    [
        pytest.param(job, transport, id=f"{job.__name__}-{transport}")
        for index, job in enumerate(PROGRAMS)
        for turn, transport in enumerate(["gloo", "simulated"])
        if index % 2 == turn or EVERYTHING
    ],
)
def test_program(job, transport):
    run_ranks(2, job, transport=transport)


def test_the_compiler_still_traces_collectives():
    def job(world):
        model, _ = net()

        @torch.compile(backend="eager", fullgraph=True)
        def largest(x):
            dist.all_reduce(x := x + 1, op=dist.ReduceOp.MAX)
            return x

        @torch.compile(backend="eager")
        def first(x):
            dist.broadcast(x := x + 1, src=0)  # the graph breaks here
            return x + 1

        own = torch.full((1,), float(world.rank))
        assert largest(own).item() == 2
        if world.is_main:
            loss_on(model)
        assert first(own).item() == 2

    run_ranks(2, job, transport="gloo")


def test_a_collective_keeps_its_own_timeout_and_is_left_as_it_was():
    def wrappers():
        cells = [cell.cell_contents for cell in dist.all_reduce.__closure__]
        return [dist.all_reduce, *cells, Generator.generate]

    def job(rank):
        before, signature = wrappers(), inspect.signature(Generator.generate)
        dist.init_process_group("gloo", timeout=timedelta(minutes=5))
        sw.init(device="cpu", shared_memory=False)
        sw.shard(Generator(0), None, units=Block)
        assert [a is b for a, b in zip(before, wrappers(), strict=True)] == [True, False, False]
        assert inspect.signature(Generator.generate) == signature
        watchdog = current_mesh().watchdog
        watchdog.timeout, usual = 0.1, watchdog.timeout
        time.sleep(0.5 * rank)
        dist.barrier()
        watchdog.timeout = usual
        dist.destroy_process_group()
        assert Mesh.live() is None  # as the next Shardwise call finds
        assert wrappers() == before

    run_ranks(2, job, transport=None)
