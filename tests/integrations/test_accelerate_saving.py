"""Saving and loading through our Accelerator, by all ranks or by the main process alone."""

import copy
import functools
import os
from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.integrations.accelerate import _weights
from tests.integrations.accelerate_scripts import STOCK, Net, adam, batches, ours, weights
from tests.integrations.trainers import LLAMA, assert_same, llama, lora, on_ranks
from tests.params.checks import case
from tests.support.checks import record_warnings


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def resumable(make, folder, start=0, lone=False):
    """Four steps, with a save after two. A hook saves the teacher in its own way."""
    accelerator = make(step_scheduler_with_optimizer=False)
    student, head, teacher, counter = (
        Net(0),
        Net(1),
        Net(2 + start).requires_grad_(False),
        Counter(),
    )
    optimizers = adam(student.parameters()), adam(head.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.7)
    student, head, scheduler, *optimizers = accelerator.prepare(
        student, head, scheduler, *optimizers
    )
    teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
    average = AveragedModel(accelerator.unwrap_model(head), multi_avg_fn=get_ema_multi_avg_fn(0.5))
    accelerator.register_for_checkpointing(counter)

    def save_hook(models, weights, output_dir):
        if accelerator.is_main_process:
            torch.save(models[-1].state_dict(), f"{output_dir}/teacher.pt")
            weights.pop()

    def load_hook(models, input_dir):
        models.pop().load_state_dict(torch.load(f"{input_dir}/teacher.pt"))

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    if has_average := "stock" not in str(folder):  # the stock class keeps it in a file of its own
        accelerator.register_for_checkpointing(average)
    if start:
        accelerator.load_state(folder)
    for x in batches(accelerator, 4 - start, start):
        accelerator.backward((head(student(x)) - teacher(x)).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        average.update_parameters(accelerator.unwrap_model(head))
        counter.count += 1
        if counter.count == 2 and (accelerator.is_main_process or not lone):
            accelerator.save_state(folder)
    return [weights(accelerator, each) for each in (student, head, average)[: 2 + has_average]]


def test_state_is_resumed_on_other_ranks_and_from_the_stock_class(tmp_path):
    def stock():
        resumable(STOCK, tmp_path / "stock")
        return resumable(STOCK, tmp_path / "plain")

    def first():
        for name in "all", "lone":
            assert_same(resumable(ours(), tmp_path / name, lone=name == "lone"), want)

    def second():
        for name in "all", "lone", "stock":
            with case(name):
                got = resumable(ours(), tmp_path / name, start=2)
                assert_same(got, want[: len(got)])
        (tmp_path / "empty").mkdir(exist_ok=True)
        with pytest.raises(sw.CheckpointError, match="manifest"):
            resumable(ours(), tmp_path / "empty", start=2)

    want = on_ranks(2, stock)[0]
    on_ranks(2, first, shared_memory=False)
    on_ranks(3, second)
    for name in "model.safetensors", "model_1.safetensors":
        assert_same(load_file(tmp_path / "lone" / name), load_file(tmp_path / "plain" / name))
    assert not any(
        "model_2" in name for name in sw._adapter_api.saved_names(tmp_path / "lone/shardwise")
    )


@pytest.mark.parametrize("options", [{"stage": 2}, {"compute_dtype": torch.bfloat16}, {}])
def test_models_are_saved_whole(tmp_path, options):
    def job():
        accelerator = ours(**options)()
        model, adapter = llama(tie_word_embeddings=True), lora()
        want = copy.deepcopy(model.state_dict())
        if accelerator.is_main_process:
            adapter.save_pretrained(tmp_path / "want")
        trained = [param for param in adapter.parameters() if param.requires_grad]
        model, adapter, optimizer, _ = accelerator.prepare(
            model, adapter, adam(model.parameters()), adam(trained)
        )
        model.save_pretrained(
            tmp_path / "all",
            is_main_process=accelerator.is_main_process,
            save_function=accelerator.save,
        )
        accelerator.save_model(model, tmp_path / "model")
        if accelerator.is_main_process:
            accelerator.unwrap_model(model).save_pretrained(tmp_path / "lone")
            accelerator.unwrap_model(adapter).save_pretrained(tmp_path / "adapter")
            assert_same(dict(accelerator.get_state_dict(model)), dict(want), 0)
        accelerator.save(model.state_dict(), tmp_path / "state.pt")
        accelerator.wait_for_everyone()
        for name in "all", "lone":
            loaded = LLAMA.from_pretrained(tmp_path / name, dtype=torch.float32)
            assert_same(dict(loaded.state_dict()), dict(want), 0)
        assert_same(dict(torch.load(tmp_path / "state.pt", "cpu")), dict(want), 0)
        saved = load_file(tmp_path / "model" / "model.safetensors")
        assert_same(saved, {name: want[name] for name in list(want)[:-1]}, 0)
        file = "adapter_model.safetensors"
        assert_same(load_file(tmp_path / "adapter" / file), load_file(tmp_path / "want" / file), 0)
        copy.deepcopy(model).save_pretrained(tmp_path / "copy")
        sw.save(tmp_path / "own", model, optimizer)
        sw.load(tmp_path / "own", model, optimizer)
        if accelerator.is_main_process:
            for param in model.parameters():
                param.data.copy_(torch.full_like(param, 0.5))
            assert all(each.eq(0.5).all() for each in weights(accelerator, model).values())
        accelerator.end_training()

    on_ranks(2, job, shared_memory=False)


def reading_hook(accelerator, models, weights, folder):
    if accelerator.is_main_process:
        torch.save(weights[0], f"{folder}/read.pt")
        save_file(weights[1], f"{folder}/read.safetensors")
        weights[1]["layers.0.bias"] = torch.zeros(9)
    accelerator.wait_for_everyone()


def exporting_hook(accelerator, models, weights, folder):
    sw.export(f"{folder}/exported", models[0])
    weights.pop(0)


@pytest.mark.parametrize("options", [{"stage": 2, "compute_dtype": torch.bfloat16}, {}])
def test_save_state_gathers_a_model_only_if_a_hook_reads_it(tmp_path, options):
    def save(make, name, hook=None):
        accelerator, model, other = make(), llama(tie_word_embeddings=True), Net(0)
        other.layers[0].register_buffer("counts", torch.arange(3))
        other.layers[0].register_buffer("flag", torch.tensor([True]))
        accelerator.prepare(model, other, adam(model.parameters()), adam(other.parameters()))
        if hook:
            accelerator.register_save_state_pre_hook(functools.partial(hook, accelerator))
        accelerator.save_state(tmp_path / name)

    def job():
        gathers, plain = [], _weights.full_state_dict
        _weights.full_state_dict = lambda *args, **kw: gathers.append(1) or plain(*args, **kw)
        save(ours(**options), "plain")
        save(ours(**options), "export", exporting_hook)
        assert not gathers
        save(ours(**options), "read", reading_hook)
        assert len(gathers) == 2

    on_ranks(1, lambda: save(STOCK, "stock"))
    on_ranks(2, job, shared_memory=False)
    first, second = (load_file(tmp_path / f"stock/model{end}.safetensors") for end in ("", "_1"))
    for name, want in {
        "plain/model": first,
        "plain/model_1": second,
        "export/exported/model": first,
        "export/model": second,
        "read/model": first,
        "read/model_1": second | {"layers.0.bias": torch.zeros(9)},
        "read/read": second,
    }.items():
        with case(name):
            assert_same(load_file(tmp_path / f"{name}.safetensors"), want, 0)
    whole = llama(tie_word_embeddings=True).state_dict()
    assert_same(dict(torch.load(tmp_path / "read/read.pt")), dict(whole), 0)


def test_save_model_streams_the_stock_files(tmp_path):
    def save(make, name):
        accelerator, model = make(), llama(tie_word_embeddings=True)
        model.lm_head.register_state_dict_post_hook(lambda _, state, *__: state.update(a=ones))
        model.model.coded = bnb.nn.Linear4bit(64, 8, bias=False, device="cpu").to("cpu")
        accelerator.prepare(model, adam(model.parameters()))
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(_weights, "full_state_dict")
            accelerator.save_model(model, tmp_path / name / "one")
            if accelerator.is_main_process:
                accelerator.save_model(model, tmp_path / name / "several", max_shard_size="5KB")
            accelerator.wait_for_everyone()
        accelerator.save_model(model, tmp_path / name / "pickled", safe_serialization=False)

    def files(name):
        read = {".json": Path.read_text, ".safetensors": load_file, ".bin": torch.load}
        paths = (tmp_path / name).glob("*/*")
        return {f"{path.parent.name}/{path.name}": read[path.suffix](path) for path in paths}

    ones, options = torch.ones(3), {"2": {"stage": 2, "compute_dtype": torch.bfloat16}, "3": {}}
    on_ranks(1, lambda: save(STOCK, "stock"))
    on_ranks(3, lambda: [save(ours(**options[name]), name) for name in options])
    for name in options:
        got, want, index = files(name), files("stock"), "several/model.safetensors.index.json"
        assert got.pop(index) == want.pop(index)
        assert_same(got, want, 0)


def test_get_state_dict_gives_each_rank_a_copy_if_those_fit(tmp_path):
    def job():
        accelerator, model, target = ours()(), llama(), llama(initializer_range=0.5)
        want, optimizer = copy.deepcopy(dict(model.state_dict())), adam(model.parameters())
        model, target, optimizer = accelerator.prepare(model, target, optimizer)
        best = accelerator.get_state_dict(model)
        ids = torch.arange(2, 6, device=accelerator.device)[None]
        accelerator.backward(model(ids, labels=ids).loss)
        optimizer.step()
        for each in model, target:
            each.load_state_dict(best)
            assert_same(weights(accelerator, each), want, 0)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_weights, "_host_bytes", lambda: 1)
            state = accelerator.get_state_dict(model)
            assert bool(state) == accelerator.is_main_process
            patch.delattr(_weights, "full_state_dict")
            model.save_pretrained(tmp_path, state_dict=copy.copy(state))
            accelerator.save({"model": state}, tmp_path / "state.pt")
            accelerator.wait_for_everyone()
        assert_same(load_file(tmp_path / "model.safetensors"), want, 0)
        assert_same(dict(torch.load(tmp_path / "state.pt")["model"]), want, 0)

    on_ranks(2, job, shared_memory=False, timeout=20)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("what", ["state dict", "subclass", "second save fails"])
