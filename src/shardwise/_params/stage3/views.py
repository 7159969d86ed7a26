"""A partitioned weight as an operand that is gathered, and the views that outlive such a gather."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._params import fallback, masters
from shardwise._params.fallback import Operand
from shardwise._params.param import ShardedParam
from shardwise._params.rounded_copies import as_copy
from shardwise._params.stage3 import runtime
from shardwise._params.stage3.unit import ShardedBucket, finish_writes
from shardwise._tensor.copies import written_by
from shardwise._torch.autograd import in_backward, in_custom_function, never_compiled
from shardwise._torch.calls import is_collective, written_by_schema
from shardwise._torch.compiler import compiled_only_inline, hide_from_compiler
from shardwise._torch.geometry import Geometry
from shardwise._torch.tensors import ignoring_subclasses, leaves, plain_views_in, write_data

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
        self.sparam.mark_written()
        finish_writes([self._bucket])


@compiled_only_inline
class GatheredView(Tensor):
    """Reads like any tensor. A write reaches the slices, and a stale view gathers again."""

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
            return NotImplemented  # a partitioned parameter among the operands goes first
        if func.__name__ == "__set__" and name == "data":  # it stops being a view
            args[0].__class__ = Tensor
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

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_stale:
            raise _outdated(self)
        return self.detach().clone().__reduce_ex__(protocol)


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
            _show(view, fallback.stand_in(operands[id(view)], wholes))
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
            _show(view, fallback.stand_in(operand, wholes))


def guard_views(result: object, sparam: ShardedParam, source: Tensor, start: int) -> None:
    """Mark the views of a weight that begins at byte `start` of the storage of `source`."""
    end = start + sparam.shape.numel() * sparam.bucket.dtype.itemsize
    for view in plain_views_in(result, source):
        if start <= view.storage_offset() * view.itemsize < end:  # its neighbours share the storage
            hide_from_compiler(GatheredView)
            view.__class__ = GatheredView
            vars(view).update(
                sparam=sparam,
                generation=sparam.generation,
                assignments=sparam.assignments,
                start=start,
            )


def _can_gather(view: GatheredView) -> bool:
    """In torch, a view stays with the old values when `.data` is assigned."""
    sparam = view.sparam
    in_slices = sparam.active and not sparam.gathered and not model_is_running()
    return in_slices and view.assignments == sparam.assignments


def _operand(view: GatheredView) -> Operand:
    with ignoring_subclasses():
        return Operand(Weight(view.sparam), Geometry.of(view, view.start))


def _show(view: GatheredView, values: Tensor) -> None:
    with ignoring_subclasses():
        write_data(view, values)
    view.generation, view.start = view.sparam.generation, 0


def _out_of_reach(name: str, view: GatheredView) -> ShardwiseError:
    return ShardwiseError(
        f"`{name}` could write to a view of {view.sparam.name}, and that would reach no slice. "
        "Take the view again, or do it inside `with shardwise.gathered(param, modifier_rank=0):`."
    )


def _outdated(view: GatheredView) -> ShardwiseError:
    return ShardwiseError(
        f"This view of {view.sparam.name} was taken before the parameter changed. Take it again, "
        "or clone it to keep the old values."
    )
