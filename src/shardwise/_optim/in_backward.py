"""`step_in_backward`: a bucket is updated as soon as it is reduced, and no gradient is kept.

A parameter is updated if any rank had a gradient for it. On an accelerator, an exchange for each
bucket would tie the hosts together. There a rank updates at once what it had a gradient for itself,
and keeps the slice for the rest until the exchange that ends backward.
"""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.replies import Replies
from shardwise._comm.transport import Then, Work
from shardwise._errors import ShardwiseError
from shardwise._grads.backward_pass import BackwardPass
from shardwise._grads.order import Schedule
from shardwise._grads.sliced_gradients import ShardedGradients
from shardwise._log import warn_at_user_line
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.param import Bucket, ShardedParam, by_bucket, mark_written
from shardwise._torch.autograd import in_backward


class Updater(Protocol):
    @property
    def adapters(self) -> list[OptimizerAdapter]: ...
    def prepare(self, buckets: list[Bucket]) -> None: ...
    def update(self, sparams: list[ShardedParam]) -> None: ...
    def all_gather_params(self) -> None: ...


class UpdateInBackward(ShardedGradients):
    def __init__(
        self,
        group: Group,
        reduce_dtype: torch.dtype | None,
        schedule: Schedule | None,
        updater: Updater,
    ) -> None:
        super().__init__(group, reduce_dtype, schedule)
        self.model_collectives = None  # a wait is an update, and those have one order on all ranks
        self._updater: Updater = weakref.proxy(updater)
        self.stepped: set[ShardedParam] = set()  # since the last `step()`
        self._sent: dict[
            Bucket, set[ShardedParam]
        ] = {}  # this rank's gradients, where it told nobody
        self._kept: dict[Bucket, Tensor] = {}  # slices that may hold only other ranks' gradients
        self._late: list[ShardedParam] = []
        self._used: dict[
            OptimizerAdapter, list[tuple[str, str]]
        ] = {}  # the hyperparameters of those updates
        self._unfinished = False  # the latest pass is running, or has raised
        self._updated_in_vain = False  # by a pass that raised, and nothing was loaded since

    def finish_step(self, adapters: list[OptimizerAdapter]) -> None:
        """What `step()` has left to do: check that an ordinary step would have done the same."""
        self._unfinished = False
        waiting = [adapter for adapter in self._updater.adapters if adapter not in adapters]
        self.stepped &= {sparam for adapter in waiting for sparam in adapter.groups()}
        for adapter, used in [(adapter, self._used.pop(adapter, [])) for adapter in adapters]:
            for (name, then), (_, now) in zip(used, adapter.hyperparameters(), strict=False):
                if then != now:
                    raise refusal(
                        f"Changing {name} from {then} to {now} after backward() and before step()"
                    )

    def no_sync(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        raise refusal("no_sync()")

    def _begin(self, reduces: bool) -> BackwardPass:
        if self.stepped and self._unfinished:
            raise ShardwiseError(
                "An earlier backward pass raised after step_in_backward=True had updated some "
                "weights. Call optimizer.zero_grad() before the next forward pass, or load a "
                "checkpoint."
            )
        if self.stepped:
            raise refusal("A second backward pass before optimizer.step()")
        if self._updated_in_vain:
            self._updated_in_vain = False
            warn_at_user_line(
                "partial update",
                "An earlier backward pass raised after step_in_backward=True had updated some "
                "weights, and they keep that update. To undo it, load a checkpoint; to skip such "
                "batches, shard with step_in_backward=False.",
            )
        self._unfinished = True
        return super()._begin(reduces)

    def finish_pass(self) -> None:
        complete = self._pass is not None and not self._pass.cut_short
        super().finish_pass()
        self._unfinished &= not complete

    def tidy(self) -> None:
        self._end_failed_pass()
        super().tidy()

    def tidy_if_discarded(self) -> None:
        self._end_failed_pass()

    def before_load(self) -> None:
        self._end_failed_pass()
        self.stepped, self._used, self._updated_in_vain = set(), {}, False

    def _end_failed_pass(self) -> None:
        """Its reductions are on their way, and other ranks may have applied them already."""
        if not self._unfinished or in_backward():
            return
        try:
            self.finish_pass()
            self._updater.all_gather_params()  # if the pass raised as it ended
        finally:
            self._updated_in_vain |= bool(self.stepped)
            self._unfinished, self.stepped, self._late = False, set(), []
            self._sent, self._kept, self._used, self._staging = {}, {}, {}, {}
            for staged in self._staged.values():
                staged.clear()

    def _collect(self, bucket: Bucket, sparams: list[ShardedParam]) -> None:
        self._stage(bucket, sparams)
        for sparam in sparams:
            self.params[sparam].grad = None

    def _reduce(self, bucket: Bucket, staged: set[ShardedParam]) -> Work:
        self._updater.prepare([bucket])
        mark_written(staged)  # from now on, other ranks may change the weight
        reduction = super()._reduce(bucket, staged)
        self._filled.clear()
        part = self._slices.pop(bucket)
        this = weakref.proxy(self)  # a pass that raises keeps its reductions
        # Whole tensors move to their owners, so all ranks must update the same ones together.
        alone = all(adapter.is_elementwise for adapter in self._updater.adapters)
        if alone and bucket.on_accelerator and bucket not in self._sent:
            self._sent[bucket] = staged
            return Then(reduction, lambda: this._apply_own(bucket, part, staged))
        indices = [_indices(sparams) for sparams in (self._sent.get(bucket, ()), staged)]
        present = self.group.all_gather_object_async(f"update {bucket.label}", indices)
        return Then(reduction, lambda: this._apply_agreed(bucket, part, present.wait()))

    def _apply_own(self, bucket: Bucket, part: Tensor, staged: set[ShardedParam]) -> None:
        self._apply(part, [sparam for sparam in bucket.sparams if sparam in staged])
        if len(staged) < len(bucket.sparams):
            self._kept[bucket] = part

    def _apply_agreed(self, bucket: Bucket, part: Tensor, replies: Replies) -> None:
        """All ranks get here at the same point of their common order."""
        earlier, now = (
            [bucket.sparams[index] for index in sorted(set().union(*each))]
            for each in zip(*replies.distinct, strict=True)
        )
        self._apply_kept(bucket, earlier)
        self._apply(part, now)

    def _apply_kept(self, bucket: Bucket, present: list[ShardedParam]) -> None:
        if (part := self._kept.pop(bucket, None)) is not None:
            self._apply(part, [sparam for sparam in present if sparam not in self.stepped])

    def present(self) -> int:
        return super().present() | self._bits(set().union(*self._sent.values()))

    def _new_staging(self, bucket: Bucket) -> Tensor:
        return bucket.new_gradient(self.dtype_of(bucket))

    def _slice(self, bucket: Bucket) -> Tensor:
        self._slices[bucket] = bucket.new_shard(self.dtype_of(bucket))
        return self._slices[bucket]

    @torch.no_grad()
    def _apply(self, part: Tensor, sparams: list[ShardedParam]) -> None:
        self._late += [sparam for sparam in sparams if sparam in self.stepped]
        sparams = [sparam for sparam in sparams if sparam not in self.stepped]
        self.stepped.update(sparams)
        mark_written(sparams)  # also those for which only other ranks had a gradient
        self._pieces = {sparam: sparam.in_shard(part) for sparam in sparams}
        self._updater.update(sparams)
        self._pieces = {}

    def _complete(self, present: list[ShardedParam]) -> None:
        for bucket, sparams in by_bucket(present).items():
            self._apply_kept(bucket, sparams)
        self._sent, self._kept = {}, {}
        self._updater.all_gather_params()
        self._used = {adapter: adapter.hyperparameters() for adapter in self._updater.adapters}
        late, self._late = self._late, []
        if late:
            raise refusal(
                f"A second gradient for {late[0].name}, after its update (reentrant checkpointing "
                "of a shared weight does that),"
            )


def _indices(sparams: Iterable[ShardedParam]) -> list[int]:
    return sorted(sparam.index for sparam in sparams)


def refusal(what: str) -> ShardwiseError:
    return ShardwiseError(
        f"{what} cannot work with step_in_backward=True, which updates each weight as soon as its "
        "gradient is there and keeps no gradients. Shard with step_in_backward=False."
    )
