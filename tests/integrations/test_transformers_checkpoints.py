"""The Trainer's checkpoints: resuming, rotation, the best model, and use without Shardwise."""

import contextlib
import functools
import importlib
import itertools
import json
import os
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from transformers.trainer_utils import get_last_checkpoint

import shardwise as sw
from shardwise._tools.command_line import main
from shardwise.integrations.transformers import Trainer, _folders
from tests.checkpoint.mounts import nfs_client, without_renames
from tests.integrations.trainers import (
    LLAMA,
    SIZES,
    StopAt,
    Stream,
    alone,
    assert_same,
    build,
    collate,
    llama,
    lora,
    on_ranks,
    outcome,
    texts,
    trained,
)
from tests.params.checks import case

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
SAVING = ADAM | {"save_strategy": "steps", "save_steps": 1}
LONG = ADAM | {"num_train_epochs": 2}
# An epoch has three steps. Each run stops at the last of these, and saves at all of them.
RUNS = {
    "whole": ([1, 2, 3], {"args": LONG}),
    "lora": ([4], {"args": LONG, "model": lora}),
    "stream": ([4], {"args": LONG | {"max_steps": 5}, "train_dataset": Stream(texts())}),
    "by length": ([4], {"args": LONG | {"train_sampling_strategy": "group_by_length"}}),
}


def names_in(folder):
    return sorted(os.listdir(folder))


