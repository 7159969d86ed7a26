"""`verify` passes correct jobs, finds planted faults, and leaves its caller as it was."""

import collections
import contextlib
import dataclasses
import os
import random
import signal
import tempfile
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import shardwise as sw
from shardwise._comm.group import Group
from shardwise._engine.engine import Engine
from shardwise._tools.verify.job import take
from tests.support.ranks import run_ranks
from tests.support.training import INPUTS, OUTPUTS, batch, small_model


def batches(rows=12, steps=3):
    generator = torch.Generator().manual_seed(0)
    return [
        [torch.randn(rows, width, generator=generator) for width in (INPUTS, OUTPUTS)]
        for _ in range(steps)
    ]


def with_layers(*layers):
    return lambda: nn.Sequential(nn.Linear(INPUTS, 17), *layers, nn.Tanh(), nn.Linear(17, OUTPUTS))


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def step(model, optimizer, batch, reduction="mean", clip=None):
    functional.mse_loss(model(batch[0]).float(), batch[1], reduction=reduction).backward()
    if clip:
        optimizer.clip_grad_norm_(clip)
    optimizer.step()
    optimizer.zero_grad()


def scale_gradients(monkeypatch, factor, where=lambda group: True):
    """A fault in the engine's reduction, which forked ranks inherit."""
    reduce_scatter = Group.reduce_scatter

    def faulty(group, label, part, whole, *args, **kwargs):
        whole *= factor if where(group) else 1
        return reduce_scatter(group, label, part, whole, *args, **kwargs)

    monkeypatch.setattr(Group, "reduce_scatter", faulty)


# Correct jobs


@pytest.mark.parametrize("options", [{"chunked_loss": True, "recompute": True}, {"memory": "1GB"}])
def test_the_options_for_activations_apply_to_the_sharded_runs(options):
    def make_model():
        blocks = [nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for _ in range(2)]
        return nn.Sequential(nn.Embedding(11, 6), *blocks, nn.Linear(6, 11))

    def loop_body(model, optimizer, tokens):
        logits = model(tokens[:, 0])
        functional.cross_entropy(logits, tokens[:, 1]).backward()
        is_sharded = isinstance(optimizer, sw.ShardedOptimizer)
        assert (type(logits) is not torch.Tensor) == is_sharded
        if is_sharded:
            assert optimizer.stats()["recomputed_blocks"] == 2 * ("recompute" in options)
        optimizer.step()
        optimizer.zero_grad()

    tokens = torch.randint(11, (2, 6, 2), generator=torch.Generator().manual_seed(0))
    report = sw.verify(make_model, adam, loop_body, list(tokens), **options)
    assert report.verdict == "agrees", str(report)
    with pytest.raises(sw.ShardwiseError, match="must be"):
        sw.verify(make_model, adam, loop_body, list(tokens), **{[*options][-1]: "half"})


