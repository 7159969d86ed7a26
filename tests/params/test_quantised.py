"""Adapters over a quantised base train as in one process, and the base is never whole."""

import copy
import gc
import itertools
import logging
import weakref

import bitsandbytes as bnb
import peft
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.quantization import Int8Tensor, PerRow, to_nf4

import shardwise as sw
from shardwise._params.packed import is_quantised, parts_of
from shardwise._params.param import sharded_params
from shardwise._params.stage3 import building
from tests.experts.models import family
from tests.params import quantised as q
from tests.params.quantised import eager  # noqa: F401 (fixture)
from tests.params.test_costs import WholeBuffers
from tests.params.test_states import Quantised
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.support.training import batch, small_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = q.save_base(tmp_path_factory.mktemp("base"))
    for kind in "double", "int8", "torchao":  # what these import, the ranks need not
        q.adapted(q.load(folder, kind))
    return folder


def for_kbit(model):
    return q.adapted(peft.prepare_model_for_kbit_training(model))


WAYS = {
    "loaded whole": (q.load, q.adapted, {}),
    "stage 1": (q.load, q.adapted, {"stage": 1}),
    "stage 2": (q.load_sharded, q.adapted, {"stage": 2}),
    "checkpointing": (q.load_sharded, for_kbit, {}),
    "recompute": (q.load_sharded, q.adapted, {"recompute": True, "chunked_loss": True}),
    "dora": (q.load_sharded, lambda model: q.adapted(model, use_dora=True), {}),
    "offload": (q.load_sharded, q.adapted, {"offload": "cpu"}),
}
SAMPLE = {
    "gloo": [("double", "checkpointing"), ("torchao", "recompute")],
    "shared": [("bf16 storage", "dora"), ("int8", "stage 2")],
}


@pytest.mark.parametrize("transport", ["shared", "gloo"])
def test_training_equals_one_process(base, transport):
    def job(world):
        for kind, way in itertools.product(q.FORMATS, WAYS) if EVERYTHING else SAMPLE[transport]:
            if (kind, way) == ("int8", "dora"):  # PEFT fails on a CPU, also in one process
                continue
            load, adapt, options = WAYS[way]
            plain, model = q.moved(adapt(q.load(base, kind)), world.device), adapt(load(base, kind))
            q.train(plain, q.sgd(plain), range(world.size))
            q.train(model, sw.shard(model, q.sgd(model), **{"stage": 3} | options), [world.rank])
            try:
                q.assert_same_state(model, plain, 1e-3 if kind == "bf16 storage" else 1e-5)
            except AssertionError as error:
                raise AssertionError(f"{kind}, {way}: {error}") from None

    run_ranks(2, job, transport=transport, timeout=200 if EVERYTHING else 60)


def parts(model):
    weights = filter(is_quantised, model.parameters())
    return [part for weight in weights for part in parts_of(weight).values()]


class PackedBuffers(WholeBuffers):
    def _follow(self, buffer):
        return buffer if buffer.is_floating_point() else super()._follow(buffer)


class DenseCopies(TorchDispatchMode):
    """Follows the floating-point tensors that are as large as a weight."""

    def __init__(self, numel):
        super().__init__()
        self.numel, self.made = numel, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_floating_point():
            self.made += [weakref.ref(result.untyped_storage())] * (result.numel() == self.numel)
        return result


@pytest.mark.parametrize("kind", list(q.FORMATS) if EVERYTHING else ["double", "torchao"])
def test_a_rank_holds_its_share_of_the_packed_base(tmp_path, kind):
    depth = 4
    folder = q.save_base(tmp_path / "base", width=128, layers=depth)

    total = sum(part.nbytes for part in parts(q.load(folder, kind)))
    source = (
        (q.save_quantised(tmp_path / "ready", folder, kind),)
        if kind == "double"
        else (folder, kind)
    )

    def job(world):
        whole, most = [], 0
        shard_alone = building.shard_alone

        def following(mesh, group, param, *rest):
            nonlocal most
            whole.append((weakref.ref(param.untyped_storage()), param.nbytes))
            most = max(most, sum(size for ref, size in whole if ref() is not None))
            return shard_alone(mesh, group, param, *rest)

        building.shard_alone = following
        model = q.load_sharded(*source)
        assert all(sw.is_sharded(param) for param in model.parameters())
        assert most < total / 3
        model = q.adapted(model)
        optimizer = sw.shard(model, q.sgd(model), stage=3)
        buckets = {sparam.bucket for sparam in sharded_params(parts(model))}
        held = sum(bucket.shard.nbytes for bucket in buckets)
        assert total / world.size <= held < 1.1 * total / world.size

        q.train(model, optimizer, [world.rank], [0])
        buffers = PackedBuffers()
        with DenseCopies(128 * 128) as copies:
            loss = q.loss_of(model, world.rank)
        assert 0 < buffers.alive < 2.1 * total / depth  # the two with which backward begins
        assert copies.made or kind != "torchao"
        assert all(ref() is None for ref in copies.made)
        loss.backward()

    run_ranks(3 if EVERYTHING else 2, job, transport="gloo")


