"""`step_in_backward` matches the ordinary step, or raises."""

import copy
import functools
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._grads.buffers import GradBucket
from shardwise.functional._registry import RULES
from tests.engine import custom_optimizers as custom
from tests.engine.test_rule import SETUPS, wide_model
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, batch, loss_of, sgd, sharded, train

stepping = functools.partial(sharded, step_in_backward=True)


class LarsRule:
    """Needs whole tensors, and holds only a value derived from its argument."""

    def __init__(self, params, lr):
        self.descent, self.state = -lr, {}

    def step_param(self, param, grad):
        trust = (param.norm() + 0.1) / (grad.norm() + 0.1)
        average = custom.moving_average(self.state.setdefault(param, {}), trust * grad)
        param.add_(average, alpha=self.descent)


def compare(world, make_optimizer, stage, cycle_momentum=False):
    def scheduled(model, optimizer, ranks):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 8, cycle_momentum=cycle_momentum)
        for step in range(3):
            train(model, optimizer, ranks, steps=1, first_step=step)
            scheduler.step()

    model, plain = wide_model(), wide_model()
    scheduled(*stepping(model, make_optimizer, stage=stage), [world.rank])
    scheduled(plain, make_optimizer(plain.parameters()), range(world.size))
    assert_same_weights(model, plain, 1e-10)


@pytest.mark.parametrize(("stage", "transport", "size"), [(2, "shared", 3), (3, "lazy", 2)])
def test_every_kind_of_rule_follows_a_scheduler(stage, transport, size):
    from torch.distributed.optim.utils import functional_optim_map as torch_rules

    def job(world):
        warnings.simplefilter("ignore", DeprecationWarning)
        for kind in list(RULES):
            compare(world, kind, stage)
        compare(world, sgd, stage, cycle_momentum=True)
        sw.functional.register(custom.Lars, LarsRule)
        compare(world, custom.Lars, stage)
        for kind in optim.AdamW, optim.SGD:
            sw.functional.register(kind, torch_rules[kind])
            compare(world, kind, stage, cycle_momentum=True)

    run_ranks(size, job, transport=transport)