def test_a_safetensors_file_holds_the_weights(tmp_path, what):
    def job():
        accelerator, model = ours()(), Net(0)
        if what == "subclass":
            model.register_buffer("mask", torch.ones(3).as_subclass(Tagged))
        accelerator.prepare(model, adam(model.parameters()))
        if what == "state dict":
            accelerator.save(model.state_dict(), path, safe_serialization=True)
        else:
            accelerator.save_model(model, tmp_path)
        if what == "second save fails":
            with pytest.MonkeyPatch.context() as patch, pytest.raises(sw.CheckpointError):
                patch.setattr(sw._adapter_api.checkpoints, "_write_tensor", lambda *_: os.mkdir(""))
                accelerator.save_model(model, tmp_path)

    path, added = tmp_path / "model.safetensors", {"mask": torch.ones(3)}
    on_ranks(2, job, shared_memory=False, timeout=10)
    assert_same(
        load_file(path), dict(Net(0).state_dict(), **added if what == "subclass" else {}), 0
    )


def test_a_file_that_cannot_be_written_fails_on_every_rank(tmp_path):
    def job():
        accelerator, model = ours()(), Net(0)
        accelerator.prepare(model, adam(model.parameters()))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sw._adapter_api.checkpoints, "_write_tensor", lambda *_: os.mkdir(""))
            with pytest.raises(sw.CheckpointError, match=r"Cannot write .*model.safetensors"):
                accelerator.save_state(tmp_path)
        model.layers[0].register_state_dict_post_hook(
            lambda _module, state, *_: state.update(added=torch.ones(1))
        )
        accelerator.save_state(tmp_path)

    on_ranks(2, job, shared_memory=False)
    want = dict(Net(0).state_dict(), added=torch.ones(1))
    assert_same(load_file(tmp_path / "model.safetensors"), want, 0)


