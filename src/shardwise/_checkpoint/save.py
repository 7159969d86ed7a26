"""`save`: in the foreground, or from a copy on a thread."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import chain

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._checkpoint.folder import PathLike, checked_path
from shardwise._checkpoint.manifest import Manifest
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.optimizer_state import OptimizerState
from shardwise._checkpoint.parts import Item, Part
from shardwise._checkpoint.rank_state import RankSave
from shardwise._checkpoint.recipe import recipe_for
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.writer import Writer
from shardwise._comm.agreement import require_same
from shardwise._comm.world import background_group, init, world_group
from shardwise._errors import ArgumentError
from shardwise._log import logger
from shardwise._memory.buffers import allocate
from shardwise._params.disk_store import disk_store_of


class BackgroundSave(Future[None]):
    """Done when the checkpoint is durable. A failure is raised here, or else by the next call."""

    _reported = False

    def wait(self) -> None:
        self.result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self._reported = True
        return failure

    def result(self, timeout: float | None = None) -> None:
        if failure := self.exception(timeout):
            raise failure


_running: list[BackgroundSave] = []  # the last one, if there was any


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
        extra: Plain values, tensors, and objects with `state_dict()`, which are saved through it.
        background: Return a handle as soon as this rank's share is copied to host memory.
        keep: Afterwards, remove all but this many of the checkpoints in the parent folder whose
            names differ from this one's only in their numbers.
    """
    world, group = init(), world_group()
    remedy = "Check the state_dict() methods of the model, the optimizer and extra."
    with stage(group, "save", "collect what to save", remedy):
        finish_background_save()
        folder = checked_path(path)
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ArgumentError(
                f"keep must be None or a number of checkpoints from 1 up, not {keep!r}."
            )
        weights = ModelState(model)
        weights.require_values()
        optimizers = OptimizerState(optimizer, weights)
        state_items, values = optimizers.contents(world.rank)
        values |= weights.values(world.rank)
        own, recipe = RankSave(world, weights, extra), recipe_for(weights)
    facts = [("background", repr(bool(background))), ("the optimizers", repr(optimizers.classes))]
    facts += [
        (names[0], f"shape {tuple(tensor.shape)}") for tensor, names in weights.tensors.items()
    ]
    require_same(group, "save", facts, "Call save() with the same arguments on every rank.")
    own_items, own_values = own.contents(group)
    items: Iterable[Item] = chain(weights.items(world.rank), state_items, own_items)
    manifest = Manifest(
        time.time_ns(), world.size, world.tensor_size, optimizers.classes, {}, vars(recipe)
    )

    if not background:
        Writer(group, folder).write(items, values | own_values, manifest, keep)
        return None
    with stage(group, "save: copy", "copy this rank's share", "Save with background=False."):
        copies = [_copied(item) for item in items]
    own_group = background_group()  # training goes on in the usual one
    return _in_background(
        lambda: Writer(own_group, folder).write(copies, values | own_values, manifest, keep)
    )


def _copied(item: Item) -> Item:
    def copy(values: torch.Tensor) -> torch.Tensor:
        if store := disk_store_of(values):  # it was put there because RAM is short
            return store.snapshot(values)
        return (
            allocate(values.numel(), values.dtype, torch.device("cpu"))
            .view(values.shape)
            .copy_(values)
        )

    return item._replace(parts=[Part(offsets, copy(values)) for offsets, values in item.parts])


def _in_background(write: Callable[[], None]) -> BackgroundSave:
    handle = BackgroundSave()
    handle.set_running_or_notify_cancel()

    def run() -> None:
        try:
            write()
        except Exception as error:
            logger.error("A background save failed: %s", error)
            handle.set_exception(error)
        else:
            handle.set_result(None)

    # Not a daemon: a process that ends normally finishes its checkpoint first.
    threading.Thread(target=run, name="shardwise-save").start()
    _running[:] = [handle]
    return handle


def finish_background_save() -> None:
    if _running and not _running[0]._reported:
        _running[0].wait()
