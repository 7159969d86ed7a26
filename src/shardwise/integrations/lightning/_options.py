"""A strategy's options, and the calls of `init` and `shard` that they stand for."""

import contextlib
import difflib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._comm.world import init
from shardwise._engine.shard import shard
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._log import warn_once
from shardwise._params.init.sharded_init import sharded_init
from shardwise._params.splitting import tensor_parallel
from shardwise._settings import Settings
from shardwise._tensor.example import example_call
from shardwise._tensor.parameter import split_of
from shardwise._torch.tensors import map_only
from shardwise.integrations._forwarding import (
    options_of,
    shard_for_evaluation,
    take,
    without_offload,
)

_LIGHTNINGS = (
    "accelerator",
    "parallel_devices",
    "cluster_environment",
    "checkpoint_io",
    "process_group_backend",
)


class Options:
    def __init__(
        self, stage: int, state_dict_type: str, given: dict[str, Any], precision_name: str
    ) -> None:
        """`precision_name` is the keyword by which the base strategy takes its plug-in."""
        Settings(stage).check()
        if state_dict_type not in ("full", "sharded"):
            raise ArgumentError(
                f"state_dict_type must be 'full' or 'sharded', not {state_dict_type!r}."
            )
        self.stage, self.saves_folders = stage, state_dict_type == "sharded"
        self._has_split = False
        rest = dict(given)
        of_base, of_shard = [*_LIGHTNINGS, precision_name], options_of(shard)
        of_init = [name for name in options_of(init) if name != "device"]
        self.for_lightning, self._for_init = take(of_base, rest), take(of_init, rest)
        self._for_shard = take(of_shard, rest) | {"stage": stage}
        if rest:
            name, known = next(iter(rest)), [*of_shard, *of_init, "state_dict_type", *of_base]
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}."
            raise ArgumentError(f"The strategy has no option {name}. {remedy}")
        if isinstance(timeout := self._for_init.get("timeout"), timedelta):
            self._for_init["timeout"] = timeout = timeout.total_seconds()
        if isinstance(timeout, int | float):
            self.for_lightning["timeout"] = timedelta(seconds=timeout)

    def join(self, device: torch.device, ranks: int) -> None:
        """Adopt the process group that Lightning has made, or has found."""
        world = init(device=device, **self._for_init)
        if world.size != ranks:
            raise ShardwiseError(
                f"Lightning expects {ranks} ranks, but this process is already one of "
                f"{world.size}. Make devices times num_nodes the number of ranks. If Lightning "
                "starts them, call nothing of Shardwise before it has: build a large model in "
                "configure_model() or under fabric.init_module()."
            )

    def construction(self) -> contextlib.AbstractContextManager[None]:
        return sharded_init() if self.stage == 3 else contextlib.nullcontext()

    def split(self, model: nn.Module) -> None:
        """Apply tensor parallelism if it is asked for, unless the user has."""
        if init().tensor_size == 1:
            return
        if not any(map(split_of, model.parameters())):
            traceable = _outermost_traceable(model)
            problem = (
                f"Tensor parallelism needs to know the inputs of {type(model).__name__}. Give it "
                "an example_input_array, or call shardwise.tensor_parallel(...) yourself: in the "
                "setup() or configure_model() hook, or before fabric.setup()."
            )
            if not traceable and not self._has_split:
                raise ArgumentError(problem)
            if not traceable:  # a second model, which may well be small
                warn_once(f"{problem} It is left unsplit.")
            for module in traceable:
                tensor_parallel(module, example_inputs=_example_inputs(module))
        self._has_split = True

    def shard(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Calls on the optimizers then reach the sharded one, so Lightning can keep them."""
        if optimizers:
            shard(model, list(optimizers), **self._for_shard)
        else:
            shard_for_evaluation(model, without_offload(self._for_shard))


def sampler_options() -> dict[str, Any]:
    world = init()
    return {"num_replicas": world.data_size, "rank": world.data_rank}


def _example_inputs(module: nn.Module) -> object:
    """Lightning converts `example_input_array` before it uses it. So must we."""
    like = next((param for param in module.parameters() if param.is_floating_point()), None)
    inputs = getattr(module, "example_input_array", None)
    if like is None:
        return inputs
    device, dtype = like.device, like.dtype
    return map_only(
        Tensor, lambda each: each.to(device, dtype if each.is_floating_point() else None), inputs
    )


def _outermost_traceable(module: nn.Module) -> list[nn.Module]:
    if example_call(module, None) is not None:
        return [module]
    inside = (each for child in module.children() for each in _outermost_traceable(child))
    return list(dict.fromkeys(inside))
