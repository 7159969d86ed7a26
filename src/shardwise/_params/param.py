"""A sharded parameter, its state, and the flat bucket that holds its elements.

A bucket is parameters of one dtype end to end, cut into one equal shard for each rank. A
parameter's local shard is those of its elements that fall into this rank's shard; it may be empty.
"""

import abc
import enum
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from operator import attrgetter, call, ne
from typing import Protocol

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.transport import Work
from shardwise._layout.buckets import BucketLayout, ShardRange
from shardwise._memory.buffers import allocate
from shardwise._memory.elements import (
    dense_strides,
    in_memory_order,
    master_dtype,
    with_own_storage,
)
from shardwise._offload.store import HOST, Store
from shardwise._params.packed import is_quantised, parts_of
from shardwise._tensor.parameter import local_param, split_of
from shardwise._tensor.split import Split
from shardwise._torch.subclasses import set_class
from shardwise._torch.tensors import ignoring_subclasses, version, versions, zero_all
from shardwise._torch.unreadable import unreadable


class ParamState(enum.StrEnum):
    """What the parameter object holds now. Only `ShardedParam.set_state` changes it."""

    DETACHED = enum.auto()  # in no bucket: not yet, or no longer
    BUILDING = enum.auto()  # whole, until its initialisers have run inside `sharded_init`
    REPLICATED = enum.auto()  # stages 1 and 2: a view of the whole bucket
    IN_FLIGHT = enum.auto()  # the same, while the parameter all-gather still writes there
    SHARDED = enum.auto()  # stage 3: a placeholder
    UNSHARDED = enum.auto()  # stage 3: a view of the all-gathered bucket, during forward
    GATHERED = enum.auto()  # whole and editable, inside a `gathered` block


@dataclass(frozen=True)
class ParamClasses:
    """The Python class of a parameter in each state. A class intercepts what its state forbids."""

    detached: type[nn.Parameter] = nn.Parameter
    building: type[nn.Parameter] = nn.Parameter
    replicated: type[nn.Parameter] = nn.Parameter
    in_flight: type[nn.Parameter] = nn.Parameter
    sharded: type[nn.Parameter] = nn.Parameter
    unsharded: type[nn.Parameter] = nn.Parameter
    gathered: type[nn.Parameter] = nn.Parameter
    enroll: Callable[[nn.Parameter], object] = lambda _: None  # told of each new parameter


_PLAIN = ParamClasses()
_UNPLACED = frozenset({ParamState.DETACHED, ParamState.BUILDING})
_registry: dict[int, "ShardedParam"] = {}  # those in a bucket, by the `id` of the parameter


