"""What `plan` predicts, against the ZeRO paper, real ranks and real tensors."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile
from transformers import BertForMaskedLM, GPT2LMHeadModel, LlamaForCausalLM, MixtralForCausalLM

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._memory import allocator
from tests.support.ranks import run_ranks
from tests.support.training import INPUTS, small_model

HELD = ("weight_bytes", "master_bytes", "gradient_bytes", "state_bytes")
SIZES = {"vocab_size": 301, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
TOKENS = torch.arange(2 * 64).view(2, 64)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


def llama(**options):
    return LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=80, **SIZES | options))


def gpt2():
    return GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **SIZES))


def bert():
    return BertForMaskedLM(transformers.BertConfig(intermediate_size=80, **SIZES))


def mixtral():
    return MixtralForCausalLM(
        transformers.MixtralConfig(intermediate_size=80, num_key_value_heads=2, **SIZES)
    )


def partly_frozen():
    model = llama()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_(False)
    return model


def row(plan, name):
    [strategy] = [each for each in plan.strategies if each.name == name]
    return strategy


def test_the_figures_of_the_zero_paper():
    plan = sw.plan("7.5B", ranks=64, reduce_dtype=torch.bfloat16)
    gigabytes = [round(each.model_state_bytes / 1e9, 1) for each in plan.strategies[:4]]
    assert gigabytes == [120, 31.4, 16.6, 1.9]
    unsharded, _, second, third = (each.bytes_sent for each in plan.strategies[:4])
    assert (second / unsharded, third / unsharded) == pytest.approx((1, 1.5))
    assert all(f" {figure} " in str(plan) for figure in ("120.0", "31.4", "16.6", "1.9"))
    assert plan.strategies[0].activation_bytes is None
    assert "NOT counted" in str(plan)


def second_step(model, optimizer, group=None):
    for _ in range(2):
        optimizer.zero_grad()
        before = optimizer.stats() if group is None else vars(group).copy()
        model(**BATCH).loss.backward()
        optimizer.step()
    after = optimizer.stats()
    traffic = after if group is None else vars(group)
    return {key: after[key] for key in HELD} | {
        key: traffic[key] - before[key] for key in ("bytes_sent", "collectives")
    }


# The model, the stage, the optimizer, checkpointing, and further options of `shard`.
CASES = [
    (llama, 1, torch.optim.AdamW, False, {"compute_dtype": torch.bfloat16}),
    (gpt2, 2, torch.optim.Adagrad, False, {"reduce_dtype": torch.bfloat16}),
    (gpt2, 3, torch.optim.AdamW, False, {"compute_dtype": torch.bfloat16}),
    (bert, 3, torch.optim.SGD, False, {}),
    (llama, 3, torch.optim.AdamW, True, {}),
    (llama, 3, torch.optim.AdamW, False, {"chunked_loss": True}),
    (gpt2, 3, torch.optim.AdamW, True, {"chunked_loss": True}),
    (partly_frozen, 3, torch.optim.RMSprop, False, {}),
]


@pytest.mark.parametrize(("transport", "cases"), [("gloo", CASES), ("shared", CASES[2:3])])
def test_real_ranks_hold_and_send_what_the_plan_says(transport, cases):
    def job(_world):
        figures = []
        for make, stage, kind, checkpointing, options in cases:
            model = make()
            options = options | {"recompute": checkpointing}
            optimizer = sw.shard(model, kind(model.parameters()), stage=stage, **options)
            figures.append(second_step(model, optimizer))
        return figures

    measured = run_ranks(3, job, transport=transport, timeout=400)[0]
    for (make, stage, kind, checkpointing, options), real in zip(cases, measured, strict=True):
        plan = sw.plan(
            make(),
            3,
            example_inputs=BATCH,
            checkpointing=checkpointing,
            optimizer=kind,
            device="cpu",
            shared_memory=transport == "shared",
            **{"compute_dtype": None} | options,
        )
        strategy = row(plan, f"stage {stage}")
        assert {key: getattr(strategy, key) for key in real} == real, (make, stage)


def test_split_ranks_hold_and_send_what_the_plan_says():
    def job(_rank):
        sw.init(device="cpu", tensor_parallel=2)
        model = llama()
        sw.tensor_parallel(model)
        optimizer = sw.shard(model, torch.optim.AdamW(model.parameters()), stage=2)
        return second_step(model, optimizer, current_mesh().tensor())

    real = run_ranks(2, job, transport=None, timeout=400)[0]
    plan = sw.plan(llama(), 2, example_inputs=BATCH, compute_dtype=None, tensor_parallel=2)
    strategy = row(plan, "stage 2, tensor parallel 2")
    assert {key: getattr(strategy, key) for key in real} == real


def test_an_optimizer_of_whole_tensors_is_close_to_its_plan():
    def job(_world):
        model = llama()
        return second_step(model, sw.shard(model, torch.optim.Adafactor(model.parameters())))

    real = run_ranks(2, job, transport="gloo", timeout=400)[0]
    plan = sw.plan(llama(), 2, example_inputs=BATCH, compute_dtype=None, optimizer="Adafactor")
    strategy = row(plan, "stage 3")
    assert {key: getattr(strategy, key) for key in real} == pytest.approx(real, rel=0.05)


def allocated_peak(model):
    """As torch's allocator saw it, with each gradient dropped when it is complete."""
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    return peak_of(lambda: model(**BATCH).loss.backward())


