"""Offloading changes where masters and state are, and no bit of the result."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
from torch import nn, optim

import shardwise as sw
from shardwise._offload import store
from shardwise._offload.disk import DiskStore
from tests.engine import custom_optimizers as custom
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_weights,
    batch,
    loss_of,
    one_process,
    sgd,
    sharded,
    small_model,
    train,
)

adamw = functools.partial(optim.AdamW, lr=0.01)
# "apart" treats the CPU as an accelerator: separate fp32 masters, and copies through staging.
PLACES = ("cpu", "disk", "cpu apart", "disk apart")


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """They end within tensors, and also hold several."""
    monkeypatch.setattr(store.Store, "window_elements", 192)
    monkeypatch.setattr(DiskStore, "window_elements", 448)


@contextlib.contextmanager
def offloading(place, folder):
    """Yields the options for `shard`."""
    with pytest.MonkeyPatch.context() as patch:
        if "apart" in place:
            patch.setattr(store, "is_apart", lambda _: True)
        yield {"offload": "disk", "offload_dir": folder} if "disk" in place else {"offload": "cpu"}


def outcome(model, optimizer):
    state = optimizer.state_dict()["state"]
    return dict(sw.full_state_dict(model)), copy.deepcopy(state), model(batch(0)[0]).detach()


def assert_same_bits(first, second, what):
    """Or nearly, where the update moves from an accelerator's kernels to the host's."""
    exactly = {"rtol": 0, "atol": 0} if devices.kind == "cpu" else {}
    torch.testing.assert_close(first, second, **exactly, msg=lambda text: f"{what}: {text}")


def assert_changes_nothing(run, places, folder, what=""):
    """`run` takes options for `shard`, and returns a model and its optimizer."""
    expected = outcome(*run())
    for place in places:
        with offloading(place, folder) as options:
            model, optimizer = run(**options)
        assert_same_bits(outcome(model, optimizer), expected, f"{what} {place}")
        held = optimizer.stats()
        counters = 16 * len(list(model.parameters()))
        assert 0 <= held["master_bytes"] + held["state_bytes"] - held["offloaded_bytes"] <= counters
        assert (held["disk_bytes"] >= max(1, held["offloaded_bytes"])) == ("disk" in place)


def trained(world, make_optimizer, steps=2, clip=True, **options):
    model, optimizer = sharded(small_model(), make_optimizer, **options)
    for step in range(steps):
        loss_of(model, [world.data_rank], step).backward()
        if clip:
            optimizer.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def test_offloaded_training_matches_one_process(tmp_path):
    plain = one_process(3, steps=2)

    def job(world):
        for stage, place in (1, "disk"), (2, "cpu apart"), (3, "disk apart"):
            with offloading(place, tmp_path) as options:
                model, _ = trained(world, sgd, clip=False, stage=stage, **options)
            assert_same_weights(model, plain)

    run_ranks(3, job, transport="gloo")


def test_adam_keeps_its_bits_at_every_stage_and_precision(tmp_path):
    half = torch.bfloat16
    precisions = [{}, {"compute_dtype": half}, {"compute_dtype": half, "reduce_dtype": half}]

    def job(world):
        for number, (stage, dtypes) in enumerate(itertools.product((1, 2, 3), precisions)):
            run = functools.partial(trained, world, adamw, stage=stage, **dtypes)
            assert_changes_nothing(
                run, [PLACES[(number + 1) % 4]], tmp_path, f"stage {stage} {dtypes}"
            )

    run_ranks(2, job)


def muon_and_adamw(params):
    params = list(params)
    matrices = optim.Muon([param for param in params if param.dim() == 2])
    return [matrices, adamw([param for param in params if param.dim() < 2])]


OPTIMIZERS = [
    sgd,
    optim.SGD,
    functools.partial(optim.SGD, momentum=0.9, dampening=0.5, fused=True),
    functools.partial(optim.Adam, amsgrad=True, foreach=True),
    functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    *(optim.Adagrad, optim.NAdam, optim.ASGD, optim.Rprop, optim.Adafactor, muon_and_adamw),
    *(custom.Lion, custom.AssignsData, custom.CountsSteps, custom.Anchored, custom.Noisy),
    custom.Lookahead,
]


def test_any_optimizer_keeps_its_bits(tmp_path):
    variants = [
        ("disk", {"stage": 3, "compute_dtype": torch.bfloat16, "reduce_dtype": torch.bfloat16}),
        ("disk apart", {"stage": 2}),
    ]

    def job(world):
        for make, (place, options) in zip(OPTIMIZERS, itertools.cycle(variants)):
            run = functools.partial(trained, world, make, **options)
            assert_changes_nothing(run, [place], tmp_path, make)

    run_ranks(2, job)


def test_stepping_in_backward_keeps_its_bits(tmp_path):
    def job(world):
        for make, stage in (adamw, 3), (optim.Adagrad, 2):
            options = {"stage": stage, "step_in_backward": True, "compute_dtype": torch.bfloat16}
            run = functools.partial(trained, world, make, clip=False, **options)
            assert_changes_nothing(run, ["disk apart"], tmp_path, make)

    run_ranks(2, job)


def test_a_loop_with_many_habits_keeps_its_bits(tmp_path):
    def run(world, stage, dtype, **options):
        model = small_model()
        model[2].requires_grad_(False)
        last = list(model[4].parameters())
        optimizer = adamw([*model[:4].parameters()])
        optimizer = sw.shard(model, optimizer, stage=stage, compute_dtype=dtype, **options)
        scaler = sw.GradScaler(init_scale=64.0)
        for step in range(5):
            if step == 1:
                model[2].requires_grad_(True)
                optimizer.add_param_group({"params": last})
            if step == 2:
                with sw.gathered(model[0], modifier_rank=1), torch.no_grad():
                    model[0].weight[3] = world.rank
                model[3].bias.data.add_(0.25)
            overflow = torch.inf if (step, world.rank) == (3, 0) else 1
            scaler.scale(loss_of(model, [world.rank], step) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        assert scaler.get_scale() == 32
        return model, optimizer

    def job(world):
        for stage, dtype in (1, None), (2, torch.float16), (3, None):
            each = functools.partial(run, world, stage, dtype)
            assert_changes_nothing(each, ["disk apart"], tmp_path, f"stage {stage} {dtype}")

    run_ranks(2, job)


def test_tensors_that_the_user_puts_into_the_state_are_not_cut(tmp_path):
    def run(world, **options):
        model, optimizer = trained(world, adamw, steps=1, **options)
        for state in optimizer.state.values():
            state |= {"best_loss": torch.tensor(0.5), "losses": torch.arange(3.0)}
        return train(model, optimizer, [world.rank], steps=1), optimizer

    def job(world):
        assert_changes_nothing(functools.partial(run, world), ["disk"], tmp_path)
        model, optimizer = trained(world, sgd, steps=1, offload="cpu")
        for (
            state
        ) in optimizer.state.values():  # as for a local shard that is longer than this rank's
            state["momentum_buffer"] = state["momentum_buffer"].repeat(2)
        with pytest.raises(RuntimeError, match="must match the size"):
            train(model, optimizer, [world.rank], steps=1)

    run_ranks(1, job)


def test_tensor_parallel_training_keeps_its_bits(tmp_path):
    def run(world, make_optimizer, **options):
        model = small_model()
        sw.split(model[0].weight, 0)
        sw.split(model[2].weight, 1)
        model, optimizer = sharded(model, make_optimizer, **options)
        return train(model, optimizer, [world.data_rank]), optimizer

    def job(_rank):
        world = sw.init(tensor_parallel=2, device="cpu")
        for make in adamw, optim.Adafactor:
            assert_changes_nothing(functools.partial(run, world, make), ["disk apart"], tmp_path)

    run_ranks(4, job, transport=None)


@pytest.mark.parametrize("make", [adamw, muon_and_adamw])
def test_state_moves_between_runs_with_and_without_offload(tmp_path, make):
    def job(world):
        def build(seed, **options):
            return sharded(small_model(seed), make, compute_dtype=torch.bfloat16, **options)

        undisturbed = build(0)
        train(*undisturbed, [world.rank], steps=5)
        run = build(0)
        for step, place in enumerate(["disk", "cpu apart", "disk apart", None]):
            train(*run, [world.rank], steps=1, first_step=step)
            saving = sw.save(tmp_path / "saved", *run, background=True)
            state = copy.deepcopy(run[1].state_dict())
            train(*run, [world.rank], steps=1)  # must not reach what is being saved
            saving.wait()
            with offloading(place, tmp_path) if place else contextlib.nullcontext({}) as options:
                run = build(1, **options)
            sw.load(tmp_path / "saved", *(run[:1] if step == 2 else run))
            if step == 2:
                run[1].load_state_dict(state)
            held = run[1].stats()
            assert (held["offloaded_bytes"] > held["master_bytes"]) == bool(place)
        train(*run, [world.rank], steps=1, first_step=4)
        assert_same_bits(outcome(*run), outcome(*undisturbed), "resumed")

    run_ranks(2, job)


def test_the_host_waits_for_each_window_and_not_for_each_parameter(monkeypatch):
    waits = []
    monkeypatch.setattr(store.Store, "window_elements", 20 * 64)
    monkeypatch.setattr(torch.cpu.Event, "synchronize", lambda _: waits.append(None))

    def job(_world):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(20)))
        with offloading("cpu apart", None) as options:
            optimizer = sw.shard(model, adamw(model.parameters()), **options)
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        return len(waits), optimizer.stats()["master_bytes"]

    assert run_ranks(1, job) == [(2, 40 * 64 * 4)]