class ShardedParam:
    """One dense tensor's place in a bucket. It does not keep the tensor alive."""

    bucket: "Bucket"
    index: int  # among the bucket's parameters
    start: int  # in the whole bucket
    local: ShardRange  # of this rank's local shard

    def __init__(self, param: nn.Parameter, name: str, classes: ParamClasses = _PLAIN) -> None:
        self.name, self.state, self.classes = name, ParamState.DETACHED, classes
        with ignoring_subclasses():
            self.shape = param.shape
        self.numel, earlier = self.shape.numel(), stored_param(param)
        self.strides: tuple[int, ...] = (
            earlier.strides if earlier and earlier.shape == self.shape else dense_strides(param)
        )
        self.split: Split | None = None  # if it is the local tensor of a split parameter
        self._key = self._param = weakref.ref(param, functools.partial(_drop, _registry, id(param)))
        # What has happened to it:
        self.generation = 0  # counts the writes that make an earlier forward pass stale
        self.assignments = 0  # to `.data`, which earlier views do not follow
        self.seen_version = 0
        self.data_escaped = False  # writes through `.data` leave no trace in the version
        self.data_aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.known_version = -1  # after the last edit that was repeated on the master
        self.rounded: Tensor | None = None  # the model's local shard, if the master is ahead
        self.initialising = False  # see Note [`to_empty` after `shard`]
        self.saved = False  # for backward, since it was last unsharded
        self.module_called = False  # since the last step; see Note [Waiting at first use]
        self.last_sum = ""  # the operator that last changed it without a master

    def set_state(self, state: ParamState, data: Tensor | None = None) -> None:
        """Give the parameter the class of this state, and `data` as its memory."""
        param, enters = self.param, self.state in _UNPLACED and state not in _UNPLACED
        if enters or (state in _UNPLACED and self.active):
            _drop(_registry, id(param))
        self.state = state
        set_class(param, getattr(self.classes, state), data)
        if enters:
            _registry[id(param)] = self
            self.note_version()

    def set_classes(self, classes: ParamClasses) -> None:
        self.classes = classes
        self.set_state(self.state)

    @property
    def active(self) -> bool:
        """Whether the parameter is alive, and in this bucket."""
        return self.state not in _UNPLACED

    @property
    def is_copy(self) -> bool:
        """Whether the parameter holds newer values than its bucket: stage 3, in `gathered`."""
        return self.state is ParamState.GATHERED and not self.bucket.is_replicated

    @property
    def param(self) -> nn.Parameter:
        param = self._param()
        assert param is not None
        return param

    def set_outer(self, outer: nn.Parameter) -> None:
        """This tensor is what `outer` is stored in; see `stored_tensors`."""
        self._key, self.split = weakref.ref(outer), split_of(outer)

    @property
    def key(self) -> nn.Parameter:
        """What the model and the optimizer hold: `param`, or the parameter around it."""
        key = self._key()
        assert key is not None
        return key

    @functools.cached_property
    def row_major(self) -> bool:
        return torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()

    @functools.cached_property
    def placeholder(self) -> Tensor:
        """The true shape, so that code which only asks for it works, over a single element."""
        return unreadable(self.shape, self.bucket.dtype, self.bucket.device)

    def note_version(self) -> None:
        with ignoring_subclasses():
            self.seen_version = version(self.param)

    def in_bucket(self, whole: Tensor) -> Tensor:
        """The parameter-shaped view of a buffer laid out like the whole bucket."""
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.start)

    def in_shard(self, shard: Tensor) -> Tensor:
        """The local shard in a buffer laid out like this rank's shard of the bucket."""
        return shard[self.local.in_shard : self.local.in_shard + self.local.length]

    def cut(self, tensor: Tensor) -> Tensor:
        """The local shard of a tensor that broadcasts to the parameter's shape."""
        flat = in_memory_order(tensor.expand(self.shape), self.strides)
        return flat[self.local.in_tensor : self.local.in_tensor + self.local.length]

    def has_same_layout(self, other: "ShardedParam") -> bool:
        """Whether both hold the same elements of equally shaped tensors, on every rank."""
        mine, theirs = self.bucket, other.bucket
        return (self.shape, self.strides, self.start, mine.layout.shard_size, mine.group) == (
            (other.shape, other.strides, other.start, theirs.layout.shard_size, theirs.group)
        )


def _drop(registry: dict[int, ShardedParam], key: int, dead_reference: object = None) -> None:
    """It is given the table, since it may run when the interpreter has cleared this module."""
    if sparam := registry.pop(key, None):
        sparam.state = type(sparam.state).DETACHED
        sparam.bucket.free_if_unused(param_died=dead_reference is not None)


def stored_tensors(param: Tensor) -> list[nn.Parameter]:
    """The dense parameters in which one is stored. Each is sharded as a `ShardedParam`.

    That is the parameter itself, the local tensor of a split one, or the parts of a quantised
    weight that has been taken apart.
    """
    inner = list(parts_of(param).values()) if is_quantised(param) else []
    is_wrapper = inner and all(isinstance(each, nn.Parameter) for each in inner)
    return inner if is_wrapper else [local_param(param)]


