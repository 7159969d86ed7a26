"""`init(replicas=r)`: sharded within groups, and equal across them."""

import pytest
import torch

import shardwise as sw
from tests.support import lazy_transport
from tests.support.ranks import TRANSPORTS, run_ranks
from tests.support.training import (
    assert_same_gradients,
    assert_same_weights,
    loss_of,
    one_process,
    sgd,
    sharded,
    small_model,
    train,
)


def run_replicated(size, replicas, job, transport="shared", **options):
    def join(rank):
        if transport == "lazy":
            lazy_transport.install()
        shared = transport == "shared"
        return job(sw.init(device="cpu", replicas=replicas, shared_memory=shared, **options))

    return run_ranks(size, join, transport=None, timeout=120)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("size", "replicas"), [(4, 2), (3, 3)])
def test_accumulating_and_clipping_match_one_process(size, replicas, transport):
    def job(world):
        for stage in 1, 2, 3:
            model, optimizer = sharded(small_model(seed=world.rank), stage=stage)
            plain = small_model()
            reference = sgd(plain.parameters())
            for step in 0, 2:
                for micro in step, step + 1:
                    loss_of(model, [world.data_rank], micro).backward()
                    loss_of(plain, range(size), micro).backward()
                assert_same_gradients(model, plain)
                norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
                torch.testing.assert_close(optimizer.clip_grad_norm_(0.5), norm)
                for each in optimizer, reference:
                    each.step()
                    each.zero_grad()
            assert_same_weights(model, plain)
        return sw.full_state_dict(model)

    first, *others = run_replicated(size, replicas, job, transport)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_replica_holds_everything_once_and_other_ways_to_step_work():
    def job(world):
        model, optimizer = sharded(small_model(), step_in_backward=True)
        assert_same_weights(train(model, optimizer, [world.rank]), one_process(4))
        model, optimizer = sharded(small_model(), torch.optim.Adafactor)
        plain = one_process(4, torch.optim.Adafactor)
        assert_same_weights(train(model, optimizer, [world.rank]), plain, 1e-5)
        with sw.gathered(model, modifier_rank=3):
            model[0].bias.data.fill_(world.rank)
        assert (sw.full_state_dict(model)["0.bias"] == 3).all()
        assert bool(sw.full_state_dict(model, main_only=True)) == world.is_main
        return sum(sw.local_shard(param).numel() for param in model.parameters())

    held = run_replicated(4, 2, job)
    assert held[:2] == held[2:]
    assert sum(held[:2]) == sum(param.numel() for param in small_model().parameters())


def test_a_replica_without_a_batch_counts_as_zero():
    def job(world):
        model, _ = sharded(small_model(), stage=2)
        plain = small_model()
        (loss_of(plain, [0, 1]) / 2).backward()
        if world.rank < 2:
            loss_of(model, [world.rank]).backward()
        assert_same_gradients(model, plain)

    run_replicated(4, 2, job)


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for param in (p for group in self.param_groups for p in group["params"]):
            param.add_(torch.randn_like(param))


def test_replicas_draw_the_same_noise():
    def job(world):
        model, optimizer = sharded(small_model(), Noisy, stage=2)
        torch.manual_seed(world.rank)
        return train(model, optimizer, [world.rank]).state_dict()

    first, second = run_replicated(2, 2, job)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_a_checkpoint_holds_one_copy_and_resumes_without_replicas(tmp_path, tensor_parallel):
    def save(world):
        with sw.sharded_init():
            model = small_model()
        if tensor_parallel > 1:
            sw.tensor_parallel(model, example_inputs=torch.zeros(7, 13))
        model, optimizer = sharded(model)
        train(model, optimizer, [world.data_rank], steps=2)
        sw.save(tmp_path / "run", model, optimizer)
        sw.load(tmp_path / "run", model, optimizer)

    def resume(world):
        model, optimizer = sharded(small_model(seed=1))
        sw.load(tmp_path / "run", model, optimizer)
        train(model, optimizer, range(4 // tensor_parallel), steps=1, first_step=2)
        assert_same_weights(model, one_process(4 // tensor_parallel))

    run_replicated(4, 2, save, tensor_parallel=tensor_parallel)
    run_ranks(1, resume)


@pytest.mark.parametrize("replicas", [0, 2, 1.0])
def test_replicas_must_divide_the_ranks(replicas):
    with pytest.raises(sw.ShardwiseError, match="Choose a divisor"):
        run_replicated(1, replicas, lambda world: None)
