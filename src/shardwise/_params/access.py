"""Reading and editing sharded weights: `gathered`, `full_state_dict` and `local_shard`."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.group import Group
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._memory.elements import checksum, dense_strides, in_memory_order
from shardwise._params.build import current_values
from shardwise._params.init.meta import share_initial_values
from shardwise._params.packed import is_quantised, parts_of
from shardwise._params.param import (
    ParamState,
    by_bucket,
    mark_written,
    sharded_param,
    sharded_params,
    stored_param,
)
from shardwise._params.selection import Named, is_ordinary
from shardwise._params.stage3 import building
from shardwise._params.stage3.placeholder import PlaceholderData
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import ShardedBucket, finish_writes, unit_of
from shardwise._tensor.parameter import SplitParameter, local_param, set_split_class, split_of
from shardwise._torch.subclasses import set_class
from shardwise._torch.tensors import map_inside


@dataclass
class _Hold:
    """A parameter inside one or more `gathered` blocks."""

    param: nn.Parameter
    name: str
    kind: type[nn.Parameter]  # the class that a split parameter returns to
    modifiers: list[int | None] = field(default_factory=list)  # of those blocks, outermost first
    checksum: int = 0  # of the values, for the blocks without a modifier

    @property
    def modifier(self) -> int | None:
        return next((rank for rank in reversed(self.modifiers) if rank is not None), None)


_holds: dict[int, _Hold] = runtime.gathered


@contextlib.contextmanager
def gathered(
    what: nn.Module | Tensor | Iterable[Tensor], modifier_rank: int | None = None
) -> Iterator[None]:
    """Make parameters whole inside the block. Every rank enters it.

    Args:
        what: A module, a parameter, or an iterable of parameters.
        modifier_rank: The rank whose edits everyone keeps. Without one, an edit is an error.
    """
    named = parameters_in(what)
    group = holders_of(named)
    facts = [("modifier_rank", repr(modifier_rank))]
    facts += [
        (f"gathered parameter {i}", f"{name} {tuple(p.shape)}")
        for i, (p, name) in enumerate(named.items())
    ]
    require_same(group, "gathered", facts, "Every rank must enter the same `gathered` block.")
    if modifier_rank is not None and (
        type(modifier_rank) is not int or not 0 <= modifier_rank < group.size
    ):
        raise ArgumentError(
            f"modifier_rank must be None or a rank below {group.size}, not {modifier_rank!r}."
        )
    share_initial_values("gathered", what if isinstance(what, nn.Module) else named)
    if modifier_rank is not None:  # broadcast an outer block's edits first
        _broadcast_edits(group, [_holds[id(param)] for param in named if id(param) in _holds])
    holds = [_holds.get(id(p)) or _Hold(p, name, type(p)) for p, name in named.items()]
    _make_whole([param for param in named if id(param) not in _holds])
    _holds.update({id(hold.param): hold for hold in holds})
    for hold in holds:
        if modifier_rank is None and not hold.modifiers:
            hold.checksum = checksum(hold.param)
        hold.modifiers.append(modifier_rank)
    try:
        yield
        _broadcast_edits(group, holds)
    finally:
        for hold in holds:
            _release(hold)


def parameters_in(what: object) -> Named:
    named: Named = {}
    if isinstance(what, nn.Module):
        for name, param in what.named_parameters():
            named |= {param: name} if is_ordinary(local_param(param)) else _parts(param, name)
        return named
    items = list(what) if isinstance(what, Iterable) and not isinstance(what, Tensor) else [what]
    for item in items:
        if isinstance(item, nn.Module):
            named |= parameters_in(item)
        elif isinstance(item, Tensor) and (parts := _parts(item, "a parameter")):
            named |= parts
        elif isinstance(item, nn.Parameter) or (isinstance(item, Tensor) and stored_param(item)):
            sparams = [] if split_of(item) else sharded_params([item])
            named |= {each.param: each.name for each in sparams} or {item: "a parameter"}  # type: ignore[dict-item]
        elif item is not None:  # as the bias of a layer without one
            raise ArgumentError(
                f"gathered() takes a module, a parameter or an iterable of parameters, not "
                f"{type(item).__name__}. Pass the parameter itself, not its .data or its name."
            )
    return named


def _parts(weight: Tensor, name: str) -> Named:
    parts = parts_of(weight) if is_quantised(weight) else {}
    return {part: name + end for end, part in parts.items() if isinstance(part, nn.Parameter)}


def _make_whole(params: list[nn.Parameter]) -> None:
    if construction := building.construction():
        construction.shard(params)
    # Read all before changing any, so that an error leaves nothing half done.
    values: list[Any] = []
    for bucket, sparams in by_bucket(sharded_params(params)).items():
        bucket.wait_for_weights()
        wholes = [None] * len(sparams) if bucket.is_replicated else bucket.read(sparams, False)
        values += zip(sparams, wholes, strict=True)
    for sparam, whole in values:
        sparam.set_state(ParamState.GATHERED, whole)
    for param in params:
        if split := split_of(param):
            whole = split.gather(local_param(param).detach(), "gather a split parameter")
            set_class(param, nn.Parameter, whole)


def _release(hold: _Hold) -> None:
    hold.modifiers.pop()
    if hold.modifiers:
        return
    del _holds[id(hold.param)]
    if split_of(hold.param):
        set_split_class(hold.param, hold.kind)
    if (sparam := sharded_param(hold.param)) and isinstance(sparam.bucket, ShardedBucket):
        sparam.note_version()
        sparam.bucket.unit.admit(sparam)
    elif sparam and sparam.state is ParamState.GATHERED:
        sparam.set_state(ParamState.REPLICATED)


@torch.no_grad()
def _broadcast_edits(group: Group, holds: list[_Hold]) -> None:
    """Spread each modifier's edits, and refuse the edits that have none."""
    with failing_together(group, "leave gathered"):
        for hold in holds:
            _check(hold)
    written = {}
    for hold in holds:
        if (modifier := hold.modifier) is None:
            continue
        value, split = _broadcast(group, hold, modifier), split_of(hold.param)
        if None in hold.modifiers:
            hold.checksum = checksum(value)
        if split:
            value = local_param(hold.param).detach().copy_(split.scatter(value))
        if not (sparam := sharded_param(hold.param)):
            continue
        if not isinstance(bucket := sparam.bucket, ShardedBucket):
            continue
        if bucket.unit.from_construction and not split:  # it may have a new shape
            building.shard_alone(
                bucket.mesh, group, sparam.param, sparam.name, sparam.classes, modifier
            ).set_state(ParamState.GATHERED, value)
        else:
            if bucket not in written:
                written[bucket] = bucket.before_update()
            bucket.write(sparam, value)
            mark_written([sparam])
    finish_writes(list(written))


