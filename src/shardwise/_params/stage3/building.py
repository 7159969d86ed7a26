"""Parameters that are sharded one by one, as a model is built or copied, before `shard`."""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._layout.buckets import ShardRange
from shardwise._memory.buffers import return_to_system
from shardwise._memory.elements import in_memory_order
from shardwise._params.packed import is_8_bit_float
from shardwise._params.param import ParamClasses, ParamState, ShardedParam, stored_param
from shardwise._params.stage3.unit import MappedBucket, ShardedBucket, Unit, unit_of
from shardwise._torch.tensors import is_aliased

_KEPT_WHOLE = 2  # a layer sets up its weight and its bias together


def _install(sparam: ShardedParam, bucket: ShardedBucket) -> ShardedParam:
    earlier = unit_of(sparam.param)
    bucket.master = bucket.shard
    Unit([bucket], from_construction=True).admit(sparam)
    if earlier:
        earlier.retire()
    return sparam


def _alone(
    mesh: Mesh, group: Group, param: nn.Parameter, name: str, classes: ParamClasses
) -> tuple[ShardedParam, ShardedBucket]:
    sparam = ShardedParam(param, name, classes)
    bucket = ShardedBucket(mesh, group, [sparam], param.dtype, param.device)
    bucket.shard = bucket.new_shard(param.dtype)
    bucket.shard[sparam.local.length :].zero_()
    return sparam, bucket


def shard_alone(
    mesh: Mesh, group: Group, param: nn.Parameter, name: str, classes: ParamClasses, source: int = 0
) -> ShardedParam:
    """Scatter one rank's values of a parameter that is whole now, as a unit of its own."""
    sparam, bucket = _alone(mesh, group, param, name, classes)
    length = sparam.local.length
    sent = in_memory_order(param.detach(), sparam.strides)
    if group.rank == source:
        sent_sizes = [bucket.layout.shard_range(0, rank).length for rank in range(group.size)]
    else:
        sent, sent_sizes = sent[:0], [0] * group.size
    received_sizes = [length if rank == source else 0 for rank in range(group.size)]
    label = f"scatter {name} {tuple(sparam.shape)} {param.dtype}"
    group.all_to_all(label, sparam.in_shard(bucket.shard), sent, received_sizes, sent_sizes).wait()
    return _install(sparam, bucket)


def shard_part(source: ShardedParam, start: int, param: nn.Parameter, group: Group) -> None:
    """Shard `param` alone over `group`, with the elements of `source` from `start` on.

    They go from shard to shard. All ranks that shard `source` call it, each with its own `start`.
    """
    old, label = source.bucket, f"divide {source.name}"
    sparam, bucket = _alone(old.mesh, group, param, source.name, source.classes)
    wanted = sparam.local._replace(in_tensor=start + sparam.local.in_tensor)

    def overlap(first: ShardRange, second: ShardRange) -> range:
        stop = min(each.in_tensor + each.length for each in (first, second))
        return range(max(first.in_tensor, second.in_tensor), stop)

    held = (old.layout.shard_range(source.index, rank) for rank in range(old.group.size))
    coming = [len(overlap(each, wanted)) for each in held]
    going = [overlap(source.local, each) for each in old.group.all_gather_object(label, wanted)]
    own, first = old.master_shard(source), source.local.in_tensor
    runs = [slice(each.start - first, each.stop - first) for each in going if each]
    is_in_order = all(one.stop == other.start for one, other in pairwise(runs))
    if not is_in_order:
        sent = torch.cat([own[each] for each in runs])
    else:
        sent = own[runs[0].start : runs[-1].stop] if runs else own[:0]
    received = sparam.in_shard(bucket.shard)
    old.group.all_to_all(label, received, sent, coming, list(map(len, going))).wait()
    _install(sparam, bucket)


def converted(
    source: ShardedParam, dtype: torch.dtype, device: torch.device, into: nn.Parameter | None = None
) -> nn.Parameter:
    """A sharded copy of such a parameter, made without communication."""
    old = source.bucket
    # Not made from the placeholder, whose version counter it would share with all other copies.
    param = nn.Parameter(old.shard.new_empty(0), False) if into is None else into
    sparam = ShardedParam(param, source.name, (stored_param(param) or source).classes)
    sparam.shape, sparam.strides, sparam.numel = source.shape, source.strides, source.numel
    bucket = ShardedBucket(old.mesh, old.group, [sparam], dtype, device)
    bucket.shard = bucket.new_shard(dtype).copy_(old.shard)
    _install(sparam, bucket)
    return param


