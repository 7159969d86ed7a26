"""Optimizers with state in subclasses, objects, attributes or other optimizers resume."""

import copy
import functools
import io
import threading

import pytest
import pytorch_optimizer
import torch
import torch.distributed.checkpoint as dcp
import torchao.optim
from accelerate import Accelerator
from torch.distributed.checkpoint import state_dict as helpers

import shardwise as sw
from shardwise.compat.pytorch import ZeroRedundancyOptimizer
from tests.checkpoint.jobs import assert_same_bits, refused
from tests.checkpoint.resuming import advance, assert_resumes, build, wide_model
from tests.engine import custom_optimizers as custom
from tests.support.ranks import run_ranks


def of(kind, **options):
    return lambda model: kind(list(model.parameters()), **options)


def lookahead(model):
    return pytorch_optimizer.Lookahead(torch.optim.AdamW(model.parameters(), eps=0.01))


class Projector:
    def __init__(self, param):
        self.weights = torch.linspace(1, 2, param.numel(), device=param.device).view(param.shape)


class Habits(custom.Simple):
    """It forgets to save a counter, counts only where it has work, and visits every parameter."""

    def __init__(self, params):
        super().__init__([{"params": params[:1], "decay": lambda n: 1 / n}, {"params": params[1:]}])
        self.calls = 0

    def begin(self, params):
        self.calls += 1
        for group in self.param_groups:
            group["busy"] = group.get("busy", 0) + bool(group["params"])

    def update(self, param, state, group):
        if not state:
            state.update(mask=param > 0, projector=Projector(param), kind="fine")
        assert (state["mask"].dtype, state["kind"]) == (torch.bool, "fine")
        step = param.grad * state["mask"] * state["projector"].weights.mul_(0.9)
        param.sub_(step * group.get("decay", float)(1) / (self.calls + group["busy"]))

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for param in self.params():
            assert self.state[param]["mask"].shape == param.shape


KINDS = {
    "8-bit": of(torchao.optim.AdamW8bit),
    "4-bit": of(torchao.optim.AdamW4bit),
    "lookahead": lookahead,
    "own format": of(custom.Lookahead),
    "habits": of(Habits),
}


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("transport", ["shared", "simulated"])
def test_the_same_bits(tmp_path, transport, caplog):
    setups = [{"stage": 2}, {"stage": 3, "compute_dtype": torch.bfloat16}, {"offload": "cpu"}]

    def job(world):
        for number, (name, make) in enumerate(KINDS.items()):
            options = setups[(number + (transport == "shared")) % 3]
            assert_resumes(world, tmp_path / name, make, after=4, **options)
        assert "cannot be saved" not in caplog.text

    run_ranks(2, job, transport=transport, timeout=120)


def test_other_layouts_go_on_as_one_process_would(tmp_path):
    """All ranks see the same data, so that quantization rounds alike."""

    def save(world):
        for name, make in KINDS.items():
            pair = build(make, stage=3)
            advance(*pair, [0], range(3))
            sw.save(tmp_path / name, *pair)

    def load(world):
        for name, make in KINDS.items():
            expected = advance(*build(make), [0], range(7))
            model, optimizer = build(make, seed=1)
            sw.load(tmp_path / name, model, optimizer)
            pairs = [(model, sw.shard(model, optimizer, stage=2)), build(make, seed=1, stage=1)]
            sw.load(tmp_path / name, *pairs[1])
            for pair in pairs[name == "habits" :]:  # the probe cannot cut its masks down
                assert_same_bits(advance(*pair, [0], range(3, 7)), expected)

    run_ranks(4, save, timeout=120)
    run_ranks(2, load, timeout=120)


def test_one_ranks_state_dict_and_the_whole_one_resume_too():
    def job(world):
        for name, make in KINDS.items():
            first, second = (build(make, stage=2) for _ in range(2))
            second[0].load_state_dict(advance(*first, [world.rank], range(3)))
            second[1].load_state_dict(first[1].state_dict())
            expected = advance(*first, [world.rank], range(3, 7))
            assert_same_bits(advance(*second, [world.rank], range(3, 7)), expected)
            if name == "habits":  # its own state_dict() does not resume
                continue
            model = wide_model()
            zero = ZeroRedundancyOptimizer(model.parameters(), lambda _, m=model, f=make: f(m))
            weights = advance(model, zero, [0], range(3))
            for rank in range(2):
                zero.consolidate_state_dict(rank)
                if rank == world.rank:
                    saved = zero.state_dict()
            expected = advance(model, zero, [0], range(3, 7))
            model.load_state_dict(weights)
            zero.load_state_dict(saved)
            assert_same_bits(advance(model, zero, [0], range(3, 7)), expected)

    run_ranks(2, job, timeout=120)


class Forwarding(torch.optim.Optimizer):
    """Holds the optimizer where no search of its attributes finds it."""

    def __init__(self, optimizer):
        self.get = lambda: optimizer
        self.step, self.zero_grad = optimizer.step, optimizer.zero_grad

    def __getattr__(self, name):
        return getattr(self.get(), name)

    def state_dict(self):
        return self.get().state_dict()


class Sharing(torch.optim.Optimizer):
    """Has the very groups and state, and saves them by torch's own method."""

    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.inner, self.state, self.count = optimizer, optimizer.state, 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.01 / self.count
        self.inner.step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]
        super().load_state_dict(saved)


