"""The accelerator as TRL's own code must see it.

Note [One process for each batch]
TRL adds up losses, rewards and metrics over processes that each have a batch of their own, all of
one size. Here ranks may share a batch, and an epoch's last batches may be short or fillers. So
within a step TRL sees the data ranks alone, and each sample once.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import init
from shardwise._adapter_api import current_mesh, map_only


@dataclasses.dataclass(frozen=True)
class _UnevenIndex:
    """A process index for `index * rows` and `(index + 1) * rows`, TRL's slice of all samples."""

    first_row: int
    batches: int = 0

    def __add__(self, batches: int) -> "_UnevenIndex":
        return _UnevenIndex(self.first_row, self.batches + batches)

    def __mul__(self, rows: int) -> int:
        return self.first_row + self.batches * rows


def batch_sizes(accelerator: Any) -> list[int]:
    """Of each data rank in this step; empty if they are equal or unknown. Every rank calls it."""
    mesh = current_mesh()
    note = mesh.world.data_rank, accelerator.own_samples
    by_rank = dict(mesh.all.all_gather_object("compare batch sizes", note))
    sizes = [by_rank[rank] for rank in range(mesh.world.data_size)]
    return [] if None in sizes or len(set(sizes)) == 1 else sizes


class DataRanks:
    """Stands for an accelerator; see Note [One process for each batch]."""

    _accelerator: Any
    _sizes: Sequence[int]

    def __init__(self, accelerator: Any, sizes: Sequence[int] = (), **attributes: object) -> None:
        """`sizes` are those of `batch_sizes`."""
        world = init()
        count: float = world.data_size
        index: int | _UnevenIndex = world.data_rank
        if sizes:
            own = sizes[world.data_rank]
            # TRL multiplies a sum by this, to undo the average over the ranks: here a weighted one.
            count = sum(sizes) / own if own else count
            index = _UnevenIndex(sum(sizes[: world.data_rank]) if own else 0)
        vars(self).update(attributes, num_processes=count, process_index=index)
        vars(self).update(_accelerator=accelerator, _sizes=sizes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._accelerator, name, value)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if isinstance(input_data, Tensor):
            input_data = input_data.detach()
        gathered = self._accelerator.gather_for_metrics(input_data, use_gather_object)
        if self._sizes and isinstance(input_data, Tensor) and not input_data.dim():
            self._weigh_mean(gathered)
        return gathered

    def _weigh_mean(self, scalars: Tensor) -> None:
        """One number from each rank is a sum or a mean, and only the caller's next call tells."""
        if scalars.is_floating_point():
            weights = scalars.new_tensor([size / sum(self._sizes) for size in self._sizes if size])
            mean = (scalars * weights).sum()
            vars(scalars)["mean"] = lambda *_, **__: mean

    def gather(self, tensor: Any) -> Any:
        return self.gather_for_metrics(tensor)

    def gather_object(self, items: Any) -> Any:
        return self.gather_for_metrics(items, use_gather_object=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(each: Tensor) -> Tensor:
            by_rank: Tensor = self.gather(each[None])
            total = by_rank.sum(0, dtype=None if each.dtype == torch.bool else each.dtype)
            total = total / len(by_rank) if reduction == "mean" else total
            return total if scale == 1 else total * scale

        return map_only(Tensor, reduced, tensor)
