"""The optimizers that a configuration can name, as torch's classes."""

from typing import Any

import torch
from torch.optim import Optimizer

from shardwise._engine.optimizer import Params
from shardwise._errors import ArgumentError
from shardwise.compat.deepspeed._kinds import (
    FLAG,
    Ignored,
    Refused,
    Schema,
    nearest,
    number,
    several,
)
from shardwise.compat.deepspeed._signatures import parameters_of

# DeepSpeed's Muon is not torch's: it has other options, and gives the vectors to Adam.
_LACKING = ["Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD"]
_LACKING += ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"]
_CLASSES = {
    name: each
    for name, each in vars(torch.optim).items()
    if isinstance(each, type) and Optimizer in each.__mro__[1:] and name not in _LACKING
}
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_OF_ADAM: Schema = {
    "lr": number(0),
    "betas": several(number(0), 2),
    "eps": number(0),
    "weight_decay": number(0),
    **dict.fromkeys(["adam_w_mode", "bias_correction", "torch_adam", "amsgrad", "maximize"], FLAG),
    **dict.fromkeys(["set_grad_none", "foreach", "fused"], Ignored()),
    "fp32_optimizer_states": Refused("Remove it: optimizer state is fp32.", off=(True,)),
}


def _class_of(name: str) -> type[Optimizer]:
    closest = nearest(name, [*_CLASSES, *_LACKING])
    if closest.lower() != name.lower():
        raise ArgumentError(
            f'optimizer.type is "{name:.100}", which is unknown. The nearest right name is '
            f'"{closest}". Build any other optimizer yourself, and pass it as optimizer=.'
        )
    if closest in _LACKING:
        raise ArgumentError(
            f"optimizer.type {name} is not supported. Choose Adam, AdamW or another class of "
            "torch.optim, or remove the section and pass an optimizer of your own as optimizer=."
        )
    return _CLASSES[closest]


def schema_of(name: str) -> Schema:
    kind = _class_of(name)
    return {
        **(_OF_ADAM if kind in _ADAMS else parameters_of(kind)),
        "max_grad_norm": Refused("Set gradient_clipping instead.", off=(0,)),
    }


def make(name: str, params: Params, options: dict[str, Any]) -> Optimizer:
    kind: Any = _class_of(name)
    if kind not in _ADAMS:
        optimizer: Optimizer = kind(params, **options)
        return optimizer
    decoupled = options.pop("adam_w_mode", True) or kind is torch.optim.AdamW
    if not options.pop("torch_adam", False):
        options.setdefault("weight_decay", 0.0)  # torch's AdamW would decay by 0.01
    if options.pop("bias_correction", True):
        return (torch.optim.AdamW if decoupled else torch.optim.Adam)(params, **options)
    # The engine's kernel reads these two options, as it does for DistributedFusedAdam.
    adam = torch.optim.Adam(params, **options)
    own = {"adam_w_mode": decoupled, "bias_correction": False}
    for group in (adam.defaults, *adam.param_groups):
        group.update(own | group)
    return adam
