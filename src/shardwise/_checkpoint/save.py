"""`save`: in the foreground, or from a copy on a thread."""

import contextlib
from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._checkpoint.background import BackgroundSave, finish_background_save, in_background
from shardwise._checkpoint.chunks import Chunk, Item, shape_of
from shardwise._checkpoint.commit import Writer
from shardwise._checkpoint.manifest import Manifest
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.optimizer_state import OptimizerState
from shardwise._checkpoint.rank_state import RankSave
from shardwise._checkpoint.recipe import recipe_for
from shardwise._checkpoint.runs import history_of, require_count
from shardwise._checkpoint.stages import stage, without_collections
from shardwise._checkpoint.storage import LocalPath, PathLike, locate
from shardwise._comm.agreement import require_same
from shardwise._comm.world import current_mesh
from shardwise._engine.checks.unsharded import compare_before_saving
from shardwise._engine.checks.untracked_edits import compare_whole_weights
from shardwise._memory.buffers import allocate
from shardwise._offload.disk import disk_store_of
from shardwise._offload.store import HOST
from shardwise._optim.updater import cut_whole_state
from shardwise._params.init.meta import share_initial_values


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: object = None,
    background: bool = False,
    keep: int | None = None,
) -> BackgroundSave | None:
    """Write a checkpoint folder that any layout can load. Every rank calls it.

    Args:
        path: A folder, or a URL that fsspec has a driver for.
        extra: Plain values, tensors, and objects with `state_dict()`, which are saved through it.
        background: Return a handle as soon as this rank's share is copied to host memory.
        keep: Afterwards, remove all but this many of this model's own checkpoints: those in
            the parent folder that it saved or descends from, with names that differ from this
            one's only in their numbers.
    """
    mesh = current_mesh()
    group = mesh.all  # its first rank makes the folder, writes what all share, and commits
    share_initial_values("save", model if isinstance(model, nn.Module) else ())
    remedy = "Check the state_dict() methods of the model, the optimizer and extra."
    with stage(group, "save", "collect what to save", remedy):
        finish_background_save()
        # NFS would remember a miss, so the other ranks look once the first has made the folder.
        folder = locate(path, resolve=group.rank == 0).absolute()
        require_count(keep)
        with without_collections():  # not for `extra`: a data loader may fork its workers there
            weights = ModelState(model)
            weights.require_values()
            optimizers = OptimizerState(optimizer, weights, group)
            for member in optimizers.members:
                if member.strategy:
                    cut_whole_state(member.optimizer, member.strategy)
            state_items, values = optimizers.contents(group.rank)
            values |= weights.values(group)
        own, recipe = RankSave(group, mesh.world.device, weights, extra), recipe_for(weights)
    facts = [("background", repr(bool(background))), ("the optimizers", repr(optimizers.classes))]
    facts += [(names[0], f"shape {shape_of(tensor)}") for tensor, names in weights.tensors.items()]
    require_same(group, "save", facts, "Call save() with the same arguments on every rank.")
    compare_before_saving(mesh, weights.tensors, extra)
    compare_whole_weights(weights.tensors)
    own_items, own_values = own.contents()
    items: Iterable[Item] = chain(weights.items(group), state_items, own_items)
    history = history_of(weights.model)
    layout = group.size, mesh.world.size // mesh.world.data_size, optimizers.classes
    manifest = Manifest(0, *layout, {}, vars(recipe), history.run, history.note_save())

    if not background:
        Writer(group, folder).write(items, values | own_values, manifest, keep)
        return None
    with stage(group, "save: copy", "copy this rank's share", "Save with background=False."):
        copies = [_copied(item) for item in items]
        was_empty = False
        with contextlib.suppress(OSError):  # the thread will hit it too, and report it
            was_empty = group.rank == 0 and not folder.listing()
    own_group = mesh.background()  # training goes on in the usual one

    def write() -> None:
        Writer(own_group, folder, was_empty).write(copies, values | own_values, manifest, keep)

    return in_background(write, is_remote=not isinstance(folder, LocalPath))


def _copied(item: Item) -> Item:
    def copy(values: torch.Tensor) -> torch.Tensor:
        if store := disk_store_of(values):  # it was put there because RAM is short
            return store.snapshot(values)
        return allocate(values.numel(), values.dtype, HOST).view(values.shape).copy_(values)

    return item._replace(parts=[Chunk(offsets, copy(values)) for offsets, values in item.parts])
