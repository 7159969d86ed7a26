"""Gradients between backward passes: what the update reads, and what the user has changed."""

import abc
import contextlib
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from operator import attrgetter, is_not, itemgetter
from typing import NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._comm.agreement import digest
from shardwise._comm.group import Group
from shardwise._comm.replies import Replies
from shardwise._errors import DivergenceError
from shardwise._grads.buffers import GradBucket, LazyScale, ShardedGradBucket
from shardwise._grads.order import ModelCollectives, Phase
from shardwise._grads.replicated import ReplicatedGradBucket
from shardwise._grads.sharded_grad import EditLog
from shardwise._memory.elements import as_bytes, checksum
from shardwise._params.param import Bucket, ShardedParam, by_bucket
from shardwise._torch.tensors import ignoring_subclasses, multiply_all

_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Check(Protocol):
    """A comparison between ranks that is sent along with the exchanges of `finish_sync`."""

    def payload(self) -> object: ...
    def compare(self, replies: Replies) -> None: ...


class Stepper(Protocol):
    """Updates the weights during backward; see `StepInBackward`."""

    def new_bucket(self, bucket: Bucket, dtype: torch.dtype) -> GradBucket: ...
    def before_pass(self) -> None: ...
    def after_pass(self, raised: bool) -> None: ...
    def end_failed_pass(self) -> None: ...
    def before_load(self) -> None: ...
    def refuse(self, what: str) -> NoReturn: ...


