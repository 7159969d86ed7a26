"""The Trainer's checkpoints: resuming, rotation, the best model, and use without Shardwise."""

import functools
import os
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from transformers.trainer_utils import get_last_checkpoint

import shardwise as sw
from shardwise._tools.command_line import main
from shardwise.integrations.transformers import Trainer
from tests.integrations.trainers import (
    LLAMA,
    StopAt,
    Stream,
    alone,
    assert_same,
    build,
    case,
    collate,
    llama,
    lora,
    on_ranks,
    outcome,
    texts,
    trained,
)

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
SAVING = ADAM | {"save_strategy": "steps", "save_steps": 1}
# An epoch has four steps, so these stop within an epoch and at its end.
RESUMED = {
    "whole": (3, {"args": SAVING}),
    "epoch's end": (4, {"args": SAVING}),
    "lora": (6, {"args": SAVING, "model": lora}),
    "stream": (5, {"args": SAVING | {"max_steps": 7}, "train_dataset": Stream(texts())}),
    "by length": (5, {"args": SAVING | {"train_sampling_strategy": "group_by_length"}}),
}


def names_in(folder):
    return sorted(os.listdir(folder))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Runs that two ranks began, and what one process gets without stopping."""
    folder = tmp_path_factory.mktemp("stopped")

    def begin():
        for name, (step, given) in RESUMED.items():
            trained(folder / name, {"stage": 3}, callbacks=[StopAt(step)], **given)

    on_ranks(2, begin)
    return folder, alone(
        lambda: {
            name: trained(folder / "stock" / name, **job) for name, (_, job) in RESUMED.items()
        }
    )


@pytest.mark.parametrize(
    ("ranks", "world", "stage"), [(3, {}, 3), (2, {"tensor_parallel": 2}, 2)], ids=["3", "split"]
)
def test_a_run_resumes_on_other_ranks(stopped, tmp_path, ranks, world, stage):
    folder, stock = stopped

    def resume():
        for name, (step, given) in RESUMED.items():
            with case(name):
                checkpoint = sw.latest_checkpoint(folder / name)
                assert checkpoint.name == f"checkpoint-{step}"
                ours = trained(tmp_path, world | {"stage": stage}, checkpoint, **given)
                assert_same(ours, stock[name])

    on_ranks(ranks, resume, **world)


def test_the_stock_trainers_checkpoints_resume(stopped, tmp_path):
    folder, stock = stopped

    def resume():
        for name in "whole", "lora":
            step, given = RESUMED[name]
            with case(name):
                checkpoint = folder / "stock" / name / f"checkpoint-{step}"
                assert_same(trained(tmp_path, {"stage": 3}, checkpoint, **given), stock[name])

    on_ranks(2, resume)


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
            args=SAVING | {"per_device_train_batch_size": size, "remove_unused_columns": False},
            train_dataset=samples,
            data_collator=lambda rows: collate(rows) | {"numbers": [r["number"] for r in rows]},
            callbacks=[StopAt(stop)],
        )
        trainer.train(resume)
        return seen, trainer.state.global_step, trainer.state.epoch

    first = on_ranks(2, lambda: run(2, 4, False))
    second = on_ranks(3, lambda: run(3, None, True))
    order = [
        number
        for ranks in (first, second)
        for turn in zip(*(seen for seen, _, _ in ranks), strict=True)
        for batch in turn
        for number in batch
    ]
    assert sorted(order[:19]) == sorted(order[19:]) == list(range(19))
    assert second[0][1:] == (4 + 1 + 3, 2.0)


def test_the_same_ranks_resume_with_the_same_bits(tmp_path):
    def noisy(samples):
        batch = collate(samples)
        return batch | {"input_ids": batch["input_ids"] * (torch.rand(()) > 0.5)}

    def job():
        model = functools.partial(llama, attention_dropout=0.3)
        run = functools.partial(trained, model=model, data_collator=noisy, args=SAVING)
        options = {"stage": 3, "compute_dtype": torch.float16}
        unbroken = run(tmp_path / "unbroken", options)
        for step in 2, 4, 8:
            resumed = run(tmp_path / "resumed", options, tmp_path / f"unbroken/checkpoint-{step}")
            with case(step):
                torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0, equal_nan=True)

    on_ranks(2, job)


def test_checkpoints_load_without_shardwise(stopped, tmp_path):
    folder, _ = stopped

    def check():
        for name, file in ("whole", "model.safetensors"), ("lora", "adapter_model.safetensors"):
            step, _ = RESUMED[name]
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
    main(["inspect", str(stopped[0] / "lora" / "checkpoint-6")])
    listing = capsys.readouterr().out
    assert "lora_A" in listing
    assert "base_layer" not in listing
    assert "embed_tokens" not in listing


def test_rotation_and_the_best_model(tmp_path):
    def run(folder, options):
        results = {}
        for model in llama, lora:
            for only_model in False, True:
                args = SAVING | {"max_steps": 4, "eval_strategy": "steps", "save_total_limit": 2}
                args |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
                scores, name = iter([1, 3, 2, 0]), f"{model.__name__}-{only_model}"
                trainer = build(
                    folder / name,
                    options,
                    model=model,
                    args=args | {"save_only_model": only_model},
                    compute_metrics=lambda _, scores=scores: {"score": next(scores)},
                )
                trainer.train()
                assert trainer.state.best_model_checkpoint == str(folder / name / "checkpoint-2")
                assert names_in(folder / name) == ["checkpoint-2", "checkpoint-4"]
                assert not (only_model and sw.latest_checkpoint(folder / name))
                trainer.save_model(folder / name / "final")
                (file,) = (folder / name / "final").glob("*.safetensors")
                results[name] = outcome(trainer), load_file(file)
        return results

    stock = alone(lambda: run(tmp_path / "stock", None))
    on_ranks(2, lambda: assert_same(run(tmp_path / "3", {"stage": 3}), stock))
    split = {"stage": 1, "tensor_parallel": 2}
    on_ranks(2, lambda: assert_same(run(tmp_path / "split", split), stock))


def test_an_interrupted_save_is_never_resumed_from(stopped, tmp_path):
    class Interrupted(Trainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)
            if self.state.global_step == 3:
                raise KeyboardInterrupt

    def interrupt():
        with pytest.raises(KeyboardInterrupt):
            trained(tmp_path, {"stage": 3}, args=SAVING, kinds=(None, Interrupted))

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
        return trained(tmp_path, {"stage": 3}, True, args=SAVING)

    assert_same(on_ranks(2, resume)[0], stopped[1]["whole"])
    assert names_in(tmp_path) == [f"checkpoint-{step}" for step in range(1, 9)]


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
