"""What the engine does differently on an accelerator, on the simulated one."""

import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._torch.autograd import AfterBackward
from tests import simulated
from tests.simulated.communicator import Collective
from tests.support.accelerator import on_device, pending
from tests.support.training import (
    INPUTS,
    assert_same_gradients,
    assert_same_weights,
    loss_of,
    one_process,
    sgd,
    sharded,
    small_model,
    train,
)


def issued(name, since):
    return [each for each in simulated.log[since:] if name in each.name]


def wide_blocks():
    """Each block is above 32 MiB."""
    return nn.Sequential(*(nn.Sequential(*(nn.Linear(2100, 2100) for _ in "ab")) for _ in "abcd"))


@pytest.mark.parametrize(("options", "reductions"), [({}, 4), ({"bucket_mb": 32.0}, 8)])
def test_a_unit_is_one_collective_unless_a_bucket_size_is_given(options, reductions):
    def job(_):
        model = wide_blocks()
        sw.shard(model, torch.optim.SGD(model.parameters()), units=list(model), **options)
        before = len(simulated.log)
        model(torch.ones(1, 2100)).sum().backward()
        return len(issued("reduce_scatter", before))

    assert on_device(job) == [reductions] * 2


@pytest.mark.parametrize("replicas", [1, 2])
def test_backward_never_waits_for_the_unit_that_it_has_just_sent(replicas, monkeypatch):
    """Each unit is four buckets, and all must be in flight while the next unit computes."""
    finished, finish = [], Collective.finish
    monkeypatch.setattr(
        Collective, "finish", lambda self, *args: (finished.append(self.label), finish(self, *args))
    )

    def job(_):
        model = nn.Sequential(*(nn.Sequential(*(nn.Linear(33, 33) for _ in "ab")) for _ in "abcde"))
        sharded(model, units=list(model), bucket_mb=1e-4)
        in_flight = []

        def count(*_):
            done = sum("reduce_scatter" in str(label) for label in finished)
            in_flight.append(len(issued("reduce_scatter", 0)) - done)

        for block in model[:3]:
            block[0].register_full_backward_pre_hook(count)
        for _ in range(2):
            in_flight.clear()
            model(torch.ones(2, 33, requires_grad=True)).sum().backward()
        return in_flight

    for in_flight in on_device(job, size=2 * replicas, replicas=replicas):
        assert len(in_flight) == 3
        assert all(4 <= each <= 8 for each in in_flight)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("through", ["optimizer", "model"])
def test_gradient_shards_are_freed_before_the_next_forward(stage, through):
    def job(world):
        model, optimizer = sharded(small_model(), stage=stage)
        for step in range(3):
            loss = loss_of(model, [world.rank], step)
            assert optimizer.stats()["gradient_bytes"] == 0
            loss.backward()
            optimizer.step()
            held, size = torch.accelerator.memory_allocated(), optimizer.stats()["gradient_bytes"]
            if through == "optimizer":
                optimizer.zero_grad()
                assert held - torch.accelerator.memory_allocated() >= size > 0
            else:
                model.zero_grad()
        assert_same_weights(model, one_process(world.size))

    on_device(job)


def test_a_gradient_that_the_user_kept_outlives_its_shard():
    def job(world):
        (model, optimizer), plain = sharded(small_model(), stage=2), small_model()
        loss_of(model, [world.rank]).backward()
        loss_of(plain, range(world.size)).backward()
        kept = model[0].weight.grad
        optimizer.zero_grad()
        loss_of(model, [world.rank], step=1).backward()
        torch.testing.assert_close(kept.norm(), plain[0].weight.grad.norm())

    on_device(job)


def test_a_pass_has_failed_even_while_a_devices_thread_still_holds_it():
    seen = []

    def hook(_):
        end = AfterBackward(lambda: None)
        seen.extend([end, end._queued(), end.failed])  # the callback stays alive, as on that thread
        raise ZeroDivisionError

    def job(_):
        (loss := torch.ones((), requires_grad=True) * 2).register_hook(hook)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        end, _, during = seen
        assert (during, end.failed) == (False, True)

    on_device(job, size=1)


