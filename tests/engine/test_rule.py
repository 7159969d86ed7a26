"""Optimizers of every kind match one process."""

import copy
import functools

import pytest
import torch
from torch import nn, optim

import shardwise as sw
from tests.engine import custom_optimizers as custom
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, sharded, small_model, train

SETUPS = pytest.mark.parametrize(
    ("stage", "transport", "size"),
    [(1, "gloo", 2), (2, "lazy", 3), (3, "shared", 3), (3, "lazy", 2)],
)
# Rounding is then far too small to flip a sign or to hide a fault.
wide_model = functools.partial(small_model, dtype=torch.float64)


def compare(world, make_optimizer, stage, steps_before=0, steps=3):
    ranks = range(world.size)
    model, plain = wide_model(), wide_model()
    optimizer, reference = make_optimizer(model.parameters()), make_optimizer(plain.parameters())
    train(model, optimizer, ranks, steps_before)
    optimizer = sw.shard(model, optimizer, stage=stage, bucket_mb=0.004)
    train(plain, reference, ranks, steps_before + steps)
    train(model, optimizer, [world.rank], steps, first_step=steps_before)
    try:
        assert_same_weights(model, plain, 1e-10)
    except AssertionError as error:
        raise AssertionError(f"{make_optimizer}: {error}") from None


def on_matrices(params):
    return optim.Muon([param for param in params if param.dim() == 2], lr=0.02)


@SETUPS
def test_every_torch_class_matches_or_is_refused_by_name(stage, transport, size):
    def job(world):
        refused = set()
        for name, kind in vars(optim).items():
            if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]:
                try:
                    compare(world, on_matrices if name == "Muon" else kind, stage)
                except sw.ShardwiseError as error:
                    refused.add(str(error).partition(":")[0])
        return refused

    for refused in run_ranks(size, job, transport=transport):
        assert refused == {"LBFGS cannot be sharded", "SparseAdam cannot be sharded"}


@SETUPS
def test_options_and_earlier_state_are_kept(stage, transport, size):
    def job(world):
        for kind, options in [
            (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}),
            (optim.Adam, {"weight_decay": 0.1, "maximize": True}),
            (optim.AdamW, {"amsgrad": True}),
            (optim.AdamW, {"fused": True, "lr": torch.tensor(0.125)}),
            (optim.RMSprop, {"centered": True, "momentum": 0.5}),
            (optim.Adagrad, {"initial_accumulator_value": 0.5, "lr_decay": 0.1}),
            (optim.NAdam, {}),
            (optim.ASGD, {"t0": 1}),
            (optim.Adafactor, {}),
            (custom.Lookahead, {}),
        ]:
            compare(world, functools.partial(kind, **options), stage, steps_before=1, steps=2)

    run_ranks(size, job, transport=transport)


@SETUPS
def test_third_party_habits(stage, transport, size):
    def job(world):
        for kind in (
            custom.Lion,
            custom.Lars,
            custom.AssignsData,
            custom.KnowsItsParameters,
            custom.ReadsNames,
            custom.KeepsItsOwnList,
            custom.CountsSteps,
            custom.Lookahead,
            custom.BareLookahead,
        ):
            compare(world, kind, stage)

    run_ranks(size, job, transport=transport)


@SETUPS
def test_muon_beside_adamw(stage, transport, size):
    def both(model):
        vectors = [param for param in model.parameters() if param.dim() == 1]
        return [on_matrices(model.parameters()), optim.AdamW(vectors)]

    class Together(list):
        def __getattr__(self, name):
            return lambda: [getattr(each, name)() for each in self]

    def job(world):
        plain = wide_model()
        train(plain, Together(both(plain)), range(size))
        for separately in False, True:
            model = wide_model()
            originals = both(model)
            optimizer = sw.shard(model, originals, stage=stage)
            train(model, Together(originals) if separately else optimizer, [world.rank])
            assert_same_weights(model, plain, 1e-10)

    run_ranks(size, job, transport=transport)


@SETUPS
def test_schedule_free_train_and_eval(stage, transport, size):
    def job(world):
        model, optimizer = sharded(wide_model(), custom.ScheduleFree, stage=stage)
        plain = wide_model()
        sides = (
            (model, optimizer, [world.rank]),
            (plain, custom.ScheduleFree(plain.parameters()), range(size)),
        )
        for _ in range(2):
            for each, stepper, ranks in sides:
                stepper.train()
                train(each, stepper, ranks, steps=2)
                stepper.eval()
            assert_same_weights(model, plain, 1e-10)

    run_ranks(size, job, transport=transport)


