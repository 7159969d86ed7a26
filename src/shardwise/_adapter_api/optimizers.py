"""Optimizers and gradients."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._checkpoint.optimizer_state import _nothing
from shardwise._comm.signal_handlers import minding_signal_handlers
from shardwise._comm.world import current_mesh
from shardwise._engine.engine import engines_of
from shardwise._engine.optimizer import ShardedOptimizer, _Link, sharded_form
from shardwise._optim.captured_state import take_entries
from shardwise._optim.state_dict import gather_whole, load_whole, save_whole, whole_state_dict
from shardwise._optim.swap import REDIRECTED, parameters
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.access import full_state_dict
from shardwise._settings import Settings

StateDict = dict[str, Any]
Owner = nn.Module | Optimizer  # of parameters


def whole_weights(model: nn.Module) -> StateDict:
    """On rank 0. The others get their own state dict, so that hooks find the same keys."""
    with minding_signal_handlers():
        return full_state_dict(model, main_only=True) or model.state_dict(keep_vars=True)


def _adapter_of(optimizer: Optimizer) -> OptimizerAdapter | None:
    if (sharded := sharded_form(optimizer)) is None:
        return None
    sharded._engine.require_current()
    return next(a for a in sharded._engine.adapters if optimizer in (sharded, a.optimizer))


def whole_optimizer_state(optimizer: Optimizer) -> StateDict:
    """What the plain optimizer's `state_dict` would be, on rank 0. Every rank calls it."""
    if (adapter := _adapter_of(optimizer)) is None:
        return optimizer.state_dict()
    return whole_state_dict(current_mesh().all, adapter)


def load_optimizer_state(optimizer: Optimizer, saved: StateDict) -> None:
    if adapter := _adapter_of(optimizer):
        load_whole(adapter, saved)
    else:
        optimizer.load_state_dict(saved)


def settings_of(optimizer: ShardedOptimizer) -> Settings:
    """The options of `shard` that are in force."""
    return optimizer._engine.settings


def finish_gradient_sync(optimizer: ShardedOptimizer, label: str) -> None:
    """Reduce what `no_sync` has left unreduced. Every rank calls it."""
    optimizer._engine.require_current()
    optimizer._engine.gradients.finish_sync(label)


def held_by(owners: Iterable[Owner]) -> set[int]:
    """The ids of their parameters."""
    return {
        id(param)
        for each in owners
        for param in (each.parameters() if isinstance(each, nn.Module) else parameters(each))
    }


def connected_to(params: set[int], owners: Iterable[Owner]) -> set[Owner]:
    """Those that hold one of these parameters, or share one with such an owner, and so on."""
    held = {each: held_by([each]) for each in owners}
    found: set[Owner] = set()
    while more := [each for each in held if each not in found and held[each] & params]:
        found.update(more)
        params = params.union(*(held[each] for each in more))
    return found


def redirected_methods(optimizer: Optimizer) -> dict[str, Any]:
    """The methods that `shard` has set on a user's optimizer, which lead to the sharded one."""
    return {name: vars(optimizer)[name] for name in REDIRECTED if name in vars(optimizer)}


# ZeRO stage 1 under a DDP wrapper, around one plain optimizer.


def shard_state_only(
    sharded: ShardedOptimizer, plain: Optimizer, process_group: dist.ProcessGroup | None
) -> tuple[int, int]:
    """Initialise `sharded`, which averages no gradients. Returns its rank and its group's size."""
    sharded._shard(plain, Settings(stage=1, average_gradients=False), process_group)
    return sharded._engine.group.rank, sharded._engine.group.size


def step_with(sharded: ShardedOptimizer, closure: Any, options: dict[str, Any]) -> Any:
    """For a subclass's `step`. `options` go to the plain optimizer's."""
    (adapter,) = sharded._engine.adapters
    adapter.step_options = options
    try:
        return sharded._step(closure)
    finally:
        adapter.step_options = {}


def gather_state(sharded: ShardedOptimizer, to: int) -> dict[Tensor, StateDict] | None:
    """Each parameter's full state on rank `to`, and None on the others. Every rank calls it."""
    sharded._engine.require_current()
    return gather_whole(sharded._engine.group, sharded._engine.adapters[0], to)


def plain_state_dict(sharded: ShardedOptimizer, state: dict[Tensor, StateDict]) -> StateDict:
    """The result of `gather_state`, in the format of the plain optimizer's `state_dict`."""
    return save_whole(sharded._engine.adapters[0], state)


# Optimizers that an adapter wraps.


def no_sync_if_free(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """`no_sync` where it costs no memory: at stage 1, whose gradients are whole in any case."""
    engine = next(engines_of(model.parameters()), None)
    if engine and engine.settings.stage == 1:
        return engine.gradients.no_sync()
    return contextlib.nullcontext()


def link_of(optimizer: Optimizer) -> object:
    """What a wrapper must have as `_sharded`, for `sharded_form` to see through it."""
    if isinstance(optimizer, ShardedOptimizer):
        return _Link(optimizer)
    return getattr(optimizer, "_sharded", None)


def is_replaced(optimizer: Optimizer) -> bool:
    """Whether its parameters have since been sharded with another one."""
    return (sharded := sharded_form(optimizer)) is not None and sharded._engine.retired


def gives_shards(optimizer: Optimizer) -> bool:
    """Whether its `state_dict()` does. Not while `save` or `load` asks what a wrapper adds."""
    is_silenced = vars(optimizer).get("state_dict") is _nothing
    return sharded_form(optimizer) is not None and not is_silenced


def make_plain(optimizer: Optimizer) -> None:
    """Drop a sharded optimizer's state and ties to the engine, so that `shard` takes it anew."""
    for name in (*REDIRECTED, "_sharded"):
        vars(optimizer).pop(name, None)
    take_entries(optimizer, parameters(optimizer))
