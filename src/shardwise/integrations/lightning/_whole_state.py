"""Weights and optimizer state as one process would hold them, for Lightning's usual file."""

import io
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.optimizer_state import OPTIMIZER, OptimizerState
from shardwise._checkpoint.parts import Part, is_first_holder
from shardwise._checkpoint.values import decode
from shardwise._comm.agreement import gather_values
from shardwise._comm.signal_handlers import minding_signal_handlers
from shardwise._comm.world import current_mesh, init
from shardwise._engine.optimizer import sharded_form
from shardwise._memory.elements import dense_strides
from shardwise._optim.plain_data import Unpacker
from shardwise._optim.state_dict import entries_on_cpu, load_whole, save_whole
from shardwise._optim.state_tables import OWN_STATE, tables_of
from shardwise._optim.strategies import WholeTensorUpdate
from shardwise._optim.swap import parameters
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.access import full_state_dict
from shardwise._params.param import stored_param

StateDict = dict[str, Any]


def whole_weights(model: nn.Module) -> StateDict:
    """On rank 0. The others get their own state dict, so that hooks find the same keys."""
    with minding_signal_handlers():
        return full_state_dict(model, main_only=True) or model.state_dict(keep_vars=True)


def _rule_of(optimizer: Optimizer) -> OptimizerAdapter | None:
    if (sharded := sharded_form(optimizer)) is None:
        return None
    sharded._engine.require_current()
    return next(
        adapter for adapter in sharded._engine.adapters if optimizer in (sharded, adapter.optimizer)
    )


def whole_optimizer_state(optimizer: Optimizer) -> StateDict:
    """What the plain optimizer's `state_dict` would be, on rank 0. Every rank calls it."""
    if (adapter := _rule_of(optimizer)) is None:
        return optimizer.state_dict()
    params = parameters(adapter.optimizer)
    if isinstance(adapter.strategy, WholeTensorUpdate):
        return _from_owners(adapter)
    numbered = ModelState(nn.ParameterList(params))
    items, values = OptimizerState(adapter.optimizer, numbered).contents(init().rank)
    shares: list[StateDict] = [{} for _ in params]
    for key, value in [*((item.keys[0], item) for item in items), *values.items()]:
        if key[:2] == (OPTIMIZER, "state"):
            shares[int(key[2])][str(key[3])] = value
    whole = {param: _joined(param, share) for param, share in zip(params, shares, strict=True)}
    return save_whole(
        adapter, {param: {OWN_STATE: state} for param, state in whole.items() if state}
    )


def _from_owners(adapter: OptimizerAdapter) -> StateDict:
    tables = tables_of(adapter.optimizer)
    whole: dict[Tensor, StateDict] = {}
    for sparam in adapter.groups():
        own = entries_on_cpu(tables, sparam.key) if is_first_holder(sparam, None) else {}
        by_rank = gather_values(current_mesh().all, "gather optimizer state", own, 0)
        whole[sparam.key] = next(filter(None, by_rank), {})
    return save_whole(adapter, whole) if init().is_main else {"state": {}, "param_groups": []}


def _joined(param: Tensor, share: StateDict) -> StateDict:
    """One parameter's state, from what each rank would write to a folder."""
    for name, item in share.items():
        if not isinstance(item, bytes):  # pickling a view would send all that is behind it
            parts = [Part(offsets, each.to("cpu", copy=True)) for offsets, each in item.parts]
            share[name] = item._replace(parts=parts)
    by_rank = gather_values(current_mesh().all, "gather optimizer state", share, 0)
    share.clear()
    state: StateDict = {}
    for name, item in (entry for theirs in by_rank for entry in theirs.items()):
        if isinstance(item, bytes):
            state[name] = Unpacker(frozenset()).unpack(decode(io.BytesIO(item)))
            continue
        if name not in state:
            state[name] = _blank(param, item.shape, item.dtype)
        for part in item.parts:
            places = zip(part.offsets, part.values.shape, strict=True)
            state[name][tuple(slice(first, first + size) for first, size in places)] = part.values
    return state


def _blank(param: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Fused kernels take state to have its parameter's strides."""
    blank, sparam = torch.empty(shape, dtype=dtype, device="cpu"), stored_param(param)
    return blank.as_strided(
        shape, sparam.strides if sparam and sparam.shape == shape else dense_strides(blank)
    )


def load_optimizer_state(optimizer: Optimizer, saved: StateDict) -> None:
    if adapter := _rule_of(optimizer):
        load_whole(adapter, saved)
    else:
        optimizer.load_state_dict(saved)
