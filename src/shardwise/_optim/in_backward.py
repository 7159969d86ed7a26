"""`step_in_backward`: a bucket is updated as soon as it is reduced, and no gradient is kept.

A parameter is updated if any rank had a gradient for it. On an accelerator, a host exchange for
each bucket would tie the hosts together. There a rank updates at once what it had a gradient for
itself, and keeps its shard for the rest until the exchange that ends backward.
"""

import weakref
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.replies import Replies
from shardwise._comm.transport import Then, Work
from shardwise._errors import ShardwiseError
from shardwise._grads.buffers import GradBucket
from shardwise._grads.reducer import Reducer
from shardwise._log import warn_at_user_line
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.param import Bucket, ShardedParam, mark_written
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._torch.autograd import in_backward

_RAISED = "An earlier backward pass raised after step_in_backward=True had updated some weights"


class Updater(Protocol):
    group: Group
    reducer: Reducer | None

    @property
    def adapters(self) -> list[OptimizerAdapter]: ...
    def prepare(self, buckets: list[Bucket]) -> None: ...
    def update(self, sparams: list[ShardedParam]) -> None: ...
    def all_gather_params(self) -> None: ...


class StepInBackward:
    """The reducer's `Stepper`: it makes the buckets, and checks that each pass is one step."""

    def __init__(self, updater: Updater) -> None:
        self.updater: Updater = weakref.proxy(updater)
        self.stepped: set[ShardedParam] = set()  # since the last `step()`
        self.late: list[ShardedParam] = []  # they got a gradient after that
        self._used: dict[OptimizerAdapter, list[tuple[str, str]]] = {}  # hyperparameters
        self._unfinished = False  # the latest pass is running, or has raised
        self._updated_in_vain = False  # by a pass that raised, and nothing was loaded since

    def new_bucket(self, bucket: Bucket, dtype: torch.dtype) -> GradBucket:
        return SteppingGradBucket(bucket, dtype, self)

    def before_pass(self) -> None:
        if self.stepped and self._unfinished:
            raise ShardwiseError(
                f"{_RAISED}. Call optimizer.zero_grad() before the next forward pass, or load a "
                "checkpoint."
            )
        if self.stepped:
            self.refuse("A second backward pass before optimizer.step()")
        if self._updated_in_vain:
            self._updated_in_vain = False
            warn_at_user_line(
                "partial update",
                f"{_RAISED}, and they keep that update. To undo it, load a checkpoint; to skip "
                "such batches, shard with step_in_backward=False.",
            )
        self._unfinished = True

    def after_pass(self, raised: bool) -> None:
        self.updater.all_gather_params()
        self._used = {adapter: adapter.hyperparameters() for adapter in self.updater.adapters}
        late, self.late = self.late, []
        if late:
            self.refuse(
                f"A second gradient for {late[0].name}, after its update (reentrant checkpointing "
                "of a shared weight does that),"
            )
        self._unfinished &= raised

    def finish_step(self, adapters: list[OptimizerAdapter]) -> None:
        """What `step()` has left to do: check that an ordinary step would have done the same."""
        self._unfinished = False
        waiting = [adapter for adapter in self.updater.adapters if adapter not in adapters]
        self.stepped &= {sparam for adapter in waiting for sparam in adapter.groups()}
        for adapter, used in [(adapter, self._used.pop(adapter, [])) for adapter in adapters]:
            for (name, then), (_, now) in zip(used, adapter.hyperparameters(), strict=False):
                if then != now:
                    self.refuse(
                        f"Changing {name} from {then} to {now} after backward() and before step()"
                    )

    def end_failed_pass(self) -> None:
        """Its reductions are on their way, and other ranks may have applied them already."""
        if self._unfinished and not in_backward() and (reducer := self.updater.reducer):
            try:
                reducer.finish_pass()
                self.updater.all_gather_params()  # if the pass raised as it ended
            finally:
                self._updated_in_vain |= bool(self.stepped)
                self._unfinished, self.stepped, self.late, self._used = False, set(), [], {}
                for each in reducer.grad_buckets.values():
                    each.whole, each.unreduced = None, set()
                    each.finish_pass(present=[])

    def before_load(self) -> None:
        self.end_failed_pass()
        self.stepped, self._used, self._updated_in_vain = set(), {}, False

    def refuse(self, what: str) -> NoReturn:
        raise ShardwiseError(
            f"{what} cannot work with step_in_backward=True, which updates each weight as soon as "
            "its gradient is there and keeps no gradients. Shard with step_in_backward=False."
        )


