"""Stage 3: a rank holds its slice of a bucket, and the whole only while it is in use.

Note [Freeing by reference count]
Releasing a bucket only drops our reference to the gathered buffer. Whatever still points into it
(a view that a module kept, a tensor saved for a higher-order backward) keeps it alive and valid.
That costs memory in rare cases, where freeing the storage would crash.

Partitioned parameters that are gathered and released together.
"""

import bisect
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.agreement import require_same
from shardwise._comm.group import Group
from shardwise._comm.host.shared_region import SharedRegion
from shardwise._comm.transport import Work
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._memory.elements import checksum
from shardwise._offload.disk import page_out
from shardwise._params import masters
from shardwise._params.bucket import Bucket
from shardwise._params.param import ShardedParam, edited_among, stored_param
from shardwise._params.stage3.unseen_writes import UnseenWrites
from shardwise._params.stage3.unsharded import Guises
from shardwise._torch.profiling import named_range
from shardwise._torch.tensors import ignoring_subclasses, storage_id, write_data


class ShardedBucket(Bucket):
    unit: "Unit"

    def __init__(
        self, group: Group, sparams: list[ShardedParam], dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(group, sparams, dtype, device)
        self._gathered: Tensor | None = None
        self._work: Work | None = None
        self._writes = 0
        self._earlier: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []

    @property
    def communicates(self) -> bool:
        """Whether a gather is a collective."""
        return self.group.size > 1

    def fill(self, part: Tensor, whole: Tensor | None = None) -> None:
        self.shard = self._allocate_shard().copy_(part)
        self._fill_master(part)
        self.take_parameters()

    def take_parameters(self) -> None:
        for sparam in self.sparams:
            sparam.register()
            self.unit.show(sparam)

    def _allocate_shard(self) -> Tensor:
        return self.new_shard(self.dtype)

    def free_if_unused(self, param_died: bool) -> None:
        """A unit whose parameters have moved on is retired instead."""
        buckets = self.unit.buckets
        if param_died and not any(sparam.active for each in buckets for sparam in each.sparams):
            for bucket in buckets:
                bucket._free()

    def _free(self) -> None:
        self.shard = self.master = self._FREED
        self.store = None

    def start_gather(self) -> None:
        if self._gathered is None:
            self._gathered = self.new_whole(self.dtype)
            # Ranks collect garbage at different times, and must all make the same prefetch.
            shard = self.new_shard(self.dtype) if self.shard is self._FREED else self.shard
            with named_range("gather"):
                label = f"gather {self.label}"
                self._work = self.group.all_gather(label, self._gathered, shard)

    def whole(self) -> Tensor:
        if not self.communicates:
            return self.shard
        self.start_gather()
        assert self._gathered is not None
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
        """Store this rank's piece of an edited parameter."""
        piece, shown = sparam.cut(value), sparam.in_shard(self.shard)
        # A `gathered` block hands back all its weights, edited or not.
        if not (self.has_master and piece.dtype == self.dtype and masters.same(piece, shown)):
            masters.overwrite(sparam, piece)
            self.round_master(sparam)

    def round_master(self, sparam: ShardedParam) -> None:
        if self.has_master:
            master = sparam.in_shard(self.master)
            sparam.in_shard(self.shard).copy_(master)
            page_out(master)

    def before_update(self) -> list[ShardedParam]:
        self.check_for_lost_writes()
        self.release()
        return []

    def all_gather_params(self) -> None:
        self._writes += 1

    def check_for_lost_writes(self) -> None:
        if self.unit.pins:
            return
        for sparam in edited_among(
            each for each in self.sparams if each.active and not each.gathered
        ):
            sparam.note_version()
            self.discard_local_writes()
            raise ShardwiseError(
                f"A view of {sparam.name} was written after the parameter had been partitioned "
                "again, so the write reached no slice. Edit it inside "
                "`with shardwise.gathered(param, modifier_rank=0):`."
            )


class MappedBucket(ShardedBucket):
    """The slices lie side by side in the host's shared memory, so a gather is a mapping.

    A rank may write its slice only between two meetings, when no other is reading.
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


def map_buckets(group: Group, buckets: list[MappedBucket]) -> None:
    region, offset = group.new_region(sum(bucket.nbytes for bucket in buckets)), 0
    for bucket in buckets:
        bucket.region, bucket.offset = region, offset
        offset += bucket.nbytes


def finish_writes(buckets: list[Bucket], may_defer: bool = False) -> None:
    """From here on, every rank sees what each has written to its slices of these buckets."""
    with named_range("gather"):
        for bucket, work in [(bucket, bucket.all_gather_params()) for bucket in buckets]:
            if work is not None and not (may_defer and bucket.defer(work)):
                work.wait()
    for group in dict.fromkeys(each.group for each in buckets if isinstance(each, MappedBucket)):
        group.all_gather_object("publish weights")


# The buckets of open units, by the storage that their parameters now show.
_open_buckets: dict[int | None, tuple[ShardedBucket, Tensor]] = {}


class Unit:
    def __init__(self, buckets: list[ShardedBucket], guises: Guises, loose: bool = False) -> None:
        """`guises` serves the parameters that bring none from an earlier unit."""
        self.buckets = buckets
        self.loose = loose  # one parameter, partitioned as it was made and not yet given to `shard`
        self.communicates = buckets[0].communicates
        self.pins = 0  # running modules that use it
        self.retired = False
        self.autocast_advice = ""  # logged if it is opened under autocast
        self._storages: list[int | None] = []
        self._unseen = UnseenWrites()
        self.successors: dict[object, Unit | None] = {}  # see `Prefetcher`
        self.last_use: Any = None  # see `BackwardProgress`
        for bucket in buckets:
            bucket.unit = self
            for sparam in bucket.sparams:
                sparam.guises = getattr(stored_param(sparam.param), "guises", guises)
                sparam.guises.tell_compiler()

    @property
    def in_gathered_block(self) -> bool:
        return not any(map(self._shown, self.buckets))

    def open(self, for_module: bool) -> None:
        if self.autocast_advice and torch.is_autocast_enabled(self.buckets[0].device.type):
            warn_once(self.autocast_advice)
        for bucket in self.buckets:
            bucket.check_for_lost_writes()
        wholes = [bucket.whole() for bucket in self.buckets]
        if for_module:
            self._unseen.begin(self.buckets, wholes)
        self.pins = 1
        with ignoring_subclasses():
            for bucket, whole in zip(self.buckets, wholes, strict=True):
                self._note_storage(bucket, whole)
                for sparam in self._shown(bucket):
                    sparam.saved = False
                    _wear(sparam, sparam.guises.open, sparam.in_bucket(whole))

    def close(self) -> None:
        self.pins = 0
        shown = [sparam for bucket in self.buckets for sparam in self._shown(bucket)]
        edited = {*edited_among(shown), *filter(self.was_replaced, shown)}
        edited.update(self._unseen.end(counted=edited))
        edits = {sparam: sparam.param.detach() for sparam in shown if sparam in edited}
        while self._storages:
            _open_buckets.pop(self._storages.pop(), None)
        for sparam in edits:
            sparam.note_version()
        with ignoring_subclasses():
            for sparam in shown:
                _wear(sparam, sparam.guises.partitioned, sparam.placeholder)
        if edits:
            self._keep(edits)

    def was_replaced(self, sparam: ShardedParam) -> bool:
        """Compiled code assigns `.data` past the setter, and need not count it as a write."""
        return bool(self._storages) and storage_id(sparam.param) not in self._storages

    def show(self, sparam: ShardedParam) -> None:
        """Give a parameter that no `gathered` block holds the class and data that fit the unit."""
        bucket = sparam.bucket
        assert isinstance(bucket, ShardedBucket)
        guise, data = sparam.guises.partitioned, sparam.placeholder
        if self.pins:
            self._note_storage(bucket, whole := bucket.whole())
            guise, data = sparam.guises.open, sparam.in_bucket(whole)
        with ignoring_subclasses():
            _wear(sparam, guise, data)

    def show_gathered(self, sparam: ShardedParam, value: Tensor) -> None:
        sparam.gathered = True
        with ignoring_subclasses():
            _wear(sparam, sparam.guises.gathered, value)

    def retire(self) -> None:
        """The parameters have moved on: free the slices now, not at the next collection."""
        self.retired = True
        for bucket in self.buckets:
            bucket.release()
            del bucket.shard, bucket.master

    def _note_storage(self, bucket: ShardedBucket, whole: Tensor) -> None:
        self._storages.append(storage := storage_id(whole))
        _open_buckets[storage] = bucket, whole

    @staticmethod
    def _shown(bucket: ShardedBucket) -> list[ShardedParam]:
        return [sparam for sparam in bucket.sparams if sparam.active and not sparam.gathered]

    def _keep(self, edits: dict[ShardedParam, Tensor]) -> None:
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
                    for sparam in bucket.sparams:
                        if sparam in edits:
                            bucket.write(sparam, edits[sparam])
            finish_writes(list(self.buckets))
        finally:
            for bucket in self.buckets:
                bucket.discard_local_writes()


def _wear(sparam: ShardedParam, guise: type[nn.Parameter], data: Tensor) -> None:
    """Call it while ignoring subclasses, or the present guise would take the assignment."""
    param = sparam.param
    write_data(param, data)
    param.__class__ = guise


def unit_of(tensor: Tensor) -> Unit | None:
    sparam = stored_param(tensor)
    return sparam.bucket.unit if sparam and isinstance(sparam.bucket, ShardedBucket) else None


def unsharded_param_under(tensor: Tensor) -> ShardedParam | None:
    """The parameter of an open unit in whose memory the tensor begins."""
    if (found := _open_buckets.get(storage_id(tensor))) is None:
        return None
    bucket, whole = found
    start = tensor.storage_offset() - whole.storage_offset()
    sparam = bucket.sparams[
        bisect.bisect_right(bucket.sparams, start, key=lambda sparam: sparam.start) - 1
    ]
    return sparam if sparam.active else None
