"""Parameters that are partitioned one by one as a model is built, before `shard` groups them."""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._memory.buffers import return_to_system
from shardwise._memory.elements import in_memory_order
from shardwise._params.param import ShardedParam, stored_param
from shardwise._params.stage3.unit import ShardedBucket, Unit, unit_of
from shardwise._params.stage3.unsharded import Guises
from shardwise._torch.tensors import is_aliased, write_data

# A layer sets up its weight and its bias together.
_KEPT_WHOLE = 2

_thread = threading.local()


def _install(
    param: nn.Parameter, sparam: ShardedParam, bucket: ShardedBucket, guises: Guises
) -> None:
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
    sparam = ShardedParam(param, name)
    bucket = ShardedBucket(group, [sparam], param.dtype, param.device)
    bucket.shard = bucket.new_shard(param.dtype)
    bucket.shard[sparam.local.length :].zero_()
    sent = in_memory_order(param.detach(), sparam.strides)
    if group.rank == source:
        sent_sizes = [bucket.layout.shard_range(0, rank).length for rank in range(group.size)]
    else:
        sent, sent_sizes = sent[:0], [0] * group.size
    received_sizes = [sparam.local.length if rank == source else 0 for rank in range(group.size)]
    label = f"partition {name} {tuple(sparam.shape)} {param.dtype}"
    group.all_to_all(label, sparam.in_shard(bucket.shard), sent, received_sizes, sent_sizes).wait()
    _install(param, sparam, bucket, guises)


def converted(
    source: ShardedParam, dtype: torch.dtype, device: torch.device, into: nn.Parameter | None = None
) -> nn.Parameter:
    """A partitioned copy of a loose parameter, made without communication."""
    # Not made from the placeholder, whose version counter it would share with all other copies.
    param = nn.Parameter(source.bucket.shard.new_empty(0), False) if into is None else into
    sparam = ShardedParam(param, source.name)
    sparam.shape, sparam.strides = source.shape, source.strides
    bucket = ShardedBucket(source.bucket.group, [sparam], dtype, device)
    bucket.shard = bucket.new_shard(dtype).copy_(source.bucket.shard)
    _install(param, sparam, bucket, source.guises)
    return param


def copied(source: ShardedParam, memo: dict[int, Any]) -> nn.Parameter:
    """`deepcopy` of a loose parameter."""
    param = source.param
    twin = converted(source, param.dtype, param.device)
    twin.requires_grad = param.requires_grad
    vars(twin).update(copy.deepcopy(vars(param), memo))
    source.guises.enroll(twin)
    if running := construction():
        running.blocks[-1].made.append(weakref.ref(twin))
    return twin


@dataclass
class _Block:
    """One `sharded_init`."""

    guises: Guises
    dtype: torch.dtype | None
    made: list[weakref.ref[nn.Parameter]] = field(default_factory=list)


class _Waiting(NamedTuple):
    param: weakref.ref[nn.Parameter]
    name: str
    guises: Guises


class Construction:
    """Keeps the latest parameters whole and partitions the rest.

    Every rank runs the same initialisers on whole tensors, and rank 0's values are the ones
    kept. So the weights do not depend on the number of ranks.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.blocks: list[_Block] = []
        self.made_on_meta: list[weakref.ref[nn.Module]] = []
        self._whole: dict[int, _Waiting] = {}

    @contextlib.contextmanager
    def block(self, guises: Guises, dtype: torch.dtype | None) -> Iterator[None]:
        """The innermost block with a dtype casts a parameter, after all its initialisers."""
        block = _Block(guises, dtype)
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
        return dtypes[-1] if dtypes and param.is_floating_point() else param.dtype

    def add(self, param: nn.Parameter, name: str) -> None:
        block, earlier = self.blocks[-1], self._whole.pop(id(param), None)
        self._make_room(_KEPT_WHOLE - 1)
        if earlier and earlier.param() is param:
            self._keep_whole(param, name, earlier.guises)
        else:
            block.guises.enroll(param)
            block.made.append(weakref.ref(param))
            self._keep_whole(param, name, block.guises)

    def make_whole(self, sparams: list[ShardedParam]) -> None:
        sparams = list(dict.fromkeys(sparams))
        self._make_room(max(0, _KEPT_WHOLE - len(sparams)))
        for sparam in sparams:
            param, unit = sparam.param, unit_of(sparam.param)
            assert unit is not None
            (value,) = sparam.bucket.read([sparam], exact=True)
            sparam.unregister()
            unit.retire()
            self._keep_whole(param, sparam.name, sparam.guises)
            write_data(param, value)

    def is_waiting(self, param: Tensor) -> bool:
        return id(param) in self._whole and self._whole[id(param)].param() is param

    def waiting(self) -> list[nn.Parameter]:
        """The parameters that are still whole, oldest first."""
        params = []
        for key, entry in list(self._whole.items()):
            if (param := entry.param()) is None:
                del self._whole[key]
            elif param.is_meta:
                self._let_go(param)
            else:
                params.append(param)
        return params

    def partition(self, params: list[nn.Parameter]) -> None:
        for param in filter(self.is_waiting, params):
            _, name, guises = self._let_go(param)
            nbytes = param.nbytes
            partition(self.group, param, name, guises)
            return_to_system(nbytes)

    def close(self) -> None:
        """What is still whole stays so, as plain parameters."""
        for param in self.waiting():
            self._let_go(param)

    def _keep_whole(self, param: nn.Parameter, name: str, guises: Guises) -> None:
        self._whole[id(param)] = entry = _Waiting(weakref.ref(param), name, guises)
        param.__class__ = guises.waiting
        # No registration hook sees a copy. A subclass could, but nn.Parameter() refuses those.
        vars(param)["__deepcopy__"] = functools.partial(self._copy, entry)

    def _let_go(self, param: nn.Parameter) -> _Waiting:
        param.__class__ = nn.Parameter
        vars(param).pop("__deepcopy__", None)
        return self._whole.pop(id(param))

    def _copy(self, entry: _Waiting, _memo: object) -> nn.Parameter:
        source = entry.param()
        assert source is not None
        twin = nn.Parameter(source.detach().clone(), source.requires_grad)
        self.add(twin, entry.name)
        return twin

    def _make_room(self, keep: int) -> None:
        waiting = self.waiting()
        older = waiting[: max(0, len(waiting) - keep)]
        self.partition([param for param in older if not _may_be_written_elsewhere(param)])


def _cast(param: nn.Parameter, dtype: torch.dtype) -> None:
    if param.is_floating_point() and param.dtype != dtype:
        sparam, unit = stored_param(param), unit_of(param)
        if sparam is None or sparam.gathered:
            param.data = param.data.to(dtype)
        elif unit and unit.loose:
            converted(sparam, dtype, param.device, into=param)


def _may_be_written_elsewhere(param: nn.Parameter) -> bool:
    """An initialiser may hold on to a view. A mapped checkpoint file is no such case."""
    return param.untyped_storage().nbytes() == param.nbytes and is_aliased(param)


def construction() -> Construction | None:
    """The one that is running on this thread."""
    return getattr(_thread, "construction", None)


def is_waiting(param: Tensor) -> bool:
    running = construction()
    return running is not None and running.is_waiting(param)


def set_construction(running: Construction | None) -> None:
    _thread.construction = running
