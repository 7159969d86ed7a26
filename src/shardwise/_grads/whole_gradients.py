"""Stage 1: after backward, `param.grad` is the whole mean, an ordinary tensor.

Autograd adds to it as usual. The mean of (an earlier mean + each rank's new gradient) is the
right total, so a bucket can simply be averaged again whenever it has changed.
"""

import weakref
from collections.abc import Collection
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.transport import Work
from shardwise._grads.backward_pass import BackwardPass
from shardwise._grads.order import Schedule
from shardwise._grads.reducer import Reducer
from shardwise._grads.storing import store_all
from shardwise._memory.elements import as_bytes, checksum
from shardwise._params.param import Bucket, ShardedParam
from shardwise._torch.profiling import named_range
from shardwise._torch.tensors import misses_views, version

_SAMPLES = 256


class WholeGradients(Reducer):
    def __init__(
        self, group: Group, reduce_dtype: torch.dtype | None, schedule: Schedule | None
    ) -> None:
        super().__init__(group, reduce_dtype, schedule)
        if self.model_collectives:
            self.model_collectives.suspected = True  # here waiting late costs no memory
        self._wholes: dict[Bucket, Tensor] = {}
        self._means: dict[Bucket, Tensor] = {}  # slices, until backward ends
        self._sending: dict[Bucket, Work] = {}  # an accelerator may read these at any time
        self._versions: dict[Bucket, int] = {}  # when the ranks last held the same
        self._edited: dict[Bucket, Tensor] = {}  # since then, by the user; with a sample
        self._handed_out: weakref.WeakValueDictionary[ShardedParam, Tensor] = (
            weakref.WeakValueDictionary()
        )

    def _whole(self, bucket: Bucket) -> Tensor:
        """For writing."""
        if work := self._sending.pop(bucket, None):
            work.wait()
        if bucket not in self._wholes:
            self._wholes[bucket] = bucket.new_gradient(self.dtype_of(bucket))
        return self._wholes[bucket]

    def _destination(self, sparam: ShardedParam) -> tuple[Tensor, bool]:
        fresh = sparam not in self._shown
        return self._show(sparam) if fresh else self._shown[sparam], fresh

    def _show(self, sparam: ShardedParam) -> Tensor:
        with torch.inference_mode(False):
            # Detached, since a view would refuse the `grad.detach_()` of older training loops.
            grad = sparam.in_bucket(self._whole(sparam.bucket)).detach()
        self.params[sparam].grad = self._shown[sparam] = self._handed_out[sparam] = grad
        return grad

    def _changed(self) -> list[ShardedParam]:
        return [
            sparam
            for sparam, param in self.params.items()
            if not self._is_intact(sparam, param.grad)
        ]

    def _is_intact(self, sparam: ShardedParam, grad: Tensor | None) -> bool:
        if grad is None or grad is not self._shown.get(sparam):
            return grad is self._shown.get(sparam)
        whole = self._wholes[sparam.bucket]  # `grad.data = ...` moves the same object elsewhere
        return (
            not grad.numel() or grad.data_ptr() == whole.data_ptr() + sparam.start * whole.itemsize
        )

    def _before_accumulate(self, sparam: ShardedParam, gradient: Tensor | None) -> None:
        """Autograd may add to the view in place."""
        self._whole(sparam.bucket)
        if gradient is not None and misses_views(gradient):
            self.params[sparam].grad = self._shown[sparam].clone()

    def _collect(self, bucket: Bucket, sparams: list[ShardedParam]) -> None:
        grads = {
            sparam: grad for sparam in sparams if (grad := self.params[sparam].grad) is not None
        }
        new = {
            sparam: grad for sparam, grad in grads.items() if grad is not self._shown.get(sparam)
        }
        store_all([self._show(sparam) for sparam in new], list(new.values()))
        self._staged[bucket].update(grads)

    def _reduce(self, bucket: Bucket, staged: set[ShardedParam]) -> Work:
        whole = self._whole(bucket)
        for sparam in bucket.sparams:
            if sparam not in self._shown:
                sparam.in_bucket(whole).zero_()
        # Not in place: a late gradient may still be added, and the bucket is then redone.
        mean = self._means[bucket] = bucket.new_shard(whole.dtype)
        work = self.group.reduce_scatter(f"reduce {bucket.label}", mean, whole, accumulate=False)
        if bucket.on_accelerator:
            self._sending[bucket] = work
        return work

    def _complete(self, present: list[ShardedParam]) -> None:
        means, self._means, self._sending = self._means, {}, {}
        gather = self.group.all_gather
        with named_range("gather"):
            for work in [
                gather(f"spread {b.label}", self._wholes[b], mean) for b, mean in means.items()
            ]:
                work.wait()
        for sparam in present:
            if sparam not in self._shown:
                self._show(sparam)
        self._free_unused(means)
        self._versions = {bucket: version(whole) for bucket, whole in self._wholes.items()}
        self._edited = {}

    def _discard(self, bucket: Bucket, sparams: list[ShardedParam]) -> None:
        for sparam in sparams:
            del self._shown[sparam]
        self._free_unused([bucket])
        for sparam in sparams:
            if bucket in self._wholes and (kept := self._handed_out.get(sparam)) is not None:
                kept.data = kept.clone()  # the user holds it, and its place will be written again

    def _free_unused(self, buckets: Collection[Bucket]) -> None:
        """The next gradients get new memory, since the user may have kept these."""
        for bucket in buckets:
            if not any(sparam in self._shown for sparam in bucket.sparams):
                del self._wholes[bucket]
                self._versions.pop(bucket, None)
                self._edited.pop(bucket, None)

    def _edits(self) -> object:
        self._note_edits()
        edited = sorted(self._edited, key=self.numbers.__getitem__)
        samples = [as_bytes(self._edited[bucket]) for bucket in edited]
        return [self.numbers[bucket] for bucket in edited], samples and checksum(torch.cat(samples))

    def _note_edits(self) -> None:
        """A sample shows a gradient that ranks scaled differently, at no cost worth naming."""
        for bucket, seen in self._versions.items():
            whole = self._wholes[bucket]
            if version(whole) != seen:
                local = self._staged[bucket]
                means = [s for s in bucket.sparams if s in self._averaged and s not in local]
                start, size = max(
                    ((s.start, s.shape.numel()) for s in means), key=itemgetter(1), default=(0, 0)
                )
                self._edited[bucket] = whole[start : start + size : 1 + size // _SAMPLES].clone()

    def scale(self, sparams: Collection[ShardedParam], factor: Tensor) -> None:
        """Our own scaling is the same everywhere, and checking it would wait for the device."""
        self._note_edits()
        super().scale(sparams, factor)
        self._versions = {bucket: version(self._wholes[bucket]) for bucket in self._versions}

    def _begin(self, reduces: bool) -> BackwardPass:
        running = super()._begin(reduces)
        self._versions = {}  # each rank now adds its own gradients, which is no edit
        return running

    def progress(self) -> Any:
        averaged = super().progress()
        self._note_edits()
        edited = () if self.unreduced() else self._edited
        return averaged, sorted(self.numbers[bucket] for bucket in edited)

    @torch.no_grad()
    def follow(self, progress: Any, leader: int, behind: bool) -> None:
        averaged, edited = progress
        super().follow(averaged, leader, behind)
        everyone = self.group.with_replicas
        for bucket in (self.buckets[number] for number in edited):
            leads = everyone.rank == leader
            values = self._wholes[bucket] if leads else bucket.new_whole(self.dtype_of(bucket))
            everyone.broadcast(f"edited gradients of {bucket.label}", values, leader).wait()
            if behind and not self._staged[bucket]:
                self._whole(bucket).copy_(values)
            if bucket in self._versions:  # all sample anew: clipping has outdated the leader's
                self._versions[bucket] = -1

    def whole_buckets(self) -> dict[Bucket, Tensor]:
        return {bucket: self._wholes[bucket] for bucket in self.buckets if bucket in self._wholes}

    def before_zeroing(self) -> None:
        for bucket in list(self._sending):  # by a backward pass that raised
            self._whole(bucket)

    def _recover(self) -> None:
        """The user may have zeroed gradients that were already sent."""
        for sparam in self._shown:
            self._staged[sparam.bucket].add(sparam)

    def local_shards(self, sparams: Collection[ShardedParam]) -> list[Tensor]:
        return [
            sparam.in_shard(sparam.bucket.own_shard(self._wholes[sparam.bucket]))
            for sparam in sparams
        ]

    @property
    def nbytes(self) -> int:
        return sum(whole.nbytes for whole in self._wholes.values())
