"""Names from `torch.distributed.optim`, on Shardwise's registry and engine."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwise import functional
from shardwise._engine.optimizer import Params, ShardedOptimizer, build
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._optim.state_dict import StateDict, gather_whole, load_whole, save_whole
from shardwise._settings import Settings
from shardwise.compat._arguments import ignore
from shardwise.functional._registry import RULES as functional_optim_map

__all__ = [
    "ZeroRedundancyOptimizer",
    "as_functional_optim",
    "functional_optim_map",
    "register_functional_optim",
]


def register_functional_optim(key: Hashable, optim: type[Any]) -> None:
    """As in torch, a key that is taken keeps its rule; `functional.register` replaces it."""
    if key not in functional_optim_map:
        functional.register(key, optim)


def as_functional_optim(optim_cls: Hashable, *args: Any, **kwargs: Any) -> Any:
    """The rule registered for `optim_cls`, with no parameters, for use through `step_param`."""
    return functional.create(optim_cls, [], *args, **kwargs | {"_allow_empty_param_list": True})


class ZeroRedundancyOptimizer(ShardedOptimizer):
    """Stage 1 for a model in a DDP wrapper, which averages the gradients."""

    def __init__(
        self,
        params: Params,
        optimizer_class: Callable[..., Optimizer],
        process_group: dist.ProcessGroup | None = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if overlap_with_ddp:
            raise ArgumentError(
                "overlap_with_ddp=True needs torch's own DDP hooks. Leave it False, or drop the "
                "wrapper and use shardwise.shard(model, optimizer, step_in_backward=True)."
            )
        ignore("ZeroRedundancyOptimizer", parameters_as_bucket_view=parameters_as_bucket_view)
        self._consolidated: dict[Tensor, dict[str, Any]] | None = None
        self.optim = build(optimizer_class, params, defaults)
        self._shard(self.optim, Settings(stage=1, average_gradients=False), process_group)
        self.rank, self.world_size = self._engine.group.rank, self._engine.group.size

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """`kwargs` go to the `step` of the optimizer's class."""
        (rule,) = self._engine.adapters
        self._consolidated, rule.step_options = None, kwargs
        try:
            return self._step(closure)
        finally:
            rule.step_options = {}

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the whole state on rank `to` of the process group. Every rank calls it."""
        self._engine.require_current()
        self._consolidated = gather_whole(self._engine.group, self._engine.adapters[0], to)

    def state_dict(self) -> StateDict:
        """What the plain optimizer's `state_dict` would return, with CPU tensors."""
        if self._consolidated is None:
            raise ShardwiseError(
                "The optimizer state has not been consolidated on this rank since it last changed. "
                f"Call consolidate_state_dict(to={self.rank}) on every rank first."
            )
        return save_whole(self._engine.adapters[0], self._consolidated)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a plain optimizer's whole state, saved by any number of ranks."""
        self._engine.require_current()
        load_whole(self._engine.adapters[0], state_dict)
        self._consolidated = None

    def join_hook(self, **_options: object) -> NoReturn:
        raise ShardwiseError(
            "ZeroRedundancyOptimizer cannot take part in torch's Join. Give every rank the same "
            "number of steps."
        )
