"""The Trainer saves, and reads back, models that their libraries store in another layout."""

import os
import shutil

import fsspec
import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import shardwise as sw
from tests.checkpoint import published
from tests.checkpoint.exports import assert_identical, assert_same_files, files_of
from tests.integrations.trainers import SIZES, alone, build, on_ranks, texts

ONLY_MODEL = {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}


def mixtral(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = SIZES | {"num_key_value_heads": 3, "num_local_experts": 3, "intermediate_size": 20}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes | changes))


def autoencoder():
    return published.build("autoencoder")


def test_save_model_writes_what_save_pretrained_does(tmp_path):
    def compare(make, folder):
        trainer = build(tmp_path, {"stage": 3}, model=make)
        if sw.init().is_main:
            trainer.model.save_pretrained(folder / "theirs")
        sw.shard(trainer.model, None)
        trainer.save_model(folder / "ours")

    def job():
        for make in makers:
            compare(make, tmp_path / make.__name__)

    makers = mixtral, autoencoder, published.with_arithmetic, published.with_own_files
    on_ranks(2, job)
    for folder in (tmp_path / make.__name__ for make in makers):
        (folder / "ours" / "training_args.bin").unlink()
        assert_same_files(folder / "ours", folder / "theirs")


def test_a_script_may_call_the_models_own_save_pretrained(tmp_path):
    def job():
        for stage in 3, 2:
            trainer = build(tmp_path, {"stage": stage}, model=mixtral, args={"max_steps": 1})
            trainer.train()
            trainer.save_model(tmp_path / f"export {stage}")
            if stage == 3 or sw.init().is_main:
                trainer.model.save_pretrained(tmp_path / f"own {stage}")
            state = trainer.accelerator.get_state_dict(trainer.model)
            torch.testing.assert_close(state, sw.full_state_dict(trainer.model))

    on_ranks(2, job, timeout=20)
    for stage in 2, 3:
        (tmp_path / f"export {stage}" / "training_args.bin").unlink()
        assert_same_files(tmp_path / f"own {stage}", tmp_path / f"export {stage}")


def test_save_model_takes_a_url(tmp_path, monkeypatch):
    def job():
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words)
        trainer = build(tmp_path, {}, model=mixtral, processing_class=tokenizer)
        trainer.save_model(tmp_path / "local")
        trainer.save_model("memory://final")
        if sw.init().is_main:
            uploaded = dict(fsspec.get_mapper("memory://final"))
            assert uploaded == files_of(tmp_path / "local")
            assert {"tokenizer.json", "model.safetensors"} < uploaded.keys()
        with pytest.raises(sw.ShardwiseError, match="Pass a local folder"):
            build(tmp_path, {}, model=published.with_own_files).save_model("memory://other")

    monkeypatch.chdir(tmp_path)
    on_ranks(2, job)
    assert os.listdir(tmp_path) == ["local"]


class Recording(hf.TrainerCallback):
    def __init__(self):
        self.weights = {}

    def on_train_begin(self, args, state, control, model, **_):
        self.weights[state.global_step] = dict(sw.full_state_dict(model))

    on_step_end = on_train_begin


@pytest.mark.parametrize("stage", [2, 3])
def test_the_best_model_and_a_resumed_one_are_converted_back(stage, tmp_path):
    def job():
        args = ONLY_MODEL | {"eval_strategy": "steps", "load_best_model_at_end": True}
        scores, first, second = iter([1, 3, 2]), Recording(), Recording()
        trainer = build(
            tmp_path,
            {"stage": stage},
            model=mixtral,
            args=args | {"metric_for_best_model": "score"},
            eval_dataset=texts(2, seed=1),
            compute_metrics=lambda _: {"score": next(scores)},
            callbacks=[first],
        )
        trainer.train()
        assert_identical(sw.full_state_dict(trainer.model), first.weights[2])
        other = build(tmp_path, {"stage": stage}, model=lambda: mixtral(1), callbacks=[second])
        other.train(tmp_path / "checkpoint-1")
        assert_identical(second.weights[1], first.weights[1])

    on_ranks(2, job)


def test_resuming_from_names_in_memory_works_and_from_other_weights_is_refused(tmp_path):
    alone(lambda: build(tmp_path, model=mixtral, args=ONLY_MODEL | {"max_steps": 1}).train())
    saved = hf.MixtralForCausalLM.from_pretrained(tmp_path / "checkpoint-1").state_dict()
    for name in "in memory", "cut", "partial":
        shutil.copytree(tmp_path / "checkpoint-1", tmp_path / name)
    save_file(saved, tmp_path / "in memory" / "model.safetensors")
    (tmp_path / "cut" / "model.safetensors").write_bytes(b"\0" * 5)
    weights = load_file(tmp_path / "checkpoint-1" / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "partial" / "model.safetensors")

    def resume(name, **changes):
        seen = Recording()
        trainer = build(tmp_path, {}, model=lambda: mixtral(1, **changes), callbacks=[seen])
        trainer.train(tmp_path / name)
        return seen.weights[1]

    def job():
        for name in "checkpoint-1", "in memory":
            assert_identical(resume(name), saved)
        for name, message in ("cut", "Cannot read"), ("partial", "lacks lm_head.weight"):
            with pytest.raises(sw.CheckpointError, match=message):
                resume(name)
        with pytest.raises(sw.CheckpointError, match=r"w2.weight of shape \(24, 20\)"):
            resume("checkpoint-1", intermediate_size=24)

    on_ranks(2, job)