def validating_alone(make):
    """As diffusers' scripts do: the main process swaps an average in, runs the model and saves."""
    accelerator, model = make(), Net(0)
    average = [param.detach().clone().to(accelerator.device) for param in model.parameters()]
    data = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(data, 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, adam(model.parameters()), loader)
    is_main, seen = accelerator.is_main_process, []
    for _ in range(2):
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for slow, param in zip(average, model.parameters(), strict=True):
                    slow.sub_(0.5 * (slow - param))
        if is_main:
            stored = [param.detach().cpu().clone() for param in model.parameters()]
            for slow, param in zip(average, model.parameters(), strict=True):
                param.data.copy_(slow)
            with torch.inference_mode():
                seen.append(accelerator.unwrap_model(model)(data.to(accelerator.device)).cpu())
            for value, param in zip(stored, model.parameters(), strict=True):
                param.data.copy_(value)
    if is_main:
        with torch.inference_mode():
            seen.append(accelerator.unwrap_model(model)(data.to(accelerator.device)).cpu())
        seen.append([each["exp_avg"].cpu() for each in optimizer.state_dict()["state"].values()])
    accelerator.wait_for_everyone()
    return seen, weights(accelerator, model)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_the_main_process_validates_alone(shared_memory):
    def job():
        said = record_warnings()
        results = [validating_alone(ours(stage=2))]
        assert not said
        results.append(validating_alone(ours()))
        assert sum("holds the whole model" in each for each in said) == sw.init().is_main
        return results

    want = on_ranks(2, lambda: validating_alone(STOCK))
    assert_same(on_ranks(2, job, shared_memory=shared_memory), [[each] * 2 for each in want])


def test_a_step_costs_one_exchange_more():
    def job():
        accelerator, model = ours(gradient_accumulation_steps=2)(), Net(0)
        model, optimizer = accelerator.prepare(model, adam(model.parameters()))
        group, labels = sw._adapter_api.current_mesh().all, []
        plain = group.all_gather_object
        group.all_gather_object = lambda label, *own: labels.append(label) or plain(label, *own)
        for x in batches(accelerator, 6):
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return sum("roll call" in label for label in labels)

    assert on_ranks(2, job) == [3, 3]
