"""Notices a subclass's data loader that is divided among the ranks twice, or not at all."""

from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from shardwise._checkpoint.values import fingerprint
from shardwise._comm.world import current_mesh, init
from shardwise._log import warn_at_user_line
from shardwise.integrations.transformers._resuming import back_to_these_random_states

_UNDIVIDED = RandomSampler, SequentialSampler


def _sampler_of(loader: DataLoader[Any]) -> object:
    batches = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if type(batches) is BatchSampler else batches


def warn_if_divided_twice(loader: DataLoader[Any]) -> None:
    sampler = _sampler_of(loader)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        warn_at_user_line(
            "loader divided twice",
            f"This loader's {type(sampler).__name__} divides the data among the ranks, and "
            "accelerator.prepare divides it again, so most samples are never seen. Give prepare a "
            "loader over all the data.",
        )


def warn_if_undivided(loader: Any) -> None:
    """For a training loader that is not ours. Every rank calls it."""
    world, first = init(), None
    if world.data_size == 1:
        return
    # Each rank may have a dataset of its own, so the ranks compare what theirs begin with.
    if type(loader) is DataLoader and type(_sampler_of(loader)) in _UNDIVIDED and len(loader):
        restore = back_to_these_random_states()
        first = len(loader), fingerprint(loader.dataset[0])
        restore()
    if len(current_mesh().all.all_gather_object("compare loaders", first).distinct) == 1 and first:
        warn_at_user_line(
            "loader undivided",
            "get_train_dataloader gives every rank the whole dataset, so each sample is seen "
            f"{world.data_size} times an epoch. Return self.accelerator.prepare(loader).",
        )