def rewrapped(wrap):
    def make(seed=0):
        torch.manual_seed(seed)
        layers = [nn.Linear(64, 64, device="cpu") for _ in range(3)]
        for layer in layers:
            layer.weight = nn.Parameter(wrap(layer.weight.detach()), requires_grad=False)
        return nn.Sequential(*layers)

    return make


def nested(weight):
    """Its scales are quantised in turn."""
    scales = Quantised(
        torch.full((64, 1), 3, dtype=torch.int8), weight.abs().amax().view(1, 1) / 381
    )
    return Quantised((weight / (scales * 1)).round().to(torch.int8), scales)


def by_hand(seed=0):
    """Not yet quantised: that happens when it is moved to a device."""
    torch.manual_seed(seed)
    return nn.Sequential(*(bnb.nn.LinearNF4(64, 64, device="cpu") for _ in range(3)))


def input_gradient(model, device):
    inputs = torch.linspace(-1, 1, 128, device="cpu").view(2, 64).to(device).requires_grad_()
    model(inputs).square().sum().backward()
    return inputs.grad.cpu()


MODELS = {
    "nested": rewrapped(nested),
    "torchao's NF4": rewrapped(lambda weight: to_nf4(weight, 16, 16)),
    "by hand": by_hand,
}


def test_other_subclasses_and_habits(tmp_path):
    def job(world):
        devices.stop_placing()
        for (name, make), stage in itertools.product(MODELS.items(), (2, 3)):
            if name == "nested" and world.device.type != "cpu":
                continue  # that class knows of no other device
            plain = make().to(world.device) if name == "by hand" else make()
            wanted = input_gradient(plain, plain[0].bias.device)
            model = make(seed=world.rank)  # the first rank's values win
            sw.shard(model, None, stage=stage)
            assert sw.is_sharded(model[0].weight) == (stage == 3), name
            model.to(world.device).eval()
            with torch.no_grad():
                model(torch.ones(1, 64, device=world.device))
            twin = copy.deepcopy(model) if stage == 3 else model  # else it is the class's business
            sw.save(tmp_path / f"{name} {stage}", model)
            with sw.gathered(model, modifier_rank=0):
                for part in parts(model):
                    part.data.zero_()
            assert not input_gradient(model, world.device).allclose(wanted), name
            sw.load(tmp_path / f"{name} {stage}", model)
            for each in model, twin:
                torch.testing.assert_close(input_gradient(each, world.device), wanted, msg=name)
            ones = torch.ones(1, 64, device=world.device)
            if name != "by hand":  # away from its module
                got = nn.functional.linear(ones, model[1].weight, model[1].bias)
                torch.testing.assert_close(got, model[1](ones), msg=name)
            streamed = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
            streamed.load_state_dict(dict(sw.stream_weights(model)))
            torch.testing.assert_close(input_gradient(streamed, "cpu"), wanted, msg=name)

        make = rewrapped(lambda weight: Int8Tensor.from_hp(weight, PerRow()))
        plain, model, other = make(1), make(), make(1)
        for each in model, other:
            sw.shard(each, None, stage=3)
        for source, wanted in (other.state_dict(), plain), (make().state_dict(), make()):
            model.load_state_dict(source)
            assert torch.equal(model[0].weight.clone().scale.cpu(), wanted[0].weight.scale)
        with pytest.raises(sw.ShardwiseError, match="would write to"), torch.no_grad():
            model[0].weight.copy_(other[0].weight)

        model = MODELS["torchao's NF4"]()
        sw.shard(model, None, stage=3)
        assert sw.local_shard(model[0].weight).numel() <= 64 * 64 // 2
        with pytest.raises(sw.ShardwiseError, match="quantised and sharded, and cannot become"):
            model.half()
        with pytest.raises(sw.CheckpointError, match="torchao cannot put this model"):
            sw.export(tmp_path / "whole", model)
        gc.disable()
        model = MODELS["torchao's NF4"]()
        sw.shard(model, None, stage=3)
        input_gradient(model, world.device)
        layer = weakref.ref(model[0])
        del model
        assert layer() is None

    run_ranks(2, job, transport="gloo")


