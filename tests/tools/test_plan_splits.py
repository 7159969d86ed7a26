"""`plan` with context and expert parallelism, quantised bases and 8-bit optimizers."""

import textwrap

import bitsandbytes
import peft
import pytest
import torch
import torchao.optim
import transformers

import shardwise as sw
from shardwise._comm.world import current_mesh
from tests.params import quantised
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.tools.test_plan import BATCH, HELD, llama, mixtral, row, second_step
from tests.tools.test_plan_activations import room_for

OPTIONS = {"example_inputs": BATCH, "compute_dtype": None, "device": "cpu", "shared_memory": False}


def from_recipe(plan, model):
    names = {"sw": sw, "torch": torch, "peft": peft, "model": model, "batch": BATCH}
    code = textwrap.dedent("\n".join(note for note in plan.notes if note.startswith(" ")))
    exec(code.replace("example_inputs=...", "example_inputs=batch"), names)
    return names["model"], names["optimizer"]


def test_context_ranks_hold_and_send_what_the_plan_says():
    plan = sw.plan(llama(), 2, context_parallel=2, **OPTIONS)

    def job(_rank):
        model, optimizer = from_recipe(plan, llama())
        engine = second_step(model, optimizer)
        group = second_step(model, optimizer, current_mesh().context())
        if current_mesh().world.is_main:  # it must not talk to the running job
            assert sw.plan(model.config, 2, context_parallel=2, sequence_length=8).recommended
        return engine, group["bytes_sent"]

    engine, in_group = run_ranks(2, job, transport=None)[0]
    best, whole = plan.recommended, sw.plan(llama(), 2, **OPTIONS).recommended
    assert [getattr(best, key) for key in HELD] == [engine[key] for key in HELD]
    assert best.bytes_sent == pytest.approx(whole.bytes_sent + in_group, rel=0.02)
    assert best.activation_bytes < 0.6 * whole.activation_bytes


def test_expert_ranks_hold_what_the_plan_says():
    plan = sw.plan(mixtral(), 4, expert_parallel=2, **OPTIONS)

    def job(_rank):
        model, optimizer = from_recipe(plan, mixtral())
        found = [second_step(model, optimizer)]
        sw.expert_parallel(model := mixtral())
        return [*found, second_step(model, sw.shard(model, torch.optim.AdamW(model.parameters())))]

    second, third = run_ranks(4, job, transport=None)[0]
    for best, real in (plan.recommended, second), (row(plan, "stage 3, expert parallel 2"), third):
        assert [getattr(best, key) for key in HELD] == [real[key] for key in HELD]
        assert best.bytes_sent == pytest.approx(real["bytes_sent"], rel=0.15)  # by the routing


def test_what_is_tried_when_nothing_simpler_fits():
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 1 << 16, "use_cache": False}
    config = transformers.LlamaConfig(hidden_size=512, intermediate_size=2048, **sizes)
    given = {"sequence_length": 1 << 16, "chunked_loss": True, "recompute": True}
    split = row(sw.plan(config, 4, context_parallel=2, **given), "stage 3, context parallel 2")
    plan = sw.plan(config, 4, room_for(split), **given)
    assert (plan.recommended.context_parallel, plan.recommended.tensor_parallel) == (2, 1)
    assert "sw.init(context_parallel=2)\n  sw.context_parallel(model)" in str(plan)
    assert 'needs attn_implementation="sdpa"' in str(plan)  # the plan was not for any other kernel

    config = transformers.MixtralConfig(**sizes)
    divided = row(sw.plan(config, 8, expert_parallel=8), "stage 3, expert parallel 8")
    plan = sw.plan(config, 8, room_for(divided))
    assert (plan.recommended.expert_parallel, plan.recommended.recompute) == (8, False)
    with pytest.raises(sw.ShardwiseError, match="stacks or lists experts"):
        sw.plan(llama(), 2, expert_parallel=2)
    with pytest.raises(sw.ShardwiseError, match=r"tensor_parallel \* context_parallel is 4"):
        sw.plan(llama(), 2, tensor_parallel=2, context_parallel=2)


def test_experts_that_cannot_be_divided_are_not_recommended_so():
    class Experts(torch.nn.ModuleList):
        def forward(self, rows):
            parts = zip(self, rows.chunk(len(self)), strict=True)
            return torch.cat([expert(part) for expert, part in parts])

    def plan(norm, **options):
        layers = (torch.nn.Sequential(torch.nn.Linear(64, 64), norm(64)) for _ in range(2))
        model = torch.nn.Sequential(Experts(layers))
        return sw.plan(model, 2, example_inputs=torch.ones(4, 64), experts="0", **options)

    assert plan(torch.nn.LayerNorm, expert_parallel=2).recommended
    with pytest.raises(sw.ShardwiseError, match="running statistics"):
        plan(torch.nn.BatchNorm1d, expert_parallel=2)
    assert "Expert parallelism is left out" in str(plan(torch.nn.BatchNorm1d))


def test_a_quantised_base_counts_as_its_codes_and_scales(tmp_path):
    folder = quantised.save_base(tmp_path, layers=1)
    kinds = ["double", "torchao"] + ["nf4", "int8"] * EVERYTHING

    def job(_world):
        for kind in kinds:
            model = quantised.adapted(quantised.load(folder, kind))
            config = transformers.AutoConfig.from_pretrained(folder)
            config.quantization_config = quantised.FORMATS[kind]().to_dict()
            options = {"sequence_length": 5, "compute_dtype": None}
            plans = sw.plan(model, 2, **options), sw.plan(config, 2, lora=3, **options)
            real = sw.shard(model, quantised.sgd(model)).stats()["weight_bytes"]
            for plan in plans:
                assert row(plan, "stage 3").weight_bytes == pytest.approx(real, rel=0.01), kind
                assert "not simulated" not in str(plan) and "NOT" not in str(plan), kind

    run_ranks(2, job, transport="gloo")


@pytest.mark.parametrize("kind", [bitsandbytes.optim.AdamW8bit, torchao.optim.AdamW8bit])
def test_an_8_bit_optimizer_keeps_a_quarter_of_the_state(kind):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    given = "AdamW8bit" if kind.__module__.startswith("bitsandbytes") else kind
    full, small = (sw.plan(model, 2, optimizer=each).recommended for each in ("adamw", given))
    assert small.state_bytes == pytest.approx(full.state_bytes / 4, rel=0.04)
