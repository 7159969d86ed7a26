"""Lightning's checkpoints as folders of ours, and failures that all ranks must hear of."""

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

from shardwise._checkpoint.load import load
from shardwise._checkpoint.rank_state import EXTRA
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.save import save
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.staging import new_staging_folder, publish
from shardwise._checkpoint.storage import PathLike, locate
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, CheckpointError

StateDict = dict[str, Any]
_REST = "lightning"  # the key in a folder's `extra`


def together(doing: str, path: PathLike) -> contextlib.AbstractContextManager[None]:
    """For a step that may fail on one rank, while the others would wait."""
    remedy = "Check the path, and that the checkpoint holds only what can be pickled."
    return stage(current_mesh().all, f"{doing} a Lightning checkpoint", f"{doing} {path}", remedy)


def is_folder(path: PathLike) -> bool:
    return "://" not in str(path) and locate(path).is_folder()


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
    group, stream = current_mesh().all, io.BytesIO()
    with together("save", path):
        torch.save(rest if group.rank == 0 else None, stream)
    # Rank 0's counts, as in a file.
    packed = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    size = group.all_gather_object("share a Lightning checkpoint", len(packed))[0]
    packed = packed if group.rank == 0 else packed.new_empty(size)
    group.broadcast("share a Lightning checkpoint", packed, 0).wait()
    with _named_when_complete(path) as folder:
        save(folder, model, list(optimizers), extra={_REST: packed})


@contextlib.contextmanager
def _named_when_complete(path: PathLike) -> Iterator[PathLike]:
    """Lightning would resume from an interrupted `last.ckpt` or `hpc_ckpt_2.ckpt`."""
    group, new = current_mesh().all, None
    with together("save", path):
        if group.rank == 0 and not (final := Path(str(locate(path)))).exists():
            new = final
    if (new := group.all_gather_object("find a Lightning checkpoint", new)[0]) is None:
        yield path
        return
    staged = new_staging_folder(group, new.parent) / new.name
    yield staged
    with together("save", path):
        if group.rank == 0:
            publish(staged, new)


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
