"""What Shardwise knows about one parameter."""

import functools
import weakref
from collections.abc import Collection, Iterable
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardwise._comm.transport import Work
from shardwise._layout.buckets import ShardRange
from shardwise._memory.elements import dense_strides, in_memory_order
from shardwise._tensor.parameter import local_param, split_of
from shardwise._tensor.split import Split
from shardwise._torch.tensors import ignoring_subclasses, version
from shardwise._torch.unreadable import unreadable

if TYPE_CHECKING:
    from shardwise._params.bucket import Bucket
    from shardwise._params.stage3.unsharded import Guises

_registry: dict[int, "ShardedParam"] = {}


class ShardedParam:
    """A parameter's place in a bucket. It lives beside the parameter and does not keep it alive."""

    bucket: "Bucket"
    index: int  # among the bucket's slots
    start: int  # in the whole bucket
    local: ShardRange  # this rank's
    guises: "Guises"  # only in a unit

    def __init__(self, param: nn.Parameter, name: str) -> None:
        earlier = stored_param(param)
        self.name = name
        with ignoring_subclasses():
            self.shape = param.shape
        self.numel = self.shape.numel()
        same_shape = earlier and earlier.shape == self.shape
        self.strides: tuple[int, ...] = (
            earlier.strides if earlier and same_shape else dense_strides(param)
        )
        self.active = False  # until registered, and once the parameter is gone or has moved on
        self.generation = 0  # counts the writes that make an earlier forward pass stale
        self.assignments = 0  # to `.data`, which earlier views do not follow
        self.seen_version = 0
        self.data_escaped = False  # writes through `.data` leave no trace in the version
        self.known_version = -1  # after the last edit that a whole 16-bit weight saw coming
        self.shown: Tensor | None = None  # its piece as the model sees it, if the master is ahead
        self.last_sum = ""  # the operator that last changed it without a master
        self.initialising = False  # see Note [`to_empty` after `shard`]
        self.gathered = False  # whole inside a `gathered` block
        self.saved = False  # for backward, since its unit was last opened
        self.module_called = False  # since the last step; see Note [Waiting at first use]
        self.deferred: Work | None = None  # the all-gather that its next use must wait for
        self.stand_ins: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.split: Split | None = None
        self._key: weakref.ref[nn.Parameter] | None = None
        self._param = weakref.ref(param, functools.partial(_drop, _registry, id(param)))

    @property
    def param(self) -> nn.Parameter:
        param = self._param()
        assert param is not None
        return param

    def store_for(self, split_param: nn.Parameter) -> None:
        self._key, self.split = weakref.ref(split_param), split_of(split_param)

    @property
    def key(self) -> nn.Parameter:
        """What the model and the optimizer hold: `param`, or the split parameter around it."""
        key = self._key() if self._key else self.param
        assert key is not None
        return key

    @functools.cached_property
    def row_major(self) -> bool:
        return torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()

    @functools.cached_property
    def placeholder(self) -> Tensor:
        """The true shape, so that code which only asks for it works, over a single element."""
        return unreadable(self.shape, self.bucket.dtype, self.bucket.device)

    def register(self) -> None:
        self.unregister()
        _registry[id(self.param)], self.active = self, True
        self.note_version()

    def unregister(self) -> None:
        _drop(_registry, id(self.param))

    def note_version(self) -> None:
        with ignoring_subclasses():
            self.seen_version = version(self.param)

    def was_edited(self) -> bool:
        with ignoring_subclasses():
            return version(self.param) != self.seen_version

    def mark_written(self) -> None:
        mark_written([self])

    def in_bucket(self, whole: Tensor) -> Tensor:
        """The parameter-shaped view of a buffer laid out like the whole bucket."""
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.start)

    def in_shard(self, part: Tensor) -> Tensor:
        """This rank's piece of a buffer laid out like its slice."""
        return part[self.local.in_shard : self.local.in_shard + self.local.length]

    def cut(self, tensor: Tensor) -> Tensor:
        """This rank's piece of a tensor that broadcasts to the parameter's shape."""
        flat = in_memory_order(tensor.expand(self.shape), self.strides)
        return flat[self.local.in_tensor : self.local.in_tensor + self.local.length]

    def lies_like(self, other: "ShardedParam") -> bool:
        """Whether both hold the same elements of equally shaped tensors, on every rank."""
        mine, theirs = self.bucket, other.bucket
        return (self.shape, self.strides, self.start, mine.layout.shard_size, mine.group) == (
            (other.shape, other.strides, other.start, theirs.layout.shard_size, theirs.group)
        )


def _drop(sparams: dict[int, ShardedParam], key: int, dead_reference: object = None) -> None:
    """It is given the table, since it may run when the interpreter has cleared this module."""
    if sparam := sparams.pop(key, None):
        sparam.active = False
        sparam.bucket.free_if_unused(param_died=dead_reference is not None)


def edited_among(sparams: Iterable[ShardedParam]) -> list[ShardedParam]:
    """`was_edited` for many, at a fraction of the cost."""
    with ignoring_subclasses():
        return [sparam for sparam in sparams if version(sparam.param) != sparam.seen_version]


def mark_written(sparams: Collection[ShardedParam]) -> None:
    """Tell autograd of a write that went through the slices."""
    params = [sparam.param for sparam in sparams]
    with ignoring_subclasses():
        torch.autograd.graph.increment_version(params)
        for sparam, param in zip(sparams, params, strict=True):
            sparam.generation += 1
            sparam.seen_version = version(param)


def stored_param(tensor: Tensor) -> ShardedParam | None:
    return _registry.get(id(tensor))


def by_bucket(sparams: Iterable[ShardedParam]) -> "dict[Bucket, list[ShardedParam]]":
    buckets: dict[Bucket, list[ShardedParam]] = {}
    for bucket, run in groupby(sparams, attrgetter("bucket")):
        buckets.setdefault(bucket, []).extend(run)
    return buckets


def sharded_param(param: Tensor) -> ShardedParam | None:
    return _registry.get(id(local_param(param)))