class Gradients(abc.ABC):
    """`Reducer` fills its buckets. `AveragedElsewhere` has none."""

    def __init__(
        self, group: Group, is_sharded: bool = False, stepper: Stepper | None = None
    ) -> None:
        """`group` is for host exchanges. Tensors travel in the group of their bucket."""
        self.group, self.is_sharded, self._stepper = group, is_sharded, stepper
        self.name = ""  # in labels and diagnoses; the engine gives it
        self.buckets: list[Bucket] = []
        self.params: dict[ShardedParam, nn.Parameter] = {}
        self.grad_buckets: dict[Bucket, GradBucket] = {}
        self._replicated: dict[Bucket, ReplicatedGradBucket] = {}  # the same at stage 1, else none
        self.edits, self._scale = EditLog(), LazyScale()  # of sharded gradients
        self.deferring = False
        self.checks: list[Check] = []
        self.model_collectives: ModelCollectives | None = None

    def add(self, buckets: list[Bucket]) -> None:
        self.buckets += buckets
        self.params |= {sparam: sparam.param for bucket in buckets for sparam in bucket.sparams}

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._stepper.refuse("no_sync()") if self._stepper else self._deferred()

    @contextlib.contextmanager
    def _deferred(self) -> Iterator[None]:
        before, self.deferring = self.deferring, True
        try:
            yield
        finally:
            self.deferring = before

    @abc.abstractmethod
    def finish_sync(self, purpose: str, note: object = None, phase: Phase | None = None) -> Replies:
        """A host exchange after which all gradients are complete. Returns every rank's note."""

    def _with_checks(self, payload: object) -> object:
        return payload, *(check.payload() for check in self.checks)

    def _hear_checks(self, replies: Replies) -> Replies:
        """Returns the payloads."""
        for index, check in enumerate(self.checks, start=1):
            check.compare(replies.map(itemgetter(index)))
        return replies.map(itemgetter(0))

    # What the update reads, after `finish_sync`.

    def has(self, sparam: ShardedParam) -> bool:
        return sparam in self.params and sparam in self.grad_buckets[sparam.bucket].grads

    def local_shards(self, sparams: Collection[ShardedParam]) -> list[Tensor]:
        """This rank's elements of gradients that exist."""
        self._scale.apply()
        return self._shards(sparams)

    def unscaled_shards(
        self, sparams: Collection[ShardedParam]
    ) -> tuple[list[Tensor], Tensor | None]:
        """`local_shards` for a caller that can multiply them by a factor as it reads them."""
        factor, is_scaled = self._scale.factor, self._scale.shards.__contains__
        if factor is None or factor.dtype != torch.float32 or not all(map(is_scaled, sparams)):
            return self.local_shards(sparams), None
        return self._shards(sparams), factor

    def _shards(self, sparams: Collection[ShardedParam]) -> list[Tensor]:
        if self.is_sharded:
            return [self.grad_buckets[sparam.bucket].shards[sparam] for sparam in sparams]
        return [self._replicated[sparam.bucket].local_shard(sparam) for sparam in sparams]

    def scale(self, sparams: Collection[ShardedParam], factor: Tensor) -> None:
        if self.is_sharded:
            self._scale.multiply(dict(zip(sparams, self._shards(sparams), strict=True)), factor)
            return
        # Our own scaling is the same everywhere, and checking it would wait for the device.
        self._edit_samples()
        multiply_all([self._plain(sparam) for sparam in sparams], factor)
        for each in self._replicated.values():
            each.accept_writes()

    def whole(self, sparam: ShardedParam) -> Tensor:
        self._scale.apply()
        each = self.grad_buckets.get(sparam.bucket)
        if isinstance(each, ShardedGradBucket):
            return each.full_grad(sparam)
        return self._plain(sparam).clone()

    def whole_buckets(self) -> dict[Bucket, Tensor]:
        """The buffers of averaged gradients of which each rank has a copy."""
        return {b: each.whole for b, each in self._replicated.items() if each.whole is not None}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.grad_buckets.values())

    def _plain(self, sparam: ShardedParam) -> Tensor:
        grad = self.params[sparam].grad
        assert grad is not None
        return grad.detach()

    # What the user has done to `param.grad`.

    def before_zeroing(self) -> None:
        for each in self._replicated.values():
            each.wait_until_sent()  # by a backward pass that raised

    def before_load(self) -> None:
        """The weights or the optimizer's state are about to be replaced."""
        if self._stepper:
            self._stepper.before_load()

    def tidy(self) -> None:  # noqa: B027  (optional)
        """Take in gradients that were assigned, and free discarded ones. Needs no other rank."""

    def tidy_if_discarded(self) -> None:
        """`tidy`, if no gradient is left. It costs next to nothing otherwise."""
        if self._stepper:
            self._stepper.end_failed_pass()
        with ignoring_subclasses():
            discarded = self.has_any() and all(p.grad is None for p in self.params.values())
        if discarded:
            self.tidy()

    def has_any(self) -> bool:
        return any(map(attrgetter("grads"), self.grad_buckets.values()))

    def unreduced(self) -> tuple[int, ...]:
        """The numbers of the buckets in which local gradients wait."""
        return tuple(each.number for each in self.grad_buckets.values() if each.unreduced)

    @torch.no_grad()
    def _reconcile(self) -> None:
        with ignoring_subclasses():
            found: list[ShardedParam] = []
            for each in self.grad_buckets.values():
                now = map(attrgetter("grad"), each.params.values())
                found += compress(each.params, map(is_not, now, map(each.grads.get, each.params)))
            found += [sparam for each in self._replicated.values() for sparam in each.moved()]
            changed = {self.grad_buckets[b]: sparams for b, sparams in by_bucket(found).items()}
            for each, sparams in changed.items():
                if gone := [sparam for sparam in sparams if sparam in each.grads]:
                    each.discard(gone)
            if not self.has_any():
                self.edits.digest = 0
            for each, sparams in changed.items():
                if assigned := [s for s in sparams if each.params[s].grad is not None]:
                    each.collect(assigned)

    def _state(self) -> str:
        """Differs between ranks that have discarded or edited averaged gradients differently."""
        edited, ranks = self._edit_samples(), self.group.with_replicas
        # A bucket that other ranks average, as one of experts, has other values on the rest.
        samples = [as_bytes(s) for b, s in edited.items() if b.bucket.group.with_replicas is ranks]
        values = samples and checksum(torch.cat(samples))
        return digest(
            (hex(self._averaged()), self.edits.digest, [b.number for b in edited], values)
        )

    def _edit_samples(self) -> dict[GradBucket, Tensor]:
        return {b: s for b in self._replicated.values() if (s := b.edit_sample()) is not None}

    def _averaged(self) -> int:
        return self._to_bits(map(attrgetter("averaged"), self.grad_buckets.values()))

    def _to_bits(self, for_each_bucket: Iterable[Collection[ShardedParam]]) -> int:
        """A set of parameters as one number, which is short to send."""
        pairs = zip(self.buckets, for_each_bucket, strict=True)
        flags = b"".join([bytes(map(chosen.__contains__, b.sparams)) for b, chosen in pairs])
        return int(b"1" + flags.translate(_DIGITS), 2)

    def _from_bits(self, bits: int) -> dict[GradBucket, list[ShardedParam]]:
        flags = map("1".__eq__, f"{bits:b}"[1:])  # each bucket consumes its own
        return {each: list(compress(each.params, flags)) for each in self.grad_buckets.values()}

    # See Note [Following the ranks that go on].

    def progress(self) -> tuple[int, list[int]]:
        """What this rank has done to its averaged gradients without the other ranks."""
        self._reconcile()
        edited = [each.number for each in self._edit_samples()]
        return self._averaged(), [] if self.unreduced() else edited

    @torch.no_grad()
    def follow(self, progress: tuple[int, list[int]], leader: int, behind: bool) -> None:
        """Every rank calls it; those that are behind do what the leader has done."""
        averaged, edited = progress
        if behind:
            for each, kept in self._from_bits(averaged).items():
                for sparam in each.averaged.difference(kept):
                    each.params[sparam].grad = None
            self._reconcile()
        ranks = dist.get_process_group_ranks(self.group.with_replicas.process_group)
        for number in edited:
            self._replicated[self.buckets[number]].copy_edits(ranks[leader], behind)


class AveragedElsewhere(Gradients):
    """`param.grad` is already the mean on every rank, as under DDP."""

    def finish_sync(self, purpose: str, note: object = None, phase: Phase | None = None) -> Replies:
        present = digest([self.has(sparam) for sparam in self.params])
        label, payload = f"{purpose} of {self.name}", self._with_checks((present, note))
        replies = self._hear_checks(self.group.all_gather_object(label, payload))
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
        return [sparam.cut(self._plain(sparam).to_dense()) for sparam in sparams]

    @property
    def nbytes(self) -> int:
        return sum(param.grad.nbytes for param in self.params.values() if param.grad is not None)
