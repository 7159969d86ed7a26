"""What the update needs from gradients, wherever they are kept."""

import abc
import contextlib
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import Protocol

import torch
from torch import Tensor, nn

from shardwise._comm.agreement import digest
from shardwise._comm.group import Group
from shardwise._comm.replies import Replies
from shardwise._errors import DivergenceError
from shardwise._grads.order import ModelCollectives, Phase
from shardwise._params.param import Bucket, ShardedParam
from shardwise._torch.tensors import multiply_all


class Check(Protocol):
    """A comparison between ranks that needs no meeting of its own."""

    def say(self) -> object: ...
    def hear(self, replies: Replies) -> None: ...


class Gradients(abc.ABC):
    def __init__(self, group: Group) -> None:
        self.group = group
        self.name = ""  # in labels and diagnoses; the engine gives it
        self.buckets: list[Bucket] = []
        self.params: dict[ShardedParam, nn.Parameter] = {}
        self.deferring = False
        self.checks: list[Check] = []  # they ride on the meetings that settle gradients
        self.model_collectives: ModelCollectives | None = None

    def add(self, buckets: list[Bucket]) -> None:
        self.buckets += buckets
        self.params |= {sparam: sparam.param for bucket in buckets for sparam in bucket.sparams}

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.deferring = self.deferring, True
        try:
            yield
        finally:
            self.deferring = before

    @abc.abstractmethod
    def finish_sync(self, purpose: str, note: object = None, phase: Phase | None = None) -> Replies:
        """Meet the other ranks, with all gradients complete. Returns every rank's note."""

    @abc.abstractmethod
    def has(self, sparam: ShardedParam) -> bool:
        """The same on every rank once settled."""

    @abc.abstractmethod
    def local_shards(self, sparams: Collection[ShardedParam]) -> list[Tensor]:
        """This rank's elements of gradients that exist."""

    def unscaled_shards(
        self, sparams: Collection[ShardedParam]
    ) -> tuple[list[Tensor], Tensor | None]:
        """`pieces` for a caller that can multiply them by a factor as it reads them."""
        return self.local_shards(sparams), None

    def scale(self, sparams: Collection[ShardedParam], factor: Tensor) -> None:
        multiply_all([self._ordinary(sparam) for sparam in sparams], factor)

    def whole(self, sparam: ShardedParam) -> Tensor:
        return self._ordinary(sparam).clone()

    def whole_buckets(self) -> dict[Bucket, Tensor]:
        """The buffers of averaged gradients of which each rank has a copy."""
        return {}

    def take_scalars(self) -> list[tuple[ShardedParam, Tensor]]:
        """Those on a device with which the user has edited shards since the last call."""
        return []

    def before_zeroing(self) -> None:  # noqa: B027  (optional)
        """The gradients are about to be written."""

    def before_load(self) -> None:  # noqa: B027
        """The weights or the optimizer's state are about to be replaced."""

    def tidy(self) -> None:  # noqa: B027
        """Free what the user has discarded. Needs no other rank."""

    def tidy_if_discarded(self) -> None:  # noqa: B027
        """`tidy`, if no gradient is left. It costs next to nothing otherwise."""

    def unhook(self) -> None:  # noqa: B027
        """Another engine takes the parameters over."""

    @property
    def nbytes(self) -> int:
        return sum(param.grad.nbytes for param in self.params.values() if param.grad is not None)

    def _with_checks(self, payload: object) -> object:
        return payload, *(check.say() for check in self.checks)

    def _hear_checks(self, replies: Replies) -> Replies:
        """Returns the payloads."""
        for index, check in enumerate(self.checks, start=1):
            check.hear(replies.map(itemgetter(index)))
        return replies.map(itemgetter(0))

    def _ordinary(self, sparam: ShardedParam) -> Tensor:
        grad = self.params[sparam].grad
        assert grad is not None
        return grad.detach()


class AveragedElsewhere(Gradients):
    """`param.grad` is already the mean on every rank, as under DDP."""

    def finish_sync(self, purpose: str, note: object = None, phase: Phase | None = None) -> Replies:
        present = digest([self.has(sparam) for sparam in self.params])
        payload = self._with_checks((present, note))
        replies = self._hear_checks(
            self.group.all_gather_object(f"{purpose} of {self.name}", payload)
        )
        if any(theirs != present for theirs, _ in replies.distinct):
            raise DivergenceError(
                "With average_gradients=False every rank must have gradients for the same "
                "parameters. Wrap the model in DDP, or let Shardwise average them."
            )
        return replies.map(itemgetter(1))

    def has(self, sparam: ShardedParam) -> bool:
        return self.params[sparam].grad is not None

    @torch.no_grad()
    def local_shards(self, sparams: Collection[ShardedParam]) -> list[Tensor]:
        return [sparam.cut(self._ordinary(sparam).to_dense()) for sparam in sparams]
