"""Loss scaling for fp16."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._comm.world import init
from shardwise._engine.engine import Engine
from shardwise._engine.optimizer import sharded_form
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._log import warn
from shardwise._optim.updater import OptimizerAdapter
from shardwise._settings import flag, require_number
from shardwise._torch.optim import ExtensibleScaler

_SCALE = (lambda x: 0 < x <= torch.finfo(torch.float32).max), "a positive number that fits fp32"
_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "init_scale": _SCALE,
    "new_scale": _SCALE,
    "growth_factor": (lambda x: 1 < x < math.inf, "a number above 1"),
    "backoff_factor": (lambda x: 0 < x < 1, "a number between 0 and 1"),
    "growth_interval": (lambda x: x >= 1 and x.is_integer(), "a positive number of steps"),
}


class GradScaler(ExtensibleScaler):
    """`torch.amp.GradScaler` for sharded optimizers: all ranks skip a step together.

    Unscaling costs no pass over the gradients; the update applies it.

    Args:
        device: By default this rank's. The other arguments are torch's.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        kind, enabled = _device_type(device), flag("enabled", enabled)
        if enabled:
            _check(init_scale=init_scale, growth_factor=growth_factor)
            _check(backoff_factor=backoff_factor, growth_interval=growth_interval)
            growth_interval = int(growth_interval)
        super().__init__(kind, init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        # Torch tells optimizers apart by identity, but a sharded one and its original are one.
        self._overflowed: dict[OptimizerAdapter, Tensor] = {}

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if new_scale is not None and not isinstance(new_scale, Tensor) and self.is_enabled():
            _check(new_scale=new_scale)
            new_scale = float(new_scale)
        super().update(new_scale)
        self._overflowed = {}

    def set_growth_factor(self, new_factor: float) -> None:
        _check(growth_factor=new_factor)
        super().set_growth_factor(new_factor)

    def set_backoff_factor(self, new_factor: float) -> None:
        _check(backoff_factor=new_factor)
        super().set_backoff_factor(new_factor)

    def set_growth_interval(self, new_interval: int) -> None:
        _check(growth_interval=new_interval)
        super().set_growth_interval(int(new_interval))

    def unscale_(self, optimizer: Optimizer) -> None:
        self._require_optimizer("unscale_", optimizer)
        super().unscale_(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        self._require_optimizer("step", optimizer)
        return super().step(optimizer, *args, **kwargs)

    def _require_optimizer(self, method: str, optimizer: object) -> None:
        if self.is_enabled() and not hasattr(optimizer, "param_groups"):
            raise ArgumentError(
                f"GradScaler.{method}() takes an optimizer, not {type(optimizer).__name__}."
            )

    def _unscale(self, optimizer: Optimizer, factor: Tensor) -> Tensor | None:
        if (sharded := sharded_form(optimizer)) is None:
            return None
        engine = sharded._engine
        adapters = [each for each in engine.adapters if optimizer in (sharded, each.optimizer)]
        if fresh := [adapter for adapter in adapters if adapter not in self._overflowed]:
            _refuse_whole_fp16_gradients(engine)
            overflowed = engine.unscale(fresh, factor, self.get_scale())
            self._overflowed |= dict.fromkeys(fresh, overflowed)
        return torch.stack([self._overflowed[adapter] for adapter in adapters]).any()

    def _skipped(self) -> None:
        warn(f"Gradients overflowed at loss scale {self.get_scale():g}; skipping this step.")


def _device_type(device: Any) -> str:
    """An index stands for an accelerator, as in torch."""
    if device is None or (type(device) is int and device == 0):
        return init().device.type
    if type(device) is not int or 0 < device < torch.accelerator.device_count():
        with contextlib.suppress(TypeError, RuntimeError):
            return torch.device(device).type
    raise ArgumentError(
        f"GradScaler takes a device first, not {device!r}. Leave it out for this rank's, and give "
        "the scale as init_scale=."
    )


def _check(**arguments: object) -> None:
    for name, value in arguments.items():
        require_number(name, value, *_RANGES[name])


def _refuse_whole_fp16_gradients(engine: Engine) -> None:
    settings = engine.settings
    dtypes = {settings.reduce_dtype if settings.stage == 1 else None}
    if not settings.average_gradients:
        dtypes = {p.dtype for p in engine.gradients.params.values() if p.requires_grad}
    if torch.float16 in dtypes:
        raise ShardwiseError(
            "These gradients are whole fp16 tensors, and unscaling would flush the small ones to "
            "zero. Leave reduce_dtype at None and use no DDP wrapper, or use stage 2 or 3."
        )
