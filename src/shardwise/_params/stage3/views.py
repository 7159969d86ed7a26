"""Operators on a sharded weight outside forward, and the views that outlive their gather.

An element-wise edit runs on the shards. Any other operator gathers the weight.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._comm.agreement import require_same
from shardwise._errors import ShardwiseError
from shardwise._params import fallback, masters
from shardwise._params.fallback import Operand, cut_operand, describe_operands
from shardwise._params.param import ShardedParam, mark_written
from shardwise._params.rounded_copies import as_copy
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import ShardedBucket, finish_writes
from shardwise._tensor.copies import written_by
from shardwise._torch.autograd import in_backward, in_custom_function, never_compiled
from shardwise._torch.calls import is_collective, written_by_schema
from shardwise._torch.compiler import compiled_only_inline, hide_from_compiler
from shardwise._torch.geometry import Geometry
from shardwise._torch.subclasses import GuardedView, set_class
from shardwise._torch.tensors import (
    ignoring_subclasses,
    leaves,
    map_only,
    write_data,
)

Function = Callable[..., Any]


@dataclass(frozen=True)
class Weight:
    sparam: ShardedParam
    exact: bool = False  # from the master

    @property
    def label(self) -> str:
        return self.sparam.name

    @property
    def _bucket(self) -> ShardedBucket:
        assert isinstance(self.sparam.bucket, ShardedBucket)
        return self.sparam.bucket

    def shard(self) -> Tensor:
        bucket = self._bucket
        bucket.check_for_lost_writes()
        return self.sparam.in_shard(bucket.master if self.exact else bucket.shard).to(bucket.device)

    def store(self, whole: Tensor) -> None:
        self._bucket.before_update()
        self._bucket.write(self.sparam, whole)
        mark_written([self.sparam])
        finish_writes([self._bucket])


@compiled_only_inline
class GatheredView(GuardedView):
    """Reads like any tensor. A write reaches the shards, and a stale view gathers again."""

    sparam: ShardedParam
    generation: int
    assignments: int
    start: int  # the byte of the storage at which the weight begins

    @classmethod
    def __torch_function__(
        cls, func: Function, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return cls._call(func, types, args, kwargs or {})

    @classmethod
    @never_compiled
    def _call(
        cls, func: Function, types: tuple[type, ...], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        name = operators.name_of(func)
        if name in operators.METADATA or name == "detach_":
            with ignoring_subclasses():
                return func(*args, **kwargs)
        if any(kind is not cls for kind in types):
            return NotImplemented  # a placeholder among the operands goes first
        if func.__name__ == "__set__" and name == "data":  # it stops being a view
            set_class(args[0], Tensor)
            return func(*args)
        if is_collective(func) or any(isinstance(t, cls) for t in targets_of(func, args, kwargs)):
            return on_gathered(func, args, kwargs, {})
        views = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, cls)]
        if name in operators.UNGUARDED_EXPORTS:
            raise _out_of_reach(name, views[0])
        refresh(name, views)
        with ignoring_subclasses():
            result = func(*args, **kwargs)
            for view in views:
                guard_views(result, view.sparam, view, view.start)
        return fallback.read_only(result)

    @property
    def is_stale(self) -> bool:
        return self.generation != self.sparam.generation

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        if self.is_stale:
            return f"View(shape={tuple(self.shape)}) of {self.sparam.name}, which has since changed"
        with ignoring_subclasses():
            return repr(self.detach())

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_stale:
            raise _outdated(self)
        return super().__reduce_ex__(protocol)


def model_is_running() -> bool:
    return runtime.in_forward() or in_backward() or in_custom_function()


def targets_of(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the call is known to write."""
    name = operators.name_of(func)
    if name in operators.READS:
        return []
    if name.startswith("_foreach_") and name.endswith("_") and args:
        return leaves(args[0])
    return written_by_schema(func, args, kwargs) or written_by(name, args, kwargs)


def on_gathered(
    func: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    weights: Mapping[int, ShardedParam],
) -> Any:
    """See Note [Gathering for one operator]. `weights` goes by the `id` of their tensors."""
    name, targets = operators.name_of(func), targets_of(func, args, kwargs)
    exact = name in operators.RANDOM_FILLS and len(weights) == 1 and id(args[0]) in weights
    operands = {key: Operand(Weight(sparam, exact)) for key, sparam in weights.items()}
    views = [each for each in targets if isinstance(each, GatheredView)]
    if is_collective(func):
        views = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, GatheredView)]
    for view in views:
        if not _can_gather(view):
            raise _out_of_reach(name, view)
        operands[id(view)] = _operand(view)
    for target in targets:
        if id(target) in operands:
            require_writable(func, target, operands[id(target)].source.sparam)
    result, wholes = fallback.call_on_gathered(name, func, args, kwargs, operands, targets)
    if rounded := [sparam for sparam in weights.values() if masters.is_rounded(sparam.bucket)]:
        masters.note_read(rounded, name, leaves(args), result)
        result = as_copy(result) if name == "clone" else result
    if operators.can_nudge(name, leaves(args)):  # it ran on 16 bits, and not on the master
        for sparam in (
            operands[id(each)].source.sparam for each in targets if id(each) in operands
        ):
            masters.edits_of(sparam).unseen |= masters.is_rounded(sparam.bucket)
    for view in views:
        if not view.requires_grad:
            _repoint(view, fallback.as_operand(operands[id(view)], wholes))
    for source, whole in wholes.items():
        guard_views(result, source.sparam, whole, 0)
    return result