def exchanges_in(step):
    for index in range(5):
        before = current_mesh().sharding().exchanges
        step(index)
    return current_mesh().sharding().exchanges - before


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_steady_step_has_two_exchanges_and_three_more_at_stage_3(stage):
    def job(world):
        (model, optimizer), plain = sharded(small_model(), stage=stage), small_model()
        scaler, reference = sw.GradScaler(), sgd(plain.parameters())

        def step(index):
            scaler.scale(loss_of(model, [world.rank], index)).backward()
            scaler.unscale_(optimizer)
            optimizer.clip_grad_norm_(0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            loss_of(plain, range(world.size), index).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            reference.step()
            reference.zero_grad()

        assert exchanges_in(step) == (5 if stage == 3 else 2)
        assert_same_weights(model, plain)

    on_device(job)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("replicas", [1, 2])
def test_ranks_may_leave_the_routine(stage, replicas):
    """How many passes each of two ranks runs in each step."""
    passes = [(1, 1), (1, 1), (1, 1), (1, 0), (1, 1), (1, 2), (0, 0), (1, 1), (0, 1), (1, 1)]

    def job(world):
        (model, optimizer), plain = sharded(small_model(), stage=stage), small_model()
        reference = sgd(plain.parameters())
        for step, counts in enumerate(passes):
            for rank, count in enumerate(counts):
                for _ in range(count):
                    (loss_of(plain, [rank], step) / 2).backward()
                    if rank == world.rank:
                        loss_of(model, [rank], step).backward()
            optimizer.clip_grad_norm_(0.1)
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            for each in optimizer, reference:
                each.step()
                each.zero_grad()
        assert_same_weights(model, plain)

    on_device(job, replicas=replicas)


def test_a_learning_rate_that_differs_in_a_steady_step_changes_no_weight():
    def job(world):
        model, optimizer = sharded(small_model(), stage=2)
        for step in range(4):
            optimizer.param_groups[0]["lr"] += 0.1 * (step == 3 and world.rank)
            loss_of(model, [world.rank], step).backward()
            optimizer.clip_grad_norm_(1e9)
            if step < 3:
                optimizer.step()
                optimizer.zero_grad()
        with pytest.raises(sw.DivergenceError, match="lr of SGD"):
            optimizer.step()
        assert_same_weights(model, one_process(world.size))

    on_device(job)


def test_one_rank_may_swap_its_weights_out_and_back_between_steady_steps():
    def job(world):
        for stage in 1, 2:
            model, optimizer = sharded(small_model(), stage=stage)
            for step in range(5):
                loss_of(model, [world.rank], step).backward()
                optimizer.clip_grad_norm_(1e9)
                optimizer.step()
                optimizer.zero_grad()
                if step == 2 and world.rank == 0:  # as to save it, or to evaluate an average
                    model.cpu().to(world.device)
            assert_same_weights(model, one_process(world.size, steps=5))

    on_device(job)


@pytest.mark.parametrize("transport", ["simulated", "shared"])
def test_a_finished_rank_follows_gradients_that_are_edited_and_then_clipped(transport):
    def job(world):
        (model, optimizer), plain = sharded(small_model(), stage=1), small_model()
        reference = sgd(plain.parameters())
        with optimizer.join():
            for step in range(3 + 2 * world.rank):
                loss_of(model, [world.rank], step).backward()
                for param in model.parameters():
                    param.grad.mul_(2)
                optimizer.clip_grad_norm_(0.1)
                optimizer.step()
                optimizer.zero_grad()
        for step in range(5):
            sum(loss_of(plain, [rank], step) for rank in (0, 1) if rank or step < 3).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            reference.step()
            reference.zero_grad()
        assert_same_weights(model, plain)

    on_device(job, transport=transport)


def test_two_optimizers_that_step_in_turn_cause_no_empty_pass():
    def job(world):
        model = small_model()
        first, second = sgd(model[:2].parameters()), sgd(model[2:].parameters())
        both = sw.shard(model, [first, second], stage=2)
        before = len(simulated.log)
        for step in range(5):
            loss_of(model, [world.rank], step).backward()
            first.step()
            second.step()
            both.zero_grad()
        assert len(issued("reduce_scatter", before)) == 5
        assert_same_weights(model, one_process(world.size, steps=5))

    on_device(job)


class Routed(nn.Module):
    """Each rank uses one head, and nobody the last."""

    def __init__(self):
        super().__init__()
        self.trunk = small_model()
        self.heads = nn.ModuleList(nn.Linear(5, 3) for _ in range(3))

    def forward(self, rank):
        return self.heads[rank](self.trunk(torch.full((2, INPUTS), rank + 1.0))).square().mean()


def test_stepping_in_backward_needs_no_exchange_for_a_bucket():
    def job(world):
        (model, optimizer), plain = sharded(Routed(), stage=2, step_in_backward=True), Routed()
        reference = sgd(plain.parameters())

        def step(_):
            model(world.rank).backward()
            ((plain(0) + plain(1)) / 2).backward()
            for each in optimizer, reference:
                each.step()
                each.zero_grad()

        assert exchanges_in(step) == 2
        assert pending(model.trunk[0]) == 2  # `step` leaves the all-gather to the next forward
        assert_same_weights(model, plain)

    on_device(job)


@pytest.mark.parametrize("options", [{"stage": 1}, {"stage": 3}, {"step_in_backward": True}])
def test_no_padding_trips_the_check_for_nan(options, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_NAN_CHECK", "1")

    def job(world):
        model = train(*sharded(small_model(), **options), [world.rank])
        assert_same_weights(model, one_process(world.size))

    on_device(job, size=3)


@pytest.mark.parametrize(("transport", "replicas"), [("simulated", 1), ("gloo", 1), ("gloo", 2)])
def test_fp16_gradients_near_the_largest_number_have_a_finite_mean(transport, replicas):
    def job(world):
        model, plain = (nn.Linear(3, 2, bias=False).half() for _ in "ab")
        sharded(model, stage=2, reduce_dtype=torch.float16)
        model(torch.full((3,), 40000.0 + 8000 * world.rank).half()).sum().backward()
        plain(torch.full((3,), 44000.0).half()).sum().backward()
        assert_same_gradients(model, plain, tolerance=0)

    on_device(job, replicas=replicas, transport=transport)


@pytest.mark.parametrize(
    ("options", "said"),
    [({}, 1), ({"compute_dtype": torch.bfloat16}, 0), ({"stage": 2}, 0)],
)
def test_fp32_weights_under_autocast_are_told_what_to_pass(options, said, caplog):
    def job(world):
        model, _ = sharded(small_model(), **options)
        with caplog.at_level(logging.WARNING), torch.autocast(world.device.type, torch.bfloat16):
            for _ in range(2):
                model(torch.ones(2, INPUTS))
        dist.barrier()
        return caplog.text.count("compute_dtype=torch.bfloat16")

    assert on_device(job) == [said, 0]
