"""Private names in the files of `torch.distributed.checkpoint`."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwise._torch.compiler import wrapped_by
from shardwise._torch.conversion import with_other_members

_PACKAGE = "torch.distributed.checkpoint"

# Everything that a `.metadata` pickle names, besides `torch.Size` and dtypes.
METADATA_GLOBALS = {
    f"{_PACKAGE}.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "BytesStorageMetadata",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    f"{_PACKAGE}.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


def storage_info_class() -> Callable[[str, int, int], object]:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo


def _callers(module: str, most: int) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame and (most := most - 1) >= 0:
        if frame.f_globals.get("__name__") == f"{_PACKAGE}.{module}":
            yield frame
        frame = frame.f_back


def called_by_state_dict_helpers() -> bool:
    """Whether `get_state_dict` or a relative is a near caller. They have no hook."""
    return f"{_PACKAGE}.state_dict" in sys.modules and any(_callers("state_dict", 8))


def is_saving_alone() -> bool:
    """Whether the `dcp.save` that is planning has no other rank in its checkpoint."""
    groups = (frame.f_locals.get("distW") for frame in _callers("state_dict_saver", 16))
    return any(group is not None and group.get_world_size() == 1 for group in groups)


def bytes_write_items(name: str) -> list[Any]:
    from torch.distributed.checkpoint.planner_helpers import _create_write_item_for_bytesio

    return [_create_write_item_for_bytesio(name, None)]


def without_wrappers(model: nn.Module) -> nn.Module:
    is_replicated = isinstance(model, DistributedDataParallel | nn.DataParallel)
    wrapped = model._modules.get("module" if is_replicated else "_orig_mod")
    return model if wrapped is None else without_wrappers(wrapped)


def as_if_never_compiled(model: nn.Module) -> nn.Module:
    """For reading: a module with the same tensors, and no `_orig_mod` in its submodules' names."""
    model = wrapped_by(model) or model
    children = {
        name: None if child is None else as_if_never_compiled(child)
        for name, child in model._modules.items()
    }
    return model if children == model._modules else with_other_members(model, {}, children)


def without_compile_wrappers(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
