"""Exports load without Shardwise, and the ranks and the command line write the same files."""

import json
import re
import resource
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from shardwise._checkpoint import export_folder
from shardwise._checkpoint.export_plan import Spec
from shardwise._checkpoint.recipe import TORCH, Recipe
from shardwise._checkpoint.storage import locate
from shardwise._tools.command_line import main
from tests.checkpoint.exports import assert_identical, export_both_ways, files_of
from tests.params import families
from tests.support import devices
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import sharded, small_model


def trained(family, model, world, **options):
    optimizer = sw.shard(model, families.sgd(model.parameters()), bucket_mb=0.01, **options)
    return families.train(family, model, optimizer, [world.data_rank], steps=1)


def reloaded(family, folder):
    kind = families.FAMILIES[family][0]
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.to(devices.kind)


def check_round_trip(family, model, folder):
    plain = reloaded(family, export_both_ways(folder, model))
    assert_identical(plain.state_dict(), sw.full_state_dict(model))
    assert len(list(plain.parameters())) == len(list(model.parameters()))  # tied alike
    assert plain.config.architectures == [type(model).__name__]
    with torch.no_grad():
        losses = [families.loss_of(family, each.eval(), 0, 0) for each in (plain, model)]
    torch.testing.assert_close(*losses, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_from_pretrained_loads_the_trained_model(family, tmp_path):
    def job(world):
        check_round_trip(family, trained(family, families.build(family), world), tmp_path)

    run_ranks(2, job)


@pytest.mark.parametrize(("stage", "tensor_parallel"), [(1, 1), (2, 1), (1, 2), (3, 2)])
def test_every_layout_exports_a_tied_model(stage, tensor_parallel, tmp_path):
    def job(_):
        world = sw.init(tensor_parallel=tensor_parallel)
        model = families.build("llama", tie_word_embeddings=True, num_key_value_heads=2)
        if tensor_parallel > 1:
            sw.tensor_parallel(model)
        check_round_trip("llama", trained("llama", model, world, stage=stage), tmp_path)

    run_ranks(2 * tensor_parallel, job, transport=None)
    assert "lm_head.weight" not in load_file(tmp_path / "live" / "model.safetensors")


def with_compiled_body(model):
    model.transformer = torch.compile(model.transformer, backend="eager")
    return model


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled body": with_compiled_body,
    "ddp": DistributedDataParallel,
    "compiled ddp": lambda model: torch.compile(DistributedDataParallel(model), backend="eager"),
    "ddp of compiled": lambda model: DistributedDataParallel(torch.compile(model, backend="eager")),
}


def test_wrappers_leave_no_trace(tmp_path):
    def job(world):
        sw.export(tmp_path / "plain", families.build("gpt2"))
        for name, wrap in WRAPPERS.items():
            folder = export_both_ways(tmp_path / name, wrap(families.build("gpt2")))
            assert files_of(folder) == files_of(tmp_path / "plain"), name

    run_ranks(2, job)


def test_a_tie_that_the_configuration_no_longer_states_is_written_out(tmp_path):
    def job(world):
        model = families.build("gpt2")
        model.config.tie_word_embeddings = False
        plain = reloaded("gpt2", export_both_ways(tmp_path, model))
        assert_identical(plain.state_dict(), model.state_dict())

    run_ranks(1, job)


@pytest.mark.parametrize(
    ("built_as", "compute_dtype", "dtype"),
    [
        (torch.float32, torch.bfloat16, None),
        (torch.float32, None, torch.float16),
        (torch.bfloat16, None, None),
        (torch.bfloat16, None, torch.bfloat16),
    ],
)
def test_weights_are_the_masters_or_of_the_chosen_dtype(built_as, compute_dtype, dtype, tmp_path):
    def job(world):
        model = families.build("llama").to(built_as)
        model.config.dtype = built_as
        model.model.embed_tokens.requires_grad_(False)
        trained("llama", model, world, compute_dtype=compute_dtype)
        plain = reloaded("llama", export_both_ways(tmp_path, model, dtype))
        exact = sw.full_state_dict(model)
        expected = dtype or exact["lm_head.weight"].dtype
        assert_identical(plain.state_dict(), {k: v.to(expected) for k, v in exact.items()})

    run_ranks(2, job)


