"""TRL's trainers give the logs and weights of the stock ones in one process.

SHARDWISE_ALL_TRL=1 runs every job on every layout, instead of a sample.
"""

import os

import pytest
import torch
import transformers as hf

import shardwise as sw
from tests.integrations import trl_jobs as jobs
from tests.integrations.trainers import alone, assert_same, case, lora, on_ranks
from tests.integrations.trl_jobs import Greedy, adapter, length, policy, scorer

EVERYTHING = bool(os.environ.get("SHARDWISE_ALL_TRL"))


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


ACCUMULATED = {"gradient_accumulation_steps": 2}
FOLLOWING = {"sync_ref_model": True, "ref_model_sync_steps": 1}
PRECOMPUTED = {"precompute_ref_log_probs": True}
ONLINE = {"bases": [Greedy], "model": pretrained}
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
# TRL counts a packed batch's padding, and sorts completions into micro-batches within a rank.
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
}
CHOSEN = {
    layout: list(JOBS) if EVERYTHING else sample.split(", ")
    for layout, (*_, sample) in LAYOUTS.items()
    if sample or EVERYTHING
}


def run(folder, name, options=None):
    kind, given = name.split()[0], dict(JOBS[name])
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
                assert sw.is_sharded(model.model.layers[0].mlp.up_proj.weight)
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
        with jobs.warnings_of_ours() as messages:
            return {name: run(folder, name, options) for name in CHOSEN[layout]}, messages

    for outcomes, messages in on_ranks(size, job, **world):
        assert not [each for each in messages if "compute_loss" in each or "own batch" in each]
        for name, outcome in outcomes.items():
            with case(name):
                assert_same(outcome, stock[name], 2e-4)