@pytest.mark.parametrize("kind", [custom.CountsSteps, custom.Lookahead])
def test_a_class_with_its_own_state_dict_resumes(kind):
    def job(world):
        model, optimizer = sharded(small_model(), kind, stage=2)
        train(model, optimizer, [world.rank])
        second = small_model(seed=1)
        second.load_state_dict(sw.full_state_dict(model))
        second, resumed = sharded(second, kind, stage=2)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(model, optimizer, [world.rank])
        assert_same_weights(train(second, resumed, [world.rank]), model, 0)

    run_ranks(2, job)


def test_state_copied_from_the_weights_is_rank_zeros():
    def job(world):
        model, optimizer = sharded(small_model(seed=world.rank), custom.Anchored, stage=2)
        plain = small_model()
        train(plain, custom.Anchored(plain.parameters()), range(2))
        assert_same_weights(train(model, optimizer, [world.rank]), plain)

    run_ranks(2, job)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="plain Adagrad cannot take a new group")
def test_a_group_is_added_to_a_class_that_makes_state_early():
    class Subclass(optim.Adagrad):
        pass

    def job(world):
        model, plain = wide_model(), wide_model()
        optimizer = sw.ShardedOptimizer(model[:3].parameters(), Subclass, stage=2)
        reference = Subclass(plain[:3].parameters())
        for each, stepper, ranks in (model, optimizer, [world.rank]), (plain, reference, range(2)):
            train(each, stepper, ranks)
            each.zero_grad()
            stepper.add_param_group({"params": each[3:].parameters(), "lr": 0.1})
            train(each, stepper, ranks)
        assert_same_weights(model, plain, 1e-10)

    run_ranks(2, job)


def test_state_is_divided_evenly():
    def job(world):
        held = {}
        for stage in 1, 2, 3:
            for kind, copies in (optim.AdamW, 2), (custom.Lion, 1), (custom.Lookahead, 2):
                model = nn.Sequential(*(nn.Linear(a, b) for a, b in [(199, 161), (161, 199)] * 9))
                model[::3].requires_grad_(False)
                whole = copies * sum(p.nbytes for p in model.parameters() if p.requires_grad)
                optimizer = sw.shard(model, kind(model.parameters()), stage=stage)
                model(torch.ones(199)).sum().backward()
                optimizer.step()
                held[stage, kind.__name__] = optimizer.stats()["state_bytes"] / whole
        return held

    for held in run_ranks(3, job):
        assert held == pytest.approx(dict.fromkeys(held, 1 / 3), rel=0.03)


def test_ranks_seeded_alike_draw_different_noise_and_stay_in_step():
    def job(world):
        torch.manual_seed(0)
        params = nn.ParameterList(torch.zeros(size) for size in (1000, 1001, 3))
        optimizer = sw.ShardedOptimizer(params, custom.Noisy)
        sum(param.sum() for param in params).backward()
        optimizer.step()
        return torch.stack([params[0], params[1][:1000]]).detach(), torch.rand(())

    (noise, next_draw), (same_noise, same_draw) = run_ranks(2, job)
    assert torch.equal(noise, same_noise)
    assert next_draw == same_draw
    assert torch.corrcoef(noise)[0, 1].abs() < 0.15
    assert noise.std() == pytest.approx(1, abs=0.1)


def test_a_failure_on_one_owner_is_raised_on_all_and_changes_no_weight():
    def job(world):
        model = small_model()
        first, *rest = model.parameters()
        groups = [{"params": rest}, {"params": [first]}]
        with pytest.raises(sw.ShardwiseError, match=r"NeedsAParameter.* IndexError"):
            train(model, sw.ShardedOptimizer(groups, custom.NeedsAParameter), [world.rank])
        assert_same_weights(model, small_model(), 0)

        class FailsLater(custom.Simple):
            armed = False

            def begin(self, params):
                assert not (self.armed and world.rank == 1)

        model, optimizer = sharded(small_model(), FailsLater, stage=2)
        FailsLater.armed = True
        with pytest.raises(sw.ShardwiseError, match=r"FailsLater raised .* rank 1 owns"):
            train(model, optimizer, [world.rank])
        assert_same_weights(model, small_model(), 0)

    run_ranks(2, job)