def peak_of(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return torch.tensor([nbytes for _, nbytes in changes]).cumsum(0).max().item()


def test_activations_are_those_that_real_tensors_take():
    models = [llama, gpt2, bert, mixtral]
    [peaks] = run_ranks(1, lambda _: [allocated_peak(make()) for make in models], transport=None)
    for make, real in zip(models, peaks, strict=True):
        plan = sw.plan(make(), batch_size=2, sequence_length=64, compute_dtype=None, device="cpu")
        assert plan.strategies[0].activation_bytes == pytest.approx(real, rel=0.05), make


def test_a_cpu_rank_puts_its_gradients_where_its_activations_were():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(12)))
    inputs = torch.ones(512, 512)

    def job(_world):
        optimizer = sw.shard(model, torch.optim.SGD(model.parameters()))

        def step():
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return allocator.is_caching() and optimizer.stats()["weight_bytes"] + peak_of(step)

    if not (real := run_ranks(1, job)[0]):
        pytest.skip("the caching allocator needs Linux and a C++ compiler")
    plan = sw.plan(model, example_inputs=inputs, compute_dtype=None, optimizer="sgd", device="cpu")
    assert real < row(plan, "stage 3").total_bytes < 1.15 * real


def test_activations_follow_the_batch_the_kernels_and_checkpointing():
    config = gpt2().config

    def activations(**options):
        return sw.plan(config, **options).strategies[0].activation_bytes

    usual = activations(sequence_length=512)
    assert activations(sequence_length=1024) == pytest.approx(2 * usual, rel=0.02)
    assert activations(sequence_length=512, checkpointing=True) < 0.6 * usual
    # With dropout a CPU has no fused attention, and keeps a number for each pair of tokens.
    assert activations(sequence_length=512, device="cpu") > 3 * usual


def test_a_wrapped_model_keeps_its_loss():
    peft = pytest.importorskip("peft")

    def activations(model):
        return sw.plan(model, sequence_length=64).strategies[0].activation_bytes

    model = llama(num_hidden_layers=1)
    assert activations(torch.compile(model, backend="eager")) == activations(model)
    untyped, typed = (
        peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(task_type=task))
        for task in (None, "CAUSAL_LM")
    )
    assert activations(untyped) == activations(typed)


def test_checkpointing_that_is_already_on_is_reported():
    model = llama(num_hidden_layers=1)
    model.gradient_checkpointing_enable()
    assert sw.plan(model, sequence_length=8).assumptions["checkpointing"]


