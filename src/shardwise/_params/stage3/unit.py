"""A unit: the sharded buckets that are all-gathered and freed together, like an FSDP module's.

Note [Freeing by reference count]
Resharding only drops our reference to the all-gathered buffer. Whatever still points into it (a
view that a module kept, a tensor saved for a higher-order backward) keeps it alive and valid.
That costs memory in rare cases, where freeing the storage would crash.
"""

import bisect
import mmap
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.agreement import require_same
from shardwise._comm.host.shared_region import SharedRegion
from shardwise._comm.transport import Work
from shardwise._comm.turns import turns_of
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._memory.elements import checksum
from shardwise._params import masters
from shardwise._params.param import (
    Bucket,
    ParamState,
    ShardedParam,
    edited_among,
    stored_param,
)
from shardwise._params.stage3.unsharded import UnseenWrites, UnshardedView
from shardwise._torch.compiler import hide_from_compiler
from shardwise._torch.profiling import named_range
from shardwise._torch.tensors import storage_id

_MANAGED_BY_UNIT = frozenset({ParamState.SHARDED, ParamState.UNSHARDED})


class ShardedBucket(Bucket):
    """A rank holds its shard, and the whole bucket only while it is in use."""

    unit: "Unit"
    _gathered: Tensor | None = None
    _work: Work | None = None
    _writes = 0
    _earlier: Iterable[tuple[weakref.ref[torch.UntypedStorage], int]] = ()

    @property
    def communicates(self) -> bool:
        """Whether a gather is a collective."""
        return self.group.size > 1

    def fill(self, shard: Tensor, whole: Tensor | None = None) -> None:
        self.master = self.shard = self._allocate_shard().copy_(shard)
        if shard.dtype != self.dtype:
            self._set_master(shard)
        for sparam in self.sparams:
            self.unit.admit(sparam)

    def _allocate_shard(self) -> Tensor:
        return self.new_shard(self.dtype)

    def free_if_unused(self, param_died: bool) -> None:
        """A unit whose parameters have moved to other buckets is retired instead."""
        if param_died and self.unit.is_empty:
            for bucket in self.unit.buckets:
                bucket._free()

    def _free(self) -> None:
        self.shard = self.master = self._FREED
        self.store = None

    def start_gather(self) -> None:
        """In the unit's turn, which other ranks may want although this one has the weights."""
        whole = self.new_whole(self.dtype)
        # Ranks collect garbage at different times, and must all make the same prefetch.
        shard = self.new_shard(self.dtype) if self.is_freed else self.shard
        with named_range("gather"):
            work = self.group.all_gather(f"gather {self.label}", whole, shard)
        if self._gathered is None:
            self._gathered, self._work = whole, work
        else:
            work.wait()

    @property
    def is_freed(self) -> bool:
        return getattr(self, "shard", self._FREED) is self._FREED

    def whole(self) -> Tensor:
        """Waits for the all-gather, and starts it if no prefetch has."""
        if not self.communicates:
            return self.shard
        while self._gathered is None:
            self.unit.start_gather()
        if self._work is not None:
            work, self._work = self._work, None
            with named_range("gather"):
                work.wait()
            self._refresh_earlier(self._gathered)
        return self._gathered

    def _refresh_earlier(self, gathered: Tensor) -> None:
        """A view that a module kept from an earlier forward pass follows the weights."""
        buffers = [(gathered.untyped_storage(), self._writes)]
        buffers += [(alive, at) for ref, at in self._earlier if (alive := ref()) is not None]
        for storage, writes in buffers:
            if writes != self._writes:
                storage.copy_(gathered.untyped_storage())
        self._earlier = [(weakref.ref(storage), self._writes) for storage, _ in buffers]

    def release(self) -> None:
        work, self._work, self._gathered = self._work, None, None
        if work is not None:
            work.wait()

    def discard_local_writes(self) -> None:
        """Forget what this rank wrote into its gathered copy."""
        self.release()

    def read(self, sparams: list[ShardedParam], exact: bool) -> list[Tensor]:
        self.check_for_lost_writes()
        return self.assemble("read", self.master if exact else self.shard, sparams)

    def write(self, sparam: ShardedParam, value: Tensor) -> None:
        """Store the local shard of an edited parameter."""
        new, old = sparam.cut(value), sparam.in_shard(self.shard)
        # A `gathered` block hands back all its weights, edited or not.
        if not (self.has_master and new.dtype == self.dtype and masters.same(new, old)):
            masters.overwrite(sparam, new)
            self.round_master(sparam)

    def before_update(self) -> list[ShardedParam]:
        self.check_for_lost_writes()
        self.release()
        return []

    def all_gather_params(self) -> None:
        self._writes += 1  # the next use gathers

    def check_for_lost_writes(self) -> None:
        if self.unit.use_count:
            return
        for sparam in edited_among(each for each in self.sparams if each.state in _MANAGED_BY_UNIT):
            sparam.note_version()
            self.discard_local_writes()
            raise ShardwiseError(
                f"A view of {sparam.name} was written after the parameter had been sharded again, "
                "so the write reached no shard. Edit it inside "
                "`with shardwise.gathered(param, modifier_rank=0):`."
            )


