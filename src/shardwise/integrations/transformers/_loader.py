"""Divides the batches of a single-process data loader among the data-parallel ranks.

Note [No sample twice]
A turn is one batch for each data rank; together they are the batch of one process. Where the last
turn of an epoch has too few, the other ranks still have to take part in forward and backward.
They get the turn's first batch as a filler, which counts for nothing.
"""

import copy
import functools
import inspect
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from accelerate import data_loader  # type: ignore[import-untyped]
from accelerate.state import GradientState  # type: ignore[import-untyped]
from accelerate.utils import broadcast_object_list, send_to_device  # type: ignore[import-untyped]
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)
from transformers.trainer_pt_utils import LengthGroupedSampler, find_batch_size

from shardwise import CheckpointError, World
from shardwise import _adapter_api as api
from shardwise._adapter_api import current_mesh

_BATCHING = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
_UNDIVIDED = RandomSampler, SequentialSampler


class _Turn(NamedTuple):
    batches: list[Any]
    samples_done: int  # in this epoch and on all ranks, with this turn
    is_last: bool


class _Restartable:
    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


class RankLoader(data_loader.DataLoaderStateMixin):  # type: ignore[misc]
    """A rank's batches. Its other attributes are those of the loader that it was made from."""

    def __init__(self, loader: DataLoader[Any], world: World, settings: Any) -> None:
        """`settings` is the accelerator's `DataLoaderConfiguration`."""
        if isinstance(loader.sampler, LengthGroupedSampler):
            loader.sampler.batch_size *= world.data_size
        seeding = loader.worker_init_fn
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
            loader.worker_init_fn = functools.partial(seeding, rank=world.data_rank)
        self._whole = data_loader.prepare_data_loader(
            loader,
            num_processes=1,
            process_index=0,
            dispatch_batches=False,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
        )
        self._world, self._non_blocking = world, settings.non_blocking
        self._drop_last = getattr(loader.batch_sampler, "drop_last", loader.drop_last)
        is_stream = isinstance(loader.dataset, IterableDataset)
        asked = settings.dispatch_batches
        self._dispatches = world.size > 1 and (is_stream if asked is None else asked)
        self._by_index = not (is_stream or self._dispatches or loader.batch_sampler is None)
        # Of each batch but the last, if that is certain.
        is_even = type(loader.batch_sampler) is BatchSampler
        size = getattr(loader.batch_sampler, "batch_size", None) if is_even else None
        self._size: int | None = size if self._by_index else self._whole.batch_size
        self._waiting: deque[_Turn] = deque()  # whose own batch is being loaded
        self._skip, self._epoch = 0, 0
        self._once_ordered: Callable[[], object] | None = None
        self.gradient_state = GradientState()
        self.samples_done = 0
        self.own_samples: int | None = None  # in the latest batch; 0 in a filler
        if self._by_index:
            names = inspect.signature(DataLoader).parameters.keys() - _BATCHING
            options = {name: getattr(loader, name) for name in names}
            indices: Any = _Restartable(self._own_indices)
            self._own = DataLoader(loader.dataset, batch_sampler=indices, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "_whole":
            raise AttributeError(name)
        return getattr(self._whole, name)

    def __len__(self) -> int:
        return self.turns_after(0)

    def turns_after(self, samples: int) -> int:
        """How many batches a rank gets if that many samples of the epoch are skipped."""
        batches = len(self._whole)
        if self._size:
            batches -= samples // self._size
        elif samples and self._by_index:
            batches -= sum(end <= samples for end in itertools.accumulate(self._sizes()))
        else:
            batches -= samples
        turns, rest = divmod(max(batches, 0), self._world.data_size)
        return turns + (rest > 0 and not self._drop_last)

    def _sizes(self) -> list[int]:
        """Of an epoch's batches, from a copy of the sampler: iterating may change its state."""
        dataset, restore = self._whole.dataset, api.random_state_restorer()
        try:
            return list(map(len, copy.deepcopy(self._whole.batch_sampler, {id(dataset): dataset})))
        except (TypeError, pickle.PicklingError) as error:
            raise CheckpointError(
                "To resume within an epoch, the batches of this loader must be counted on a copy "
                f"of its batch sampler, which failed: {error}. Give the sampler a __deepcopy__."
            ) from error
        finally:
            restore()

    @property
    def total_batch_size(self) -> int | None:
        return self._size and self._size * self._world.data_size

    def skip_turns(self, turns: int) -> None:
        """In the next pass."""
        if self._size or not self._by_index:
            self.start_next_pass(turns * (self._size or 1) * self._world.data_size)
        else:
            self.start_next_pass(sum(self._sizes()[: turns * self._world.data_size]))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def start_next_pass(self, skip: int, once_ordered: Callable[[], object] | None = None) -> None:
        """`once_ordered` is called when the order is drawn and the samples are skipped."""
        self._skip, self._once_ordered = skip, once_ordered or self._once_ordered

    def __iter__(self) -> Iterator[Any]:
        self._whole.set_epoch(self._epoch)
        self._waiting.clear()
        self.samples_done = self._skip
        self.begin()
        try:
            for batch, turn in self._own_batches():
                self.samples_done, self.end_of_dataloader = turn.samples_done, turn.is_last
                if self._world.data_rank >= len(turn.batches):
                    self.own_samples = 0
                elif self._by_index:
                    self.own_samples = len(self._own_of(turn))
                else:
                    self.own_samples = find_batch_size(batch)  # type: ignore[no-untyped-call]
                yield send_to_device(batch, self._world.device, self._non_blocking)
            self._epoch += 1
        finally:
            self._skip = 0
            self.end()

    def _own_batches(self) -> Iterator[tuple[Any, _Turn]]:
        if self._by_index:
            return ((batch, self._waiting.popleft()) for batch in self._own)
        turns = self._turns(self._whole.base_dataloader)
        turns = self._from_first_rank(turns) if self._dispatches else turns
        return ((self._own_of(turn), turn) for turn in self._announcing(turns))

    def _own_of(self, turn: _Turn) -> Any:
        rank = self._world.data_rank
        return turn.batches[rank if rank < len(turn.batches) else 0]

    def _own_indices(self) -> Iterator[Any]:
        for turn in self._announcing(self._turns(self._whole.batch_sampler)):
            self._waiting.append(turn)
            yield self._own_of(turn)

    def _announcing(self, turns: Iterator[_Turn]) -> Iterator[_Turn]:
        for turn in turns:
            announce, self._once_ordered = self._once_ordered, None
            if announce:
                announce()
            yield turn

    def _turns(self, source: Iterable[Any]) -> Iterator[_Turn]:
        ranks, batches = self._world.data_size, self._unseen(source)

        def take() -> list[tuple[Any, int]]:
            taken = list(itertools.islice(batches, ranks))
            return [] if self._drop_last and len(taken) < ranks else taken

        coming = take()
        while current := coming:
            coming = take()
            yield _Turn([batch for batch, _ in current], current[-1][1], is_last=not coming)

    def _unseen(self, source: Iterable[Any]) -> Iterator[tuple[Any, int]]:
        """Batches past the skipped samples, each with the number of samples up to its end."""
        end, skip = 0, self._skip
        for batch in source:
            start = end
            end += len(batch) if self._by_index else self._whole.batch_size or 1
            if end > skip:
                yield (batch[skip - start :] if self._by_index and start < skip else batch), end

    def _from_first_rank(self, turns: Iterator[_Turn]) -> Iterator[_Turn]:
        """A stream may give each of its readers something else, so it has only one."""
        read = turns if self._world.is_main else iter(())
        while turn := broadcast_object_list([next(read, None)])[0]:
            yield turn


def _sampler_of(loader: DataLoader[Any]) -> object:
    batches = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if type(batches) is BatchSampler else batches


def warn_if_divided_twice(loader: DataLoader[Any]) -> None:
    sampler = _sampler_of(loader)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        api.warn_at_user_line(
            "loader divided twice",
            f"This loader's {type(sampler).__name__} divides the data among the ranks, and "
            "accelerator.prepare divides it again, so most samples are never seen. Give prepare a "
            "loader over all the data.",
        )


def warn_if_undivided(loader: Any) -> None:
    """For a training loader that is not ours. Every rank calls it."""
    mesh, first = current_mesh(), None
    if mesh.world.data_size == 1:
        return
    # Each rank may have a dataset of its own, so the ranks compare what theirs begin with.
    if type(loader) is DataLoader and type(_sampler_of(loader)) in _UNDIVIDED and len(loader):
        restore = api.random_state_restorer()
        first = len(loader), api.fingerprint(loader.dataset[0])
        restore()
    if len(mesh.all.all_gather_object("compare loaders", first).distinct) == 1 and first:
        api.warn_at_user_line(
            "loader undivided",
            "get_train_dataloader gives every rank the whole dataset, so each sample is seen "
            f"{mesh.world.data_size} times an epoch. Return self.accelerator.prepare(loader).",
        )
