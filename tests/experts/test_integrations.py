"""`plan`, Lightning and the Trainer find what `expert_parallel` finds, and take `experts=`."""

import pytest
import torch

import shardwise as sw
from shardwise._experts.local import is_expert
from tests.experts.models import ByHand, on_ranks, step_both
from tests.experts.test_unusual_layers import other
from tests.integrations import lightning_jobs, trainers
from tests.support.sampling import EVERYTHING
from tests.support.training import assert_same_weights, sgd
from tests.tools.test_plan import row


def test_plan():
    ids = torch.arange(3, 15).view(2, 6)
    inputs = {"input_ids": ids, "labels": ids}
    options = {"compute_dtype": None, "device": "cpu", "shared_memory": False}

    def job(world):
        cases = [
            (ByHand("listed"), "experts"),
            (model := ByHand("looped"), model.layers[1].experts),
        ]
        names = ["Llama4ForCausalLM", "DbrxForCausalLM"][: 1 + EVERYTHING]
        cases += [(other(name), None) for name in names]
        for model, experts in cases:
            plan = sw.plan(
                model, 2, expert_parallel=2, experts=experts, example_inputs=inputs, **options
            )
            planned = row(plan, "stage 3, expert parallel 2")
            sw.expert_parallel(model, experts=experts)
            real = sw.shard(model, torch.optim.AdamW(model.parameters())).stats()["weight_bytes"]
            assert planned.activation_bytes
            assert world.rank or planned.weight_bytes == pytest.approx(real, rel=0.03)

    on_ranks(job)


def test_fabric():
    def job():
        cases = {None: lambda: other("Llama4ForCausalLM"), "experts": lambda: ByHand("listed")}
        for experts, make in cases.items():
            fabric = lightning_jobs.Launch(2, expert_parallel=2, experts=experts).fabric()
            model, plain = make(), make()
            _, optimizer = fabric.setup(model, sgd(model.parameters()))
            step_both(sw.init(), (model, optimizer, plain, sgd(plain.parameters())))
            assert_same_weights(model, plain, 1e-5)
            assert any(map(is_expert, model.parameters()))

    lightning_jobs.on_ranks(2, job)


def test_trainer(tmp_path):
    def trained(experts):
        options, args = {"expert_parallel": 2, "experts": experts}, {"max_steps": 1}
        trainer = trainers.build(tmp_path, options, model=trainers.mixtral, args=args)
        trainer.train()
        return trainer

    def job():
        experts = trained("mlp.experts").model.model.layers[0].mlp.experts
        assert is_expert(experts.down_proj)
        with pytest.raises(sw.ShardwiseError, match="'nothing' matches nothing"):
            trained("nothing")

    trainers.on_ranks(2, job, expert_parallel=2)