def test_another_librarys_wrapper_around_ours(tmp_path):
    def job(world):
        adamw = of(torch.optim.AdamW)
        for make, wrap, stage in [
            (adamw, Accelerator(cpu=True).prepare, 3),
            (lookahead, Accelerator(cpu=True).prepare, 2),
            (adamw, Forwarding, 2),
            (adamw, Sharing, 2),
            (adamw, pytorch_optimizer.Lookahead, 1),
        ]:
            assert_resumes(world, tmp_path, make, after=4, wrap=wrap, stage=stage)
        model, optimizer = build(adamw, stage=1)
        with refused(model, "through a wrapper"):
            sw.load(tmp_path, model, optimizer)
        sw.save(tmp_path, model, optimizer)
        with refused(model, "no state for Lookahead"):
            sw.load(tmp_path, model, pytorch_optimizer.Lookahead(optimizer))

    run_ranks(2, job, timeout=120)


class KeepsALock(custom.Lion):
    def begin(self, params):
        for param in params:
            self.state[param]["lock"] = threading.Lock()


class KeepsAverageAside(custom.Simple):
    def __init__(self, params):
        super().__init__(params)
        self.aside = {}

    def update(self, param, state, group):
        param.sub_(custom.moving_average(self.aside.setdefault(param, {}), param.grad))


def test_shard_warns_at_once_of_state_that_cannot_be_saved(tmp_path, caplog):
    def job(world):
        build(of(KeepsAverageAside), stage=2)
        pair = build(of(KeepsALock), stage=2)
        advance(*pair, [world.rank], [0])
        with pytest.raises(sw.CheckpointError, match=r"\['lock'\] cannot be saved: it is a lock"):
            sw.save(tmp_path, *pair)
        return caplog.text

    said = run_ranks(2, job)[0]
    assert "KeepsAverageAside trains, but its state cannot be saved and resumed: in a trial" in said
    assert "KeepsALock trains, but its state cannot be saved" in said


def test_a_class_that_communicates_for_each_parameter_is_refused():
    class Averages(custom.Simple):
        def update(self, param, state, group):
            torch.distributed.all_reduce(param.grad)

    class AveragesAllAtOnce(custom.Simple):
        def begin(self, params):
            torch.distributed.all_reduce(torch.cat([param.grad.flatten() for param in params]))

    class Agrees(custom.Simple):
        def begin(self, params):
            torch.distributed.all_reduce(torch.ones(()))

    def job(world):
        for kind in Averages, AveragesAllAtOnce:
            with pytest.raises(sw.ShardwiseError, match="communicates for each parameter"):
                build(of(kind), stage=2)
        advance(*build(of(Agrees), stage=2), [world.rank], [0])

    run_ranks(2, job)


def test_a_class_that_this_program_lacks_is_named_before_anything_changes(tmp_path, monkeypatch):
    def job(world):
        model, optimizer = build(of(Habits), stage=2)
        advance(model, optimizer, [0], [0])
        sw.save(tmp_path, model, optimizer)
        advance(model, optimizer, [0], [1])
        monkeypatch.setitem(globals(), "Projector", threading.Thread)
        with refused(model, "Projector, which is not a plain class"):
            sw.load(tmp_path, model, optimizer)

    run_ranks(2, job)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_torchs_checkpoints_do_not_take_shards_for_replicas(tmp_path, stage):
    def job(world):
        model, optimizer = build(of(torch.optim.AdamW), stage=stage)
        for _ in range(2):  # before there is state, and after
            for call in (
                functools.partial(helpers.get_state_dict, model, optimizer),
                functools.partial(
                    helpers.set_optimizer_state_dict, model, optimizer, {"state": {}}
                ),
            ):
                before = copy.deepcopy(optimizer.state_dict()["state"])
                with pytest.raises(sw.CheckpointError, match=r"shardwise\.save"):
                    call()
                assert_same_bits(optimizer.state_dict()["state"], before)
            advance(model, optimizer, [world.rank], [0])
        for value in optimizer, optimizer.state_dict():
            with pytest.raises(dcp.CheckpointException, match="one rank's shards"):
                dcp.save({"optimizer": value}, checkpoint_id=tmp_path / "lost")
        weights = helpers.get_model_state_dict(model)
        if stage == 3:
            with pytest.raises(dcp.CheckpointException, match="gathered"):
                dcp.save(weights, checkpoint_id=tmp_path / "lost")
        assert not (tmp_path / "lost" / ".metadata").exists()

        # What keeps the ranks' parts apart still works.
        before = copy.deepcopy(optimizer.state_dict()["state"])
        for key, options in [
            (f"rank {world.rank}", {"checkpoint_id": tmp_path / "keys"}),
            ("optimizer", {"checkpoint_id": tmp_path / str(world.rank), "no_dist": True}),
        ]:
            dcp.save({key: optimizer.state_dict()}, **options)
            advance(model, optimizer, [world.rank], [1])
            dcp.load(loaded := {key: optimizer.state_dict()}, **options)
            torch.save(loaded[key], file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            assert_same_bits(optimizer.state_dict()["state"], before)

    run_ranks(2, job)