def test_weights_that_a_model_keeps_in_fp32_are_not_cast(tmp_path):
    def job(world):
        model = families.build("llama")
        model._keep_in_fp32_modules_strict = {"lm_head"}
        export_both_ways(tmp_path, model, torch.bfloat16)

    run_ranks(1, job)
    weights = load_file(tmp_path / "live" / "model.safetensors")
    assert [k for k, v in weights.items() if v.dtype != torch.bfloat16] == ["lm_head.weight"]
    assert json.loads((tmp_path / "live" / "config.json").read_text())["dtype"] == "bfloat16"


def test_an_export_replaces_all_of_an_earlier_one_and_nothing_else(tmp_path):
    def job(world):
        counts = []
        for family, most_bytes in ("gpt2", 10**9), ("llama", 5000), ("t5", 20000), ("bert", 10**9):
            export_folder.FILE_BYTES = most_bytes
            model = families.build(family)
            folder = export_both_ways(tmp_path, model)
            assert_identical(reloaded(family, folder).state_dict(), model.state_dict())
            sw.export(tmp_path / family, model)
            assert files_of(folder) == files_of(tmp_path / family) | {"notes.txt": b"mine"}
            counts.append(len(list(folder.glob("*.safetensors"))))
        return counts

    for route in "live", "disk":
        (tmp_path / route).mkdir()
        (tmp_path / route / "notes.txt").write_text("mine")
    [counts] = run_ranks(1, job)
    assert counts[1] > counts[2] > counts[0] == counts[3] == 1