def stage_2_buffers(ranks, **options):
    model, inputs = nn.Linear(256, 256, bias=False), torch.ones(1, 256)
    return row(sw.plan(model, ranks, example_inputs=inputs, **options), "stage 2").buffer_bytes


def test_one_rank_needs_no_staging():
    assert stage_2_buffers(2) - stage_2_buffers(1) == 256 * 256 * 4


def test_a_step_without_the_kernel_needs_wide_gradients_and_a_temporary():
    for optimizer in "rmsprop", lambda params: torch.optim.AdamW(params, amsgrad=True):
        assert stage_2_buffers(1, optimizer=optimizer, reduce_dtype="bf16") == 256 * 256 * 8


def test_the_least_traffic_that_fits_is_recommended_for_a_count():
    def choice(memory, **options):
        best = sw.plan(7.5e9, 8, memory, **options).recommended
        return best and best.name

    assert choice("200GB") == choice("36GB") == "stage 2"  # which takes 30 GB, and leaves 15%
    assert choice("35GB") == "stage 3"
    assert choice("16GB") == "stage 3, offload cpu"
    assert choice("16GB", device="cpu") == "stage 3, offload disk"
    assert choice("80GB", device="cpu") == "stage 3"  # its gathers are mappings
    assert choice("80GB", hosts=2) == "stage 2, 2 replicas"
    assert choice("5GB") is None


def test_when_nothing_fits_it_says_what_would():
    text = str(sw.plan("7.5B", 8, "5GB"))
    assert "Nothing fits" in text
    assert "On 32 ranks it fits, with stage 3." in text
    assert sw.plan("7.5B", 32, "5GB").recommended.name == "stage 3"


def test_tensor_parallelism_is_tried_when_activations_do_not_fit():
    model, batch = llama(), {"batch_size": 8, "sequence_length": 256}
    lean = sw.plan(model, 4, chunked_loss=True, recompute=True, **batch)
    plan = sw.plan(
        model, 4, min(each.total_bytes for each in lean.strategies), context_parallel=1, **batch
    )
    assert plan.recommended.tensor_parallel > 1
    assert "sw.tensor_parallel(model)" in str(plan)


def test_the_model_and_the_process_are_left_as_they_were():
    model = nn.Sequential(small_model(), nn.BatchNorm1d(5), nn.Dropout()).eval()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        plan = sw.plan(model, 2, example_inputs=torch.ones(7, INPUTS), checkpointing=True)
    assert plan.strategies[0].activation_bytes > 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert not any(each.training or each._forward_hooks for each in model.modules())
    assert all(param.grad is None for param in model.parameters())
    assert not torch.distributed.is_initialized()


def test_a_sharded_model_has_the_plan_of_a_whole_one():
    options = {"ranks": 4, "example_inputs": torch.ones(7, INPUTS)}

    def job(_world):
        with sw.sharded_init():
            model = small_model()
        plans = [sw.plan(model, **options).to_dict()]
        optimizer = sw.shard(model, torch.optim.AdamW(model.parameters()))
        plans.append(sw.plan(model, **options).to_dict())
        model(options["example_inputs"]).sum().backward()
        optimizer.step()
        return plans

    assert run_ranks(2, job)[0] == [sw.plan(small_model(), **options).to_dict()] * 2


def test_a_module_without_inputs_is_planned_without_activations():
    plan = sw.plan(small_model(), 2)
    assert plan.recommended.activation_bytes is None
    assert "Pass example_inputs" in str(plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_inputs": torch.ones(7, INPUTS + 1)}, "cannot be traced"),
        ({"example_inputs": torch.ones(7, INPUTS), "batch_size": 2}, "already say"),
        ({"checkpointing": True}, "Pass example_inputs"),
        ({"optimizer": torch.optim.LBFGS}, "cannot step"),
        ({"memory": 80}, "with a unit"),
        ({"ranks": 2.0}, "whole number"),
        ({"model": [1, 2]}, "not list"),
        ({"model": nn.Tanh()}, "no trainable parameters"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.plan(**{"model": small_model()} | options)