def _check(hold: _Hold) -> None:
    param, sparam, unit = hold.param, stored_param(hold.param), unit_of(hold.param)
    if hold.modifier is None and checksum(param) != hold.checksum:
        raise ShardwiseError(
            f"{hold.name} was edited inside gathered() without a modifier_rank. Pass "
            "modifier_rank=k to make rank k's edits everyone's."
        )
    required = None
    if split := split_of(param):
        local = local_param(param)
        required = torch.Size(split.whole_shape(local.shape)), local.dtype
    elif sparam and not (unit and unit.from_construction):
        required = sparam.shape, sparam.bucket.dtype
    if required not in (None, (param.shape, param.dtype)):
        raise ShardwiseError(
            f"{hold.name} changed its shape or dtype after it was sharded or split. Do that first."
        )


def _broadcast(group: Group, hold: _Hold, source: int) -> Tensor:
    value = hold.param.detach()
    strides = dense_strides(value)
    flat = in_memory_order(value, strides)
    group.broadcast(f"edit {hold.name} {tuple(value.shape)} {strides}", flat, source).wait()
    # Also where `flat` is a view: the write is then counted, on every rank.
    return value.copy_(flat.as_strided(value.shape, strides, flat.storage_offset()))


def require_parameter(function: str, value: object) -> Tensor:
    """The parameter; a value of a state dict stands for its own."""
    if not isinstance(value, Tensor):
        several = isinstance(value, nn.Module | Iterable) and not isinstance(value, str)
        raise ArgumentError(
            f"{function}() takes one parameter, not {type(value).__name__}. "
            + ("Call it for each of model.parameters()." if several else "Pass, say, layer.weight.")
        )
    return value.origin if isinstance(value, PlaceholderData) else value


