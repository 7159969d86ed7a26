"""`load`: everything is verified and compared, on all ranks, before anything is changed."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise._checkpoint.folder import PathLike, explaining_os_errors
from shardwise._checkpoint.metadata import METADATA
from shardwise._checkpoint.model_state import ModelLoad, ModelState
from shardwise._checkpoint.optimizer_state import OptimizerLoad, OptimizerState
from shardwise._checkpoint.rank_state import RankLoad
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.save import checked_path, finish_background_save
from shardwise._comm.agreement import digest, failing_together
from shardwise._comm.world import init, world_group
from shardwise._errors import CheckpointError
from shardwise._log import warn
from shardwise._params import scopes
from shardwise._params.unfilled import give_memory

_MOST_LISTED = 8


def load(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: object = None,
    strict: bool = True,
) -> Any:
    """Load a checkpoint of any layout, ours or FSDP2's, and return its `extra`. Every rank calls it.

    Args:
        extra: Laid out as for `save`. Objects in it with `load_state_dict()` are restored, and
            stand in the result in place of their states.
        strict: If False, load what fits and log the rest.
    """
    world, group = init(), world_group()
    remedy = "Check that every rank may read the folder."
    with failing_together(group, "load"):
        finish_background_save()
        folder, state = checked_path(path), ModelState(model)
        optimizers = OptimizerState(optimizer, state)
    with failing_together(group, "load: open"), explaining_os_errors(f"read {folder}", remedy):
        reader = Reader(folder)
    identity = reader.manifest.files[METADATA] if reader.manifest else sorted(reader.files)
    if len(set(group.meet("load: compare", digest(identity)))) > 1:
        raise CheckpointError(
            f"The ranks see different checkpoints at {folder}. Pass the same path on every rank, "
            "on a file system that all hosts share."
        )
    with failing_together(group, "load: verify"), explaining_os_errors(f"read {folder}", remedy):
        data_first = sorted(reader.files, key=lambda name: (name == METADATA, name))
        for name in data_first[group.rank :: group.size]:
            reader.verify(name)
    with failing_together(group, "load: match"):
        weights = ModelLoad(state, reader)
        fitting = set(weights.sources)
        states, own = (
            OptimizerLoad(optimizers, reader, fitting),
            RankLoad(reader, world, state, extra),
        )
        problems = weights.problems + states.problems + own.problems
        if problems and strict:
            more = len(problems) - _MOST_LISTED
            listed = "; ".join(problems[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")
            raise CheckpointError(
                f"{folder} does not fit: {listed}. Nothing was loaded. Build what was saved, or "
                "pass strict=False to load the rest."
            )
    if problems:
        warn(f"Not loaded from {folder}: {'; '.join(problems)}.")

    scopes.close_all()
    give_memory(state.model, world.device, partition_over=group)
    weights.apply()
    with failing_together(group, "load: restore"):
        states.apply()
        own.apply(fitting)
    return own.extra
