"""DeepSpeed's files beside a checkpoint: `latest`, which names a tag, and the 16-bit model."""

from collections.abc import Callable
from typing import IO

import torch
from torch import Tensor, nn

from shardwise import CheckpointError
from shardwise import _adapter_api as api

LATEST = "latest"


def find(group: api.Group, load_dir: api.PathLike, tag: object) -> api.Location | None:
    with api.io_step(group, "load_checkpoint", f"read {load_dir}", "Check its file `latest`."):
        folder = api.locate(load_dir)
        if tag is None and (folder / LATEST).size() is not None:
            tag = (folder / LATEST).read().decode("utf-8-sig").strip()
        path = None if tag is None else folder / str(tag)
        if path and any(name.endswith("_model_states.pt") for name in path.listing()):
            raise CheckpointError(
                f"{path} was written by DeepSpeed, whose format Shardwise does not read. Convert "
                "it with its zero_to_fp32.py, and load those weights before initialize()."
            )
    remedy = "Pass the same folder and tag on every rank, on a file system that all hosts share."
    api.require_same(group, "load_checkpoint: tag", [("the tag", str(tag))], remedy)
    return path


def write_on_main(
    group: api.Group, path: api.Location, write: Callable[[IO[bytes]], object]
) -> None:
    """A kill leaves the old file or the new one. No rank returns before it is there."""
    with api.io_step(group, "write a file", f"write {path}", "Choose another folder."):
        if group.rank == 0:
            path.parent.make_folder()
            with path.replacing() as file:
                write(file)


def save_weights(
    group: api.Group, module: nn.Module, folder: api.PathLike, file_name: str, only_trained: bool
) -> None:
    state = module.state_dict(keep_vars=True)
    with api.io_step(group, "save_16bit_model", "save", "Pass a folder and a file name."):
        path = api.locate(folder) / file_name
    if only_trained:
        for name, param in module.named_parameters(remove_duplicate=False):
            if not param.requires_grad:
                state.pop(name, None)
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
    whole = {
        id(tensor): value.to("cpu", tensor.dtype, copy=True)  # not a view of a whole bucket
        for tensor, value in api.whole_values(list(tensors.values()))
        if group.rank == 0
    }
    state.update({name: whole.get(id(value), value) for name, value in state.items()})
    write_on_main(group, path, lambda file: torch.save(state, file))
