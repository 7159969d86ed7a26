"""Gets a model out, as files that need no Shardwise: from the ranks, or from a checkpoint."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from shardwise._checkpoint.folder import PathLike, explaining_os_errors
from shardwise._checkpoint.manifest import damaged
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.recipe import Recipe, recipe_for
from shardwise._checkpoint.safetensors_files import Export, Spec
from shardwise._checkpoint.save import checked_path
from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.world import world_group
from shardwise._params.inspection import exact_dtype, whole_values

_REMEDY = "Free some space or choose a writable folder."


def export(path: PathLike, model: nn.Module, *, dtype: torch.dtype | None = None) -> None:
    """Write safetensors files, and a Hugging Face model's configuration. Every rank calls it.

    Of a PEFT model it writes the adapter alone.

    Args:
        dtype: For floating-point tensors. By default, weights that have fp32 masters are fp32.
    """
    group = world_group()

    @contextlib.contextmanager
    def together() -> Iterator[None]:
        with failing_together(group, "export"), explaining_os_errors(f"export to {path}", _REMEDY):
            yield

    with together():
        state = ModelState(model)
        state.require_values()
        recipe = recipe_for(state)
        specs = {
            n: Spec(tuple(t.shape), exact_dtype(t))
            for t, names in state.tensors.items()
            for n in names
        }
        files = Export(checked_path(path), recipe, specs, dtype)
    facts = [(name, repr(specs[name])) for name in recipe.names.values()]
    require_same(group, "export", facts, "Pass the same model on every rank.")
    wanted = set(recipe.names.values())
    tensors = [tensor for tensor, names in state.tensors.items() if wanted.intersection(names)]
    with contextlib.ExitStack() as stack:
        with together():
            if group.rank == 0:
                stack.enter_context(files.writing())
        for tensor, value in whole_values(tensors):
            with together():
                for name in filter(files.wants, state.tensors[tensor]):
                    files.add(name, value)
        with together():
            stack.close()


def export_checkpoint(
    reader: Reader, folder: Path, dtype: torch.dtype | None, advance: Callable[[int], None]
) -> None:
    """In one process, holding one tensor at a time."""
    root = reader.model_key()
    entries = {str(name): reader.entries.get((*root, name)) for name in reader.children(root)}
    specs = {
        name: Spec(entry.shape, entry.dtype)
        for name, entry in entries.items()
        if entry and entry.dtype
    }
    recipe = Recipe({name: name for name in specs}, {})
    if reader.manifest:
        recipe = Recipe(
            *(reader.manifest.export.get(field) for field in ("names", "configurations"))
        )  # type: ignore[arg-type]
        if not recipe.is_well_formed() or not specs.keys() >= set(recipe.names.values()):
            raise damaged(reader.path, "has a manifest that does not describe its weights")
    files = Export(folder, recipe, specs, dtype)
    with explaining_os_errors(f"export to {folder}", _REMEDY), files.writing():
        for name, spec in specs.items():
            if files.wants(name):
                files.add(name, reader.read((*root, name)))
            advance(spec.nbytes)
