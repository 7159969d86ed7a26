"""`Sampler`: deals each epoch's samples out to the data ranks, and remembers how far it has come.

Note [One position for all ranks]
An epoch's order depends only on the seed. The ranks take its remaining samples in turn, so after
any batch they have together seen a prefix of it. The epoch and that prefix's length are the whole
state, and hold for any number of ranks and any batch size.
"""

import numbers
import reprlib
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, CheckpointError, ShardwiseError
from shardwise._log import warn_at_user_line
from shardwise._torch.batches import Deliveries

_CHUNK = 1 << 16  # indices that are Python objects at a time
_KEYS = {"epoch", "position", "size", "shuffle", "seed"}


class _Position(NamedTuple):
    epoch: int
    seen: int  # samples of that epoch, on all ranks


@dataclass
class _Pass:
    """One iteration over the rest of an epoch."""

    start: _Position
    drawn: int = 0
    deliveries: Deliveries | None = None

    @property
    def delivered(self) -> int:
        return self.drawn - (self.deliveries.undelivered if self.deliveries else 0)


class Sampler(DistributedSampler[int]):
    """A distributed sampler whose saved position holds on any number of ranks.

    Each pass goes from the next unseen sample to the end of its epoch. Every rank makes the same
    one. Save it as `extra={"data": sampler}`.

    Args:
        data: The dataset, or anything of its length.
        batch_size: Samples a rank in each batch, as given to the DataLoader.
        shuffle: Whether each epoch has its own random order.
        seed: Decides those orders.
        drop_last: Leave out an epoch's last batch if it is not full on every rank.
    """

    def __init__(
        self,
        data: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        has_indices = isinstance(data, Sized) and not isinstance(data, IterableDataset | DataLoader)
        if not has_indices or not len(data):
            raise ArgumentError(
                f"Sampler needs a dataset with indices and at least one sample, not "
                f"{reprlib.repr(data)}. Divide a stream by world.data_rank and world.data_size."
            )
        for name, flag in ("shuffle", shuffle), ("drop_last", drop_last):
            if not isinstance(flag, bool):
                raise ArgumentError(f"{name} must be True or False, not {flag!r}.")
        self._batch_size = _integer("batch_size", batch_size, least=1)
        self.shuffle, self.seed, self.drop_last = shuffle, _integer("seed", seed), drop_last
        self.dataset: Any = data
        mesh = current_mesh()
        self.rank, self.num_replicas = mesh.world.data_rank, mesh.world.data_size
        self._size = len(data)
        self._require_a_batch()
        self._pass = _Pass(_Position(0, 0))
        self._loaded: _Position | None = None  # until the run has gone past that epoch
        self._skipped: int | None = None  # an epoch before it, which `set_epoch` has asked for
        self._user_checks_fillers = False
        # The next host exchange raises if the ranks differ in this.
        mesh.sharding().note(f"Sampler({self._size} samples, {batch_size}, {shuffle=}, {seed=})")

    def __len__(self) -> int:
        """This rank's samples in a whole epoch, wherever the position is."""
        return self._own_share(self._size)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """That of the next unseen sample, from 0."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, but not back past a position that was just loaded."""
        wanted, now = _Position(_integer("epoch", epoch), 0), self._position
        if self._loaded and self._loaded.epoch < now.epoch:
            self._loaded = None
        self._skipped = epoch if self._loaded and epoch < self._loaded.epoch else None
        if (wanted := max(wanted, self._loaded or wanted)) != now or self._skipped is not None:
            self._go_to(wanted)

    def _go_to(self, position: _Position) -> None:
        # Lightning starts the workers before it sets the epoch.
        if self._pass.deliveries and not self._pass.delivered:
            self._pass.deliveries.start_again()
        self._pass = _Pass(position)

    @property
    def is_filler(self) -> bool:
        """Whether the latest batch only repeats another rank's sample, as none was left."""
        self._user_checks_fillers = True
        latest = self._pass.start.seen + (self._pass.delivered - 1) * self.num_replicas + self.rank
        return self._pass.delivered > 0 and latest >= self._size

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch that the loop has got; the same on all ranks."""
        loader = self._pass.deliveries
        if loader and not (loader.in_order and loader.sampler is self):
            raise CheckpointError(
                "This DataLoader may reorder the Sampler's samples, so no position says which were "
                "seen. Pass the Sampler itself as sampler=, and leave out in_order=False."
            )
        epoch, seen = self._position
        order = {"size": self._size, "shuffle": self.shuffle, "seed": self.seed}
        return {"epoch": epoch, "position": seen, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass starts at the first sample that the saved run had not seen."""
        if not isinstance(state, Mapping) or state.keys() != _KEYS:
            raise CheckpointError(
                f"{reprlib.repr(state)} is not the state of a Sampler. Load what its state_dict() "
                "gave."
            )
        position = _Position(
            _integer("epoch", state["epoch"]), _integer("position", state["position"])
        )
        for name, own in ("size", self._size), ("shuffle", self.shuffle), ("seed", self.seed):
            if position.seen and state[name] != own:
                raise CheckpointError(
                    f"The Sampler was saved within an epoch with {name}={state[name]}, and now has "
                    f"{name}={own}, so its order is another. Make it as before, or leave it out "
                    "of extra to start the data anew."
                )
        if position.seen > self._size:
            raise CheckpointError(
                f"The Sampler's position {position.seen} is beyond its {self._size} samples. Load "
                "what its state_dict() gave."
            )
        self._go_to(position)
        self._loaded, self._skipped = self._position, None

    def __iter__(self) -> Iterator[int]:
        if self._skipped is not None:
            self._skipped = None
            return
        deliveries = Deliveries.of_caller(self._warn_of_fillers)
        if deliveries:
            self._fit_to(deliveries)
        start = self._position
        own = self._pass = _Pass(start, 0, deliveries)
        length = self._own_share(self._size - start.seen)
        for indices in self._own_indices(start)[:length].split(_CHUNK):
            for index in indices.tolist():
                if self._pass is not own:
                    raise ShardwiseError(
                        "The Sampler was loaded, set to another epoch or used by another loop "
                        "during this pass. Do that before iterating over the DataLoader, and give "
                        "each loader its own Sampler."
                    )
                own.drawn += 1
                if deliveries:
                    deliveries.note_index()
                yield index

    @property
    def _position(self) -> _Position:
        epoch, seen = self._pass.start
        delivered = self._pass.delivered
        # A rank's last batch may be shorter than the others', and ends the epoch all the same.
        if delivered >= self._own_share(max(self._size - seen, 0)):
            return _Position(epoch + 1, 0)
        return _Position(epoch, seen + delivered * self.num_replicas)

    def _own_share(self, samples: int) -> int:
        """How many of them this rank gets. All ranks get equally many batches."""
        batches, rest = divmod(samples, self._batch_size * self.num_replicas)
        if self.drop_last or not rest:
            return batches * self._batch_size
        return batches * self._batch_size + max(len(range(self.rank, rest, self.num_replicas)), 1)

    def _own_indices(self, start: _Position) -> torch.Tensor:
        """One more than the rank's own, which serves if it needs a filler."""
        if self.shuffle:
            generator = torch.Generator("cpu").manual_seed(self.seed + start.epoch)
            order = torch.randperm(self._size, generator=generator, device="cpu")
        else:
            order = torch.arange(self._size, device="cpu")
        return torch.cat([order[start.seen + self.rank :: self.num_replicas], order[-1:]])

    def _fit_to(self, loader: Deliveries) -> None:
        if loader.batch_sampler is self or loader.batch_size not in (None, self._batch_size):
            raise ArgumentError(
                f"This Sampler deals out batches of {self._batch_size}, and its DataLoader makes "
                f"others. Write DataLoader(data, batch_size={self._batch_size}, sampler=sampler)."
            )
        if loader.drops_last:  # or only some ranks might drop theirs
            self.drop_last = True
            self._require_a_batch()

    def _require_a_batch(self) -> None:
        if not len(self):
            raise ArgumentError(
                f"With drop_last=True, {self._size} samples give no batch of {self._batch_size} "
                f"on each of {self.num_replicas} ranks. Choose a smaller batch, or keep the last."
            )

    def _warn_of_fillers(self) -> None:
        if self.drop_last or self._user_checks_fillers or not self._pass.drawn:
            return
        rest = (self._size - self._pass.start.seen) % (self._batch_size * self.num_replicas)
        if 0 < rest < self.num_replicas:
            warn_at_user_line(
                "Sampler fillers",
                f"An epoch's last batch had samples for only {rest} of {self.num_replicas} ranks, "
                "so the others repeated one. Give those no weight, with weighted(loss, 0 if "
                "sampler.is_filler else count), or pass drop_last=True to the Sampler.",
            )


def _integer(name: str, value: Any, least: int = 0) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not least <= value < 2**63:
        raise ArgumentError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)