def stored_param(tensor: Tensor) -> ShardedParam | None:
    """The tensor's own `ShardedParam`, without unwrapping a split parameter."""
    return _registry.get(id(tensor))


def sharded_param(param: Tensor) -> ShardedParam | None:
    """The `ShardedParam` of a model's parameter; for a split one, that of its local tensor."""
    return _registry.get(id(local_param(param)))


def each_sharded_param(params: list[Tensor]) -> list[ShardedParam | None]:
    """`sharded_param` of each."""
    return [_registry.get(id(param)) or sharded_param(param) for param in params]


def sharded_params(params: Iterable[Tensor]) -> list[ShardedParam]:
    """The `ShardedParam` of each of these, or else of the tensors in which it is stored."""
    stored = (t for p in params for t in ((p,) if id(p) in _registry else stored_tensors(p)))
    return list(filter(None, map(_registry.get, map(id, stored))))


def params_of(sparams: Iterable[ShardedParam]) -> list[nn.Parameter]:
    """The `param` of each, for what runs over thousands of them in every step."""
    return list(map(call, map(attrgetter("_param"), sparams)))


def edited_among(sparams: Iterable[ShardedParam]) -> list[ShardedParam]:
    listed = list(sparams)
    with ignoring_subclasses():
        seen = map(attrgetter("seen_version"), listed)
        return list(compress(listed, map(ne, versions(params_of(listed)), seen)))


def mark_written(sparams: Collection[ShardedParam]) -> None:
    """Tell autograd of a write that went through the shards."""
    params = params_of(sparams)
    with ignoring_subclasses():
        torch.autograd.graph.increment_version(params)
        for sparam, seen in zip(sparams, versions(params), strict=True):
            sparam.generation += 1
            sparam.seen_version = seen


def by_bucket(sparams: Iterable[ShardedParam]) -> "dict[Bucket, list[ShardedParam]]":
    buckets: dict[Bucket, list[ShardedParam]] = {}
    for bucket, run in groupby(sparams, attrgetter("bucket")):
        buckets.setdefault(bucket, []).extend(run)
    return buckets


class BucketOwner(Protocol):
    @property
    def trains(self) -> bool: ...


class BackwardListener(Protocol):
    def backward_passed(self, unit: "Sequence[Bucket]") -> None:
        """Backward has left these buckets behind, at the same point on every rank."""


