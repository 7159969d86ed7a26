"""Makes parameters whole for the length of a block.

Looking at sharded weights.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.group import Group
from shardwise._comm.world import current_mesh, init
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._memory.elements import checksum, dense_strides, in_memory_order
from shardwise._params.build import current_values
from shardwise._params.init import building
from shardwise._params.init.meta import share_initial_values
from shardwise._params.param import by_bucket, sharded_param, stored_param
from shardwise._params.selection import Named, is_ordinary
from shardwise._params.stage3.placeholder import PlaceholderData
from shardwise._params.stage3.unit import ShardedBucket, finish_writes, unit_of
from shardwise._tensor.parameter import SplitParameter, local_param, show_split, split_of
from shardwise._torch.tensors import write_data


@dataclass
class _Hold:
    """A parameter inside one or more blocks."""

    param: nn.Parameter
    name: str
    guise: type[nn.Parameter]  # the class that a split parameter returns to
    modifiers: list[int | None] = field(default_factory=list)  # of those blocks, outermost first
    checksum: int = 0  # of the values that need no modifier

    @property
    def modifier(self) -> int | None:
        return next((rank for rank in reversed(self.modifiers) if rank is not None), None)


_holds: dict[int, _Hold] = {}


def is_held(param: Tensor) -> bool:
    return id(param) in _holds


def anything_held() -> bool:
    return bool(_holds)


class _UnlessGathered:
    def __bool__(self) -> bool:
        return not _holds


def keep_ranks_in_step(modules: Iterable[nn.Module], needed: bool) -> None:
    """Tell Hugging Face models whether a rank must run the layers that the others run.

    They then go on generating until all ranks have finished, and compute the layers they drop.
    """
    for module in modules:
        if needed:
            vars(module)["_is_fsdp_managed_module"] = _UnlessGathered()
            vars(module)["_fsdp_use_orig_params"] = True  # or torch.compile refuses the module
        elif isinstance(vars(module).get("_is_fsdp_managed_module"), _UnlessGathered):
            del vars(module)["_is_fsdp_managed_module"]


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
    require_same(
        group,
        "gathered",
        [("modifier_rank", repr(modifier_rank))]
        + [
            (f"gathered parameter {i}", f"{name} {tuple(p.shape)}")
            for i, (p, name) in enumerate(named.items())
        ],
        "Every rank must enter the same `gathered` block.",
    )
    if modifier_rank is not None and (
        type(modifier_rank) is not int or not 0 <= modifier_rank < group.size
    ):
        raise ArgumentError(
            f"modifier_rank must be None or a rank below {group.size}, not {modifier_rank!r}."
        )
    share_initial_values("gathered", what if isinstance(what, nn.Module) else named)
    if modifier_rank is not None:  # this block's last word must not erase an outer block's edits
        _conclude(group, [_holds[id(param)] for param in named if is_held(param)])
    holds = [_holds.get(id(p)) or _Hold(p, name, type(p)) for p, name in named.items()]
    _make_whole([param for param in named if not is_held(param)])
    _holds.update({id(hold.param): hold for hold in holds})
    for hold in holds:
        if modifier_rank is None and not hold.modifiers:
            hold.checksum = checksum(hold.param)
        hold.modifiers.append(modifier_rank)
    try:
        yield
        _conclude(group, holds)
    finally:
        for hold in holds:
            _release(hold)


def parameters_in(what: object) -> Named:
    if isinstance(what, nn.Module):
        return {
            param: name
            for name, param in what.named_parameters()
            if is_ordinary(local_param(param))
        }
    items = list(what) if isinstance(what, Iterable) and not isinstance(what, Tensor) else [what]
    named: Named = {}
    for item in items:
        if isinstance(item, nn.Module):
            named |= parameters_in(item)
        elif isinstance(item, nn.Parameter) or (isinstance(item, Tensor) and stored_param(item)):
            sparam = stored_param(item)
            named[item] = sparam.name if sparam else "a parameter"  # type: ignore[index]
        elif item is not None:  # as the bias of a layer without one
            raise ArgumentError(
                f"gathered() takes a module, a parameter or an iterable of parameters, not "
                f"{type(item).__name__}. Pass the parameter itself, not its .data or its name."
            )
    return named


def _make_whole(params: list[nn.Parameter]) -> None:
    if construction := building.construction():
        construction.partition(params)
    sparams = [
        sparam
        for part in map(local_param, params)
        if unit_of(part) and (sparam := stored_param(part))
    ]
    # Read all before showing any, so that an error leaves nothing half done.
    values = {
        b: (members, b.read(members, exact=False)) for b, members in by_bucket(sparams).items()
    }
    for bucket, (members, tensors) in values.items():
        assert isinstance(bucket, ShardedBucket)
        for sparam, value in zip(members, tensors, strict=True):
            bucket.unit.show_gathered(sparam, value)
    for param in params:
        if split := split_of(param):
            whole = split.join(local_param(param).detach(), "gather a split parameter")
            param.__class__ = nn.Parameter
            write_data(param, whole)


def _release(hold: _Hold) -> None:
    hold.modifiers.pop()
    if not hold.modifiers:
        del _holds[id(hold.param)]
        if split_of(hold.param):
            show_split(hold.param, hold.guise)
        sparam, unit = sharded_param(hold.param), unit_of(local_param(hold.param))
        if sparam and unit:
            sparam.gathered = False
            sparam.note_version()
            unit.show(sparam)


@torch.no_grad()
def _conclude(group: Group, holds: list[_Hold]) -> None:
    """Spread each modifier's edits, and refuse the edits that have none."""
    with failing_together(group, "leave gathered"):
        for hold in holds:
            _check(hold)
    written = {}
    for hold in holds:
        if (modifier := hold.modifier) is None:
            continue
        param, split = local_param(hold.param), split_of(hold.param)
        sparam, unit = stored_param(param), unit_of(param)
        value = _broadcast(group, hold, modifier)
        if None in hold.modifiers:
            hold.checksum = checksum(value)
        if split:
            value = param.detach().copy_(split.take(value))
        if sparam and unit and unit.loose and not split:  # it may have a new shape
            building.partition(group, param, sparam.name, sparam.guises, modifier)
            sparam, unit = stored_param(param), unit_of(param)
            assert sparam
            assert unit
            unit.show_gathered(sparam, value)
        elif sparam and isinstance(bucket := sparam.bucket, ShardedBucket):
            if bucket not in written:
                written[bucket] = bucket.before_update()
            bucket.write(sparam, value)
            sparam.mark_written()
    finish_writes(list(written))


