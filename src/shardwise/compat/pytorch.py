"""Names from `torch.distributed.optim`, on Shardwise's registry and engine."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

import shardwise
from shardwise import ShardedOptimizer, ShardwiseError
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, ignore

__all__ = [
    "ZeroRedundancyOptimizer",
    "as_functional_optim",
    "functional_optim_map",
    "register_functional_optim",
]

functional_optim_map = api.RULES


def register_functional_optim(key: Hashable, optim: type[Any]) -> None:
    """As in torch, a key that is taken keeps its rule; `functional.register` replaces it."""
    if key not in functional_optim_map:
        shardwise.functional.register(key, optim)


def as_functional_optim(optim_cls: Hashable, *args: Any, **kwargs: Any) -> Any:
    """The rule registered for `optim_cls`, with no parameters, for use through `step_param`."""
    kwargs["_allow_empty_param_list"] = True
    return shardwise.functional.create(optim_cls, [], *args, **kwargs)


class ZeroRedundancyOptimizer(ShardedOptimizer):
    """Stage 1 for a model in a DDP wrapper, which averages the gradients."""

    def __init__(
        self,
        params: api.Params,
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
        self.optim = api.build(optimizer_class, params, defaults)
        self.rank, self.world_size = api.shard_state_only(self, self.optim, process_group)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """`kwargs` go to the `step` of the optimizer's class."""
        self._consolidated = None
        return api.step_with(self, closure, kwargs)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the whole state on rank `to` of the process group. Every rank calls it."""
        self._consolidated = api.gather_state(self, to)

    def state_dict(self) -> api.StateDict:
        """What the plain optimizer's `state_dict` would return, with CPU tensors."""
        if self._consolidated is None:
            raise ShardwiseError(
                "The optimizer state has not been consolidated on this rank since it last changed. "
                f"Call consolidate_state_dict(to={self.rank}) on every rank first."
            )
        return api.plain_state_dict(self, self._consolidated)

    def load_state_dict(self, state_dict: api.StateDict) -> None:
        """Load a plain optimizer's whole state, saved by any number of ranks."""
        api.load_optimizer_state(self, state_dict)
        self._consolidated = None

    def join_hook(self, **_options: object) -> NoReturn:
        raise ShardwiseError(
            "ZeroRedundancyOptimizer cannot take part in torch's Join. Give every rank the same "
            "number of steps."
        )
