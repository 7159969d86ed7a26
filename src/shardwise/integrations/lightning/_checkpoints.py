"""Lightning's checkpoints: its usual file with whole tensors, or one of our folders."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._checkpoint.folder import PathLike
from shardwise._checkpoint.load import load
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.optimizer_state import OPTIMIZER, OptimizerState
from shardwise._checkpoint.parts import Part
from shardwise._checkpoint.rank_state import EXTRA
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.save import save
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.values import decode
from shardwise._comm.agreement import gather_values
from shardwise._comm.world import init, world_group
from shardwise._engine.lending import parameters
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.rule import Rule
from shardwise._engine.whole_state import load_whole, save_whole
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._memory import dense_strides
from shardwise._params.inspection import full_state_dict
from shardwise._params.slot import slot_of

StateDict = dict[str, Any]
_REST = "lightning"  # the key in a folder's `extra`


def together(doing: str, path: PathLike) -> contextlib.AbstractContextManager[None]:
    """For a step that may fail on one rank, while the others would wait."""
    remedy = "Check the path, and that the checkpoint holds only what can be pickled."
    return stage(world_group(), f"{doing} a Lightning checkpoint", f"{doing} {path}", remedy)


# One file.


def whole_weights(model: nn.Module) -> StateDict:
    """On rank 0. The others get their own state dict, so that hooks find the same keys."""
    return full_state_dict(model, main_only=True) or model.state_dict(keep_vars=True)


def _rule_of(optimizer: Optimizer) -> Rule | None:
    if (sharded := sharded_form(optimizer)) is None:
        return None
    sharded._engine.require_current()
    return next(rule for rule in sharded._engine.rules if optimizer in (sharded, rule.optimizer))


def whole_optimizer_state(optimizer: Optimizer) -> StateDict:
    """What the plain optimizer's `state_dict` would be, on rank 0. Every rank calls it."""
    if (rule := _rule_of(optimizer)) is None:
        return optimizer.state_dict()
    params = parameters(rule.optimizer)
    numbered = ModelState(nn.ParameterList(params))
    items, values = OptimizerState(rule.optimizer, numbered).contents(init().rank)
    shares: list[StateDict] = [{} for _ in params]
    for key, value in [*((item.keys[0], item) for item in items), *values.items()]:
        if key[:2] == (OPTIMIZER, "state"):
            shares[int(key[2])][str(key[3])] = value
    whole = {param: _joined(param, share) for param, share in zip(params, shares, strict=True)}
    return save_whole(rule, {param: state for param, state in whole.items() if state})


def _joined(param: Tensor, share: StateDict) -> StateDict:
    """One parameter's state, from what each rank would write to a folder."""
    for name, item in share.items():
        if not isinstance(item, bytes):  # pickling a view would send all that is behind it
            parts = [Part(offsets, each.to("cpu", copy=True)) for offsets, each in item.parts]
            share[name] = item._replace(parts=parts)
    by_rank = gather_values(world_group(), "gather optimizer state", share, 0)
    share.clear()
    state: StateDict = {}
    for name, item in (entry for theirs in by_rank for entry in theirs.items()):
        if isinstance(item, bytes):
            state[name] = decode(io.BytesIO(item))
            continue
        if name not in state:
            state[name] = _blank(param, item.shape, item.dtype)
        for part in item.parts:
            places = zip(part.offsets, part.values.shape, strict=True)
            state[name][tuple(slice(first, first + size) for first, size in places)] = part.values
    return state


def _blank(param: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Fused kernels take state to have its parameter's strides."""
    blank, slot = torch.empty(shape, dtype=dtype, device="cpu"), slot_of(param)
    return blank.as_strided(
        shape, slot.strides if slot and slot.shape == shape else dense_strides(blank)
    )


def load_optimizer_state(optimizer: Optimizer, saved: StateDict) -> None:
    if rule := _rule_of(optimizer):
        load_whole(rule, saved)
    else:
        optimizer.load_state_dict(saved)


# A folder.


def is_folder(path: PathLike) -> bool:
    return Path(path).is_dir()


def require_plain_io(path: PathLike, checkpoint_io: object, storage_options: object) -> None:
    if "://" in str(path) or type(checkpoint_io) is not TorchCheckpointIO or storage_options:
        raise ArgumentError(
            "Sharded checkpoints go straight to a folder that all ranks share. For a URL, a "
            "CheckpointIO plug-in or storage_options, use state_dict_type='full'."
        )


def save_folder(
    path: PathLike, model: nn.Module, optimizers: Sequence[Optimizer], rest: StateDict
) -> None:
    """`rest` is pickled as Lightning would pickle it, since it may hold any hyperparameter."""
    group, stream = world_group(), io.BytesIO()
    with together("save", path):
        torch.save(rest if group.rank == 0 else None, stream)
    # Rank 0's counts, as in a file.
    packed = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    size = group.meet("share a Lightning checkpoint", len(packed))[0]
    packed = packed if group.rank == 0 else packed.new_empty(size)
    group.broadcast("share a Lightning checkpoint", packed, 0).wait()
    save(path, model, list(optimizers), extra={_REST: packed})


def read_rest(path: PathLike, weights_only: bool | None) -> StateDict:
    with together("read", path):
        extra = Reader(path).read((EXTRA,))
        if not isinstance(extra, dict) or _REST not in extra:
            raise CheckpointError(
                f"{path} was not saved through Lightning. Use shardwise.load(path, model)."
            )
        stream = io.BytesIO(_bytes_of(extra[_REST]))
        rest: StateDict = torch.load(stream, map_location="cpu", weights_only=weights_only)
    return rest


def _bytes_of(packed: Tensor) -> bytearray:
    buffer = bytearray(len(packed))
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(packed)
    return buffer


def load_folder(
    path: PathLike, model: nn.Module, optimizers: Sequence[Optimizer], strict: bool
) -> None:
    with isolate_rng():  # as after loading a file
        load(path, model, list(optimizers), strict=strict)
