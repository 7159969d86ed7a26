"""Gets a model out, as files that need no Shardwise: from the ranks, or from a checkpoint."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from shardwise._checkpoint.export_folder import ExportFolder
from shardwise._checkpoint.folder import PathLike, checked_path, explaining_os_errors
from shardwise._checkpoint.manifest import damaged
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.recipe import Recipe, recipe_for
from shardwise._checkpoint.safetensors_files import Spec
from shardwise._checkpoint.stages import stage
from shardwise._comm.agreement import require_same
from shardwise._comm.world import world_group
from shardwise._params.inspection import exact_dtype, whole_values
from shardwise._torch.checkpoint import without_compile_wrappers

_REMEDY = "Free some space or choose a writable folder."


def export(path: PathLike, model: nn.Module, *, dtype: torch.dtype | None = None) -> None:
    """Write safetensors files, and a Hugging Face model's configuration. Every rank calls it.

    Of a PEFT model it writes the active adapter alone.

    Args:
        dtype: For floating-point tensors. By default, weights that have fp32 masters are fp32.
    """
    group = world_group()
    together = functools.partial(stage, group, "export", f"export to {path}")
    with together("Check the state_dict() methods of the model."):
        state = ModelState(model)
        state.require_values()
        recipe = recipe_for(state)
        entries = {name: tensor for tensor, tied in state.tensors.items() for name in tied}
        entries |= {name: value for name, (_, value) in state.others.items()}
        entries = {name: entries[name] for name in recipe.names.values()}
        tensors: dict[Tensor, list[str]] = {}
        for name, value in entries.items():
            if isinstance(value, Tensor):
                tensors.setdefault(value, []).append(name)
        specs = {
            name: Spec(tuple(tensor.shape), exact_dtype(tensor))
            for tensor, tied in tensors.items()
            for name in tied
        }
        folder = ExportFolder(checked_path(path), recipe, specs, dtype)
    facts = [("dtype", str(dtype))]
    facts += [(name, repr(specs.get(name))) for name in entries if name not in state.others]
    require_same(group, "export", facts, "Pass the same model and dtype on every rank.")

    writes = group.rank == 0
    with contextlib.ExitStack() as stack:
        with together(_REMEDY):
            if writes:
                stack.enter_context(folder.writing())
                for name in filter(state.others.__contains__, entries):
                    folder.add(name, entries[name])
        for tensor, value in whole_values([each for each in state.tensors if each in tensors]):
            with together(_REMEDY):
                for name in tensors[tensor] if writes else ():
                    folder.add(name, value)
        with together(_REMEDY):
            stack.close()


def export_checkpoint(
    reader: Reader, path: Path, dtype: torch.dtype | None, report: Callable[[int, int], None]
) -> None:
    """In one process, one tensor at a time. `report` gets the bytes just done, and their total."""
    # With no model to go by, any tensor outside an optimizer's state may be a weight.
    weights = [key for key, entry in reader.entries.items() if entry.dtype and "state" not in key]
    root = reader.model_key({without_compile_wrappers(str(key[-1])) for key in weights})
    keys = {without_compile_wrappers(str(name)): (*root, name) for name in reader.children(root)}
    if not root:  # the model's entries lie among whatever else was saved
        keys = {name: key for name, key in keys.items() if key in reader.entries}
    recipe = Recipe.parse(
        reader.manifest.export if reader.manifest else {"names": {n: n for n in keys}}
    )
    if recipe is None or not keys.keys() >= set(recipe.names.values()):
        raise damaged(reader.path, "has a manifest that does not describe its weights")
    keys = {name: keys[name] for name in recipe.names.values()}
    specs = {
        name: Spec(entry.shape, entry.dtype)
        for name, key in keys.items()
        if (entry := reader.entries.get(key)) and entry.dtype
    }
    folder, total = ExportFolder(path, recipe, specs, dtype), sum(s.nbytes for s in specs.values())
    with explaining_os_errors(f"export to {path}", _REMEDY), folder.writing():
        for name, key in keys.items():
            folder.add(name, reader.read(key))
            report(specs[name].nbytes if name in specs else 0, total)
