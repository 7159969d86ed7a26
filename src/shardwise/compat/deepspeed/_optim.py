"""The optimizers and schedulers that a configuration can name."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError
from shardwise.compat.deepspeed._kinds import (
    FLAG,
    Ignored,
    Refused,
    Schema,
    choice,
    either,
    integer,
    nearest,
    number,
    parameters_of,
    several,
)

# DeepSpeed's Muon is not torch's: it has other options, and gives the vectors to Adam.
_LACKING_OPTIMIZERS = ["Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD"]
_LACKING_OPTIMIZERS += ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"]
_OPTIMIZERS = {
    name: each
    for name, each in vars(torch.optim).items()
    if isinstance(each, type) and Optimizer in each.__mro__[1:] and name not in _LACKING_OPTIMIZERS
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


def _optimizer_class(name: str) -> type[Optimizer]:
    closest = nearest(name, [*_OPTIMIZERS, *_LACKING_OPTIMIZERS])
    if closest.lower() != name.lower():
        raise ArgumentError(
            f'optimizer.type is "{name:.100}", which is unknown. The nearest right name is '
            f'"{closest}". Build any other optimizer yourself, and pass it as optimizer=.'
        )
    if closest in _LACKING_OPTIMIZERS:
        raise ArgumentError(
            f"optimizer.type {name} is not supported. Choose Adam, AdamW or another class of "
            "torch.optim, or remove the section and pass an optimizer of your own as optimizer=."
        )
    return _OPTIMIZERS[closest]


def optimizer_schema(name: str) -> Schema:
    kind = _optimizer_class(name)
    return {
        **(_OF_ADAM if kind in _ADAMS else parameters_of(kind)),
        "max_grad_norm": Refused("Set gradient_clipping instead.", off=(0,)),
    }


def make_optimizer(name: str, params: api.Params, options: dict[str, Any]) -> Optimizer:
    kind: Any = _optimizer_class(name)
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


# Schedulers: DeepSpeed's three warm-ups, and torch's.

Rates = float | Sequence[float]


class _Warmup(LRScheduler):
    """DeepSpeed counts from -1, so the first two updates both have the lowest rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.warmup_num_steps, self.warmup_type = max(warmup_num_steps, 2), warmup_type
        super().__init__(optimizer)
        self.step(last_batch_iteration)

    @property
    def last_batch_iteration(self) -> int:
        return self.last_epoch - 1

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_epoch = 1 + (
            self.last_epoch if last_batch_iteration is None else last_batch_iteration
        )
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def get_last_lr(self) -> list[float | Tensor]:
        return self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        """The position alone, so that a resumed run follows its own configuration."""
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step(state_dict["last_batch_iteration"])

    def _warmth(self) -> float:
        """From 0 to 1."""
        done = min(max(self.last_batch_iteration, 0), self.warmup_num_steps)
        if self.warmup_type == "linear":
            return done / self.warmup_num_steps
        return min(math.log(done + 1, self.warmup_num_steps), 1.0)


class WarmupLR(_Warmup):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        **warmup: Any,
    ) -> None:
        own = [float(group["lr"]) for group in optimizer.param_groups]
        self.min_lrs = _for_each_group("warmup_min_lr", warmup_min_lr, len(own))
        highest = own if warmup_max_lr is None else warmup_max_lr
        self.max_lrs = _for_each_group("warmup_max_lr", highest, len(own))
        super().__init__(optimizer, **warmup)

    def _height(self) -> float:
        return self._warmth()

    def get_lr(self) -> list[float | Tensor]:
        bounds = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + self._height() * (high - low) for low, high in bounds]


class WarmupDecayLR(WarmupLR):
    def __init__(
        self, optimizer: Optimizer, total_num_steps: int, warmup_max_lr: Rates = 1e-3, **warmup: Any
    ) -> None:
        self.total_num_steps = total_num_steps
        super().__init__(optimizer, warmup_max_lr=warmup_max_lr, **warmup)

    def _height(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._warmth()
        left = max(self.total_num_steps - self.last_batch_iteration, 0)
        return left / max(self.total_num_steps - self.warmup_num_steps, 1)


class WarmupCosineLR(_Warmup):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        cos_min_ratio: float = 1e-4,
        **warmup: Any,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        super().__init__(optimizer, **warmup)

    def get_lr(self) -> list[float | Tensor]:
        decaying = self.last_epoch - self.warmup_num_steps
        if self.last_epoch == 0:
            floor = height = 0.0
        elif decaying <= 0:
            floor, height = self.warmup_min_ratio, self._warmth()
        else:
            span = max(self.total_num_steps - self.warmup_num_steps, 1)
            floor, height = self.cos_min_ratio, math.cos(min(decaying / span, 1) * math.pi / 2) ** 2
        return [rate * (floor + height * (1 - floor)) for rate in self.base_lrs]


def _for_each_group(name: str, rates: Rates, groups: int) -> list[float]:
    if not isinstance(rates, Sequence):
        return [rates] * groups
    if len(rates) != groups:
        raise ValueError(f"{name} has {len(rates)} values for {groups} parameter groups")
    return list(rates)


_WARMUP = {
    "warmup_num_steps": integer(0),
    "warmup_type": choice({"log": "log", "linear": "linear"}),
    "last_batch_iteration": integer(-1),
}
_RATES = dict.fromkeys(["warmup_min_lr", "warmup_max_lr"], either(number(0), several(number(0))))
_RATIOS = dict.fromkeys(["warmup_min_ratio", "cos_min_ratio"], number(0))
_TOTAL = {"total_num_steps": integer(0)}
_SCHEMAS: dict[type[LRScheduler], Schema] = {
    WarmupLR: {**_WARMUP, **_RATES},
    WarmupDecayLR: {**_WARMUP, **_RATES, **_TOTAL},
    WarmupCosineLR: {**_WARMUP, **_RATIOS, **_TOTAL},
}
_SCHEDULERS = {each.__name__: each for each in _SCHEMAS} | {
    name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"
}
_LACKING_SCHEDULERS = ("OneCycle", "LRRangeTest", "ReduceLROnPlateau")


def scheduler_schema(name: str) -> Schema:
    if name in _LACKING_SCHEDULERS:
        raise ArgumentError(
            f"scheduler.type {name} is not supported. Choose WarmupLR, WarmupDecayLR, "
            "WarmupCosineLR or a class of torch.optim.lr_scheduler, such as OneCycleLR."
        )
    if name not in _SCHEDULERS:
        raise ArgumentError(
            f'scheduler.type is "{name:.100}", which is unknown. The nearest right name is '
            f'"{nearest(name, _SCHEDULERS)}".'
        )
    return _SCHEMAS.get(_SCHEDULERS[name]) or parameters_of(_SCHEDULERS[name])


def make_scheduler(name: str, optimizer: Optimizer, options: dict[str, Any]) -> LRScheduler:
    scheduler: LRScheduler = _SCHEDULERS[name](optimizer, **options)
    return scheduler
