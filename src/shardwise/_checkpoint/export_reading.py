"""Loads a folder of `save_pretrained` or `export` into a model that exists, as a Trainer must."""

import contextlib
import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardwise._checkpoint.conversion import Shape, Step
from shardwise._checkpoint.export_folder import index_name
from shardwise._checkpoint.export_plan import STEMS, steps_of
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.recipe import DIFFUSERS, HEADER, recipe_for
from shardwise._checkpoint.stages import stage
from shardwise._comm.world import current_mesh
from shardwise._errors import CheckpointError
from shardwise._torch.checkpoint import without_compile_wrappers

_BATCH_BYTES = 1 << 30  # each `load_state_dict` visits the whole model


def load_converted(folder: Path, model: nn.Module) -> bool:
    """False, with nothing done, where `load_state_dict` of `model.safetensors` would do.

    Every rank calls it.
    """
    state = ModelState(model)
    recipe, entries = recipe_for(state), state.entries()
    if HEADER in recipe.configurations or not (recipe.conversion or recipe.library == DIFFUSERS):
        return False
    shapes = {n: tuple(entries[n].shape) for n in recipe.names if isinstance(entries[n], Tensor)}
    steps = steps_of(recipe, shapes)
    with contextlib.ExitStack() as stack:
        with stage(current_mesh().all, "load", f"read {folder}", "Use an earlier checkpoint."):
            file_of = _opened(folder, STEMS[recipe.library], stack)
            misfit = _misfit(steps, shapes, file_of)
            if misfit and not file_of.keys() <= entries.keys():  # else they are the model's names
                raise CheckpointError(
                    f"{folder} {misfit}. Build the model with from_pretrained() of that folder."
                )
        if misfit:
            return False
        own = {without_compile_wrappers(n): n for n in state.model.state_dict(keep_vars=True)}
        batch: dict[str, Tensor] = {}
        for step in steps:
            values = [file_of[name].get_tensor(name) for name in step.outputs]
            if step.layout:
                values = step.layout.undo(values, [shapes[name] for name in step.inputs])
            batch.update(zip(map(own.__getitem__, step.inputs), values, strict=True))
            if step is steps[-1] or sum(each.nbytes for each in batch.values()) > _BATCH_BYTES:
                state.model.load_state_dict(batch, strict=False)
                batch = {}
    return True


def _opened(folder: Path, stem: str, stack: contextlib.ExitStack) -> dict[str, Any]:
    """The open file of each weight."""
    from safetensors import safe_open

    paths = list(folder.glob(f"{stem}.safetensors"))
    if not paths and (index := folder / index_name(stem)).exists():
        names = json.loads(index.read_text("utf-8-sig"))["weight_map"].values()
        paths = [folder / name for name in dict.fromkeys(names)]
    files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118


def _misfit(steps: list[Step], shapes: dict[str, Shape], file_of: dict[str, Any]) -> str:
    for inputs, outputs, layout in steps:
        wanted = [view.shape for view in layout.outputs] if layout else [shapes[inputs[0]]]
        for name, shape in zip(outputs, wanted, strict=True):
            if name not in file_of:
                return f"lacks {name}"
            if (found := tuple(file_of[name].get_slice(name).get_shape())) != shape:
                return f"has {name} of shape {found}, and the model needs {shape}"
    return ""
