"""Stage 3 beside the program's own collectives, and passes that begin before all ranks agree."""

import logging

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.nn.functional import all_reduce as differentiable_all_reduce

import shardwise as sw
from shardwise._comm.watchdog import overlay, watchdog
from shardwise._comm.world import current_mesh
from shardwise._grads.ordered import OrderedReducer
from tests.comm.faults import hurry, log_to, wait_until
from tests.params.test_paths import Reduce, loss_on, net
from tests.params.test_programs_on_paths import LEARNED, follow, straight
from tests.params.test_random_paths import STRAIGHT, Block, Net
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, sgd

TRANSPORTS = ["gloo", "simulated"]


class Pair:
    """A sharded model, and a plain one that runs each rank's batch in turn."""

    def __init__(self, world):
        (self.model, self.optimizer), self.plain, self.world = net(), Net(0), world
        self.reference = sgd(self.plain.parameters())

    def step(self, loss=straight):
        follow(self.model, self.optimizer, self.plain, self.reference, loss, self.world)

    def check(self):
        assert_same_weights(self.model, self.plain, 1e-5)


class Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.texts = []
        logging.getLogger("shardwise").addHandler(self)

    def emit(self, record):
        self.texts.append(record.getMessage())


def poll_often():
    hurry()
    overlay.ROUND_SECONDS = 0.2


def summed(world, how):
    value = torch.full((1,), world.rank + 1.0)
    if how == "blocking":
        dist.all_reduce(value)
    elif how == "async":
        dist.all_reduce(value, async_op=True).wait()
    elif how == "unseen":
        dist.group.WORLD.allreduce([value]).wait()
    else:
        value = functional.all_reduce(value, "sum", dist.group.WORLD) + 0
    assert value.item() == world.size * (world.size + 1) / 2


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ranks_make_one_collective_in_different_ways(transport):
    def job(world):
        poll_often()
        pair, messages = Pair(world), Messages()
        for step in range(LEARNED):
            pair.step()
            if world.is_main and step % 2:
                loss_on(pair.model)  # the ranks that block serve it
            summed(world, "async" if world.is_main else "blocking")
        assert not messages.texts

        for _ in range(2):  # rank 0 issues it before a step, and waits for it after
            work = dist.all_reduce(torch.ones(1), async_op=True) if world.is_main else None
            pair.step()
            work.wait() if work else dist.all_reduce(torch.ones(1))

        for _ in range(3):
            pair.step()
            summed(world, "functional" if transport == "gloo" and world.is_main else "unseen")
            summed(world, "unseen" if world.is_main else "blocking")
        assert world.is_main or "barrier() first" in messages.texts[-1]

        def inside(_module, _args):
            summed(world, "async" if world.is_main else "blocking")

        with pair.model.blocks[1].register_forward_pre_hook(inside):
            for _ in range(LEARNED):
                pair.step()

        if world.is_main:
            loss_on(pair.model)
        dist.barrier()  # other lines still serve
        pair.check()

    run_ranks(3 if transport == "gloo" else 2, job, transport=transport)


def test_an_asynchronous_collective_needs_no_watchdog_and_waits_for_nobody():
    def job(rank):
        world = sw.init(device="cpu", shared_memory=False, watchdog=False)
        pair, token, value = Pair(world), torch.ones(1), torch.ones(1)
        for _ in range(2):
            pair.step()
            if rank == 0:
                work = dist.all_reduce(value, async_op=True)
                dist.send(token, 1)
                work.wait()
            else:
                dist.recv(token, 0)
                dist.all_reduce(value)
        assert value.item() == 4
        pair.check()

    run_ranks(2, job, transport=None)


def test_messages_and_subgroups_come_between_collectives():
    """Gloo counts messages as collectives, but a slow rank that has sent more is not ahead."""

    def job(world):
        poll_often()
        watchdog.WARNING_SECONDS = 0.2
        dist.monitored_barrier()  # it consists of messages, most of them rank 0's
        pair, token, two = Pair(world), torch.ones(1), dist.new_group([0, 1])
        messages = Messages()
        for step in range(3):
            pair.step()
            dist.monitored_barrier()
            if world.rank < 2:
                dist.isend(token, 1).wait() if world.is_main else dist.recv(token)
                dist.all_reduce(token, group=two)
            if world.is_main and step == 1:
                wait_until(lambda: current_mesh().watchdog._warned > 0)
                loss_on(pair.model)
            dist.barrier()
            if world.is_main and step == 1:  # a stale excuse only costs that line its pause
                assert not any("from now on" in text for text in messages.texts)
                current_mesh().sharding()._channel.pass_by("is excused")
            dist.barrier()
        pair.check()

    run_ranks(3, job, transport="gloo", timeout=20)


def test_an_earlier_asynchronous_collective_ends_no_pause():
    def job(_rank):
        world = sw.init(device="cpu", shared_memory=False, watchdog=False, timeout=10)
        pair = Pair(world)
        for _ in range(2):
            pair.step()
            if world.is_main:
                loss_on(pair.model)
            work = dist.all_reduce(torch.ones(1), async_op=True)
            if world.is_main:
                loss_on(pair.model)
            dist.barrier()
            work.wait()
        pair.check()

    run_ranks(2, job, transport=None)