class SaveAt(hf.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step in self.steps


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Runs that two ranks began, and what one process gets without stopping."""
    folder = tmp_path_factory.mktemp("stopped")

    def begin():
        for name, (steps, given) in RUNS.items():
            callbacks = [SaveAt(steps), StopAt(steps[-1])]
            trained(folder / name, {"stage": 3}, callbacks=callbacks, **given)
            assert sw.latest_checkpoint(folder / name).name == f"checkpoint-{steps[-1]}"

    def unbroken():
        return {
            name: trained(folder / "stock" / name, callbacks=[SaveAt(steps)], **given)
            for name, (steps, given) in RUNS.items()
        }

    on_ranks(2, begin)
    return folder, alone(unbroken)


@pytest.mark.parametrize(
    ("ranks", "world", "stage", "source", "starts"),
    [
        (3, {}, 3, "", [("whole", 1), ("whole", 3), ("lora", 4), ("stream", 4), ("by length", 4)]),
        (2, {"tensor_parallel": 2}, 2, "", [("whole", 1), ("lora", 4)]),
        (2, {}, 3, "stock", [("whole", 2), ("lora", 4)]),
    ],
    ids=["three ranks", "split", "from the stock Trainer"],
)
def test_a_run_resumes_on_other_ranks(stopped, tmp_path, ranks, world, stage, source, starts):
    folder, stock = stopped

    def resume():
        for name, step in starts:
            with case((name, step)):
                checkpoint = folder / source / name / f"checkpoint-{step}"
                ours = trained(tmp_path, world | {"stage": stage}, checkpoint, **RUNS[name][1])
                assert_same(ours, stock[name])

    on_ranks(ranks, resume, **world)


def test_another_global_batch_goes_on_with_the_next_sample(tmp_path):
    samples = [each | {"number": number} for number, each in enumerate(texts())]

    def run(size, stop, resume):
        seen = []

        class Noting(Trainer):
            def compute_loss(self, model, inputs, **options):
                numbers = inputs.pop("numbers")
                seen.append(numbers if self.accelerator.loss_weight else [])
                return super().compute_loss(model, inputs, **options)

        trainer = build(
            tmp_path,
            {"stage": 2},
            kinds=(None, Noting),
            args=LONG | {"per_device_train_batch_size": size, "remove_unused_columns": False},
            train_dataset=samples,
            data_collator=lambda rows: collate(rows) | {"numbers": [r["number"] for r in rows]},
            callbacks=[SaveAt([stop]), StopAt(stop)],
        )
        trainer.train(resume)
        assert trainer.state.train_batch_size == size  # else transformers warns on every rank
        return seen, trainer.state.global_step, trainer.state.epoch

    first = on_ranks(2, lambda: run(2, 2, False))
    second = on_ranks(3, lambda: run(3, None, True))
    order = [
        number
        for ranks in (first, second)
        for turn in zip(*(seen for seen, _, _ in ranks), strict=True)
        for batch in turn
        for number in batch
    ]
    assert sorted(order[:13]) == sorted(order[13:]) == list(range(13))
    assert second[0][1:] == (2 + 1 + 2, 2.0)


def test_the_same_ranks_resume_with_the_same_bits(tmp_path):
    def noisy(samples):
        batch = collate(samples)
        return batch | {"input_ids": batch["input_ids"] * (torch.rand(()) > 0.5)}

    def job():
        model = functools.partial(llama, attention_dropout=0.3)
        run = functools.partial(trained, model=model, data_collator=noisy, args=LONG)
        options = {"stage": 3, "compute_dtype": torch.float16}
        unbroken = run(tmp_path / "unbroken", options, callbacks=[SaveAt([2, 3, 6])])
        for step in 2, 3, 6:
            resumed = run(tmp_path / "resumed", options, tmp_path / f"unbroken/checkpoint-{step}")
            with case(step):
                torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0, equal_nan=True)

    on_ranks(2, job)


def test_checkpoints_load_without_shardwise(stopped, tmp_path):
    folder, _ = stopped

    def check():
        for name, file in ("whole", "model.safetensors"), ("lora", "adapter_model.safetensors"):
            step = RUNS[name][0][-1]
            ours, stock = (
                each / name / f"checkpoint-{step}" for each in (folder, folder / "stock")
            )
            assert main(["export", str(ours), str(tmp_path / name)]) == 0
            assert_same(load_file(tmp_path / name / file), load_file(stock / file))
            read = LLAMA.from_pretrained
            if name == "lora":
                read = lambda path: peft.PeftModel.from_pretrained(  # noqa: E731
                    llama(tie_word_embeddings=True), path
                )
            assert_same(read(ours).state_dict(), read(stock).state_dict())

    alone(check)


def test_an_adapters_checkpoint_leaves_out_the_base(stopped, capsys):
    main(["inspect", str(stopped[0] / "lora" / "checkpoint-4")])
    listing = capsys.readouterr().out
    assert "lora_A" in listing
    assert "base_layer" not in listing
    assert "embed_tokens" not in listing


def test_rotation_and_the_best_model(tmp_path):
    def run(folder, options, model, only_model):
        args = SAVING | {"eval_strategy": "steps", "save_total_limit": 2}
        args |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
        scores, folder = iter([3, 1, 2]), folder / f"{model.__name__}-{only_model}"
        trainer = build(
            folder,
            options,
            model=model,
            args=args | {"save_only_model": only_model},
            eval_dataset=texts(5, seed=1),
            compute_metrics=lambda _: {"score": next(scores)},
        )
        trainer.train()
        assert trainer.state.best_model_checkpoint == str(folder / "checkpoint-1")
        assert names_in(folder) == ["checkpoint-1", "checkpoint-3"]
        assert not (only_model and sw.latest_checkpoint(folder))
        trainer.save_model(final := folder.with_suffix(".final"))  # a peer may still be listing
        (file,) = final.glob("*.safetensors")
        return outcome(trainer), load_file(file)

    def compare(options, *kinds):
        folder = tmp_path / str(options["stage"])
        for model, only_model in kinds:
            with case((model, only_model)):
                assert_same(run(folder, options, model, only_model), stock[model is lora])

    stock = alone(lambda: [run(tmp_path / "stock", None, model, True) for model in (llama, lora)])
    on_ranks(2, lambda: compare({"stage": 3}, (llama, False), (llama, True), (lora, True)))
    on_ranks(2, lambda: compare({"stage": 1, "tensor_parallel": 2}, (llama, True), (lora, False)))


def test_it_saves_where_misses_are_cached_and_nothing_can_be_renamed(stopped, tmp_path):
    def run(resume, steps):
        client = nfs_client(tmp_path, opening_refreshes=False)
        with client if sw.init().rank else without_renames():
            return trained(tmp_path, {"stage": 3}, resume, args=LONG, callbacks=steps)

    on_ranks(2, lambda: run(None, [SaveAt([1, 2, 3]), StopAt(3)]))
    resumed = on_ranks(2, lambda: run(tmp_path / "checkpoint-2", [SaveAt([3])]))
    assert_same(resumed[0], stopped[1]["whole"])
    assert names_in(tmp_path) == [f"checkpoint-{step}" for step in (1, 2, 3)]
    assert sw.latest_checkpoint(tmp_path) == tmp_path / "checkpoint-3"


def test_an_interrupted_save_is_never_resumed_from(stopped, tmp_path):
    class Interrupted(Trainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)
            if self.state.global_step == 3:
                raise KeyboardInterrupt

    def interrupt():
        given = {"args": LONG, "kinds": (None, Interrupted)}
        with pytest.raises(KeyboardInterrupt):
            trained(tmp_path, {"stage": 3}, **given, callbacks=[SaveAt([2, 3])])

    on_ranks(2, interrupt)
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    assert sw.latest_checkpoint(tmp_path) == tmp_path / "checkpoint-2"
    # As if it had been copied in part.
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-5")
    for file in (tmp_path / "checkpoint-5").glob("shardwise-*"):
        file.unlink()

    def resume():
        with pytest.raises(sw.CheckpointError, match="checkpoint-5"):
            trained(tmp_path, {"stage": 3}, tmp_path / "checkpoint-5", args=SAVING)
        with pytest.raises(ValueError, match="No valid checkpoint"):
            trained(tmp_path / "checkpoint-2", {"stage": 3}, True)
        return trained(tmp_path, {"stage": 3}, True, args=LONG, callbacks=[SaveAt([3, 5])])

    assert_same(on_ranks(2, resume)[0], stopped[1]["whole"])
    [aside] = tmp_path.glob("damaged-*")
    assert names_in(tmp_path) == [*(f"checkpoint-{step}" for step in (2, 3, 5)), aside.name]
    assert json.loads((aside / "trainer_state.json").read_text())["global_step"] == 2


@pytest.mark.parametrize("mount", [contextlib.nullcontext, without_renames])
def test_a_kill_while_a_step_is_saved_again_leaves_one_to_resume_from(mount, tmp_path):
    model = torch.nn.Linear(2, 2)

    def written(folder, extra):
        sw.save(folder, model, extra=extra)
        (folder / "trainer_state.json").write_text("{}")
        return folder

    def killed_after(count):
        calls = itertools.count()

        def counted(call):
            def patched(*args, **kwargs):
                if next(calls) >= count:
                    raise SystemExit
                return call(*args, **kwargs)

            return patched

        names = "rename", "replace", "unlink", "rmdir", "mkdir"
        return mock.patch.multiple(os, **{name: counted(getattr(os, name)) for name in names})

    def job():
        written(tmp_path / "start" / "checkpoint-1", "old")
        written(tmp_path / "start" / "_unfinished" / "checkpoint-1", "new")
        found, is_done = [], False
        while not is_done:
            run = shutil.copytree(tmp_path / "start", tmp_path / str(len(found)))
            with mount(), killed_after(len(found)), contextlib.suppress(SystemExit):
                _folders.commit(run / "_unfinished" / "checkpoint-1", run / "checkpoint-1")
                is_done = True
            found.append(sw.load(_folders.newest_complete(run), model))
            assert _folders.has_sharded_state(sw.latest_checkpoint(run))
        assert found == ["old"] * found.count("old") + ["new"] * found.count("new")
        assert (found[0], found[-1], names_in(run)) == ("old", "new", ["checkpoint-1"])

    on_ranks(1, job)


def test_rotation_deletes_no_checkpoint_that_can_be_repaired(stopped, tmp_path):
    whole, hidden = stopped[0] / "whole" / "checkpoint-3", shutil.ignore_patterns(".*")
    shutil.copytree(whole, tmp_path / "checkpoint-3", ignore=hidden)
    stripped = shutil.copytree(whole, tmp_path / "checkpoint-0")
    for file in stripped.glob("*.distcp"):  # as users do to make room
        file.unlink()
    args = SAVING | {"max_steps": 2, "save_total_limit": 1}
    on_ranks(1, lambda: trained(tmp_path, {"stage": 3}, args=args))
    [aside] = tmp_path.glob("damaged-*")
    assert names_in(tmp_path) == ["checkpoint-2", aside.name]
    assert names_in(aside) == [name for name in names_in(whole) if name != ".metadata"]


def test_models_that_save_in_their_own_way(tmp_path):
    def prompted():
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        return peft.get_peft_model(llama(), config)

    def run(folder, options):
        class OwnSave(hf.Trainer if options is None else Trainer):
            def _save(self, output_dir=None, state_dict=None):
                if self.args.should_save:
                    os.makedirs(output_dir, exist_ok=True)
                    torch.save(self.model.lm_head.weight.clone(), f"{output_dir}/head.pt")

        args = SAVING | {"max_steps": 1}
        trained(folder / "prompt", options, model=prompted, args=args)
        trained(folder / "own", options, kinds=(OwnSave, OwnSave), args=args)
        return (
            load_file(folder / "prompt/checkpoint-1/adapter_model.safetensors"),
            torch.load(folder / "own/checkpoint-1/head.pt").detach(),
        )

    stock = alone(lambda: run(tmp_path / "stock", None))
    assert_same(on_ranks(2, lambda: run(tmp_path / "ours", {"stage": 3}))[1], stock)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

OwnConfig.register_for_auto_class()
OwnModel.register_for_auto_class("AutoModelForCausalLM")
"""


def test_a_models_own_code_is_saved_with_it(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)

    def save(name, options):
        code = importlib.import_module("own_code")
        trainer = build(tmp_path, options, model=lambda: code.OwnModel(code.OwnConfig(**SIZES)))
        trainer.save_model(tmp_path / name)
        assert (tmp_path / name / "own_code.py").read_text() == OWN_CODE
        return json.loads((tmp_path / name / "config.json").read_text())["auto_map"]

    stock, ours = alone(lambda: (save("stock", None), save("ours", {})))
    assert ours == stock
