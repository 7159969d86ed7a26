"""`GradScaler`, with the scale moved as the `fp16` section says."""

from typing import Any

import torch
from torch import Tensor

from shardwise import GradScaler, ShardwiseError, init
from shardwise.compat.deepspeed._config import Config


class LossScaler(GradScaler):
    """Unlike torch's, it has a floor, a static mode, and forgives `hysteresis - 1` overflows."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.cur_scale = config["fp16.loss_scale"] or 2.0 ** config["fp16.initial_scale_power"]
        self.overflow = False  # in the last step
        self._skipping, self._clean_steps, self._forgiven = False, 0, 0
        super().__init__(init_scale=self.cur_scale)
        # Torch sets itself up in `scale`, which a rank without a backward pass never calls.
        self.scale(torch.zeros((), device=init().device))

    def _skipped(self) -> None:
        super()._skipped()
        self._skipping = True

    def update(self, new_scale: float | Tensor | None = None) -> None:
        self.overflow, self._skipping = self._skipping, False
        if new_scale is not None:
            self.cur_scale = float(new_scale)
        elif not self._config["fp16.loss_scale"]:
            self._back_off() if self.overflow else self._grow()
        super().update(self.cur_scale)

    def _back_off(self) -> None:
        self._clean_steps, floor = 0, self._config["fp16.min_loss_scale"]
        if self._forgiven + 1 < self._config["fp16.hysteresis"]:
            self._forgiven += 1
        elif self.cur_scale == floor:
            raise ShardwiseError(
                f"Gradients overflow even at fp16.min_loss_scale, {floor:g}. Use bf16, or look "
                "for a loss that is not finite."
            )
        else:
            self.cur_scale = max(self.cur_scale / 2, floor)

    def _grow(self) -> None:
        due = self._clean_steps and self._clean_steps % self._config["fp16.loss_scale_window"] == 0
        if due:
            self.cur_scale *= 2
        if due or self._config["fp16.consecutive_hysteresis"]:
            self._forgiven = 0
        self._clean_steps += 1

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"clean_steps": self._clean_steps, "forgiven": self._forgiven}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.cur_scale = self._config["fp16.loss_scale"] or state_dict["scale"]
        super().load_state_dict(state_dict | {"scale": self.cur_scale})
        self._clean_steps = state_dict.get("clean_steps", 0)
        self._forgiven = state_dict.get("forgiven", 0)
