"""Loss scaling for fp16."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._comm.world import init
from shardwise._engine.optimizer import sharded_form
from shardwise._log import warn
from shardwise._torch.optim import ExtensibleScaler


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
        kind = torch.device(device or init().device).type
        super().__init__(kind, init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    def _unscale(self, optimizer: Optimizer, factor: Tensor) -> Tensor | None:
        if (sharded := sharded_form(optimizer)) is None:
            return None
        engine = sharded._engine
        rules = [rule for rule in engine.rules if optimizer in (sharded, rule.optimizer)]
        return engine.unscale(rules, factor)

    def _skipped(self) -> None:
        warn(f"Gradients overflowed at loss scale {self.get_scale():g}; skipping this step.")
