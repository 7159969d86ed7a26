"""One `GradBucket` for each bucket: its gradient buffers, and its reduce-scatter.

At stages 2 and 3 a gradient is whole only on its way into the bucket, and a rank keeps its shard.
Stage 1 is in replicated.py, and `step_in_backward` in _optim/in_backward.py.
"""

import abc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._comm.transport import Then, Work
from shardwise._grads.sharded_grad import (
    GradOwner,
    LocalShard,
    ShardedGrad,
    held_elsewhere,
    install,
)
from shardwise._layout.buckets import ALIGNMENT
from shardwise._memory import allocator
from shardwise._memory.buffers import ShardWithRoom
from shardwise._params.param import Bucket, ShardedParam
from shardwise._torch.tensors import copy_all, ignoring_subclasses, misses_views, multiply_all

_TINY = 1 << 12  # elements; below this a view of the bucket costs more than the copy
_MANY = 24  # tiny gradients, for whose views `_store_rows` is cheaper


class GradBucket(abc.ABC):
    """Its kinds differ in what is kept after the reduction, and so in what `param.grad` is."""

    number: int  # among the reducer's buckets; the same on every rank

    def __init__(self, bucket: Bucket, dtype: torch.dtype) -> None:
        self.bucket, self.dtype = bucket, dtype
        self.params = {sparam: sparam.param for sparam in bucket.sparams}
        self.grads: dict[ShardedParam, Tensor] = {}  # what we last put in `param.grad`
        self.averaged: set[ShardedParam] = set()  # these include other ranks' gradients
        self.unreduced: set[ShardedParam] = set()  # these have a local gradient in `whole`
        self.whole: Tensor | None = None  # the input of the reduce-scatter
        self.shards: dict[ShardedParam, Tensor] = {}  # local shards of its output

    @abc.abstractmethod
    def collect(self, sparams: list[ShardedParam]) -> None:
        """Take what autograd or the user has put in `param.grad`."""

    @abc.abstractmethod
    def reduce(self) -> Work:
        """Start the reduce-scatter."""

    @abc.abstractmethod
    def finish_pass(self, present: list[ShardedParam]) -> None:
        """Every reduction has ended, and some rank had a gradient for each of these."""

    def before_accumulate(self, sparam: ShardedParam, gradient: Tensor | None) -> None:
        """Autograd is about to add to one of `grads`."""
        with ignoring_subclasses():
            self.params[sparam].grad = None  # autograd then hands over its tensor uncopied

    def destination(self, sparam: ShardedParam) -> tuple[Tensor, bool]:
        """Where to write a local gradient, and whether that place holds nothing yet."""
        return sparam.in_bucket(self._writable()), sparam not in self.unreduced

    def present(self) -> set[ShardedParam]:
        return self.unreduced.union(self.grads)

    def recover(self) -> None:
        """Backward raised. As in autograd, what had not reached `param.grad` by then is lost."""
        self.unreduced.intersection_update(self.grads)

    def discard(self, sparams: list[ShardedParam]) -> None:
        """The user has cleared or replaced these of `grads`."""
        self.averaged.difference_update(sparams)
        self.unreduced.difference_update(sparams)

    def zero(self, sparam: ShardedParam) -> None:
        """One of `unreduced` whose `param.grad` is sharded."""
        sparam.in_bucket(self._writable()).zero_()
        self.shards[sparam].zero_()

    @property
    def nbytes(self) -> int:
        return 0 if self.whole is None else self.whole.nbytes

    def _writable(self) -> Tensor:
        if self.whole is None:
            self.whole = self.bucket.new_gradient(self.dtype)
        return self.whole

    def _copy_in(self, sparams: list[ShardedParam]) -> list[ShardedParam]:
        """Add local gradients to `whole`. Returns those that hold a sharded gradient instead."""
        unreduced, first, sharded = self.unreduced, {}, []
        for sparam in sparams:
            if (grad := self.params[sparam].grad) is None:
                continue
            if type(grad) is ShardedGrad:
                sharded.append(sparam)
            elif sparam in unreduced:
                _add(sparam.in_bucket(self._writable()), grad)
            else:
                first[sparam] = grad
        if first:
            store_in_bucket(self._writable(), first)
            unreduced.update(first)
        return sharded

    def _take_whole(self) -> Tensor:
        """Give it up to a reduce-scatter, with zeros where this rank has no gradient."""
        whole, local = self._writable(), self.unreduced
        self.whole, self.unreduced = None, set()
        for sparam in self.params if len(local) < len(self.params) else ():
            if sparam not in local:
                sparam.in_bucket(whole).zero_()
        return whole

    def _reduce_scatter(self, shard: Tensor, whole: Tensor, accumulate: bool = False) -> Work:
        label = f"reduce {self.bucket.label}"
        return self.bucket.group.reduce_scatter(label, shard, whole, accumulate)


