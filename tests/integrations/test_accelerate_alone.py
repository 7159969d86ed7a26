"""Code under `if accelerator.is_main_process:` gives the results of DDP, or fails on every rank."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwise as sw
from tests.integrations.accelerate_scripts import STOCK, Net, adam, batches, ours, weights
from tests.integrations.trainers import assert_same, llama, mixtral, on_ranks
from tests.params.checks import case
from tests.support.sampling import EVERYTHING


def prepared(make, model=None):
    accelerator, model = make(), model or Net(0)
    return accelerator, *accelerator.prepare(model, adam(model.parameters()))


def train(accelerator, model, optimizer, count=1, first=0):
    for x in batches(accelerator, count, first):
        optimizer.zero_grad()
        accelerator.backward(model(x).square().mean())
        optimizer.step()


def scale(model, factor):
    for param in model.parameters():
        param.data.mul_(factor)


def run(accelerator, model):
    x = torch.ones(2, 5, device=accelerator.device)
    return accelerator.unwrap_model(model)(x).detach().cpu()


def a_function_that_all_ranks_have_just_called(make, _folder):
    accelerator, model, _ = job = prepared(make)
    train(*job)
    scale(model, 0.5)
    seen = None
    if accelerator.is_main_process:
        scale(model, 2)
        with torch.no_grad():
            seen = run(accelerator, model)
        scale(model, 0.5)
    train(*job, first=1)
    return seen, weights(accelerator, model)


def validating_with_gradients(make, _folder):
    accelerator, model, _ = job = prepared(make)
    seen = []
    for step in range(2):
        train(*job, first=step)
        if accelerator.is_main_process:
            seen.append(run(accelerator, model))
            scale(model, 2)
            seen.append(run(accelerator, model))
            scale(model, 0.5)
        scale(model, 0.9)
    accelerator.wait_for_everyone()
    return seen, weights(accelerator, model)


def reading_on_the_last_process(make, _folder):
    accelerator, model, _ = job = prepared(make)
    seen = []
    for step in range(3):
        train(*job, first=step)
        if accelerator.is_last_process:
            seen.append([param.detach().cpu().clone() for param in model.parameters()])
    accelerator.wait_for_everyone()
    return seen, weights(accelerator, model)


def training_from_different_lines(make, _folder):
    accelerator, model, optimizer = prepared(make)
    for step, x in enumerate(batches(accelerator)):
        if accelerator.is_main_process:
            loss = model(x).square().mean()
        else:
            loss = model(2 * x).square().mean()
        loss.backward() if step else accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return weights(accelerator, model)


def saving_while_the_others_go_on(make, folder):
    accelerator, model, optimizer = job = prepared(make)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9))
    for step in range(2):
        train(*job, first=step)
        if accelerator.is_main_process:
            accelerator.save_state(folder / str(step))
        scheduler.step()
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "0")
    train(*job)
    return weights(accelerator, model), scheduler.get_last_lr()


def saving_after_an_unfinished_step(make, folder):
    accelerator, model, _ = job = prepared(make)
    train(*job)
    accelerator.backward(model(next(batches(accelerator))).sum())
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        accelerator.save_model(model, folder)
    accelerator.gather(torch.ones(1, device=accelerator.device))
    return load_file(folder / "model.safetensors")


def saving_after_the_others_have_returned(make, folder):
    def main():
        accelerator, model, _ = job = prepared(make)
        train(*job)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            accelerator.save_model(model, folder)

    main()
    gc.collect()
    prepared(make)[0].wait_for_everyone()
    return load_file(folder / "model.safetensors")


SCRIPTS = (
    a_function_that_all_ranks_have_just_called,
    validating_with_gradients,
    reading_on_the_last_process,
    training_from_different_lines,
    saving_while_the_others_go_on,
    saving_after_an_unfinished_step,
    saving_after_the_others_have_returned,
)


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_results_are_those_of_ddp(script, tmp_path):
    def job():
        for stage in 2, 3:
            with case(stage):
                assert_same(script(ours(stage=stage), tmp_path / str(stage)), want[sw.init().rank])

    want = on_ranks(2, lambda: script(STOCK, tmp_path))
    on_ranks(2, job, shared_memory=False, timeout=30)


@torch.no_grad()
def logits_of(model, device="cpu"):
    return model(torch.arange(2, 6, device=device)[None]).logits.cpu()


@pytest.mark.parametrize(
    ("axis", "build"), [("expert_parallel", mixtral), ("tensor_parallel", llama)]
)
def test_a_split_model_is_run_and_edited_alone(axis, build, tmp_path):
    """The last edit is everyone's, and is made once though the main process comes to it late."""

    def job(stage):
        accelerator, model, optimizer = prepared(ours(stage=stage), build())
        plain, device = build(), accelerator.device
        if accelerator.is_main_process:
            assert_same(logits_of(model, device), logits_of(plain))
            assert_same(weights(accelerator, model), dict(plain.state_dict()))
            scale(model, 2), scale(plain, 2)
            assert_same(logits_of(model, device), logits_of(plain))
            assert_same(weights(accelerator, model), dict(plain.state_dict()))
            scale(model, 0.5), scale(plain, 0.5)
            if axis == "expert_parallel":  # also with gradients
                assert_same(logits_of.__wrapped__(model, device), logits_of(plain))
        scale(model, 3), scale(plain, 3)
        ids = torch.arange(2, 6)[None]
        accelerator.backward(model(ids.to(device), labels=ids.to(device)).loss)
        optimizer.step()
        plain(ids, labels=ids).loss.backward()
        adam(plain.parameters()).step()
        accelerator.load_state(accelerator.save_state(tmp_path / str(stage)))
        assert_same(weights(accelerator, model), dict(plain.state_dict()), 2e-4)

    on_ranks(2, lambda: [job(stage) for stage in (2, 3)], **{axis: 2}, timeout=30)


