"""Ties buckets, gradients and optimizer adapters together. Every public optimizer has one."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._activations.options import Activations
from shardwise._comm.agreement import digest, explain_difference
from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.watchdog import activity
from shardwise._engine.checks.unsharded import watch_beside
from shardwise._engine.checks.untracked_edits import (
    GRADIENTS,
    WEIGHTS,
    UntrackedEdits,
    require_same_edits,
)
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._experts.placement import ExpertLayers
from shardwise._grads.gradients import AveragedElsewhere
from shardwise._grads.join import followed
from shardwise._grads.norms import total_norm
from shardwise._grads.order import Phase
from shardwise._grads.ordered import new_reducer
from shardwise._grads.reducer import Reducer
from shardwise._memory import allocator
from shardwise._optim.in_backward import StepInBackward
from shardwise._optim.swap import Groups
from shardwise._optim.updater import OptimizerAdapter, offload_stats
from shardwise._params.access import require_parameter
from shardwise._params.param import (
    Bucket,
    ShardedParam,
    mark_written,
    sharded_param,
    stored_param,
)
from shardwise._params.replicated.bucket import ReplicatedBucket, all_gather_edits, finalize_edits
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import finish_writes
from shardwise._settings import Settings
from shardwise._tensor.parameter import local_param, split_of
from shardwise._torch.profiling import named_range

_sharded_so_far: weakref.WeakKeyDictionary[Group, Counter[str]] = weakref.WeakKeyDictionary()


class _Note(NamedTuple):
    """What the ranks compare before they use the gradients."""

    options: str  # a digest of the hyperparameters
    edited: tuple[int, ...]  # parameters that the user has written
    loss_scale: str


def _options(adapters: list[OptimizerAdapter]) -> list[tuple[str, str]]:
    return [fact for adapter in adapters for fact in adapter.hyperparameters()]


class Engine:
    def __init__(
        self,
        mesh: Mesh,
        group: Group,
        settings: Settings,
        adapters: list[OptimizerAdapter],
        gathers: bool,
        has_experts: bool = False,
    ) -> None:
        """`group` is for host exchanges. `gathers` says that backward all-gathers weights."""
        self.mesh, self.group, self.settings, self._adapters = mesh, group, settings, adapters
        averages = settings.average_gradients
        self._stepper = StepInBackward(self) if averages and settings.step_in_backward else None
        self.reducer = new_reducer(mesh, group, settings, gathers, self._stepper, has_experts)
        self.gradients = self.reducer or AveragedElsewhere(group)
        kind = "optimizer" if adapters else "model"
        (counts := _sharded_so_far.setdefault(group, Counter()))[kind] += 1
        self.gradients.name = f"{kind} {counts[kind]}"  # the same on all ranks: they shard together
        self.retired = False
        self.activations, self.experts = Activations(), ExpertLayers()
        self.checks: list[Callable[[], None]] = []  # run by every rank before each update
        self._edited: set[ShardedParam] = set()  # by the user, since the ranks last compared
        self._loss_scale = ""  # the latest
        self._written: dict[ShardedParam, None] = {}  # by an update, and not yet all-gathered
        self._groups: dict[OptimizerAdapter, Groups] = {}  # for one update
        # See Note [Syncing before torch clips].
        self._clipped: tuple[int, list[_Note]] | None = None  # after how many passes; the notes
        self._steps_after_clipping = False  # the last time, with no pass in between
        self._untracked: UntrackedEdits | None = None
        if group.with_replicas.size > 1 and not group.is_fake:
            self._untracked = UntrackedEdits(group)
            self.gradients.checks.append(self._untracked)
            watch_beside(mesh, self, group, trains=bool(adapters))

    @property
    def adapters(self) -> list[OptimizerAdapter]:
        """See Note [Who keeps whom alive]."""
        return [adapter for adapter in self._adapters if not adapter.is_discarded]

    @property
    def trains(self) -> bool:
        return bool(self.adapters)

    @property
    def reduces(self) -> bool:
        """Whether gradients are averaged with other ranks', and kept for a step."""
        return bool(self.reducer) and not self._stepper and self.group.with_replicas.size > 1

    def add(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            bucket.owner = weakref.ref(self)
        self.gradients.add(buckets)

    def retire(self) -> None:
        if not self.retired:
            if self.reducer:
                self.reducer.unhook()
            self.activations.remove()
            self.retired = True
            for bucket in self.gradients.buckets:
                bucket.owner = bucket.listener = lambda: None

    # The step.

    @followed
    @torch.no_grad()
    def step(self, adapters: list[OptimizerAdapter]) -> None:
        buckets = self.gradients.buckets
        if self._stepper:  # unused since backward updated them
            buckets = [bucket for bucket in buckets if not bucket.in_flight]
        self._agree_to_update("step", adapters, buckets)
        finalize_edits(self)
        for check in self.checks:
            check()
        if self._stepper:
            self._stepper.finish_step(adapters)
        else:
            self._update(adapters, lambda groups: list(filter(self.gradients.has, groups)))
            self.all_gather_params()
        all_gather_edits(self.group, self.gradients.buckets)
        if store := self.adapters[0].store:
            store.flush()  # a full disk raises here, on every rank
        activity.note_step()

    @followed
    @torch.no_grad()
    def rewrite(
        self, adapter: OptimizerAdapter, purpose: str, method: Callable[[Optimizer], object]
    ) -> None:
        """Run another method of an optimizer that changes the weights."""
        self._agree_to_update(purpose, [adapter], self.gradients.buckets)
        self._written.update(dict.fromkeys(adapter.run(method, {})))
        self.all_gather_params()

    def _agree_to_update(
        self, purpose: str, adapters: list[OptimizerAdapter], buckets: list[Bucket]
    ) -> None:
        self.require_current()
        runtime.reshard_all()
        self._groups = {}  # an update that raised has left them behind
        self.prepare(buckets)
        touched, self._edited = self._edited, set()
        if untracked := self._untracked:
            untracked.finish(WEIGHTS)
        notes = self._sync_for_update(purpose, adapters, touched)
        if untracked:
            for bucket, whole in self.gradients.whole_buckets().items():
                untracked.sample(GRADIENTS, bucket, whole)
            scalars, self.gradients.edits.scalars = self.gradients.edits.scalars, {}
            untracked.finish(GRADIENTS, list(scalars.values()))
        if len({note.options for note in notes}) > 1:
            remedy = (
                "Feed schedulers the same values on every rank, such as a loss averaged over "
                "ranks, and give them to optimizer.join() if you use it."
            )
            explain_difference(self.group, "compare hyperparameters", _options(adapters), remedy)
        sparams = list(self.gradients.params)
        edited = sorted({index for note in notes for index in note.edited})
        require_same_edits(self.group, [sparams[index] for index in edited])

    def _finish_sync(
        self,
        purpose: str,
        phase: Phase,
        adapters: list[OptimizerAdapter],
        edited: Collection[ShardedParam],
    ) -> list[_Note]:
        """The distinct notes. Each phase sends a whole one; see Note [Two exchanges a step]."""
        note = tuple(self._note(adapters, edited))
        return list(map(_Note._make, self.gradients.finish_sync(purpose, note, phase).distinct))

    def _note(self, adapters: list[OptimizerAdapter], edited: Collection[ShardedParam]) -> _Note:
        sparams = self.gradients.params if edited else ()
        indices = tuple(index for index, sparam in enumerate(sparams) if sparam in edited)
        return _Note(digest(_options(adapters)), indices, self._loss_scale)

    def _sync_for_update(
        self, purpose: str, adapters: list[OptimizerAdapter], edited: Collection[ShardedParam]
    ) -> list[_Note]:
        if self._clipped is None or (reducer := self.reducer) is None:
            return self._finish_sync(purpose, Phase.STEP, adapters, edited)
        passes, notes = self._clipped
        is_habit = self._steps_after_clipping and self._is_as_clipped(reducer)
        if is_habit and notes == [self._note(self.adapters, edited)]:
            reducer.skip_exchange(purpose, Phase.STEP)
        else:
            notes = self._finish_sync(purpose, Phase.STEP, adapters, edited)
        self._clipped, self._steps_after_clipping = None, reducer.passes == passes
        return notes

    def _is_as_clipped(self, reducer: Reducer) -> bool:
        """Whether this rank still has the gradients that torch clipped, and has added nothing."""
        reducer.tidy()
        is_same = self._clipped is not None and self._clipped[0] == reducer.passes
        return is_same and not reducer.unreduced() and reducer.has_any()

    def prepare(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            for sparam in bucket.sparams if runtime.gathered else ():
                if id(sparam.key) in runtime.gathered:  # also if it was sharded inside the block
                    raise ShardwiseError(
                        f"{sparam.name} is inside a `gathered` block. Step after the block."
                    )
            self._edited.update(bucket.before_update())
            if self._untracked and isinstance(bucket, ReplicatedBucket):
                self._untracked.sample(WEIGHTS, bucket, bucket.weights)

    def update(self, sparams: list[ShardedParam]) -> None:
        """Step the given parameters, in the middle of backward."""
        assert self.reducer and self._stepper
        if self.activations.all_batches_fit(self.reducer.passes):
            self._update(self.adapters, lambda groups: [each for each in sparams if each in groups])
        else:  # `step()` will raise
            self._stepper.stepped.clear()

    def _update(
        self,
        adapters: list[OptimizerAdapter],
        choose: Callable[[Groups], list[ShardedParam]],
    ) -> None:
        for adapter in adapters:
            if adapter not in self._groups:
                self._groups[adapter] = adapter.groups(self.gradients.params)
            groups = self._groups[adapter]
            chosen = {sparam: groups[sparam] for sparam in choose(groups)}
            for bucket in {sparam.bucket for sparam in chosen}:
                bucket.ensure_master()
            with named_range("update"):
                self._written.update(dict.fromkeys(adapter.update(chosen, self.gradients)))

    def all_gather_params(self) -> None:
        written, self._written, self._groups = self._written, {}, {}
        mark_written(written)
        changed = {sparam.bucket for sparam in written}
        finish_writes([each for each in self.gradients.buckets if each in changed], may_defer=True)
        allocator.end_step()

    # Gradients as a whole.

    def _with_gradients(
        self, adapters: list[OptimizerAdapter], phase: Phase, purpose: str, detail: str = ""
    ) -> list[ShardedParam]:
        self.require_current()
        if self._stepper:
            self._stepper.refuse(purpose)
        notes = self._finish_sync(purpose + detail, phase, adapters, self._edited_by_now())
        if phase is Phase.UNSCALE and len({note.loss_scale for note in notes}) > 1:
            facts = [("the loss scale", self._loss_scale)]
            remedy = "Set up and load all ranks' scalers alike."
            explain_difference(self.group, "unscale", facts, remedy)
        return [
            sparam
            for adapter in adapters
            for sparam in adapter.groups(self.gradients.params)
            if self.gradients.has(sparam)
        ]

    def _edited_by_now(self) -> set[ShardedParam]:
        """With pending edits, or one rank could later enter the step's exchange alone."""
        return self._edited.union(*(bucket.edited() for bucket in self.gradients.buckets))

    @followed
    @torch.no_grad()
    def sync_before_torch_clips(self) -> bool:
        """Once for several calls in a row. Returns whether that has changed the gradients."""
        reducer = self.reducer
        assert reducer is not None
        before = reducer.passes
        if not self._is_as_clipped(reducer):
            edited = self._edited_by_now()
            notes = self._finish_sync("Torch's clipping", Phase.CLIP, self.adapters, edited)
            self._clipped = reducer.passes, notes
        return reducer.passes != before

    def _norm(self, sparams: list[ShardedParam], order: float) -> Tensor:
        if not sparams:
            return torch.zeros((), device=next((b.device for b in self.gradients.buckets), None))
        shards, factor = self.gradients.unscaled_shards(sparams)
        norm = total_norm(sparams, shards, order)
        return norm if factor is None or order == 0 else norm * factor.abs()

    @followed
    @torch.no_grad()
    def clip(self, max_norm: float, order: float, error_if_nonfinite: bool) -> Tensor:
        detail = f" to {max_norm} in norm {order}"
        sparams = self._with_gradients(self.adapters, Phase.CLIP, "Clipping", detail)
        # After the exchange, so that no rank raises alone.
        if not max_norm >= 0:
            raise ArgumentError(
                f"max_norm must be zero or more, not {max_norm}. Pass math.inf to clip nothing."
            )
        if math.isnan(order):
            raise ArgumentError("norm_type is NaN. Pass the order of a norm, such as 2 or 'inf'.")
        norm = self._norm(sparams, order)
        if error_if_nonfinite and not norm.isfinite():
            raise ShardwiseError(
                f"The total norm of order {order} of the gradients is non-finite, so they cannot "
                "be clipped. Skip this step, or pass error_if_nonfinite=False."
            )
        if max_norm != math.inf:
            self.gradients.scale(sparams, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    @followed
    @torch.no_grad()
    def unscale(self, adapters: list[OptimizerAdapter], factor: Tensor, scale: float) -> Tensor:
        """Returns whether any rank's gradients overflowed."""
        self._loss_scale = f"{scale:g}"
        sparams = self._with_gradients(adapters, Phase.UNSCALE, "Loss scaling")
        overflowed = ~self._norm(sparams, 2).isfinite()
        self.gradients.scale(sparams, factor.to(overflowed.device))
        return overflowed

    @followed
    @torch.no_grad()
    def whole_gradient(self, sparam: ShardedParam) -> Tensor | None:
        self.gradients.finish_sync(f"full_grad({sparam.name})")
        return self.gradients.whole(sparam) if self.gradients.has(sparam) else None

    def require_current(self) -> None:
        if self.retired:
            raise ShardwiseError(
                "This optimizer's parameters have since been sharded with another one. Use that, "
                "or give all optimizers of a model to one call: shard(model, [first, second])."
            )

    def stats(self) -> dict[str, float]:
        buckets = self.gradients.buckets
        groups = {self.group, *self.experts.groups, *(bucket.group for bucket in buckets)}
        sharded = self.settings.stage == 3
        return {
            "weight_bytes": sum(b.shard.nbytes * (1 if sharded else b.group.size) for b in buckets),
            "master_bytes": sum(bucket.master.nbytes for bucket in buckets if bucket.has_master),
            "gradient_bytes": self.gradients.nbytes,
            "state_bytes": sum(adapter.state_bytes for adapter in self.adapters),
            **offload_stats(self.adapters, buckets),
            **self.activations.stats(),
            **self.experts.stats(),
            "bytes_sent": sum(group.bytes_sent for group in groups),
            "collectives": sum(group.collectives for group in groups),
            "seconds_waited": activity.seconds_waited(),
        }


def engine_of(bucket: Bucket) -> Engine | None:
    return owner if isinstance(owner := bucket.owner(), Engine) else None


def engines_of(params: Iterable[Tensor]) -> Iterator[Engine]:
    """Each once, in the order of the parameters."""
    seen = set()
    for sparam in filter(None, map(sharded_param, params)):
        if (engine := engine_of(sparam.bucket)) and engine not in seen:
            seen.add(engine)
            yield engine


def full_grad(param: Tensor) -> Tensor | None:
    """A copy of the whole averaged gradient, or None if there is none. Every rank calls it."""
    require_parameter("full_grad", param)
    if split := split_of(param):
        local = full_grad(local_param(param))
        return None if local is None else split.gather(local, "read a split gradient")
    sparam = stored_param(param)
    engine = engine_of(sparam.bucket) if sparam else None
    if sparam is None or engine is None:
        return None if param.grad is None else param.grad.detach().clone()
    return engine.whole_gradient(sparam)