def test_a_pause_that_no_watchdog_ends_is_explained(tmp_path):
    def job(rank):
        watchdog.WARNING_SECONDS = 0.1
        sw.init(device="cpu", shared_memory=False, watchdog=False, timeout=10)
        (_model, optimizer), log = net(), tmp_path / "log"
        log_to(log)
        if rank:
            dist.all_reduce(torch.ones(1))
        else:
            dist.group.WORLD.allreduce([torch.ones(1)])
            wait_until(lambda: "watchdog=False" in log.read_text())
        optimizer.step()

    run_ranks(2, job, transport=None, timeout=20)


def test_a_rank_that_is_past_a_collective_is_served_only_after_it():
    """Its gathers queue behind the collective on the device, though its host goes on."""

    def job(world):
        pair, value = Pair(world), torch.ones(1)
        dist.all_reduce(value)  # the first makes the communicator
        for _ in range(LEARNED):
            before = current_mesh().sharding().collectives
            if world.is_main:
                work = dist.group.WORLD.allreduce([value])
            else:
                dist.all_reduce(value)
                assert current_mesh().sharding().collectives == before
            pair.step()
            if world.is_main:
                work.wait()
        pair.check()

    run_ranks(2, job, transport="simulated")


def test_a_wait_that_serves_nobody_is_explained():
    def job(world):
        poll_often()
        watchdog.WARNING_SECONDS = 0.2
        (model, _), messages = net(), Messages()
        if world.is_main:
            loss_on(model)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if not world.is_main:
            wait_until(lambda: current_mesh().watchdog._warned > 0)
        dist.barrier()
        work.wait()
        return messages.texts

    [text, *_], _ = run_ranks(2, job, transport="gloo")
    assert "which it has issued and rank 0 has not" in text
    assert "barrier() before" in text


def ranks_first_part_after_a_collective_of_the_model(world):
    for odd in (0, 2, 3), (0, 1, 1, 2, 3):  # in forward it is after one, and so in backward
        pair = Pair(world)
        for block in pair.model.blocks[::2]:
            block.register_forward_hook(lambda _module, _args, output: Reduce.apply(output))
        for step in range(LEARNED + 2):
            paths = [STRAIGHT, odd if step == LEARNED else STRAIGHT]
            pair.step(lambda model, rank: loss_on(model, paths[rank], rank))  # noqa: B023
        pair.check()


def one_rank_has_a_head_after_a_contrastive_loss(world):
    """The other rank's backward comes to the collective before it comes to any unit."""
    pair = Pair(world)

    def loss(model, rank):
        def embed(rank):
            return model(torch.full((2, 5), rank + 0.5), (0, 1))

        if model is pair.model:
            total = differentiable_all_reduce(embed(rank))
        else:
            total = embed(0) + embed(1)
        return (model.blocks[3](total) if rank else total).square().mean() / 8

    for _ in range(2):
        pair.step(loss)
    pair.check()


def backward_overtakes_a_rank_that_has_yet_to_zero(world):
    model, plain = Net(0), Net(0)
    optimizer = sw.shard(model, sgd(model.parameters()), units=Block)
    reference, served = sgd(plain.parameters()), []
    reducer = optimizer._engine.reducer
    reducer.set_aside = lambda numbers: served.append(OrderedReducer.set_aside(reducer, numbers))
    for step in range(LEARNED + 3):
        loss = straight(model, world.rank)
        if world.is_main and step >= LEARNED:
            with torch.no_grad():
                loss_on(model)
        for each in optimizer, reference:
            each.zero_grad(set_to_none=step % 2 == 1)
        loss.backward()
        (sum(straight(plain, rank) for rank in range(world.size)) / world.size).backward()
        for each in optimizer, reference:
            each.step()
    assert len(served) == (3 if world.is_main else 0)  # one pass; then the others wait
    assert_same_weights(model, plain, 1e-5)


def backward_overtakes_a_rank_that_only_evaluates(world):
    pair = Pair(world)
    for _ in range(LEARNED):
        pair.step()
    if world.is_main:
        straight(pair.model, 0).backward()
    else:
        with torch.no_grad():
            loss_on(pair.model), loss_on(pair.model)
    (straight(pair.plain, 0) / 2).backward()
    pair.optimizer.step(), pair.reference.step()
    pair.check()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ranks_that_part_late(transport):
    def job(world):
        # Backward waits for a while once it has met a forward pass, so a world shows only one.
        if transport == "gloo":
            backward_overtakes_a_rank_that_only_evaluates(world)
        else:
            backward_overtakes_a_rank_that_has_yet_to_zero(world)
        ranks_first_part_after_a_collective_of_the_model(world)
        one_rank_has_a_head_after_a_contrastive_loss(world)

    run_ranks(2, job, transport=transport)


def test_backward_overtakes_a_rank_of_one_replica():
    def job(_rank):
        world = sw.init(device="cpu", replicas=2, shared_memory=False)
        backward_overtakes_a_rank_that_has_yet_to_zero(world)

    run_ranks(4, job, transport=None)