def test_compute_dtype_keeps_the_bits_of_the_scales(base):
    def job(world):
        plain, model = q.load(base, "nf4"), q.adapted(q.load_sharded(base, "nf4"))
        optimizer = sw.shard(model, q.sgd(model), stage=3, compute_dtype=torch.bfloat16)
        q.train(model, optimizer, [world.rank], [0])
        with sw.gathered(model):
            for got, wanted in zip(parts(model), parts(plain), strict=True):
                assert got.dtype == wanted.dtype and torch.equal(got.cpu(), wanted)

    run_ranks(2, job, transport="gloo")


class Unknown(nn.Parameter):
    pass


def test_a_weight_that_stays_whole_is_logged_with_its_size(caplog):
    def job(world):
        model = small_model()
        model[0].weight = Unknown(model[0].weight.data, requires_grad=False)
        with caplog.at_level(logging.WARNING, "shardwise"):
            sw.shard(model, None, stage=3)
        model(batch(world.rank)[0])
        return caplog.text, model[0].weight.nbytes

    text, size = run_ranks(2, job)[0]
    assert f"0.weight ({size:,} bytes)" in text and "Unknown" in text


@pytest.mark.skipif(not EVERYTHING, reason="set SHARDWISE_ALL_CASES")
def test_tensor_parallelism_leaves_the_base_unsplit(base):
    def job(_):
        world = sw.init(tensor_parallel=2, shared_memory=False)
        for kind in "double", "int8", "torchao":
            plain = q.adapted(q.load(base, kind)).to(world.device)
            model = q.adapted(q.load_sharded(base, kind)).to(world.device)
            with pytest.raises(sw.ShardwiseError, match="Only dense"):
                sw.tensor_parallel(model, {"*.up_proj.base_layer.weight": 0})
            sw.tensor_parallel(model)
            q.train(plain, q.sgd(plain), range(world.data_size))
            q.train(model, sw.shard(model, q.sgd(model), stage=3), [world.data_rank])
            q.assert_same_state(model, plain)

    run_ranks(4, job, transport=None, timeout=200)


AXES = list(itertools.product(["double", "int8", "torchao"], ["replicas", "context", "expert"]))


@pytest.mark.parametrize(("kind", "axis"), AXES if EVERYTHING else [("double", "context")])
def test_the_other_axes_of_the_mesh(base, tmp_path, kind, axis):
    if axis == "expert":  # transformers leaves the experts themselves dense
        mixture = family("Mixtral", hidden_size=64, vocab_size=q.VOCABULARY, num_hidden_layers=1)
        mixture.save_pretrained(base := tmp_path)

    def job(_):
        option = axis if axis == "replicas" else f"{axis}_parallel"
        world = sw.init(**{option: 2}, shared_memory=False)
        plain, model = (
            q.adapted(load(base, kind), target_modules=["q_proj", "v_proj"])
            for load in (q.load, q.load_sharded)
        )
        if axis != "replicas":
            getattr(sw, option)(model.to(world.device))
        q.train(q.moved(plain, world.device), q.sgd(plain), range(world.data_size))
        q.train(model, sw.shard(model, q.sgd(model), stage=3), [world.data_rank])
        q.assert_same_state(model, plain)

    run_ranks(4 if axis == "replicas" else 2, job, transport=None)


def test_sharded_init_freezes_no_weight_that_the_program_made_trainable():
    def job(_):
        values = torch.randn(4, 8)
        with sw.sharded_init():
            layer = nn.Linear(8, 4)
            layer.weight = nn.Parameter(Int8Tensor.from_hp(values, PerRow()))
        with pytest.raises(sw.ShardwiseError, match="trainable Int8Tensor"):
            sw.shard(layer, q.sgd(layer))

    run_ranks(1, job)
