"""Gets a model out, as files that need no Shardwise: from the ranks, or from a checkpoint."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from shardwise._checkpoint.export_folder import ExportFolder
from shardwise._checkpoint.export_plan import Spec, Task, UnfitConversion
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.manifest import damaged
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.recipe import Recipe, recipe_for, with_format_1_conversion
from shardwise._checkpoint.stages import explaining_os_errors, stage
from shardwise._checkpoint.storage import PathLike, locate
from shardwise._comm.agreement import digest, require_same
from shardwise._comm.world import current_mesh
from shardwise._log import warn_once
from shardwise._params.access import exact_dtype, whole_values
from shardwise._params.init.meta import share_initial_values
from shardwise._torch.checkpoint import without_compile_wrappers

_REMEDY = "Choose a writable folder, or try again."


def export(path: PathLike, model: nn.Module, *, dtype: torch.dtype | None = None) -> None:
    """Write safetensors files to a folder or URL. Every rank calls it.

    A transformers or diffusers model gets the files of its `save_pretrained`. Of a PEFT model it
    writes the active adapter alone.

    Args:
        dtype: For floating-point tensors. By default, weights that have fp32 masters are fp32.
    """
    group = current_mesh().all
    together = functools.partial(stage, group, "export", f"export to {path}")
    with together("Check the state_dict() methods of the model."):
        state = ModelState(model)
        state.require_values()
        recipe = recipe_for(state)
        wanted = set(recipe.names.values())
        entries = {name: value for name, value in state.entries().items() if name in wanted}
        specs = {
            name: Spec(tuple(value.shape), exact_dtype(value))
            for name, value in entries.items()
            if isinstance(value, Tensor)
        }
        folder = ExportFolder(locate(path), recipe, specs, dtype)
        passes = folder.plan.passes()
    facts = [("dtype", str(dtype))]
    facts += [(name, repr(specs.get(name))) for name in entries if name not in state.others]
    # What a hook makes may differ among the ranks, and the first rank's is written.
    shared = [[name for t in tasks for name in t.step.inputs] for tasks in passes]
    shared = [[name for name in names if name not in state.others] for names in shared]
    facts += [("the order of the exported weights", digest([*filter(None, shared)]))]
    require_same(group, "export", facts, "Pass the same model and dtype on every rank.")
    share_initial_values("export", state.model)
    if recipe.caveat:
        warn_once(recipe.caveat)

    writes = group.rank == 0
    with contextlib.ExitStack() as stack:
        with together(_REMEDY):
            if writes:
                others = {name: value for name, value in entries.items() if name not in specs}
                stack.enter_context(folder.writing(others))
        ready: list[tuple[Task, list[Tensor]]] = []

        def write_ready() -> None:
            for task, inputs in ready if writes else ():
                folder.write(task, inputs)
            ready.clear()

        for tasks, names in zip(passes, shared, strict=True):
            values = _gathered([entries[name] for name in names])
            for task in tasks:
                inputs = task.step.inputs
                ready += [
                    (task, [entries[n] if n in state.others else next(values) for n in inputs])
                ]
                if not state.others.keys() >= set(inputs):  # the other ranks have this task too
                    with together(_REMEDY):
                        write_ready()
        with together(_REMEDY):
            write_ready()
            stack.close()


def _gathered(tensors: list[Tensor]) -> Iterator[Tensor]:
    """The whole value of each. One that comes twice, as a tied weight may, is gathered once."""
    uses, held = Counter(tensors), {}
    values = whole_values(list(uses))
    for tensor in tensors:
        if tensor not in held:
            held[tensor] = next(values)[1]
        uses[tensor] -= 1
        yield held[tensor] if uses[tensor] else held.pop(tensor)


def export_checkpoint(
    reader: Reader, path: Location, dtype: torch.dtype | None, report: Callable[[int, int], None]
) -> Recipe:
    """In one process, a step at a time. `report` gets the bytes just done, and their total."""
    # With no model to go by, any tensor outside an optimizer's state may be a weight.
    weights = [key for key, entry in reader.entries.items() if entry.dtype and "state" not in key]
    root = reader.model_key({without_compile_wrappers(str(key[-1])) for key in weights})
    keys = {without_compile_wrappers(str(name)): (*root, name) for name in reader.children(root)}
    if not root:  # the model's entries lie among whatever else was saved
        keys = {name: key for name, key in keys.items() if key in reader.entries}
    recipe = Recipe.parse(
        reader.manifest.export if reader.manifest else {"names": {n: n for n in keys}}
    )
    unfit = damaged(reader.path, "has a manifest that does not describe its weights")
    if recipe is None or not keys.keys() >= set(recipe.names.values()):
        raise unfit
    keys = {name: keys[name] for name in recipe.names.values()}
    specs = {
        name: Spec(entry.shape, entry.dtype)
        for name, key in keys.items()
        if (entry := reader.entries.get(key)) and entry.dtype
    }
    if not recipe.library:
        recipe = with_format_1_conversion(recipe, {name: s.shape for name, s in specs.items()})
    try:
        folder = ExportFolder(path, recipe, specs, dtype)
    except UnfitConversion:
        raise unfit from None
    tasks = [task for each in folder.plan.passes() for task in each]
    sizes = [sum(spec.nbytes for spec in task.specs.values()) for task in tasks]
    total = sum(sizes)
    with explaining_os_errors(f"export to {path}", _REMEDY):
        others = {name: reader.read(key) for name, key in keys.items() if name not in specs}
        with folder.writing(others):
            for task, size in zip(tasks, sizes, strict=True):
                folder.write(task, [reader.read(keys[name]) for name in task.step.inputs])
                report(size, total)
    return recipe
