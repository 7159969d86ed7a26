"""Loss scaling for fp16."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._comm.world import init
from shardwise._engine.engine import Engine
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.rule import Rule
from shardwise._errors import ShardwiseError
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
        # Torch tells optimizers apart by identity, but a sharded one and its original are one.
        self._overflowed: dict[Rule, Tensor] = {}

    def update(self, new_scale: float | Tensor | None = None) -> None:
        super().update(new_scale)
        self._overflowed = {}

    def _unscale(self, optimizer: Optimizer, factor: Tensor) -> Tensor | None:
        if (sharded := sharded_form(optimizer)) is None:
            return None
        engine = sharded._engine
        rules = [rule for rule in engine.rules if optimizer in (sharded, rule.optimizer)]
        if fresh := [rule for rule in rules if rule not in self._overflowed]:
            _refuse_whole_fp16_gradients(engine)
            overflowed = engine.unscale(fresh, factor, self.get_scale())
            self._overflowed |= dict.fromkeys(fresh, overflowed)
        return torch.stack([self._overflowed[rule] for rule in rules]).any()

    def _skipped(self) -> None:
        warn(f"Gradients overflowed at loss scale {self.get_scale():g}; skipping this step.")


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
