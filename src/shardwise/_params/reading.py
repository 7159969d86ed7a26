"""Whole copies of weights in a known order, with the next all-gathers under way."""

from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from shardwise._memory.elements import with_own_storage
from shardwise._params.masters import merge
from shardwise._params.param import Bucket, ShardedParam, stored_param, stored_tensors
from shardwise._params.rounded_copies import plain
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._tensor.parameter import SplitParameter


class _Gather:
    """One bucket's all-gather, from the master."""

    def __init__(self, bucket: Bucket, dtype: torch.dtype) -> None:
        if isinstance(bucket, ShardedBucket):
            bucket.check_for_lost_writes()
        # A copy, since the program may drop the reader and update the master.
        shard = bucket.master.to(bucket.device, dtype, copy=True)
        for sparam in filter(lambda each: bucket.is_stale and each.active, bucket.sparams):
            sparam.in_shard(shard).copy_(bucket.master_shard(sparam))
        bucket.evict(bucket.master)
        self._whole = bucket.new_whole(dtype)
        own = bucket.own_shard(self._whole).copy_(shard)
        self._work = [bucket.group.all_gather(f"read {bucket.label}", self._whole, own)]

    def wait(self) -> Tensor:
        if self._work:
            self._work.pop().wait()
        return self._whole


def sparams_of(tensor: Tensor) -> list[ShardedParam]:
    """Those that hold its current values."""
    found = map(stored_param, stored_tensors(tensor))
    return [sparam for sparam in found if sparam and not sparam.is_copy]


class WholeReader:
    """Every rank makes the same calls."""

    def __init__(
        self, label: str, reads: Iterable[Tensor], dtype_of: Callable[[Tensor], torch.dtype | None]
    ) -> None:
        """`dtype_of` says to what a tensor may be rounded before it travels."""
        self._label = label
        self._uses: Counter[ShardedParam] = Counter()
        self._dtypes: dict[Bucket, set[torch.dtype | None]] = {}
        self._gathers: dict[Bucket, _Gather] = {}
        for tensor in reads:
            for sparam in sparams_of(tensor):
                self._uses[sparam] += 1
                self._dtypes.setdefault(sparam.bucket, set()).add(dtype_of(tensor))

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Free all buckets but those of these tensors, and then start gathering those."""
        buckets = dict.fromkeys(s.bucket for tensor in tensors for s in sparams_of(tensor))
        for bucket in [each for each in self._gathers if each not in buckets]:
            self._gathers.pop(bucket).wait()
        for bucket in buckets:
            bucket.wait_for_weights()
            if bucket not in self._gathers and (bucket.has_master or not bucket.is_replicated):
                self._gathers[bucket] = _Gather(bucket, self._sent_dtype(bucket))

    def _sent_dtype(self, bucket: Bucket) -> torch.dtype:
        exact, (wanted, *others) = bucket.master.dtype, self._dtypes[bucket]
        if others or wanted is None or bucket.is_replicated:
            return exact
        return wanted if wanted.itemsize < exact.itemsize else exact

    def read(self, tensor: Tensor) -> Tensor:
        """A copy that keeps no other weight's memory alive."""
        if isinstance(tensor, SplitParameter):
            return tensor.sharding.gather(self.read(tensor.local_tensor), self._label)
        if (sparam := stored_param(tensor)) is None or sparam.is_copy:
            return tensor.detach().clone()
        bucket = sparam.bucket
        if bucket not in self._gathers:
            assert bucket.is_replicated
            return plain(sparam.param).clone()
        whole = self._gathers[bucket].wait()
        if bucket.is_replicated and not bucket.is_stale:  # it may have been edited by hand
            return merge(sparam.in_bucket(whole).clone(), plain(sparam.param))
        if len(bucket.sparams) == 1 and self._uses[sparam] == 1:
            return with_own_storage(whole, 0, sparam.shape, sparam.strides)
        return sparam.in_bucket(whole).clone()