class LazyScale:
    """Unscaling and clipping of shards wait here, so that the update does them as it reads."""

    def __init__(self) -> None:
        self.factor: Tensor | None = None
        self.shards: dict[ShardedParam, Tensor] = {}

    def multiply(self, shards: dict[ShardedParam, Tensor], factor: Tensor) -> None:
        if self.factor is not None and self.shards.keys() == shards.keys():
            self.factor = self.factor * factor
        else:
            self.apply()
            self.factor, self.shards = factor, shards

    def apply(self) -> None:
        if self.factor is not None:
            multiply_all(list(self.shards.values()), self.factor)
            self.factor, self.shards = None, {}


class ShardedGradBucket(GradBucket):
    """Stages 2 and 3: `param.grad` is a `ShardedGrad` over this rank's shard of the mean."""

    def __init__(
        self,
        bucket: Bucket,
        dtype: torch.dtype,
        owner: Callable[[], GradOwner | None],
        scale: LazyScale,
    ) -> None:
        super().__init__(bucket, dtype)
        self._owner, self._scale = owner, scale
        self._output: ShardWithRoom | None = None
        self._filled = False  # the output holds gradients, and zeros for the other parameters
        self._in_place = False  # the output lies inside `whole`, as it may while it is not filled
        self._reusable: dict[ShardedParam, ShardedGrad] = {}  # a new one takes a layer's host time
        bucket.mesh.install_once(ShardedGrad, install)

    def collect(self, sparams: list[ShardedParam]) -> None:
        for sparam in self._copy_in(sparams):
            self._assign(sparam)
        local, grads, averaged = self.unreduced, self.grads, self.averaged
        self._set_grads([s for s in sparams if s in local or s in grads or s in averaged])

    def reduce(self) -> Work:
        whole, output = self._take_whole(), self._ensure_output()
        accumulate, in_place = self._filled, self._in_place
        self._filled, self._in_place = True, False
        if in_place and self.bucket.group.with_replicas.size == 1:
            return Then(None)
        work = self._reduce_scatter(output.shard, whole, accumulate)
        return Then(work, output.shrink) if in_place else work

    def finish_pass(self, present: list[ShardedParam]) -> None:
        if len(present) > len(self.grads):
            self._set_grads([sparam for sparam in present if sparam not in self.grads])
        if self._filled and not present:
            self._clear_output()

    def discard(self, sparams: list[ShardedParam]) -> None:
        super().discard(sparams)
        grads: list[Any] = [self.grads.pop(sparam) for sparam in sparams]
        complete, scale = self._filled and self.whole is None, self._scale
        for sparam, held, grad in zip(sparams, held_elsewhere(grads), grads, strict=True):
            scaled = scale.shards.pop(sparam, None) is not None
            if held:
                factor = scale.factor if scaled else 1
                grad.source.detach(grad.source.local * factor if complete else None)
            else:
                self._reusable[sparam] = grad
        if not self.unreduced:
            self._replace_whole(None)
        if not self.averaged:
            self._clear_output()
        else:
            for sparam in sparams:
                self.shards[sparam].zero_()

    def full_grad(self, sparam: ShardedParam) -> Tensor:
        return self.bucket.assemble("read the gradient of", self._ensure_output().shard, [sparam])[
            0
        ]

    @property
    def nbytes(self) -> int:
        apart = self._output.shard.nbytes if self._output and not self._in_place else 0
        return super().nbytes + apart

    def _writable(self) -> Tensor:
        if self.whole is None and not self._filled:
            self.whole = self._ensure_output().whole()
            self._in_place = self.whole is not None
        return super()._writable()

    def _replace_whole(self, whole: Tensor | None) -> None:
        if self._in_place:
            self._ensure_output().shrink()
        self.whole, self._in_place = whole, False

    def _ensure_output(self) -> ShardWithRoom:
        if self._output is None:
            bucket, group = self.bucket, self.bucket.group
            size = bucket.layout.shard_size
            self._output = ShardWithRoom(size, group.rank, group.size, self.dtype, bucket.device)
            with torch.inference_mode(False):
                self.shards = {s: s.in_shard(self._output.shard) for s in self.params}
        return self._output

    def _clear_output(self) -> None:
        """A caching allocator lends it to activations. Otherwise a new one costs page faults."""
        self._filled = False
        if self._output and self.whole is None and not self.grads and self._is_worth_freeing():
            nothing = self._output.shard.new_empty(0)
            self._output, self.shards = None, {}
            for grad in self._reusable.values():
                grad.source.local = nothing

    def _is_worth_freeing(self) -> bool:
        """On the host, not if making the parameters' views again costs more than their memory."""
        is_coarse = self.bucket.layout.shard_size >= _TINY * len(self.params)
        return self.bucket.on_accelerator or (is_coarse and allocator.is_caching())

    def _assign(self, sparam: ShardedParam) -> None:
        """The user has assigned something computed from sharded gradients, so it is averaged."""
        grad, owner = self.params[sparam].grad, self._owner()
        assert isinstance(grad, ShardedGrad) and owner
        local = grad.local_for(sparam)
        if self._in_place:
            self._replace_whole(self._writable().clone())
        if not self._filled:
            self._ensure_output().shard.zero_()
            self._filled = True
        self.shards[sparam].copy_(local)
        self.averaged.add(sparam)
        owner.edits.note("assign", sparam)

    def _set_grads(self, sparams: list[ShardedParam]) -> None:
        if sparams and not self._output:
            self._ensure_output()
        grads = self.grads
        for sparam in sparams:
            if sparam not in grads:
                if (grad := self._reusable.pop(sparam, None)) is None:
                    grad = ShardedGrad(LocalShard(sparam, self.shards[sparam], self._owner))
                grad.source.local, grads[sparam] = self.shards[sparam], grad
            self.params[sparam].grad = grads[sparam]