class Bucket(abc.ABC):
    """Subclasses differ in where the other ranks' shards are when the model needs them."""

    is_replicated = False  # stages 1 and 2
    shard: Tensor  # this rank's, in the dtype that the model computes in
    master: Tensor  # what is updated: `shard`, unless that is 16-bit or the update is offloaded
    store: Store | None = None  # where an offloaded master lives
    rounds = False  # `compute_dtype` chose its dtype, so frozen weights too may need a master
    edited_by_hand = False  # which is why it has a master
    is_stale = False  # the master is ahead of the weights; see Note [Editing whole weights]
    in_flight: Work | None = None  # see Note [Waiting at first use]
    _FREED = torch.empty(0)

    def __init__(
        self,
        mesh: Mesh,
        group: Group,
        sparams: list[ShardedParam],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`group` shards it, and `group.with_replicas` averages its gradients."""
        self.mesh, self.group = mesh, group
        self.sparams, self.dtype, self.device = sparams, dtype, device
        self.layout = BucketLayout([sparam.numel for sparam in sparams], group.size)
        self._padding = self.layout.padding()
        self.on_accelerator = group.uses_backend(device)  # or on a stand-in for one
        more = f" and {len(sparams) - 1} more" if len(sparams) > 1 else ""
        self.label = f"{sparams[0].name}{more} [{group.next_serial()}]"
        # Weak references: the engine, and the reducer of the gradients.
        self.owner: Callable[[], BucketOwner | None] = lambda: None
        self.listener: Callable[[], BackwardListener | None] = lambda: None
        for index, sparam in enumerate(sparams):
            sparam.bucket, sparam.index, sparam.start = self, index, self.layout.starts[index]
            sparam.local = self.layout.shard_range(index, group.rank)

    @abc.abstractmethod
    def fill(self, shard: Tensor, whole: Tensor | None = None) -> None:
        """Take the parameters, and this rank's shard of their values in the master's dtype."""

    @abc.abstractmethod
    def read(self, sparams: list[ShardedParam], exact: bool) -> list[Tensor]:
        """Whole copies of parameters; from the master if `exact`. Every rank calls it."""

    @abc.abstractmethod
    def before_update(self) -> list[ShardedParam]:
        """Make the master current and safe to write. Returns what the user has edited."""

    @abc.abstractmethod
    def all_gather_params(self) -> Work | None:
        """Start making a changed `shard` known to the other ranks."""

    @abc.abstractmethod
    def free_if_unused(self, param_died: bool) -> None:
        """The last parameter to leave drops the memory, which would else wait for the collector."""

    def edited(self) -> list[ShardedParam]:
        """What `before_update` would return now, or more. It changes nothing."""
        return edited_among(self.sparams)

    def defer(self, work: Work) -> bool:
        """Take on waiting for the parameter all-gather when the weights are next used, if safe."""
        return False

    def wait_for_weights(self) -> None:
        if self.in_flight:
            self.in_flight.wait()

    @property
    def has_master(self) -> bool:
        return self.master is not self.shard

    @property
    def update_device(self) -> torch.device:
        return HOST if self.store else self.device

    def ensure_master(self) -> None:
        wanted = master_dtype(self.dtype) != self.dtype or (self.store and self.store.apart)
        if wanted and not self.has_master:
            self._set_master(self.shard)

    def _set_master(self, values: Tensor) -> None:
        dtype, store = master_dtype(self.dtype), self.store
        self.master = store.copy_of(values, dtype) if store else self.new_shard(dtype).copy_(values)

    def master_shard(self, sparam: ShardedParam) -> Tensor:
        """A parameter's local shard, from the master. For reading only."""
        return sparam.in_shard(self.master)

    def write_master(self, sparam: ShardedParam, values: Tensor) -> None:
        self.evict(sparam.in_shard(self.master).copy_(values))

    def round_master(self, sparam: ShardedParam) -> None:
        """Bring the model's local shard up to date with the master."""
        if self.has_master:
            sparam.in_shard(self.shard).copy_(master := sparam.in_shard(self.master))
            self.evict(master)

    def evict(self, tensor: Tensor) -> None:
        """If it is offloaded to disk, it need not stay in RAM."""
        if self.store:
            self.store.evict(tensor)

    def new_whole(self, dtype: torch.dtype) -> Tensor:
        return allocate(self.layout.size, dtype, self.device)

    def new_gradient(self, dtype: torch.dtype) -> Tensor:
        """A whole buffer to reduce. NCCL's check for NaN reads the padding too."""
        whole = self.new_whole(dtype)
        if self.on_accelerator:
            zero_all([whole[gap.start : gap.stop] for gap in self._padding])
        return whole

    def new_shard(self, dtype: torch.dtype) -> Tensor:
        return allocate(self.layout.shard_size, dtype, self.device)

    def own_shard(self, whole: Tensor) -> Tensor:
        return whole.view(self.group.size, -1)[self.group.rank]

    def assemble(self, what: str, shard: Tensor, sparams: list[ShardedParam]) -> list[Tensor]:
        """Whole tensors, all-gathered from buffers laid out like the ranks' shards."""
        whole = self.new_whole(shard.dtype)
        self.group.all_gather(f"{what} {self.label}", whole, shard.to(self.device)).wait()
        self.evict(shard)
        if len(self.sparams) == 1:
            return [with_own_storage(whole, 0, each.shape, each.strides) for each in sparams]
        return [sparam.in_bucket(whole).clone() for sparam in sparams]
