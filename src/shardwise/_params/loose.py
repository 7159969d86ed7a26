"""Parameters that are partitioned one by one as a model is built, before `shard` groups them."""

import threading
import weakref

import torch
from torch import nn

from shardwise._comm.group import Group
from shardwise._memory import in_memory_order
from shardwise._params.partitioned import PartitionedBucket
from shardwise._params.slot import Slot, slot_of
from shardwise._params.unit import Guises, Unit, placeholder, unit_of
from shardwise._torch.tensors import is_aliased, write_data

# A layer sets up its weight and its bias together.
_KEPT_WHOLE = 2

_thread = threading.local()


def _install(param: nn.Parameter, slot: Slot, bucket: PartitionedBucket, guises: Guises) -> None:
    earlier = unit_of(param)
    bucket.master = bucket.shard
    Unit([bucket], guises, loose=True)
    bucket.take_parameters()
    if earlier:
        earlier.retire()


def partition(
    group: Group, param: nn.Parameter, name: str, guises: Guises, source: int = 0
) -> None:
    """Hand out the slices of one rank's values of a parameter that is whole now."""
    slot = Slot(param, name)
    bucket = PartitionedBucket(group, [slot], param.dtype, param.device)
    bucket.shard = bucket.new_slice(param.dtype)
    bucket.shard[slot.piece.length :].zero_()
    sent = in_memory_order(param.detach(), slot.strides)
    sent_sizes = [bucket.layout.piece(0, rank).length for rank in range(group.size)]
    if group.rank != source:
        sent, sent_sizes = sent[:0], [0] * group.size
    received_sizes = [slot.piece.length if rank == source else 0 for rank in range(group.size)]
    label = f"partition {name} {tuple(slot.shape)} {param.dtype}"
    group.all_to_all(label, slot.in_slice(bucket.shard), sent, received_sizes, sent_sizes).wait()
    _install(param, slot, bucket, guises)


def converted(
    source: Slot, dtype: torch.dtype, device: torch.device, into: nn.Parameter | None = None
) -> nn.Parameter:
    """A partitioned copy of a loose parameter, made without communication."""
    unit = unit_of(source.param)
    assert unit is not None
    param = nn.Parameter(placeholder(source), requires_grad=False) if into is None else into
    slot = Slot(param, source.name)
    slot.shape, slot.strides = source.shape, source.strides
    bucket = PartitionedBucket(source.bucket.group, [slot], dtype, device)
    bucket.shard = bucket.new_slice(dtype).copy_(source.bucket.shard)
    _install(param, slot, bucket, unit.guises)
    return param


class Construction:
    """Keeps the latest parameters whole, as plain ones, and partitions the rest.

    Every rank runs the same initialisers on whole tensors, and rank 0's values are the ones
    kept. So the weights do not depend on the number of ranks.
    """

    def __init__(self, group: Group, guises: Guises) -> None:
        self.group, self.guises = group, guises
        self._whole: dict[int, tuple[weakref.ref[nn.Parameter], str]] = {}

    def add(self, param: nn.Parameter, name: str) -> None:
        self._whole.pop(id(param), None)
        self._make_room(_KEPT_WHOLE - 1)
        self._whole[id(param)] = weakref.ref(param), name

    def make_whole(self, slots: list[Slot]) -> None:
        slots = list(dict.fromkeys(slots))
        self._make_room(max(0, _KEPT_WHOLE - len(slots)))
        for slot in slots:
            param, unit = slot.param, unit_of(slot.param)
            assert unit is not None
            (value,) = slot.bucket.read([slot], exact=True)
            slot.unregister()
            unit.retire()
            param.__class__ = nn.Parameter
            write_data(param, value)
            self._whole[id(param)] = weakref.ref(param), slot.name

    def waiting(self) -> list[nn.Parameter]:
        """The parameters that are still whole, oldest first."""
        found = [(key, ref()) for key, (ref, _) in self._whole.items()]
        for key, param in found:
            if param is None or slot_of(param) or param.is_meta:
                del self._whole[key]
        return [param for key, param in found if key in self._whole and param is not None]

    def partition(self, params: list[nn.Parameter]) -> None:
        for param in params:
            if id(param) in self._whole:
                partition(self.group, param, self._whole.pop(id(param))[1], self.guises)

    def _make_room(self, keep: int) -> None:
        waiting = self.waiting()
        older = waiting[: max(0, len(waiting) - keep)]
        self.partition([param for param in older if not _may_be_written_elsewhere(param)])


def _may_be_written_elsewhere(param: nn.Parameter) -> bool:
    """An initialiser may hold on to a view. A mapped checkpoint file is no such case."""
    return param.untyped_storage().nbytes() == param.nbytes and is_aliased(param)


def construction() -> Construction | None:
    """The one that is running on this thread."""
    return getattr(_thread, "construction", None)


def set_construction(running: Construction | None) -> None:
    _thread.construction = running