class Irregular(nn.Module):
    """A tied weight that is written straight into its bucket, and layers that are not all used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(4099, 65)
        self.layers = nn.ModuleList(nn.Linear(65, 65) for _ in range(4))
        self.head = nn.Linear(65, 4099, bias=False)
        self.head.weight = self.embedding.weight
        self.extra = nn.Parameter(torch.ones(65))
        self.double()

    def forward(self, rank, step, same_modules):
        ids = torch.arange(5) + 3 * rank + step
        hidden = self.layers[0](self.layers[step % 2 + 1](self.layers[0](self.embedding(ids))))
        uses_extra = step == 1 if same_modules else rank == 1
        return self.head(hidden * self.extra if uses_extra else hidden).square().mean()


@SETUPS
@pytest.mark.parametrize("units", [None, [nn.Linear, nn.Embedding]])
def test_tied_reused_and_unused_parameters(stage, transport, size, units):
    def job(world):
        options = {"units": units} if stage == 3 else {"bucket_mb": 100 if units else 0.01}
        model, optimizer = stepping(Irregular(), stage=stage, **options)
        plain, gathers = Irregular(), stage == 3 and transport != "shared"
        reference = sgd(plain.parameters())
        for step in range(3):
            model(world.rank, step, gathers).backward()
            assert all(param.grad is None for param in model.parameters())
            assert optimizer.stats()["gradient_bytes"] == 0
            (sum(plain(rank, step, gathers) for rank in range(size)) / size).backward()
            for each in optimizer, reference:
                each.step()
                each.zero_grad()
        assert_same_weights(model, plain, 1e-10)

    run_ranks(size, job, transport=transport)


@pytest.mark.parametrize("kind", [sgd, optim.AdamW, custom.Lars])
def test_state_can_be_loaded_back_even_when_empty(kind):
    def job(world):
        sw.functional.register(custom.Lars, LarsRule)
        model, optimizer = stepping(wide_model(), kind, stage=2)
        for _ in range(2):
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            expected = sw.full_state_dict(train(model, optimizer, [world.rank]))
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            train(model, optimizer, [world.rank])
            torch.testing.assert_close(sw.full_state_dict(model), expected, rtol=0, atol=0)

    run_ranks(2, job)


@SETUPS
def test_what_needs_gradients_is_refused(stage, transport, size):
    def job(world):
        def refused(what):
            return pytest.raises(sw.ShardwiseError, match=f"{what}.*step_in_backward=False")

        model, optimizer = stepping(wide_model(), stage=stage)
        with refused("no_sync"), optimizer.no_sync():
            pass
        loss_of(model, [world.rank]).backward()
        with refused("Clipping"):
            optimizer.clip_grad_norm_(1.0)
        scaler = sw.GradScaler()
        scaler.scale(torch.ones(()))
        with refused("Loss scaling"):
            scaler.step(optimizer)
        with refused("second backward"):
            loss_of(model, [world.rank]).backward()
        optimizer.step()
        train(model, optimizer, [world.rank], steps=1, first_step=1)
        plain = wide_model()
        assert_same_weights(model, train(plain, sgd(plain.parameters()), range(size), 2), 1e-10)

        loss_of(model, [world.rank]).backward()
        optimizer.param_groups[0]["lr"] = 0.5
        with refused("Changing lr"):
            optimizer.step()

    run_ranks(size, job, transport=transport)


@SETUPS
def test_a_second_gradient_is_refused_unless_the_update_waited_for_it(stage, transport, size):
    def backward(model, rank):
        hidden = batch(rank)[0].requires_grad_()
        for _ in range(2):
            hidden = checkpoint(model, hidden, use_reentrant=True)
        hidden.mean().backward()

    def job(world):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(13, 13))
        model, _optimizer = stepping(copy.deepcopy(plain), stage=stage)
        if stage < 3 or transport == "shared":
            with pytest.raises(sw.ShardwiseError, match="second gradient for 0"):
                backward(model, world.rank)
        else:
            backward(model, 0)
            backward(plain, 0)
            sgd(plain.parameters()).step()
            assert_same_weights(model, plain)

    run_ranks(size, job, transport=transport)


def test_rules_that_cannot_follow_the_optimizer_are_refused():
    class Forgetful(LarsRule):
        def __init__(self, params, lr):
            self.step_param = lambda param, grad: param.sub_(grad, alpha=lr)

    class Renames(custom.Simple):
        def __init__(self, params, lr=0.1):
            optim.Optimizer.__init__(self, params, {"rate": lr})

    def job(world):
        with pytest.raises(sw.ShardwiseError, match=r"No update rule is registered for .*Lion"):
            stepping(wide_model(), custom.Lion)
        for key, rule, make, message in [
            (custom.Lion, object, custom.Lion, "step_param"),
            (optim.SGD, LarsRule, sgd, "takes no `momentum`"),
            (Renames, LarsRule, Renames, "does not keep it under that name"),
        ]:
            sw.functional.register(key, rule)
            with pytest.raises(sw.ShardwiseError, match=message):
                stepping(wide_model(), make)
        sw.functional.register(custom.Simple, Forgetful)
        model, optimizer = stepping(wide_model(), custom.Simple, stage=2)
        optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(sw.ShardwiseError, match="`lr` has changed"):
            train(model, optimizer, [world.rank])

    run_ranks(2, job)


def peak_gradient_bytes(world, stage, step_in_backward, **sizes):
    """Of GPT-2's second backward pass: every live gradient buffer, counted as they come and go."""
    from transformers import GPT2Config, GPT2LMHeadModel

    bucket_mb = sizes.pop("bucket_mb", 32)
    model = GPT2LMHeadModel(GPT2Config(**sizes))
    optimizer = optim.AdamW(model.parameters())
    options = {"stage": stage, "step_in_backward": step_in_backward, "bucket_mb": bucket_mb}
    optimizer = sw.shard(model, optimizer, **options)
    gradients, live, peak = optimizer._engine.gradients, weakref.WeakSet(), 0

    def counting(allocate):
        def counted(dtype):
            nonlocal peak
            buffer = allocate(dtype)
            if isinstance(sys._getframe(1).f_locals.get("self"), GradBucket):
                live.add(buffer.untyped_storage())
                peak = max(peak, sum(storage.nbytes() for storage in live))
            return buffer

        return counted

    def measured(reduce):
        nonlocal peak
        peak = max(peak, gradients.nbytes)  # buffers for reducing in place are not made by a bucket
        return reduce()

    for bucket, grad_bucket in gradients.grad_buckets.items():
        grad_bucket.reduce = functools.partial(measured, grad_bucket.reduce)
        bucket.new_whole, bucket.new_shard = counting(bucket.new_whole), counting(bucket.new_shard)
    ids = torch.arange(8)[None] + world.rank
    for _ in range(2):
        peak = 0
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return peak


def test_saves_most_of_the_gradient_memory():
    from transformers import GPT2LMHeadModel  # noqa: F401  (once, before the fork)

    sizes = {"n_layer": 24, "n_embd": 32, "n_head": 2, "vocab_size": 99, "n_positions": 8}

    def job(world):
        return [
            [peak_gradient_bytes(world, stage, on, bucket_mb=0.02, **sizes) for on in (False, True)]
            for stage in (1, 2, 3)
        ]

    for ordinary, stepped in run_ranks(2, job)[0]:
        assert 0 < stepped < ordinary / 3
