"""Lightning's checkpoints as Shardwise folders, for `state_dict_type="sharded"`."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import CheckpointError, load, save
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh

StateDict = dict[str, Any]
_REST = "lightning"  # the key in a folder's `extra`


def together(doing: str, path: api.PathLike) -> contextlib.AbstractContextManager[None]:
    """An error on one rank is raised on all, so that none is left waiting."""
    remedy = "Check the path, and that the checkpoint holds only what can be pickled."
    return api.io_step(
        current_mesh().all, f"{doing} a Lightning checkpoint", f"{doing} {path}", remedy
    )


def is_folder(path: api.PathLike) -> bool:
    return "://" not in str(path) and api.locate(path).is_folder()


def require_plain_io(path: api.PathLike, checkpoint_io: object, storage_options: object) -> None:
    if "://" in str(path) or type(checkpoint_io) is not TorchCheckpointIO or storage_options:
        raise ArgumentError(
            "Sharded checkpoints go straight to a folder that all ranks share. For a URL, a "
            "CheckpointIO plug-in or storage_options, use state_dict_type='full'."
        )


def save_folder(
    path: api.PathLike, model: nn.Module, optimizers: Sequence[Optimizer], rest: StateDict
) -> None:
    """`rest` is pickled as Lightning would pickle it, since it may hold any hyperparameter."""
    group, stream = current_mesh().all, io.BytesIO()
    with together("save", path):
        torch.save(rest if group.rank == 0 else None, stream)
    # Rank 0's copy is saved, as in Lightning's own file.
    packed = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    size = group.all_gather_object("share a Lightning checkpoint", len(packed))[0]
    packed = packed if group.rank == 0 else packed.new_empty(size)
    group.broadcast("share a Lightning checkpoint", packed, 0).wait()
    with _named_when_complete(path) as folder:
        save(folder, model, list(optimizers), extra={_REST: packed})


@contextlib.contextmanager
def _named_when_complete(path: api.PathLike) -> Iterator[api.PathLike]:
    """Lightning would resume from an interrupted `last.ckpt` or `hpc_ckpt_2.ckpt`."""
    group, new = current_mesh().all, None
    with together("save", path):
        if group.rank == 0 and not (final := Path(str(api.locate(path)))).exists():
            new = final
    if (new := group.all_gather_object("find a Lightning checkpoint", new)[0]) is None:
        yield path
        return
    staged = api.new_staging_folder(group, new.parent) / new.name
    yield staged
    with together("save", path):
        if group.rank == 0:
            api.publish(staged, new)


def read_rest(path: api.PathLike, weights_only: bool | None) -> StateDict:
    with together("read", path):
        extra = api.read_extra(path)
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
    path: api.PathLike, model: nn.Module, optimizers: Sequence[Optimizer], strict: bool
) -> None:
    with isolate_rng():  # as after loading a file
        load(path, model, list(optimizers), strict=strict)