def store_all(destinations: list[Tensor], gradients: list[Tensor]) -> None:
    """Copy gradients, sparse ones too, to places that hold nothing yet."""
    if all(gradient.layout is torch.strided for gradient in gradients):
        copy_all(destinations, gradients)
    else:
        for destination, gradient in zip(destinations, gradients, strict=True):
            _add(destination.zero_(), gradient)


def _add(destination: Tensor, gradient: Tensor) -> None:
    destination.add_(gradient.to_dense() if misses_views(gradient) else gradient)


def store_in_bucket(whole: Tensor, gradients: dict[ShardedParam, Tensor]) -> None:
    """`store_all` for a caller that needs no views: many tiny ones of a shape go in one copy."""
    alike: defaultdict[torch.Size | None, list[ShardedParam]] = defaultdict(list)
    for sparam, gradient in gradients.items():
        joins = 0 < sparam.numel < _TINY and sparam.row_major and gradient.layout is torch.strided
        alike[sparam.shape if joins else None].append(sparam)
    others: list[ShardedParam] = []
    for shape, sparams in alike.items():
        if not shape or len(sparams) < _MANY:
            others += sparams
        else:
            rows = torch.cat([gradients[sparam] for sparam in sparams]).reshape(len(sparams), -1)
            _store_rows(whole, [sparam.start for sparam in sparams], rows)
    store_all([each.in_bucket(whole) for each in others], [gradients[each] for each in others])


def _store_rows(whole: Tensor, starts: list[int], rows: Tensor) -> None:
    """Each row is padded to the alignment, as its place is."""
    blocks = F.pad(rows.to(whole.dtype), (0, -rows.shape[1] % ALIGNMENT)).view(-1, ALIGNMENT)
    first = torch.tensor(starts, device="cpu") // ALIGNMENT
    places = first[:, None] + torch.arange(len(blocks) // len(starts), device="cpu")
    places = places.view(-1).to(whole.device, non_blocking=True)
    whole.view(-1, ALIGNMENT).index_copy_(0, places, blocks)