def _check(hold: _Hold) -> None:
    param, sparam, unit = hold.param, stored_param(hold.param), unit_of(hold.param)
    if hold.modifier is None and checksum(param) != hold.checksum:
        raise ShardwiseError(
            f"{hold.name} was edited inside gathered() without a modifier_rank. Pass "
            "modifier_rank=k to make rank k's edits everyone's."
        )
    resizable = sparam is None or (unit is not None and unit.loose)
    required = None if sparam is None or resizable else (sparam.shape, sparam.bucket.dtype)
    if split := split_of(param):
        required = torch.Size(split.whole_shape(local_param(param).shape)), local_param(param).dtype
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


def require_parameter(function: str, value: object) -> None:
    if not isinstance(value, Tensor):
        several = isinstance(value, nn.Module | Iterable) and not isinstance(value, str)
        raise ArgumentError(
            f"{function}() takes one parameter, not {type(value).__name__}. "
            + ("Call it for each of model.parameters()." if several else "Pass, say, layer.weight.")
        )


def _parameter(function: str, value: Tensor) -> Tensor:
    """The values of a state dict stand for their parameters."""
    require_parameter(function, value)
    return value.origin if isinstance(value, PlaceholderData) else value


def is_sharded(param: Tensor | None) -> bool:
    """Whether this rank holds only a part: of a split or stage-3 parameter, outside `gathered`."""
    if param is None:  # as the bias of a layer without one
        return False
    param = _parameter("is_sharded", param)
    sparam = stored_param(param)
    partitioned = sparam is not None and unit_of(param) is not None and not sparam.gathered
    return partitioned or isinstance(param, SplitParameter)


def local_shard(param: Tensor) -> Tensor:
    """What this rank holds of a parameter, for reading. It is flat if that is partitioned."""
    part: Tensor = local_param(_parameter("local_shard", param))
    sparam = stored_param(part)
    return sparam.in_shard(sparam.bucket.shard) if sparam and unit_of(part) else part.detach()


def holders_of(params: Iterable[Tensor]) -> Group:
    """The ranks that must come together to make these whole."""
    params = list(params)
    sparam = next(filter(None, map(stored_param, params)), None)
    if sparam is None or any(map(split_of, params)) or init().tensor_size > 1:
        return current_mesh().all
    return sparam.bucket.group.with_replicas


def exact_dtype(tensor: Tensor) -> torch.dtype:
    sparam = sharded_param(tensor)
    return sparam.bucket.master.dtype if sparam and not sparam.gathered else tensor.dtype


def whole_values(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor with a whole and exact copy, a bucket at a time. Every rank runs through it."""
    waiting = by_bucket([sparam for tensor in tensors if (sparam := sharded_param(tensor))])
    read: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        part = local_param(tensor)
        sparam = stored_param(part)
        if sparam is None or sparam.gathered or (part is not tensor and not is_sharded(tensor)):
            value = (part if is_sharded(tensor) else tensor).detach().clone()
        else:
            if sparam.bucket in waiting:
                params = [each.param for each in waiting.pop(sparam.bucket)]
                read.update(zip(params, current_values(params), strict=True))
            value = read.pop(part)
        if isinstance(tensor, SplitParameter):
            value = tensor.sharding.join(value, "read a split parameter")
        yield tensor, value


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
    parted = [tensor for tensor in tensors.values() if stored_param(tensor) or split_of(tensor)]
    group = holders_of(parted)
    if parted:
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
