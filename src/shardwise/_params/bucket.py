"""Parameters of one dtype in a flat buffer, of which each rank owns a slice."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.transport import Work
from shardwise._layout.buckets import BucketLayout
from shardwise._memory.buffers import allocate
from shardwise._memory.elements import with_own_storage
from shardwise._offload.disk import page_out
from shardwise._offload.store import HOST, Store
from shardwise._params.param import ShardedParam, edited_among
from shardwise._torch.tensors import zero_all


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which small updates still add up."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def sum_dtype(dtype: torch.dtype, reduce_dtype: torch.dtype | None) -> torch.dtype:
    """In which the gradients of such weights are summed and kept."""
    usual = master_dtype(dtype)
    return reduce_dtype or usual if usual.is_floating_point else usual


def merge(master: Tensor, rounded: Tensor, shown: Tensor | None = None) -> Tensor:
    """An edit to rounded weights replaces the elements that it changed, and no others."""
    rounded = rounded.to(master.device)
    if master.dtype == rounded.dtype:
        return rounded
    before = master.to(rounded.dtype) if shown is None else shown.to(master.device)
    return torch.where(rounded == before, master, rounded)


class Bucket(abc.ABC):
    """Subclasses differ in where the other ranks' slices are when the model needs them."""

    shard: Tensor  # this rank's slice, in the dtype that the model computes in
    master: Tensor  # the slice that is updated: `shard`, unless that is 16-bit or out of reach
    store: Store | None = None  # where an offloaded master lives
    rounds = False  # `compute_dtype` chose its dtype, so frozen weights too may need a master
    edited_by_hand = False  # which is why it has a master
    is_stale = False  # see Note [Editing whole weights]
    _FREED = torch.empty(0)

    def __init__(
        self, group: Group, sparams: list[ShardedParam], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.group, self.sparams, self.dtype, self.device = group, sparams, dtype, device
        self.layout = BucketLayout([sparam.shape.numel() for sparam in sparams], group.size)
        self._padding = self.layout.padding()
        self.on_accelerator = group.uses_backend(device)  # or on a stand-in for one
        more = f" and {len(sparams) - 1} more" if len(sparams) > 1 else ""
        self.label = f"{sparams[0].name}{more} [{group.next_serial()}]"
        self.engine: Callable[[], Any] = lambda: None  # a weak reference to whoever trains it
        for index, sparam in enumerate(sparams):
            sparam.bucket, sparam.index = self, index
            sparam.start, sparam.local = (
                self.layout.starts[index],
                self.layout.shard_range(index, group.rank),
            )

    @abc.abstractmethod
    def fill(self, part: Tensor, whole: Tensor | None = None) -> None:
        """Take the parameters, and this rank's slice of their values in the master's dtype."""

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
        """A parameter has left. Slots and their bucket form a cycle, which only a full garbage
        collection would free, so the last one to leave drops the memory.
        """

    def edited(self) -> list[ShardedParam]:
        """What `before_update` would return now, or more. It changes nothing."""
        return edited_among(self.sparams)

    def defer(self, work: Work) -> bool:
        """Take on waiting for what `publish` returned when the weights are next used, if safe."""
        return False

    def master_shard(self, sparam: ShardedParam) -> Tensor:
        """This rank's elements of a parameter, from the master. For reading only."""
        return sparam.in_shard(self.master)

    @property
    def has_master(self) -> bool:
        return self.master is not self.shard

    @property
    def update_device(self) -> torch.device:
        return HOST if self.store else self.device

    def ensure_master(self) -> None:
        wanted = master_dtype(self.dtype) != self.dtype or (self.store and self.store.apart)
        if wanted and not self.has_master:
            self._new_master(self.shard)

    def _new_master(self, values: Tensor) -> None:
        dtype = master_dtype(self.dtype)
        self.master = (
            self.store.copy_of(values, dtype) if self.store else self.new_shard(dtype).copy_(values)
        )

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

    def assemble(self, what: str, part: Tensor, sparams: list[ShardedParam]) -> list[Tensor]:
        """Whole tensors from buffers laid out like the ranks' slices."""
        whole = self.new_whole(part.dtype)
        self.group.all_gather(f"{what} {self.label}", whole, part.to(self.device)).wait()
        page_out(part)
        if len(self.sparams) == 1:
            return [with_own_storage(whole, 0, sparam.shape, sparam.strides) for sparam in sparams]
        return [sparam.in_bucket(whole).clone() for sparam in sparams]

    def _fill_master(self, part: Tensor) -> None:
        self.master = self.shard
        if part.dtype != self.dtype:
            self._new_master(part)
