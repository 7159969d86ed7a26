"""Stage 1: after backward, `param.grad` is the whole mean, an ordinary view of the bucket.

Autograd adds to it as usual. The mean of (an earlier mean + each rank's new gradient) is the
right total, so a bucket can simply be averaged again whenever it has changed.
"""

import weakref
from operator import itemgetter

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.transport import Work
from shardwise._grads.buffers import GradBucket, store_all
from shardwise._params.param import Bucket, ShardedParam
from shardwise._torch.tensors import misses_views, version

_SAMPLES = 256


class ReplicatedGradBucket(GradBucket):
    def __init__(self, bucket: Bucket, dtype: torch.dtype) -> None:
        super().__init__(bucket, dtype)
        self.version: int | None = None  # of `whole`, when the ranks last held the same
        self._sample: Tensor | None = None  # of `whole`, if the user has edited it since
        self._mean: Tensor | None = None  # this rank's shard of it, until backward ends
        self._sending: Work | None = None  # an accelerator may read `whole` at any time
        self._views = weakref.WeakValueDictionary[ShardedParam, Tensor]()  # also discarded ones

    def collect(self, sparams: list[ShardedParam]) -> None:
        grads = {s: grad for s in sparams if (grad := self.params[s].grad) is not None}
        new = {s: grad for s, grad in grads.items() if grad is not self.grads.get(s)}
        store_all([self._set_grad(sparam) for sparam in new], list(new.values()))
        self.unreduced.update(grads)

    def reduce(self) -> Work:
        self.unreduced, whole = set(), self._writable()
        for sparam in self.params:
            if sparam not in self.grads:
                sparam.in_bucket(whole).zero_()
        # Not in place: a late gradient may still be added, and the bucket is then redone.
        self._mean = self.bucket.new_shard(self.dtype)
        work = self._reduce_scatter(self._mean, whole)
        self._sending = work if self.bucket.on_accelerator else None
        return work

    def all_gather(self) -> Work:
        """The second half of the all-reduce, once every reduce-scatter has been awaited."""
        assert self.whole is not None and self._mean is not None
        self._sending = None
        return self.bucket.group.all_gather(
            f"all-gather the gradients of {self.bucket.label}", self.whole, self._mean
        )

    def finish_pass(self, present: list[ShardedParam]) -> None:
        for sparam in present:
            if sparam not in self.grads:
                self._set_grad(sparam)
        self._free_if_unused()
        self.version = None if self.whole is None else version(self.whole)
        self._mean = self._sample = None

    def before_accumulate(self, sparam: ShardedParam, gradient: Tensor | None) -> None:
        self.wait_until_sent()  # autograd may add to the view in place
        if gradient is not None and misses_views(gradient):
            self.params[sparam].grad = self.grads[sparam].clone()

    def destination(self, sparam: ShardedParam) -> tuple[Tensor, bool]:
        fresh = sparam not in self.grads
        return self._set_grad(sparam) if fresh else self.grads[sparam], fresh

    def recover(self) -> None:
        """The user may have zeroed gradients that were already sent."""
        self.unreduced.update(self.grads)

    def moved(self) -> list[ShardedParam]:
        """Those for which `param.grad.data = ...` has moved the same object out of the bucket."""
        base, size = 0 if self.whole is None else self.whole.data_ptr(), self.dtype.itemsize
        return [
            s
            for s, grad in self.grads.items()
            if self.params[s].grad is grad
            and grad.numel()
            and grad.data_ptr() != base + s.start * size
        ]

    def discard(self, sparams: list[ShardedParam]) -> None:
        super().discard(sparams)
        for sparam in sparams:
            del self.grads[sparam]
        self._free_if_unused()
        for sparam in sparams if self.whole is not None else ():
            if (kept := self._views.get(sparam)) is not None:
                kept.data = kept.clone()  # the user holds it, and its place will be written again

    def local_shard(self, sparam: ShardedParam) -> Tensor:
        assert self.whole is not None
        return sparam.in_shard(self.bucket.own_shard(self.whole))

    def edit_sample(self) -> Tensor | None:
        """A few values of a mean that the user has edited, for the ranks to compare."""
        if self.whole is not None and self.version not in (None, version(self.whole)):
            means = [s for s in self.params if s in self.averaged and s not in self.unreduced]
            start, size = max(
                ((s.start, s.numel) for s in means), key=itemgetter(1), default=(0, 0)
            )
            self._sample = self.whole[start : start + size : 1 + size // _SAMPLES].clone()
        return self._sample

    def accept_writes(self) -> None:
        """Those since the last `edit_sample` were not the user's."""
        if self.whole is not None and self.version is not None:
            self.version = version(self.whole)

    def copy_edits(self, leader: int, behind: bool) -> None:
        """From the rank with this global number. See Note [Following the ranks that go on]."""
        bucket, group = self.bucket, self.bucket.group.with_replicas
        if leader not in (ranks := dist.get_process_group_ranks(group.process_group)):
            return  # the next exchange reports ranks that lack the edit
        source = ranks.index(leader)
        values = self._writable() if group.rank == source else bucket.new_whole(self.dtype)
        group.broadcast(f"edited gradients of {bucket.label}", values, source).wait()
        if behind and not self.unreduced:
            self._writable().copy_(values)
        if self.version is not None:  # all sample anew: clipping has outdated the leader's
            self.version = -1

    def wait_until_sent(self) -> None:
        work, self._sending = self._sending, None
        if work:
            work.wait()

    def _writable(self) -> Tensor:
        if self._sending:
            self.wait_until_sent()
        return super()._writable()

    def _set_grad(self, sparam: ShardedParam) -> Tensor:
        with torch.inference_mode(False):
            # Detached, since a view would refuse the `grad.detach_()` of older training loops.
            grad = sparam.in_bucket(self._writable()).detach()
        self.params[sparam].grad = self.grads[sparam] = self._views[sparam] = grad
        return grad

    def _free_if_unused(self) -> None:
        """The next gradients get new memory, since the user may have kept these."""
        if not self.grads:
            self.whole = self.version = self._sample = None