class Odd(nn.Module):
    """Everything that a state dict can hold."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(5)
        self.first, self.second = nn.Linear(7, 7), nn.Linear(7, 7)
        self.second.weight = self.first.weight
        self.scale = nn.Parameter(torch.randn(()))
        self.register_buffer("empty", torch.zeros(0, 3))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("phase", torch.randn(3, dtype=torch.complex64))
        self.register_buffer("scratch", torch.randn(3), persistent=False)
        self.listed, self.counted = Stateful({"words": [seed]}), Stateful(torch.tensor([seed]))
        self.config = families.build("gpt2").config  # does not make it a Hugging Face model


class Stateful(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("stage", [2, 3])
def test_any_module_gets_its_whole_state_dict(stage, tmp_path):
    run_ranks(3, lambda _: export_both_ways(tmp_path, sharded(Odd(0), stage=stage)[0]))
    folder, model = tmp_path / "live", Odd(1)
    model.load_state_dict(
        load_file(folder / "model.safetensors") | torch.load(folder / "extra_state.pt")
    )
    assert_identical(model.state_dict(), Odd(0).state_dict())
    assert not (folder / "config.json").exists()


@pytest.mark.parametrize("stage", [2, 3])
def test_tensors_that_a_state_dict_hook_makes_are_exported(stage, tmp_path):
    def hook(module, state, *_):
        state["renamed"] = state.pop("0.bias")
        state["transposed"] = state.pop("0.weight").t()
        state["doubled"] = 2 * state.pop("2.weight")

    def build():
        model = small_model()
        model.register_state_dict_post_hook(hook)
        return model

    def job(world):
        export_both_ways(tmp_path, sharded(build(), stage=stage)[0])

    run_ranks(2, job, transport="gloo", timeout=20)
    assert_identical(load_file(tmp_path / "live" / "model.safetensors"), build().state_dict())


def test_a_plain_module_is_cut_at_5_gb():
    specs = {name: Spec((10**9,), torch.float32) for name in "ab"}
    recipe = Recipe({name: name for name in specs}, library=TORCH)
    plan = export_folder.ExportFolder(locate("unused"), recipe, specs, None).plan
    assert list(plan.files) == [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


def test_a_lazy_conjugate_is_written_with_its_values(tmp_path):
    model = nn.Module()
    model.register_buffer("phase", torch.tensor([1 + 2j]).conj())
    run_ranks(1, lambda _: sw.export(tmp_path, model))
    assert load_file(tmp_path / "model.safetensors")["phase"].tolist() == [1 - 2j]


def too_large_for_fp16(folder, world):
    model = small_model()
    model[4].bias.data[0] = 1e5
    sw.export(folder, sharded(model)[0], dtype=torch.float16)


def on_a_full_disk(folder, world):
    model = sharded(small_model())[0]
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    sw.export(folder, model)


def on_meta(folder, world):
    with torch.device("meta"):
        model = small_model()
    sw.export(folder, model)


def test_a_hook_may_detach_or_derive_partitioned_weights(tmp_path):
    def rewrite(module, state, *rest):
        state["2.weight"] = state["2.weight"].detach()
        state["transposed"] = state["0.weight"].t()
        state["doubled"] = state["4.bias"].detach() * 2

    def hooked(model):
        model.register_state_dict_post_hook(rewrite)
        return model

    run_ranks(2, lambda _: sw.export(tmp_path, hooked(sharded(small_model())[0])))
    exported = load_file(tmp_path / "model.safetensors")
    expected = dict(hooked(small_model()).state_dict())
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)


FAILURES = {
    "4.bias has values too large": too_large_for_fp16,
    "File too large": on_a_full_disk,
    "meta device": on_meta,
    "writable folder": lambda to, _: sw.export(to / "model.safetensors" / "below", small_model()),
    "dtype must be": lambda to, _: sw.export(to, small_model(), dtype="bfloat16"),
    "path comes first": lambda to, _: sw.export(small_model(), to),
    "no weights": lambda to, _: sw.export(to, nn.Tanh()),
    "same model": lambda to, world: sw.export(to, nn.Linear(2, 2 + world.rank)),
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure_is_raised_on_every_rank_and_spares_the_earlier_export(message, tmp_path):
    run_ranks(1, lambda _: sw.export(tmp_path, small_model(seed=1)))
    earlier = files_of(tmp_path)
    for outcome in rank_outcomes(2, lambda world: FAILURES[message](tmp_path, world), timeout=20):
        assert isinstance(outcome, sw.ShardwiseError)
        assert message in str(outcome)
    assert files_of(tmp_path) == earlier


def test_a_configuration_that_cannot_be_written_stops_export_but_not_save(tmp_path, capsys):
    def job(world):
        model = families.build("gpt2")
        model.config.activation = object()
        sw.save(tmp_path / "checkpoint", model)
        other = families.build("gpt2", seed=1)
        sw.load(tmp_path / "checkpoint", other)
        assert_identical(other.state_dict(), model.state_dict())
        with pytest.raises(sw.CheckpointError, match="not JSON serializable"):
            sw.export(tmp_path / "out", model)

    run_ranks(2, job)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out")]) == 1
    assert "not JSON serializable" in capsys.readouterr().err


def peak_growth(work):
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_neither_route_holds_the_model(tmp_path):
    layers, width = 48, 1024

    def from_ranks(world):
        with sw.sharded_init():
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        sw.shard(model, None, units=list(model))
        growth = peak_growth(lambda: sw.export(tmp_path / "live", model))
        sw.save(tmp_path / "checkpoint", model)
        return growth

    def from_disk(_):
        return peak_growth(lambda: main(["export", f"{tmp_path}/checkpoint", f"{tmp_path}/disk"]))

    growths = run_ranks(2, from_ranks, transport="gloo") + run_ranks(1, from_disk, transport=None)
    model_bytes = 4 * layers * width**2
    assert (tmp_path / "disk" / "model.safetensors").stat().st_size > model_bytes
    assert max(growths) < model_bytes / 3