def copied(source: ShardedParam, memo: dict[int, Any]) -> nn.Parameter:
    """`deepcopy` of a stage-3 parameter: each rank copies its shards, and nothing is gathered."""
    param, unit = source.param, unit_of(source.param)
    assert unit is not None
    if unit.from_construction:
        twin = converted(source, param.dtype, param.device)
        if running := construction():
            running.blocks[-1].made.append(weakref.ref(twin))
    else:  # the unit is copied once, and those of its parameters that nobody asks for are dropped
        if id(unit) not in memo:
            memo[id(unit)] = _copy_unit(unit, memo)
        twin = memo[id(param)] = memo[id(unit)][source]
    twin.requires_grad = param.requires_grad
    vars(twin).update(copy.deepcopy(vars(param), memo))
    source.classes.enroll(twin)
    return twin


def _copy_unit(unit: Unit, memo: dict[int, Any]) -> dict[ShardedParam, nn.Parameter]:
    """With the same layout, so that edits which combine the two work on their shards."""
    unit.buckets[0].group.all_gather_object(f"deepcopy of {unit.buckets[0].label}")
    twins: dict[ShardedParam, nn.Parameter] = {}
    buckets = []
    for old in unit.buckets:
        sparams = []
        for each in old.sparams:
            twins[each] = nn.Parameter(each.placeholder.data, requires_grad=False)
            sparams.append(ShardedParam(twins[each], each.name, each.classes))
            sparams[-1].strides = each.strides
        buckets.append(new := type(old)(old.mesh, old.group, sparams, old.dtype, old.device))
        new.rounds = old.rounds
        if old.master.dtype != old.dtype:
            new.store = old.store  # an offloaded master stays off the device
        if isinstance(old, MappedBucket) and isinstance(new, MappedBucket):
            # One region for all units, since each costs descriptors. Unused pages are free.
            if id(old.region) not in memo:
                memo[id(old.region)] = old.group.new_region(old.region.nbytes)
            new.region, new.offset = memo[id(old.region)], old.offset
    Unit(buckets).autocast_advice = unit.autocast_advice
    for old, new in zip(unit.buckets, buckets, strict=True):
        old.check_for_lost_writes()
        new.fill(old.shard if old.master.dtype == old.dtype else old.master)
    for group in dict.fromkeys(each.group for each in buckets if isinstance(each, MappedBucket)):
        group.all_gather_object("finish writing shared weights")
    return twins


@dataclass
class _Block:
    """One `sharded_init`."""

    classes: ParamClasses
    dtype: torch.dtype | None
    made: list[weakref.ref[nn.Parameter]] = field(default_factory=list)


