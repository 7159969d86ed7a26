"""Moves parameters into buckets, one bucket at a time, with rank 0's values."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._layout.buckets import BucketSize, pack
from shardwise._memory.elements import master_dtype
from shardwise._offload.store import Store
from shardwise._params.init.meta import is_unfilled
from shardwise._params.packed import is_part, is_quantised, parts_of, tables_of
from shardwise._params.param import Bucket, ShardedParam, by_bucket, stored_param
from shardwise._params.quantised.classes import classes_of
from shardwise._params.replicated.bucket import ReplicatedBucket
from shardwise._params.selection import Named, is_ordinary
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import MappedBucket, ShardedBucket, Unit, unit_of
from shardwise._torch.fake import is_fake

Kind = TypeVar("Kind", bound=Bucket)


def group_into_buckets(
    params: Iterable[nn.Parameter],
    size: BucketSize,
    one_unit: bool,
    dtype_of: Callable[[nn.Parameter], torch.dtype] = lambda param: param.dtype,
    kind_of: Callable[[nn.Parameter], Hashable] = lambda param: None,
    numel_of: Callable[[nn.Parameter], int] = lambda param: param.shape.numel(),
) -> Iterator[list[nn.Parameter]]:
    """Frozen parameters get buckets of their own, which then need no gradient memory."""
    kinds: dict[tuple[torch.dtype, bool, Hashable], list[nn.Parameter]] = {}
    for param in params:
        kinds.setdefault((dtype_of(param), param.requires_grad, kind_of(param)), []).append(param)
    for (dtype, _, _), members in kinds.items():
        sizes = list(map(numel_of, members))
        limit = size.limit(sum(sizes) * dtype.itemsize, one_unit)
        yield from (members[run.start : run.stop] for run in pack(sizes, limit // dtype.itemsize))


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    group_of: Callable[[nn.Parameter], Group]  # the ranks that shard it; see `Bucket`
    device: torch.device
    bucket_size: BucketSize
    dtype_of: Callable[[nn.Parameter], torch.dtype]  # the dtype that the model computes in
    is_trained: Callable[[nn.Parameter], bool]  # only these keep a master
    store: Store | None = None
    compute_dtype: torch.dtype | None = None
    # What it counts for in filling buckets. Ranks that exchange bucket numbers must agree on it.
    numel_of: Callable[[nn.Parameter], int] = lambda param: param.shape.numel()

    def replicate(self, named: Named) -> list[Bucket]:
        """Stages 1 and 2, where a quantised weight needs no bucket."""
        named = {param: name for param, name in named.items() if not is_part(param)}
        buckets: list[Bucket] = [*self._buckets(named, False, lambda _: ReplicatedBucket)]
        self._fill(buckets)
        return buckets

    def shard(self, units: Sequence[Named]) -> list[Bucket]:
        """Stage 3."""

        def kind(group: Group) -> type[ShardedBucket]:
            shared = group.shares_memory and self.device.type == "cpu"
            return MappedBucket if shared else ShardedBucket

        buckets: list[Bucket] = []
        for named in units:
            own = self._buckets(named, True, kind)
            for sparam in (sparam for bucket in own for sparam in bucket.sparams):
                earlier = stored_param(sparam.param) if unit_of(sparam.param) else None
                sparam.classes = earlier.classes if earlier else classes_of(sparam.param)
            buckets += Unit(own).buckets
        groups = dict.fromkeys(bucket.group for bucket in buckets)
        for group in groups:
            _map([b for b in buckets if isinstance(b, MappedBucket) and b.group is group])
        self._fill(buckets)
        for group in groups:
            group.all_gather_object("finish writing shared weights")
        return buckets

    def _dtype(self, param: nn.Parameter) -> torch.dtype:
        return param.dtype if is_part(param) else self.dtype_of(param)

    def _has_master(self, param: nn.Parameter) -> bool:
        return not is_part(param) and self.is_trained(param)

    def _buckets(
        self, named: Named, one_unit: bool, kind: Callable[[Group], type[Kind]]
    ) -> list[Kind]:
        buckets = []
        for params in group_into_buckets(
            named,
            self.bucket_size,
            one_unit,
            self._dtype,
            lambda param: (self._has_master(param), self.group_of(param), is_part(param)),
            self.numel_of,
        ):
            group, dtype = self.group_of(params[0]), self._dtype(params[0])
            sparams = [ShardedParam(param, named[param]) for param in params]
            buckets.append(kind(group)(self.mesh, group, sparams, dtype, self.device))
        return buckets

    @torch.no_grad()
    def _fill(self, buckets: list[Bucket]) -> None:
        runtime.reshard_all()
        for bucket in buckets:
            params = [sparam.param for sparam in bucket.sparams]
            dtype = master_dtype(bucket.dtype) if self._has_master(params[0]) else bucket.dtype
            earlier_units = [unit_of(param) for param in params]
            if not is_part(params[0]):
                bucket.store, bucket.rounds = self.store, bucket.dtype == self.compute_dtype
            if (shard := _moved_shard(bucket, dtype)) is not None:
                bucket.fill(shard)
            else:
                whole = bucket.new_whole(dtype).zero_()
                for sparam, value in zip(bucket.sparams, current_values(params), strict=True):
                    sparam.in_bucket(whole).copy_(value)
                del value
                if not all(earlier_units):
                    bucket.group.broadcast(f"start {bucket.label}", whole, 0).wait()
                bucket.fill(bucket.own_shard(whole), whole)
            if self.store and self.is_trained(params[0]) and params[0].requires_grad:
                bucket.ensure_master()
            for unit in dict.fromkeys(earlier_units):
                if unit and unit.is_empty:
                    unit.retire()


def _map(buckets: list[MappedBucket]) -> None:
    """Gives the buckets of one group their places in one region of shared memory."""
    if buckets:
        region, offset = buckets[0].group.new_region(sum(each.nbytes for each in buckets)), 0
        for bucket in buckets:
            bucket.region, bucket.offset = region, offset
            offset += bucket.nbytes


def current_values(params: Sequence[nn.Parameter]) -> list[Tensor]:
    """Whole and exact, wherever they live. Every rank calls it; the results may be views."""
    sparams = [sparam for param in params if (sparam := stored_param(param)) and not sparam.is_copy]
    values: dict[int, Tensor] = {}
    for bucket, members in by_bucket(sparams).items():
        keys = [id(sparam.param) for sparam in members]
        values.update(zip(keys, bucket.read(members, exact=True), strict=True))
    return [values[id(param)] if id(param) in values else param.detach() for param in params]


@torch.no_grad()
def adopt_first_ranks(group: Group, tensors: Iterable[Tensor]) -> None:
    """Broadcast those of the tensors that are whole and in no bucket from the first rank."""
    for tensor in (each for outer in tensors for each in _dense_tensors(outer)):
        is_known = is_ordinary(tensor) or is_part(tensor)
        has_values = is_known and not tensor.is_meta and not is_unfilled(tensor)
        if group.with_replicas.size > 1 and has_values and not stored_param(tensor):
            first = tensor.detach().clone(memory_format=torch.contiguous_format)
            group.broadcast("start a whole tensor", first.view(-1), 0).wait()
            # An expanded buffer cannot be written.
            if not is_fake(tensor) and not torch.equal(first, tensor):
                tensor.copy_(first)


def _dense_tensors(tensor: Tensor) -> list[Tensor]:
    if not is_quantised(tensor):
        return [tensor]
    return [*parts_of(tensor).values(), *(table.get() for table in tables_of(tensor).values())]


class _Run(NamedTuple):
    """Elements of one parameter that lie in this rank's shard and, in another layout, `rank`'s."""

    rank: int
    sparam: ShardedParam
    start: int  # in the local shard
    length: int


def _moved_shard(bucket: Bucket, dtype: torch.dtype) -> Tensor | None:
    """This rank's new shard, by one all-to-all from the old ones, as after `sharded_init`.

    No rank holds more than its shard. None unless the same ranks hold all of it in shards now.
    """
    sources = {new: old for new in bucket.sparams if (old := stored_param(new.param))}
    if len(sources) < len(bucket.sparams) or not all(map(_can_move, sources, sources.values())):
        return None
    group: Group = sources[bucket.sparams[0]].bucket.group
    if any(old.bucket.group is not group for old in sources.values()):
        return None
    for old in sources.values():
        assert isinstance(old.bucket, ShardedBucket)
        old.bucket.check_for_lost_writes()
    # Replicas are runs of neighbouring ranks, and each needs the same elements.
    firsts = range(0, group.size, bucket.group.size)
    sends = [
        run._replace(rank=first + run.rank)
        for new, old in sources.items()
        for run in _runs(old, new)
        for first in firsts
    ]
    receives = [run for new, old in sources.items() for run in _runs(new, old)]
    for runs in sends, receives:
        runs.sort(key=lambda run: run.rank)
    sent = torch.empty(sum(run.length for run in sends), dtype=dtype, device=bucket.device)
    for run, place in zip(sends, _places(sent, sends), strict=True):
        place.copy_(run.sparam.bucket.master_shard(run.sparam).narrow(0, run.start, run.length))
    received = sent.new_empty(sum(run.length for run in receives))
    sizes = _sizes(receives, group.size), _sizes(sends, group.size)
    group.all_to_all(f"reshard {bucket.label}", received, sent, *sizes).wait()
    shard = bucket.new_shard(dtype).zero_()
    for run, values in zip(receives, _places(received, receives), strict=True):
        run.sparam.in_shard(shard).narrow(0, run.start, run.length).copy_(values)
    return shard


def _can_move(new: ShardedParam, old: ShardedParam) -> bool:
    in_shards = not (old.bucket.is_replicated or old.is_copy or old.bucket.store)
    same_ranks = old.bucket.group in (new.bucket.group, new.bucket.group.with_replicas)
    return in_shards and same_ranks and (old.shape, old.strides) == (new.shape, new.strides)


def _runs(here: ShardedParam, there: ShardedParam) -> Iterator[_Run]:
    """Who holds the local shard of `here` in the layout of `there`."""
    size, first = there.bucket.layout.shard_size, there.start + here.local.in_tensor
    position, end = first, first + here.local.length
    while position < end:
        length = min(end - position, size - position % size)
        yield _Run(position // size, here, position - first, length)
        position += length


def _places(flat: Tensor, runs: list[_Run]) -> tuple[Tensor, ...]:
    return flat.split([run.length for run in runs]) if runs else ()


def _sizes(runs: list[_Run], ranks: int) -> list[int]:
    sizes = [0] * ranks
    for run in runs:
        sizes[run.rank] += run.length
    return sizes