def test_the_main_process_casts_up_to_save_as_diffusers_lora_scripts_do():
    def job():
        model = Net(0)
        model.layers[0].requires_grad_(False).bfloat16()
        want = {name: value.clone() for name, value in model.state_dict().items()}
        accelerator, model, _ = prepared(ours(), model)
        if accelerator.is_main_process:
            state = model.to(torch.float32).state_dict()
            assert all(state[name].cpu().equal(want[name].float()) for name in want)
        accelerator.end_training()
        assert_same(weights(accelerator, model), want, 0)

    on_ranks(2, job, timeout=10)


def test_tensor_groups_that_run_for_longer_leave_the_model_sharded():
    def job():
        accelerator, model, _ = prepared(ours(), llama())
        for _ in range(1 + accelerator.process_index):
            assert_same(logits_of(model, accelerator.device), want)
            assert all(map(sw.is_sharded, model.parameters()))
        accelerator.wait_for_everyone()

    want = logits_of(llama())
    on_ranks(4, job, tensor_parallel=2, shared_memory=False, timeout=30)


def test_a_model_is_freed_and_saving_a_discarded_one_fails_on_every_rank(tmp_path):
    def job():
        first = weakref.ref(prepared(ours())[1])
        accelerator, model, optimizer = prepared(ours())
        assert first() is None
        accelerator.free_memory()
        if accelerator.is_main_process:
            with pytest.raises(sw.ShardwiseError, match="has discarded"):
                accelerator.save_model(model, tmp_path)
        else:
            del model, optimizer
            with pytest.raises(sw.ShardwiseError, match="has discarded"):
                accelerator.wait_for_everyone()

    on_ranks(2, job)


def within_a_step(accelerator, model, optimizer, folder):
    loss = model(next(batches(accelerator))).sum()
    if accelerator.is_main_process:
        accelerator.save_model(model, folder)
    accelerator.backward(loss)
    optimizer.step()