def test_a_full_loop_body_agrees():
    def make_optimizer(model):
        params = list(model.parameters())
        optimizers = [torch.optim.Adam(params[:2], 0.01), torch.optim.SGD(params[2:], 0.1)]
        return optimizers, torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)

    def loop_body(model, optimizer, batch, scheduler):
        for micro in 0, 1:
            with contextlib.nullcontext() if micro else model.no_sync():
                inputs, targets = (each[micro::2] for each in batch)
                (functional.mse_loss(model(inputs), targets) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.clip_grad_norm_(0.3)
        optimizer.step()
        model.zero_grad()
        scheduler.step()

    report = sw.verify(small_model, make_optimizer, loop_body, batches(), ranks=3, stage=2)
    assert (bool(report), report.verdict, report.step) == (True, "agrees", None), str(report)
    assert "over shared memory and network" in " ".join(str(report).split())


class Centred(nn.Module):
    """The bias before it has a gradient of pure noise, which Adam blows up."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return (x + self.shift).log_softmax(-1) + 3


@pytest.mark.parametrize(
    "options",
    [
        {"compute_dtype": torch.bfloat16},
        {"step_in_backward": True},
        {"tensor_parallel": 2, "plan": {"0.weight": 0, "3.weight": 1}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_noisy_job_agrees(options):
    report = sw.verify(with_layers(Centred()), adam, step, batches(), **options)
    assert report.verdict == "agrees", str(report)


def test_batches_that_cannot_be_joined_are_compared_with_the_mean_gradient():
    def uneven(model, optimizer, rank):
        for micro in range(1 + rank):
            inputs, targets = batch(rank, micro)
            functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    report = sw.verify(small_model, adam, uneven, lambda rank, _: rank, steps=2, stage=2)
    assert report.verdict == "agrees", str(report)
    assert "cannot be joined" in str(report)


# Faults


@pytest.mark.parametrize(
    ("factor", "options"), [(1.001, {}), (1.25, {"compute_dtype": torch.bfloat16})]
)
def test_a_wrong_scale_is_found_under_adam(monkeypatch, factor, options):
    scale_gradients(monkeypatch, factor)
    report = sw.verify(small_model, adam, step, batches(steps=1), **options)
    assert (bool(report), report.verdict, report.step) == (False, "differs", 0), str(report)
    assert report.parameter in dict(small_model().named_parameters())


def test_neither_clipping_nor_dropout_hides_a_fault_of_one_transport(monkeypatch):
    scale_gradients(monkeypatch, 1.1, where=lambda group: not group.shares_memory)
    report = sw.verify(
        with_layers(nn.Dropout()), adam, lambda *args: step(*args, clip=0.01), batches(steps=1)
    )
    assert (report.verdict, report.step, report.transport) == ("differs", 0, "network"), str(report)
    assert "norm before clipping is 1.1 times" in str(report)


def test_the_first_step_and_parameter_are_named(monkeypatch):
    engine_step, calls = Engine.step, []

    def late_fault(engine, rules):
        engine_step(engine, rules)
        calls.append(None)
        if len(calls) == 3 and sw.init().rank == 1:
            rules[0].optimizer.param_groups[0]["params"][2].data[0, 0] += 1e-3

    monkeypatch.setattr(Engine, "step", late_fault)
    report = sw.verify(small_model, adam, step, batches(steps=4), stage=1)
    assert (report.verdict, report.step, report.parameter) == ("differs", 2, "2.weight")
    assert "rank 1" in str(report)


# Differences that are no fault


def test_batch_norm_and_dropout_are_explained():
    report = sw.verify(with_layers(nn.BatchNorm1d(17), nn.Dropout()), adam, step, batches())
    assert (bool(report), report.causes) == (True, ("batch norm", "dropout")), str(report)


def test_a_summed_loss_is_found_behind_dropout():
    report = sw.verify(with_layers(nn.Dropout()), adam, lambda *args: step(*args, "sum"), batches())
    assert (bool(report), report.causes) == (False, ("dropout", "summed loss")), str(report)


def test_a_mean_over_unequal_counts_is_explained():
    def classify(model, optimizer, batch):
        torch.rand(())  # a draw without effect explains nothing
        functional.cross_entropy(model(batch["x"]), batch["labels"]).backward()
        optimizer.step()

    data = [{"x": batches(6)[0][0], "labels": torch.tensor([-100, -100, 0, 1, 2, 3])}]
    report = sw.verify(small_model, adam, classify, data)
    assert (report.verdict, report.causes) == ("explained", ("unequal counts",)), str(report)
    assert not report


# Runs that fail, and the caller


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        (lambda: 1 / 0, "raised in step 1: ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "ended with SIGKILL in step 1"),
    ],
    ids=["raises", "dies"],
)
def test_a_failing_rank_is_named_with_the_cause(mishap, words):
    calls = []

    def failing(*args):
        calls.append(None)
        if len(calls) == 2 and sw.init().rank == 1:
            mishap()
        step(*args)

    report = sw.verify(small_model, adam, failing, batches())
    assert (bool(report), report.verdict, report.step) == (False, "failed", 1)
    assert f"Rank 1 of the sharded run (shared memory) {words}" in str(report)


def test_a_hang_shows_its_stack_and_leaves_no_process(tmp_path):
    def sleeps_for_ever(*_):
        if (helper := os.fork()) != 0:
            (tmp_path / "pid").write_text(str(helper))
        time.sleep(600)

    report = sw.verify(small_model, adam, sleeps_for_ever, batches(), timeout=1)
    assert (report.verdict, report.step) == ("failed", 0)
    assert "in sleeps_for_ever" in str(report)
    with contextlib.suppress(psutil.NoSuchProcess):
        helper, deadline = psutil.Process(int((tmp_path / "pid").read_text())), time.time() + 30
        while helper.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < deadline


def test_a_job_that_does_not_train_does_not_agree():
    report = sw.verify(small_model, torch.optim.AdamW, lambda *_: None, batches())
    assert not report
    assert "no weight changed" in str(report)


def test_the_caller_is_left_as_it_was(tmp_path):
    def caller(_rank):  # it has a launcher's variables, but has not joined
        tempfile.tempdir = str(tmp_path)
        os.environ.update(WORLD_SIZE="8", RANK="5")
        torch.set_num_threads(2)
        torch.ones(400, 400, requires_grad=True).exp().sum().backward()
        loader = torch.utils.data.DataLoader(list(zip(*batches(24)[0], strict=True)), 12, True)

        def state():
            me = psutil.Process()
            rng = torch.get_rng_state().tolist(), random.getstate()
            return rng, dict(os.environ), me.num_fds(), me.children(), torch.get_num_threads()

        wide = with_layers(nn.Linear(17, 3000), nn.Linear(3000, 17))  # large enough for threads
        before = state()
        assert (report := sw.verify(wide, adam, step, loader)), str(report)
        assert state() == before
        return dist.is_initialized(), list(tmp_path.glob("shardwise*"))

    assert run_ranks(1, caller, transport=None, timeout=300) == [(False, [])]


def test_a_caller_with_a_world_sends_closures_to_a_new_interpreter():
    def caller(world):
        lock, width = threading.Lock(), OUTPUTS
        with pytest.raises(sw.ShardwiseError, match="cannot be pickled"):
            sw.verify(lambda: lock, adam, step, batches())
        report = sw.verify(
            lambda: nn.Linear(INPUTS, width),
            lambda model: torch.optim.SGD(model.parameters(), 0.1),
            lambda model, optimizer, batch: [model(batch[0]).mean().backward(), optimizer.step()],
            batches(),
        )
        return report.verdict, sw.init() is world

    assert run_ranks(1, caller, timeout=500) == [("agrees", True)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"make_model": nn.Linear(1, 1)}, "needs a function"),
        ({"step": lambda model, optimizer: None}, r"step\(model, optimizer, batch\)"),
        ({"batches": []}, "empty"),
        ({"batches": torch.ones(4, 4)}, "one batch for each step"),
        ({"batches": batches(rows=1)}, "cannot be divided"),
        ({"ranks": 0}, "positive integer"),
        ({"steps": 9}, "there are 3"),
        ({"tensor_parallel": 3}, "multiple"),
        ({"plan": {}}, "tensor_parallel"),
        ({"stage": 4}, "1, 2 or 3"),
        ({"stages": 2}, "no option 'stages'"),
        ({"timeout": 0}, "seconds"),
    ],
)
def test_bad_arguments_raise(change, words):
    good = {"make_model": small_model, "make_optimizer": adam, "step": step, "batches": batches()}
    with pytest.raises(sw.ShardwiseError, match=words):
        sw.verify(**good | change)


def test_batches_are_cut_and_joined_through_containers():
    @dataclasses.dataclass(frozen=True)
    class Sample:
        tokens: collections.UserDict
        texts: list
        temperature: float

    whole = Sample(collections.UserDict(ids=torch.arange(5)), list("abcde"), 0.5)
    (parts,), _ = take([whole], 1, 2)
    assert [part.tokens["ids"].tolist() for part in parts] == [[0, 1], [2, 3, 4]]
    assert [part.texts for part in parts] == [list("ab"), list("cde")]
    _, (joined,) = take(lambda rank, _: parts[rank], 1, 2)
    assert (joined.tokens["ids"].tolist(), joined.texts) == ([0, 1, 2, 3, 4], whole.texts)
    assert joined.temperature == 0.5
