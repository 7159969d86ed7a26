"""Checkpoints and exports of adapters over a quantised base."""

import bitsandbytes as bnb
import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import shardwise as sw
from shardwise._tools.command_line import main
from tests.params import quantised as q
from tests.params.quantised import eager  # noqa: F401 (fixture)
from tests.params.test_quantised import parts
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING


@pytest.mark.parametrize("kind", list(q.FORMATS) if EVERYTHING else ["double"])
def test_resuming_on_other_ranks_and_at_another_stage(tmp_path, kind):
    base, other = (
        q.save_base(tmp_path / "base", layers=1),
        q.save_base(tmp_path / "other", 1, layers=1),
    )
    tolerance = 1e-3 if kind == "bf16 storage" else 1e-5

    def first(world):
        model = q.adapted(q.load_sharded(base, kind))
        optimizer = sw.shard(model, q.sgd(model), stage=3)
        q.train(model, optimizer, [world.rank], [0])
        sw.save(tmp_path / "first", model, optimizer)

    def second(world):
        plain = q.moved(q.adapted(q.load(base, kind)), world.device)
        stock, saved = q.sgd(plain), tmp_path / "first"
        q.train(plain, stock, range(2), [0])
        for step, stage in enumerate((2, 3), start=1):
            model = q.adapted(q.load_sharded(other, kind))  # so the base too must be loaded
            optimizer = sw.shard(model, q.sgd(model), stage=stage)
            sw.load(saved, model, optimizer)
            q.train(model, optimizer, [world.rank], [step])
            q.train(plain, stock, range(world.size), [step])
            q.assert_same_state(model, plain, tolerance)
            sw.save(saved := tmp_path / f"stage {stage}", model, optimizer)
        sw.export(tmp_path / "adapter", model)
        loaded = peft.PeftModel.from_pretrained(q.load(base, kind), tmp_path / "adapter")
        got, wanted = (
            q.loss_of(q.moved(each, world.device).train(), 0) for each in (loaded, plain)
        )
        torch.testing.assert_close(got, wanted, atol=10 * tolerance, rtol=0)
        with pytest.raises(sw.CheckpointError, match="does not fit"):
            sw.load(saved, q.adapted(q.load(base, "nf4" if kind == "int8" else "int8")))

    run_ranks(2, first, transport="gloo")
    run_ranks(3, second, transport="gloo")


def test_a_whole_export_loads_as_a_quantised_model(tmp_path, caplog):
    base = q.save_base(tmp_path / "base", layers=1)

    def job(world):
        for kind in ("double", "int8", "nf4", "bf16 storage")[: 4 if EVERYTHING else 1]:
            plain, source = q.load(base, kind), (base, kind)
            for again in range(2):  # the second time from a checkpoint that is quantised already
                model, folder = q.load_sharded(*source), tmp_path / f"{kind} {again}"
                sw.shard(model, None, stage=3)
                sw.export(folder, model)
                q.assert_same_state(q.load(folder), plain)
                source = (folder,)
            sw.export(folder, model, dtype=torch.float16)
            for got, wanted in zip(parts(q.load(folder)), parts(plain), strict=True):
                assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
        assert "shardwise" not in caplog.text

    run_ranks(2, job, transport="gloo")


def test_a_torchao_export_has_the_files_of_save_pretrained(tmp_path):
    base = q.save_base(tmp_path / "base", layers=1)
    want = q.save_quantised(tmp_path / "want", base, "torchao")

    def contents(folder):
        with safe_open(folder / "model.safetensors", "pt") as file:
            return load_file(folder / "model.safetensors"), file.metadata()

    def job(_):
        for name, source in ("first", (base, "torchao")), ("again", (want,)):
            model = q.load_sharded(*source)
            assert all(map(sw.is_sharded, model.parameters()))
            sw.shard(model, None, stage=3)
            sw.export(tmp_path / name, model)
        sw.export(tmp_path / "half", model, dtype=torch.bfloat16)
        sw.save(tmp_path / "checkpoint", model)
        quantize_(by_hand := q.load(base), Int8WeightOnlyConfig(set_inductor_config=False))
        with pytest.raises(sw.CheckpointError, match="without a quantization_config"):
            sw.export(tmp_path / "by hand", by_hand)

    run_ranks(2, job, transport="gloo")
    main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "offline")])
    for name in "first", "again", "offline":
        tensors, header = contents(tmp_path / name)
        torch.testing.assert_close(tensors, contents(want)[0], atol=0, rtol=0)
        assert header == contents(want)[1]
    loss = q.loss_of(q.load(base, "torchao"), 0)
    assert q.loss_of(q.load(tmp_path / "first"), 0) == loss
    torch.testing.assert_close(q.loss_of(q.load(tmp_path / "half"), 0), loss, atol=0.02, rtol=0)


def test_a_weight_of_another_format_is_not_loaded_in_part(tmp_path):
    def make(seed, **options):
        torch.manual_seed(seed)
        return bnb.nn.Linear4bit(64, 8, device="cpu", **options).to("cpu")

    def job(world):
        sw.save(tmp_path, saved := make(0, quant_type="nf4"))
        for options in {"quant_type": "fp4"}, {"quant_type": "nf4", "compress_statistics": False}:
            model, plain = make(1, **options), make(1, **options)
            plain.bias = saved.bias
            sw.shard(model, None, stage=3)
            sw.load(tmp_path, model, strict=False)
            q.assert_same_state(model, plain)

    run_ranks(2, job, transport="gloo")