def is_sharded(param: Tensor | None) -> bool:
    """Whether this rank holds only a shard: of a split or stage-3 parameter, outside `gathered`."""
    if param is None:  # as the bias of a layer without one
        return False
    param = require_parameter("is_sharded", param)
    states = {sparam.state for sparam in sharded_params([param])}
    return isinstance(param, SplitParameter) or bool(
        states & {ParamState.SHARDED, ParamState.UNSHARDED}
    )


def local_shard(param: Tensor) -> Tensor:
    """What this rank holds of a parameter, for reading. At stage 3 it is flat.

    Of a quantised weight that is sharded, it is a shard of the packed codes.
    """
    local: Tensor = local_param(require_parameter("local_shard", param))
    local = max((s.param for s in sharded_params([local])), key=Tensor.numel, default=local)
    if (sparam := stored_param(local)) and not sparam.bucket.is_replicated:
        return sparam.in_shard(sparam.bucket.shard)
    return local.detach()


def holders_of(params: Iterable[Tensor]) -> Group:
    """The ranks that must come together to make these whole."""
    params = list(params)
    if any(map(split_of, params)) or not (sparams := sharded_params(params)):
        return current_mesh().all
    bucket = sparams[0].bucket
    return bucket.mesh.holders(bucket.group.with_replicas)


def exact_dtype(tensor: Tensor) -> torch.dtype:
    sparam = sharded_param(tensor)
    return sparam.bucket.master.dtype if sparam and not sparam.is_copy else tensor.dtype


def whole_values(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor with a whole and exact copy, a bucket at a time. Every rank runs through it."""
    waiting = by_bucket(sharded_params(tensors))
    read: dict[Tensor, Tensor] = {}

    def whole(stored: Tensor) -> Tensor:
        if (sparam := stored_param(stored)) is None or sparam.is_copy:
            return stored.detach().clone()
        if sparam.bucket in waiting:
            params = [each.param for each in waiting.pop(sparam.bucket)]
            read.update(zip(params, current_values(params), strict=True))
        return read.pop(stored)

    for tensor in tensors:
        if isinstance(tensor, SplitParameter):
            yield (
                tensor,
                tensor.sharding.gather(whole(tensor.local_tensor), "read a split parameter"),
            )
        else:
            is_wrapper = not split_of(tensor) and sharded_params([tensor])
            yield tensor, map_inside(whole, tensor) if is_wrapper else whole(tensor)


def full_state_dict(model: nn.Module, *, main_only: bool = False) -> dict[str, Any]:
    """A copy of `model.state_dict()` with whole CPU tensors. Every rank calls it.

    Weights that have an fp32 master come in fp32. Buffers are this rank's own.

    Args:
        main_only: Return an empty dict on all ranks but the first, which saves their memory.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"full_state_dict() takes an nn.Module, not {type(model).__name__}.")
    if main_only not in (None, False, True):
        raise ArgumentError(f"main_only must be True or False, not {main_only!r}.")
    state = model.state_dict(keep_vars=True)
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
    spread = [each for each in tensors.values() if split_of(each) or sharded_params([each])]
    group = holders_of(spread)
    if spread:
        shapes = [
            (name, f"shape {tuple(t.shape)}") for name, t in state.items() if id(t) in tensors
        ]
        require_same(group, "full_state_dict", shapes, "Pass the same model on every rank.")
    share_initial_values("full_state_dict", model)
    wanted = group.rank == 0 or not main_only
    copies = {
        id(tensor): value.cpu().contiguous() if value.layout == torch.strided else value.cpu()
        for tensor, value in whole_values(list(tensors.values()))
        if wanted
    }
    if not wanted:
        return {}
    for name, value in state.items():
        state[name] = copies.get(id(value), value)
    return state