class Construction:
    """Keeps the latest parameters whole, and shards the rest.

    Every rank runs the same initialisers on whole tensors, and rank 0's values are the ones
    kept. So the weights do not depend on the number of ranks. Stacked experts are most of
    a layer, so they are whole only from an initialiser's call until the next parameter's.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.blocks: list[_Block] = []
        self.made_on_meta: list[weakref.ref[nn.Module]] = []
        self._queue: dict[int, tuple[weakref.ref[nn.Parameter], ShardedParam]] = {}  # BUILDING

    @contextlib.contextmanager
    def block(self, classes: ParamClasses, dtype: torch.dtype | None) -> Iterator[None]:
        """The innermost block with a dtype casts a parameter, after all its initialisers."""
        block = _Block(classes, dtype)
        self.blocks.append(block)
        try:
            yield
        finally:
            self.blocks.pop()
        if dtype is not None:
            for ref in block.made:
                if (param := ref()) is not None:
                    _cast(param, dtype)
        elif self.blocks:
            self.blocks[-1].made += block.made

    def final_dtype(self, param: nn.Parameter) -> torch.dtype:
        dtypes = [block.dtype for block in self.blocks if block.dtype]
        return dtypes[-1] if dtypes and _may_cast(param) else param.dtype

    def add(self, param: nn.Parameter, name: str) -> None:
        earlier = self._queue.pop(id(param), None)
        self._make_room(_KEPT_WHOLE - 1)
        classes = earlier[1].classes if earlier and earlier[0]() is param else self._enroll(param)
        self._keep_whole(ShardedParam(param, name, classes))
        if self._may_stack_experts(param) and (is_loaded(param) or not is_aliased(param)):
            self.shard([param])

    def add_blank(self, param: nn.Parameter, name: str) -> ShardedParam:
        """Only its shape counts. Each rank then fills its own shard."""
        return _install(*_alone(self.mesh, self.mesh.all, param, name, self._enroll(param)))

    def _enroll(self, param: nn.Parameter) -> ParamClasses:
        block = self.blocks[-1]
        block.classes.enroll(param)
        block.made.append(weakref.ref(param))
        return block.classes

    def make_whole(self, sparams: list[ShardedParam], operands: Sequence[Tensor] = ()) -> None:
        """For an initialiser that comes late. Its other `operands` stay as they are."""
        sparams = list(dict.fromkeys(sparams))
        self._make_room(max(0, _KEPT_WHOLE - len(sparams)), operands)
        for sparam in sparams:
            unit = unit_of(sparam.param)
            assert unit is not None
            self._keep_whole(sparam, sparam.bucket.read([sparam], exact=True)[0])
            unit.retire()

    def is_building(self, param: Tensor) -> bool:
        return id(param) in self._queue and self._queue[id(param)][0]() is param

    def building(self) -> list[nn.Parameter]:
        """The parameters that are still whole, oldest first."""
        params = []
        for key, (reference, _) in list(self._queue.items()):
            if (param := reference()) is None:
                del self._queue[key]
            elif param.is_meta:
                self._let_go(param)
            else:
                params.append(param)
        return params

    def shard(self, params: list[nn.Parameter]) -> None:
        for param in filter(self.is_building, params):
            sparam, nbytes = self._let_go(param), param.nbytes
            shard_alone(self.mesh, self.mesh.all, param, sparam.name, sparam.classes)
            return_to_system(nbytes)

    def close(self) -> None:
        """What is still whole stays so, as plain parameters."""
        for param in self.building():
            self._let_go(param)

    def _keep_whole(self, sparam: ShardedParam, values: Tensor | None = None) -> None:
        param = sparam.param
        self._queue[id(param)] = weakref.ref(param), sparam
        sparam.set_state(ParamState.BUILDING, values)
        # No registration hook sees a copy. A subclass could, but nn.Parameter() refuses those.
        vars(param)["__deepcopy__"] = functools.partial(self._copy, sparam)

    def _let_go(self, param: nn.Parameter) -> ShardedParam:
        _, sparam = self._queue.pop(id(param))
        sparam.set_state(ParamState.DETACHED)
        vars(param).pop("__deepcopy__", None)
        return sparam

    def _copy(self, source: ShardedParam, _memo: object) -> nn.Parameter:
        twin = nn.Parameter(source.param.detach().clone(), source.param.requires_grad)
        self.add(twin, source.name)
        return twin

    def _make_room(self, keep: int, operands: Sequence[Tensor] = ()) -> None:
        whole, needed = self.building(), set(map(id, operands))
        excess = len(whole) - keep
        due = [p for n, p in enumerate(whole) if n < excess or self._may_stack_experts(p)]
        self.shard([p for p in due if id(p) not in needed and not _may_be_written_elsewhere(p)])

    def _may_stack_experts(self, param: nn.Parameter) -> bool:
        return param.dim() == 3 and self.mesh.world.expert_size > 1


def is_loaded(param: Tensor) -> bool:
    """transformers has read it from a file, and writes no more to it."""
    return bool(vars(param).get("_is_hf_initialized"))


def _may_cast(param: nn.Parameter) -> bool:
    return param.is_floating_point() and not is_8_bit_float(param)


def _cast(param: nn.Parameter, dtype: torch.dtype) -> None:
    if _may_cast(param) and param.dtype != dtype:
        sparam, unit = stored_param(param), unit_of(param)
        if sparam is None or sparam.is_copy:
            param.data = param.data.to(dtype)
        elif unit and unit.from_construction:
            converted(sparam, dtype, param.device, into=param)


def _may_be_written_elsewhere(param: nn.Parameter) -> bool:
    """An initialiser may hold on to a view. A mapped checkpoint file is no such case."""
    return param.untyped_storage().nbytes() == param.nbytes and is_aliased(param)


class _Thread(threading.local):
    construction: Construction | None = None


this_thread = _Thread()


def construction() -> Construction | None:
    return this_thread.construction


def is_building(param: Tensor) -> bool:
    running = construction()
    return running is not None and running.is_building(param)
