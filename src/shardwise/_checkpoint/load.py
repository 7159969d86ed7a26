"""`load`: everything is verified and compared, on all ranks, before anything is changed."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._checkpoint.background import finish_background_save
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.metadata import METADATA
from shardwise._checkpoint.model_state import ModelLoad, ModelState
from shardwise._checkpoint.optimizer_load import OptimizerLoad
from shardwise._checkpoint.optimizer_state import OptimizerState
from shardwise._checkpoint.rank_state import RankLoad, stream_leaders
from shardwise._checkpoint.reader import AlteredError, Reader
from shardwise._checkpoint.runs import found_altered, history_of, note_time
from shardwise._checkpoint.stages import stage, without_collections
from shardwise._checkpoint.storage import LocalPath, PathLike, locate
from shardwise._comm.group import Group
from shardwise._comm.world import current_mesh
from shardwise._engine.model_hooks import before_load
from shardwise._errors import CheckpointError
from shardwise._log import warn
from shardwise._params.init.meta import give_memory
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import finish_writes

_MOST_LISTED = 8


@torch.inference_mode(False)  # or the optimizer could not update the state that is made here
def load(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: object = None,
    strict: bool = True,
) -> Any:
    """Load our or FSDP2's checkpoint, of any layout, and return its `extra`. Every rank calls it.

    Args:
        extra: Laid out as for `save`. Objects in it with `load_state_dict()` are restored, and
            stand in the result in place of their states.
        strict: If False, load what fits and log the rest.
    """
    mesh = current_mesh()
    group, world = mesh.all, mesh.world
    remedy = "Check the state_dict() methods of the model and the optimizer."
    with stage(group, "load", "prepare to load", remedy):
        finish_background_save()
        folder, state = locate(path), ModelState(model)
        optimizers = OptimizerState(optimizer, state, group)
    reader, leaders = _verified(group, folder), stream_leaders(group, world)
    # The garbage of `torch.load`, or of a URL's driver, may hold the memory of what was read.
    reads_in_place = reader.manifest and isinstance(folder, LocalPath)
    in_bulk = without_collections if reads_in_place else contextlib.nullcontext
    remedy = "Check that it was saved from this model and optimizer, and these kinds of extra."
    with stage(group, "load: match", f"load {folder}", remedy), in_bulk():
        weights = ModelLoad(state, reader)
        fitting = set(weights.sources)
        states = OptimizerLoad(optimizers, reader, fitting)
        own = RankLoad(reader, group, world, state, extra, leaders)
        _report(folder, weights.problems + states.problems + own.problems, strict)
    # First, since only the objects themselves can tell whether their states fit.
    with stage(group, "load: extra", f"restore extra from {folder}", remedy):
        own.restore_objects()

    runtime.reshard_all()
    before_load(state.model)
    give_memory(state.model, world.device, shard_over=mesh)
    remedy = "The model is partly loaded; load a checkpoint again before using it."
    with stage(group, "load: weights", f"load the weights from {folder}", remedy), in_bulk():
        written = weights.fill()
    finish_writes(written)
    with stage(group, "load: the rest", f"finish loading {folder}", remedy), in_bulk():
        weights.restore_others()
        states.apply()
        own.apply(fitting)
    for store in dict.fromkeys(member.store for member in optimizers.members if member.store):
        store.flush()
    history_of(state.model).note_load(reader.manifest)
    if reader.manifest:
        note_time(reader.manifest.created_ns)
    return own.extra


def _verified(group: Group, folder: Location) -> Reader:
    doing, remedy = f"read {folder}", "Check that every rank may read the folder."
    with stage(group, "load: open", doing, remedy), without_collections():
        reader = Reader(folder)
    if len(set(group.all_gather_object("load: compare", reader.identity))) > 1:
        raise CheckpointError(
            f"The ranks see different checkpoints at {folder}. Pass the same path on every rank, "
            "on a file system that all hosts share."
        )
    # By their numbers, so that on the same layout a rank verifies the file that it will read.
    names = sorted(reader.files.keys() - {METADATA}, key=lambda name: (len(name), name))
    try:
        with stage(group, "load: verify", doing, remedy):
            for name in names[group.rank :: group.size]:
                reader.verify(name)
    except AlteredError:
        found_altered.add((folder, reader.save_id))
        raise
    return reader


def _report(folder: Location, problems: list[str], strict: bool) -> None:
    if problems and strict:
        more = len(problems) - _MOST_LISTED
        listed = "; ".join(problems[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")
        raise CheckpointError(
            f"{folder} does not fit: {listed}. Nothing was loaded. Build what was saved, or "
            "pass strict=False to load the rest."
        )
    if problems:
        warn(f"Not loaded from {folder}: {'; '.join(problems)}.")