def reading_between_micro_batches(accelerator, model, optimizer, _folder):
    for x in batches(accelerator, 2):
        accelerator.backward(model(x).sum())
        if accelerator.is_main_process:
            model.layers[0].weight.detach().clone()
    optimizer.step()


def with_an_unprepared_optimizer(accelerator, model, optimizer, folder):
    for x in batches(accelerator, 2):
        accelerator.backward(model(x).sum())
        optimizer.optimizer.step()
        if accelerator.is_main_process:
            accelerator.save_model(model, folder)


def before_a_collective(accelerator, model, _optimizer, folder):
    if accelerator.is_main_process:
        accelerator.save_model(model, folder)
    dist.barrier()


def before_another_call(accelerator, model, _optimizer, folder):
    if accelerator.is_main_process:
        accelerator.save_model(model, folder)
    sw.full_state_dict(model)


def running_a_split_model(accelerator, model, _optimizer, _folder):
    if accelerator.is_main_process:
        model(torch.arange(2, 6, device=accelerator.device)[None])
    accelerator.wait_for_everyone()


@pytest.mark.parametrize(
    ("script", "world", "stage", "model"),
    [
        (within_a_step, {}, 3, None),
        (reading_between_micro_batches, {}, 3, None),
        (with_an_unprepared_optimizer, {}, 3, None),
        (before_another_call, {}, 3, None),
        (running_a_split_model, {"context_parallel": 2}, 3, llama),
        (running_a_split_model, {"tensor_parallel": 2}, 2, llama),
    ],
)
def test_what_cannot_be_served_fails_on_every_rank(script, world, stage, model, tmp_path):
    def job():
        objects = prepared(ours(stage=stage), model and model())
        with pytest.raises(sw.DivergenceError, match=r"test_accelerate_alone\.py:\d+"):
            script(*objects, tmp_path)

    on_ranks(2, job, **world, shared_memory=False, timeout=6)


@pytest.mark.parametrize(
    ("axis", "build", "name", "stage"),
    [
        ("tensor_parallel", llama, "norm", 3),
        ("expert_parallel", mixtral, "experts", 3),
        *[("replicas", llama, "norm", 3), ("tensor_parallel", llama, "q_proj", 2)] * EVERYTHING,
    ],
)
def test_an_edit_within_a_step_must_be_every_ranks(axis, build, name, stage):
    def job():
        accelerator, model, optimizer = prepared(ours(stage=stage), build())
        weight = next(param for each, param in model.named_parameters() if name in each)
        ids = torch.arange(2, 6, device=accelerator.device)[None]

        def step(edits):
            accelerator.backward(model(ids, labels=ids).loss)
            if edits:
                weight.data.mul_(2)
            optimizer.step()
            accelerator.wait_for_everyone()

        step(True)
        with pytest.raises(sw.DivergenceError, match=r"test_accelerate_alone\.py:\d+"):
            step(accelerator.is_main_process)

    on_ranks(2, job, **{axis: 2}, timeout=10)


def test_saving_shows_a_lone_edit_of_a_weight_that_tensor_ranks_hold_whole(tmp_path, caplog):
    def job():
        accelerator, model, _ = prepared(ours(stage=2), llama())
        accelerator.save_state(tmp_path / "same")
        assert "differently" not in caplog.text
        if accelerator.is_main_process:
            model.model.norm.weight.data.mul_(2)
        accelerator.save_state(tmp_path / "edited")
        return "edited model.norm.weight differently" in caplog.text

    assert on_ranks(2, job, tensor_parallel=2, timeout=10)[0]


def test_a_collective_of_the_programs_own_ends_the_wait(tmp_path):
    def job():
        objects = prepared(ours(stage=2))
        expected = sw.DivergenceError if sw.init().is_main else Exception  # Gloo's, or ours
        with pytest.raises(expected):
            before_a_collective(*objects, tmp_path)

    on_ranks(2, job, timeout=6)
