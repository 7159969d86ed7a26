"""`lora=RANK`: the model as PEFT would adapt it."""

import importlib

from torch import nn

from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._tensor.randomness import same_random_state_after
from shardwise._tools.plan.configuration import describe
from shardwise._tools.plan.workloads import without_values


def adapted(model: nn.Module, rank: int) -> nn.Module:
    """A copy without values, frozen but for an adapter on each linear layer before the output."""
    if hasattr(model, "peft_config"):
        raise ArgumentError("The model has adapters already, which are planned. Leave lora out.")
    try:
        peft = importlib.import_module("peft")
    except ImportError as error:
        raise ShardwiseError("Planning with LoRA needs PEFT. Run `pip install peft`.") from error
    twin, config = without_values(model, None), peft.LoraConfig(r=rank, target_modules="all-linear")
    try:
        with same_random_state_after():
            result: nn.Module = peft.get_peft_model(twin, config, low_cpu_mem_usage=True)
    except Exception as error:  # PEFT raises many kinds
        raise ArgumentError(
            f"PEFT cannot adapt this model's linear layers ({describe(error)}). Add the adapters "
            "yourself, and pass that model without lora."
        ) from error
    return result


def as_code(rank: int) -> str:
    config = f'peft.LoraConfig(r={rank}, target_modules="all-linear")'
    return f"model = peft.get_peft_model(model, {config})"