class SteppingGradBucket(GradBucket):
    """Waiting for its reduce-scatter also updates its parameters. `param.grad` stays None."""

    def __init__(self, bucket: Bucket, dtype: torch.dtype, stepper: StepInBackward) -> None:
        super().__init__(bucket, dtype)
        self._stepper = stepper
        self._sent: set[ShardedParam] | None = None  # this rank's gradients, if it told nobody
        self._kept: Tensor | None = None  # the shard, if it may hold only other ranks' gradients

    def collect(self, sparams: list[ShardedParam]) -> None:
        self._copy_in(sparams)
        for sparam in sparams:
            self.params[sparam].grad = None

    def present(self) -> set[ShardedParam]:
        return self.unreduced.union(self._sent or ())

    def reduce(self) -> Work:
        bucket, updater, local = self.bucket, self._stepper.updater, self.unreduced
        updater.prepare([bucket])
        mark_written(local)  # from now on, other ranks may change the weight
        whole, shard = self._take_whole(), bucket.new_shard(self.dtype)
        reduction = self._reduce_scatter(shard, whole)
        # Whole tensors move to their owners, so all ranks must update the same ones together.
        alone = all(adapter.is_elementwise for adapter in updater.adapters)
        if alone and bucket.on_accelerator and self._sent is None:
            self._sent = local
            return Then(reduction, lambda: self._update_own(shard, local))
        indices = [sorted(sparam.index for sparam in each) for each in (self._sent or (), local)]
        present = updater.group.all_gather_object_async(f"update {bucket.label}", indices)
        return Then(reduction, lambda: self._update_agreed(shard, present.wait()))

    def finish_pass(self, present: list[ShardedParam]) -> None:
        if present:
            self._update_kept(present)
        self._sent = self._kept = None

    def _update_own(self, shard: Tensor, local: set[ShardedParam]) -> None:
        self._update(shard, [sparam for sparam in self.params if sparam in local])
        if len(local) < len(self.params):
            self._kept = shard

    def _update_agreed(self, shard: Tensor, replies: Replies) -> None:
        """All ranks get here at the same point of their common order."""
        earlier, now = (
            [self.bucket.sparams[index] for index in sorted(set().union(*each))]
            for each in zip(*replies.distinct, strict=True)
        )
        self._update_kept(earlier)
        self._update(shard, now)

    def _update_kept(self, present: list[ShardedParam]) -> None:
        shard, self._kept = self._kept, None
        if shard is not None:
            self._update(shard, [each for each in present if each not in self._stepper.stepped])

    @torch.no_grad()
    def _update(self, shard: Tensor, sparams: list[ShardedParam]) -> None:
        stepper = self._stepper
        if isinstance(self.bucket, ShardedBucket):
            self.bucket.release()  # a prefetch in vain may still be reading the shard
        stepper.late += [sparam for sparam in sparams if sparam in stepper.stepped]
        sparams = [sparam for sparam in sparams if sparam not in stepper.stepped]
        stepper.stepped.update(sparams)
        mark_written(sparams)  # also those for which only other ranks had a gradient
        self.shards = {sparam: sparam.in_shard(shard) for sparam in sparams}
        try:
            stepper.updater.update(sparams)
        finally:
            self.shards = {}
