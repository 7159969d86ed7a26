"""TRL's trainers give the logs and weights of the stock ones in one process.

SHARDWISE_ALL_CASES=1 runs every job on every layout, instead of a sample.
"""

import os

import pytest
import torch
import transformers as hf

import shardwise as sw
from tests.integrations import trl_jobs as jobs
from tests.integrations.trainers import alone, assert_same, lora, on_ranks
from tests.integrations.trl_jobs import Greedy, adapter, length, policy, scorer
from tests.params.checks import case
from tests.support.checks import warnings
from tests.support.sampling import EVERYTHING


def built_sharded(build):
    def built():
        if not torch.distributed.is_initialized():
            return build()
        with sw.sharded_init():
            return build()

    return built


def changed():
    model = hf.AutoModelForCausalLM.from_pretrained("policy")
    model.model.norm.weight.data.mul_(0.9)
    return model


def pretrained():
    return hf.AutoModelForCausalLM.from_pretrained("policy")


def mixture():
    return hf.AutoModelForCausalLM.from_pretrained("mixture")


ACCUMULATED = {"gradient_accumulation_steps": 2}
FOLLOWING = {"sync_ref_model": True, "ref_model_sync_steps": 1}
PRECOMPUTED = {"precompute_ref_log_probs": True}
ONLINE = {"bases": [Greedy], "model": pretrained}
UNBALANCED = {"router_aux_loss_coef": 0.0}  # that loss is each rank's own
JOBS = {
    "SFT": {"args": ACCUMULATED},
    "SFT packed": {"args": {"packing": True, "max_length": 16}},
    "SFT padding-free": {"args": {"padding_free": True, "max_length": None, "loss_type": "dft"}},
    "SFT adapter": {
        "model": "policy",
        "peft_config": adapter,
        "args": {"gradient_checkpointing": True},
    },
    "DPO following": {
        "model": pretrained,
        "ref_model": changed,
        "args": FOLLOWING | {"loss_type": ["sigmoid", "sft"]},
    },
    "DPO by name": {"model": "policy", "args": ACCUMULATED},
    "DPO precomputed": {"model": built_sharded(policy), "args": PRECOMPUTED},
    "DPO precomputed by another": {"ref_model": built_sharded(changed), "args": PRECOMPUTED},
    "DPO adapter": {"peft_config": adapter},
    "DPO trained adapter": {"model": lambda: lora(built_sharded(policy)())},
    "GRPO": ONLINE | {"reward_funcs": [length, "scorer"], "args": FOLLOWING | {"beta": 0.1}},
    "GRPO adapter": ONLINE | {"peft_config": adapter, "args": {"beta": 0.1, "num_iterations": 2}},
    "GRPO accumulated": ONLINE | {"args": {"gradient_accumulation_steps": 2}, "train_dataset": 26},
    "Reward": {"model": scorer},
    "KTO": {"ref_model": changed},
    "RLOO": ONLINE,
    "Distillation": {"teacher_model": changed},
}
MIXTURES = {
    "SFT mixture": {"model": mixture, "args": ACCUMULATED | UNBALANCED},
    "DPO mixture": {"model": "mixture", "args": FOLLOWING | UNBALANCED},
    "GRPO mixture": {
        "bases": [Greedy],
        "model": mixture,
        "reward_funcs": [length, "scorer"],
        "args": {"beta": 0.1} | UNBALANCED,
    },
}
# TRL counts a packed batch's padding, and sorts completions into micro-batches within a rank.
# test_trl_features.py compares those with stock TRL on as many ranks.
NOT_COMPARED = {"SFT packed": ("num_tokens", "eval_num_tokens"), "GRPO accumulated": ("entropy",)}
NOT_COMPARED["DPO precomputed"] = ("rewards/accuracies",)  # at first, signs of rounding errors
# Ranks, the options of `init` and of `shard`, and the sample of jobs.
LAYOUTS = {
    "three ranks": (3, {"replicas": 1}, {"recompute": True, "chunked_loss": True}, ""),
    "stage 1": (2, {"replicas": 1}, {"stage": 1}, ""),
    "tensor and data": (4, {"tensor_parallel": 2, "shared_memory": False}, {}, ""),
    "tensor and context": (4, {"tensor_parallel": 2, "context_parallel": 2}, {}, ""),
    "two ranks": (2, {"shared_memory": False}, {}, "SFT, DPO precomputed, GRPO, Reward, KTO"),
    "context": (2, {"context_parallel": 2}, {}, "SFT packed, DPO following"),
    "tensor": (2, {"tensor_parallel": 2}, {}, "DPO following, GRPO"),
    "experts": (2, {"expert_parallel": 2}, {}, "DPO mixture"),
}
CHOSEN = {
    layout: list(MIXTURES if "expert_parallel" in world else JOBS)
    if EVERYTHING
    else sample.split(", ")
    for layout, (_, world, _, sample) in LAYOUTS.items()
    if sample or EVERYTHING
}


def run(folder, name, options=None):
    kind, given = name.split()[0], dict((JOBS | MIXTURES)[name])
    if "peft_config" in given:
        given["peft_config"] = given["peft_config"]()
    if "train_dataset" in given:
        given["train_dataset"] = jobs.rows(kind, given["train_dataset"])
    os.chdir(folder)
    with case(name):
        trainer = jobs.build("run", kind, options, **given)
        trainer.train()
        trainer.evaluate()
        if options is not None and options.get("stage", 3) == 3:
            others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
            for model in (each for each in others if isinstance(each, torch.nn.Module)):
                assert all(map(sw.is_sharded, model.model.layers[0].mlp.parameters()))
        outcome = jobs.outcome(trainer)
    for log in outcome["logged"]:
        for key in NOT_COMPARED.get(name, ()):
            log.pop(key, None)
    return outcome


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    jobs.write_models(folder)
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    names = {name: None for chosen in CHOSEN.values() for name in chosen}
    return alone(lambda: {name: run(folder, name) for name in names})


@pytest.mark.parametrize("layout", CHOSEN)
def test_logs_and_weights_are_those_of_one_process(layout, folder, stock):
    size, world, options, _ = LAYOUTS[layout]

    def job():
        with warnings() as messages:
            return {name: run(folder, name, options) for name in CHOSEN[layout]}, messages

    for outcomes, messages in on_ranks(size, job, **world):
        assert not [each for each in messages if "compute_loss" in each or "own batch" in each]
        for name, outcome in outcomes.items():
            with case(name):
                assert_same(outcome, stock[name], 2e-4)