def require_writable(func: Function, target: Tensor, sparam: ShardedParam) -> None:
    initialises = getattr(func, "__module__", None) == "torch.nn.init"  # which turns gradients off
    if target.requires_grad and torch.is_grad_enabled() and not initialises:
        raise ShardwiseError(
            f"`{operators.name_of(func)}` would write to {sparam.name}, a leaf that requires grad. "
            "Edit it under torch.no_grad()."
        )


def refresh(name: str, tensors: list[Any]) -> None:
    """Gather again for the views among these whose weight has changed since they were taken."""
    stale = [each for each in tensors if isinstance(each, GatheredView) and each.is_stale]
    for view in stale:
        if view.requires_grad or not _can_gather(view):  # its history is that of the old memory
            raise _outdated(view)
    if operands := [_operand(view) for view in stale]:
        wholes = fallback.gather(name, operands)
        for view, operand in zip(stale, operands, strict=True):
            _repoint(view, fallback.as_operand(operand, wholes))


def guard_views(result: object, sparam: ShardedParam, source: Tensor, start: int) -> None:
    """Mark the views of a weight that begins at byte `start` of the storage of `source`."""
    end = start + sparam.shape.numel() * sparam.bucket.dtype.itemsize
    hide_from_compiler(GatheredView)
    notes = {"generation": sparam.generation, "assignments": sparam.assignments, "start": start}
    GatheredView.guard(result, source, range(start, end), sparam=sparam, **notes)


def _can_gather(view: GatheredView) -> bool:
    """Not after an assignment to `.data`: in torch, a view then keeps the old values."""
    sparam = view.sparam
    in_shards = sparam.active and not sparam.is_copy and not model_is_running()
    return in_shards and view.assignments == sparam.assignments


def _operand(view: GatheredView) -> Operand:
    with ignoring_subclasses():
        return Operand(Weight(view.sparam), Geometry.of(view, view.start))


def _repoint(view: GatheredView, values: Tensor) -> None:
    with ignoring_subclasses():
        write_data(view, values)
    view.generation, view.start = view.sparam.generation, 0


def _out_of_reach(name: str, view: GatheredView) -> ShardwiseError:
    return ShardwiseError(
        f"`{name}` could write to a view of {view.sparam.name}, and that would reach no shard. "
        "Take the view again, or do it inside `with shardwise.gathered(param, modifier_rank=0):`."
    )


def _outdated(view: GatheredView) -> ShardwiseError:
    return ShardwiseError(
        f"This view of {view.sparam.name} was taken before the parameter changed. Take it again, "
        "or clone it to keep the old values."
    )


def _from_first_rank(sparam: ShardedParam, operand: Tensor) -> Tensor:
    """See Note [`to_empty` after `shard`]."""
    if type(operand) is not Tensor or operand.layout != torch.strided or sparam.split:
        return operand
    first = operand.clone(memory_format=torch.contiguous_format)
    sparam.bucket.group.with_replicas.broadcast(
        f"initialise {sparam.name}", first.view(-1), 0
    ).wait()
    return first


@torch.no_grad()
def edit_shards(
    sparam: ShardedParam, func: Callable[..., Any], name: str, args: Any, kwargs: Any
) -> None:
    """Operands are ordinary values, or other sharded parameters."""
    bucket = sparam.bucket
    assert isinstance(bucket, ShardedBucket)
    if sparam.initialising:
        args, kwargs = map_only(Tensor, lambda each: _from_first_rank(sparam, each), (args, kwargs))
    # The exchange also keeps a rank from writing shared weights that another still reads.
    require_same(
        bucket.group,
        f"{name} on {sparam.name}",
        [(f"the operands of {name} on {sparam.name}", describe_operands((args, kwargs)))],
        "Make the same edit on every rank, or make it on one inside "
        "`with shardwise.gathered(param, modifier_rank=...):`.",
    )

    def local(operand: ShardedParam | Tensor) -> Tensor:
        if isinstance(operand, Tensor):
            return cut_operand(sparam, operand)
        if operand.has_same_layout(sparam):
            return operand.in_shard(operand.bucket.master)
        return cut_operand(sparam, operand.bucket.read([operand], exact=True)[0])

    source = args[0] if name == "copy_" and args else None
    bucket.before_update()
    if source is None:
        masters.before_change(sparam, name, args, kwargs)
        masters.change(sparam, func, *map_only((ShardedParam, Tensor), local, (args, kwargs)))
    elif isinstance(source, ShardedParam):
        exact = local(source)
        masters.overwrite(sparam, exact.to(source.bucket.dtype), exact)
    else:
        masters.overwrite(sparam, local(source))
    bucket.round_master(sparam)
    mark_written([sparam])
    finish_writes([bucket])
