"""Shows Accelerate one process for each group of ranks that share a batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard  # type: ignore[import-untyped]
from accelerate.scheduler import AcceleratedScheduler  # type: ignore[import-untyped]
from accelerate.state import AcceleratorState, PartialState  # type: ignore[import-untyped]
from accelerate.utils import recursively_apply, slice_tensors  # type: ignore[import-untyped]
from torch import Tensor

from shardwise import ShardwiseError, World, init
from shardwise._adapter_api import group_size, leads_group
from shardwise.integrations.accelerate._replacing import replaced
from shardwise.integrations.accelerate._roll_call import roll_call


@contextlib.contextmanager
def as_data_ranks() -> Iterator[None]:
    """For code that reads Accelerate's global state and does not communicate."""
    world = init()
    try:
        with replaced(PartialState(), num_processes=world.data_size, process_index=world.data_rank):
            yield
    finally:
        AcceleratorState()  # which copies that state


def of_leaders(gathered: Any, world: World) -> Any:
    """From tensors that were gathered from all ranks, the rows of each group's first."""

    def choose(tensor: Tensor) -> Tensor:
        shape = world.data_size, group_size(world), len(tensor) // world.size
        return torch.unflatten(tensor, 0, shape)[:, 0].flatten(0, 1)

    return gathered if group_size(world) == 1 else recursively_apply(choose, gathered)


def only_on_leaders(values: Any, world: World) -> Any:
    return values if leads_group(world) else recursively_apply(torch.zeros_like, values)


class Scheduler(AcceleratedScheduler):  # type: ignore[misc]
    """The stock one steps once for each process."""

    def step(self, *args: Any, **kwargs: Any) -> None:
        with as_data_ranks():
            super().step(*args, **kwargs)


class _Shard(DataLoaderShard):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        if self.rng_types:  # the stock method broadcasts their states
            roll_call().communicate()
        yield from super().__iter__()


class _Dispatcher(DataLoaderDispatcher):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        roll_call().communicate()
        for batch in super().__iter__():
            yield batch
            if not self.end_of_dataloader:
                roll_call().communicate()


def adopt(loader: Any, world: World) -> Any:
    """Make a loader that Accelerate has prepared answer roll calls, and dispatch to groups."""
    kind = {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}.get(type(loader))
    if kind:
        vars(object)["__class__"].__set__(loader, kind)  # its own `__class__` is a property
    if kind is _Dispatcher and group_size(world) > 1:
        # With the global index, only rank 0 reads.
        loader.state = SimpleNamespace(
            num_processes=world.data_size, process_index=world.rank, device=world.device
        )
        if getattr(loader.slice_fn, "func", None) is not _slice_for_group:
            loader.slice_fn = functools.partial(_slice_for_group, loader.slice_fn or slice_tensors)
    return loader


def _slice_for_group(
    cut: Callable[..., Any], batch: Any, rows: slice, process_index: int, num_processes: int
) -> Any:
    world, size = init(), rows.stop - rows.start
    if num_processes != world.data_size:
        raise ShardwiseError(
            "This copy of a prepared loader gives every rank its own batch, and tensor- and "
            "context-parallel ranks must share one. Use accelerator.skip_first_batches()."
        )
    if rows.start:
        rows = slice(world.data_rank * size, (world.data_rank + 1) * size)
    return cut(batch, rows, process_index=world.data_rank, num_processes=num_processes)