class MappedBucket(ShardedBucket):
    """The shards lie side by side in the host's shared memory, so a gather is a mapping.

    A rank may write its shard only between two host exchanges, when no other is reading.
    """

    region: SharedRegion
    offset: int

    @property
    def communicates(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return -(-self.layout.size * self.dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE

    def _free(self) -> None:
        super()._free()
        self._gathered = None
        vars(self).pop("region", None)

    def _allocate_shard(self) -> Tensor:
        size = self.layout.shard_size
        start = self.offset + self.group.rank * size * self.dtype.itemsize
        return self.region.writable(start, size, self.dtype)

    def whole(self) -> Tensor:
        if self._gathered is None:
            with named_range("gather"):
                self._gathered = self.region.readable(self.offset, self.layout.size, self.dtype)
        return self._gathered

    def discard_local_writes(self) -> None:
        self.region.forget_private_writes(self.offset, self.nbytes)


def finish_writes(buckets: list[Bucket], may_defer: bool = False) -> None:
    """From here on, every rank sees what each has written to its shards of these buckets."""
    with named_range("gather"):
        for bucket, work in [(bucket, bucket.all_gather_params()) for bucket in buckets]:
            if work is not None and not (may_defer and bucket.defer(work)):
                work.wait()
    for group in dict.fromkeys(each.group for each in buckets if isinstance(each, MappedBucket)):
        group.all_gather_object("finish writing shared weights")


class ForwardOrder:
    """The units of one forward pass, in the order of their first use."""

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self._seen: set[Unit] = set()

    def add(self, unit: "Unit") -> None:
        if unit not in self._seen:
            self._seen.add(unit)
            self.units.append(unit)

    def now(self) -> "Position":
        return Position(self, len(self.units))


class Position(NamedTuple):
    order: ForwardOrder
    units_used: int


class Unit:
    def __init__(self, buckets: list[ShardedBucket], from_construction: bool = False) -> None:
        self.buckets = buckets
        self.from_construction = from_construction  # one parameter, not yet given to `shard`
        self._collective = [bucket for bucket in buckets if bucket.communicates]
        self.communicates = bool(self._collective)
        self.turns = turns_of(buckets[0].mesh, buckets[0].group) if self.communicates else None
        if self.turns:
            self.gather = self.turns.add(self, f"gather {buckets[0].label}")
        self._is_spare = False  # gathered only because other ranks needed it
        self.use_count = 0  # running modules that need it
        self.retired = False
        self.autocast_advice = ""  # logged if it is unsharded under autocast
        self.successors: dict[object, Unit | None] = {}  # the prefetcher's
        self.last_use: Position | None = None  # in forward, for when backward recomputes it
        self._wholes: dict[int | None, tuple[ShardedBucket, Tensor]] = {}  # by storage
        self._unseen = UnseenWrites()
        for bucket in buckets:
            bucket.unit = self
        # The compiler may trace unsharded parameters. It would take a placeholder for the values.
        kinds = {sparam.classes.sharded for bucket in buckets for sparam in bucket.sparams}
        hide_from_compiler(UnshardedView, *kinds)

    def _managed(self) -> list[ShardedParam]:
        return [each for b in self.buckets for each in b.sparams if each.state in _MANAGED_BY_UNIT]

    @property
    def in_gathered_block(self) -> bool:
        return not any(each.state in _MANAGED_BY_UNIT for b in self.buckets for each in b.sparams)

    @property
    def is_empty(self) -> bool:
        return not any(sparam.active for bucket in self.buckets for sparam in bucket.sparams)

    def start_gather(self, prefetch: bool = False) -> None:
        """See Note [Taking turns]."""
        assert self.turns
        if all(bucket._gathered is not None for bucket in self._collective):
            if self._is_spare:
                self._is_spare = False
                self.turns.adopt(self.gather)
            return
        with self.turns.turn(self.gather, optional=prefetch) as granted:
            if granted:
                self._is_spare = False
                self._all_gather()

    def serve(self, _argument: object) -> Callable[[], None]:
        """Other ranks need this one's shards."""
        assert self.turns
        if self.buckets[0].is_freed and self.turns.is_needed(self.gather):
            raise self.turns.discarded(self.buckets[0].sparams[0].name)
        self._is_spare |= all(bucket._gathered is None for bucket in self._collective)
        self._all_gather()
        return self._release_if_spare

    def _all_gather(self) -> None:
        for bucket in self._collective:
            bucket.start_gather()

    def _release_if_spare(self) -> None:
        if self._is_spare:
            self.release()

    def release(self) -> None:
        self._is_spare = False
        for bucket in self.buckets:
            bucket.release()

    def unshard(self, for_module: bool) -> None:
        if self.autocast_advice and torch.is_autocast_enabled(self.buckets[0].device.type):
            warn_once(self.autocast_advice)
        for bucket in self.buckets:
            bucket.check_for_lost_writes()
        wholes = [(bucket, bucket.whole()) for bucket in self.buckets]
        if for_module:
            self._unseen.begin(wholes)
        self.use_count, state = 1, ParamState.UNSHARDED
        for bucket, whole in wholes:
            self._wholes[storage_id(whole)] = bucket, whole
            for sparam in bucket.sparams:
                if sparam.state in _MANAGED_BY_UNIT:
                    sparam.saved = False
                    sparam.set_state(state, sparam.in_bucket(whole))

    def reshard(self) -> None:
        self.use_count, state, sparams = 0, ParamState.SHARDED, self._managed()
        edited = {*edited_among(sparams), *filter(self.was_replaced, sparams)}
        edited.update(self._unseen.end(counted=edited))
        edits = {sparam: sparam.param.detach() for sparam in sparams if sparam in edited}
        self._wholes = {}
        for sparam in edits:
            sparam.note_version()
        for sparam in sparams:
            sparam.set_state(state, sparam.placeholder)
        if edits:
            self._store_forward_writes(edits)

    def admit(self, sparam: ShardedParam) -> None:
        """Put a parameter that is new, or leaves a `gathered` block, into the unit's state."""
        bucket = sparam.bucket
        assert isinstance(bucket, ShardedBucket)
        if self.use_count:
            whole = bucket.whole()
            self._wholes[storage_id(whole)] = bucket, whole
            sparam.set_state(ParamState.UNSHARDED, sparam.in_bucket(whole))
        else:
            sparam.set_state(ParamState.SHARDED, sparam.placeholder)

    def was_replaced(self, sparam: ShardedParam) -> bool:
        """Compiled code assigns `.data` past the setter, and need not count it as a write."""
        return bool(self._wholes) and storage_id(sparam.param) not in self._wholes

    def param_under(self, tensor: Tensor, storage: int | None) -> ShardedParam | None:
        """The unsharded parameter in whose memory the tensor begins."""
        if storage not in self._wholes:
            return None
        bucket, whole = self._wholes[storage]
        start = tensor.storage_offset() - whole.storage_offset()
        sparam = bucket.sparams[bisect.bisect_right(bucket.layout.starts, start) - 1]
        return sparam if sparam.active else None

    def retire(self) -> None:
        """The parameters have moved on: free the shards now, not at the next collection."""
        self.retired = True
        for bucket in self.buckets:
            bucket.release()
            del bucket.shard, bucket.master

    def _store_forward_writes(self, edits: dict[ShardedParam, Tensor]) -> None:
        """Store what a forward pass wrote into its weights, as `max_norm` does."""
        try:
            require_same(
                self.buckets[0].group,
                f"a forward pass wrote to {', '.join(sparam.name for sparam in edits)}",
                [
                    (f"what forward wrote to {s.name}", f"checksum {checksum(v)}")
                    for s, v in edits.items()
                ],
                "The write was undone. A weight can change in forward only in the same way on "
                "every rank; keep data-dependent state in a buffer.",
            )
            with torch.no_grad():
                for bucket in self.buckets:
                    for sparam in filter(edits.__contains__, bucket.sparams):
                        bucket.write(sparam, edits[sparam])
            finish_writes(list(self.buckets))
        finally:
            for bucket in self.buckets:
                bucket.discard_local_writes()


def unit_of(tensor: Tensor) -> Unit | None:
    sparam = stored_param(tensor)
    return sparam.bucket.unit if sparam and isinstance(sparam.bucket, ShardedBucket) else None
