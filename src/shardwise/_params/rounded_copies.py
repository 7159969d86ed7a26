"""A copy of a 16-bit weight that has a master, as a moving average starts from.

It has the weight's dtype. Its first arithmetic in place gives it a whole fp32 master of its own,
which only later edits read. A copy that is never edited costs nothing.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _operators as operators
from shardwise._memory.elements import master_dtype
from shardwise._params import masters
from shardwise._params.masters import merge
from shardwise._torch.autograd import in_function_transform, never_compiled
from shardwise._torch.compiler import (
    compiled_only_inline,
    compiler_at_work,
    not_compiled_alone,
    trace_as_ordinary,
)
from shardwise._torch.subclasses import (
    Comparable,
    GivesPlainParameters,
    as_new_parameter,
    in_classes,
    set_class,
)
from shardwise._torch.tensors import (
    called_by_parameter_constructor,
    ignoring_subclasses,
    leaves,
    map_only,
    plain_views_in,
    share_storage,
)

Function = Callable[..., Any]

_ARITHMETIC = {f"{prefix}{name}_" for prefix in ("", "_foreach_") for name in operators.ARITHMETIC}
_COPIES = frozenset(("detach", "data", "clone", "to", "cpu", "cuda", "pin_memory"))
# By storage, which a tensor shares with its `.data` and its views.
_masters, _habits = WeakIdKeyDictionary(), WeakIdKeyDictionary()


@dataclass
class _Habit:
    """Counts a copy's lossy updates out of place. See Note [Edits and masters]."""

    nudged_at: int = -1  # the step after which it was last read by an operator that `can_nudge`
    written_at: int = -1
    lossy_steps: int = 0


def plain(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, as an ordinary tensor."""
    with ignoring_subclasses():
        return Tensor.detach(tensor)


def is_same_view(first: Tensor, second: Tensor) -> bool:
    return share_storage(plain(first), plain(second)) and plain(first).is_set_to(plain(second))


def casting_operands(func: Function) -> Function:
    """For `lerp_`, which alone refuses operands of another dtype than its target's."""

    @functools.wraps(func)
    def call(first: Any, *rest: Any, **kwargs: Any) -> Any:
        dtype, *others = {each.dtype for each in leaves(first)}
        # A copy's own master takes the operands with all their bits.
        if not others and type(leaves(first)[0]) not in _ORDINARY:
            rest = map_only(Tensor, lambda each: each.to(dtype) if each.dim() else each, rest)
        return func(first, *rest, **kwargs)

    return call


@compiled_only_inline
def _call(cls: type, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    name = operators.name_of(func)
    if call := operators.in_place_form(name, args, kwargs, is_same_view):
        (func, args, kwargs), name = call, f"{name}_"
    if name in _ARITHMETIC and args and _can_edit(args, kwargs):
        return _edit(func, args, kwargs)
    is_ours = bool(args) and type(args[0]) in _ORDINARY
    overwrites = is_ours and len(args) > 1 and name in ("copy_", "data") and _has_storage()
    habit = _note_overwrite(*args[:2]) if overwrites else None
    with _as_ordinary(types, args, kwargs):
        result = func(*args, **kwargs)
    if habit:  # `.data` may have brought another storage
        _habits[plain(args[0]).untyped_storage()] = habit
    elif operators.can_nudge(name, args) and _has_storage():
        _note_read(name, args, result)
    if is_ours and name in operators.VIEWS and _has_storage():
        for view in plain_views_in(result, plain(args[0])):
            if not view.requires_grad:
                as_copy(view)
    return as_copy(result) if is_ours and name in _COPIES else result


def _has_storage() -> bool:
    """Whether operators give real tensors here."""
    return not (compiler_at_work() or in_function_transform())


def _note_read(name: str, args: Any, result: object) -> None:
    shapes = masters.computes_from(name, result)
    for each in leaves(args):
        if type(each) in _ORDINARY and (tensor := plain(each)).shape in shapes:
            _habits.setdefault(tensor.untyped_storage(), _Habit()).nudged_at = masters.history.steps


def _note_overwrite(target: Tensor, source: object) -> _Habit | None:
    tensor, now = plain(target), masters.history.steps
    if habit := _habits.get(tensor.untyped_storage()):
        is_computed = type(source) is Tensor and source.dtype == tensor.dtype
        lossy = is_computed and habit.written_at < habit.nudged_at == now and tensor.itemsize < 4
        habit.lossy_steps, habit.written_at = habit.lossy_steps + 1 if lossy else 0, now
        if habit.lossy_steps >= masters.HABIT:
            masters.warn_of_rounding("A copy of a weight", tensor.dtype)
    return habit  # type: ignore[no-any-return]


def _as_ordinary(types: Any, *operands: object) -> contextlib.AbstractContextManager[object]:
    if all(kind in _ORDINARY or kind in _ORDINARY.values() for kind in types):
        return ignoring_subclasses()
    ours = [each for each in leaves(operands) if type(each) in _ORDINARY]
    return in_classes(ours, _ORDINARY) if ours else ignoring_subclasses()


def _can_edit(args: Any, kwargs: dict[str, Any]) -> bool:
    targets = leaves(args[0])
    if not targets or not all(type(each) in _ORDINARY and each.itemsize < 4 for each in targets):
        return False
    tensors = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))


@never_compiled
def _edit(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    def fit(operand: Tensor) -> Tensor:
        operand = plain(operand) if type(operand) in _ORDINARY else operand
        needs_cast = operators.name_of(func).endswith("lerp_") and operand.dim()
        return operand.float() if needs_cast else operand

    targets = map_only(Tensor, plain, args[0])
    exact = map_only(Tensor, _master_of, targets)
    rest, kwargs = map_only(Tensor, fit, (args[1:], kwargs))
    result = func(exact, *rest, **kwargs)
    for target, master in zip(leaves(targets), leaves(exact), strict=True):
        target.copy_(master)
    return None if result is None else args[0]


def _master_of(tensor: Tensor) -> Tensor:
    """The copy's fp32 master, merged with whatever else has been written to the copy."""
    storage = tensor.untyped_storage()
    size = storage.nbytes() // tensor.itemsize
    if storage not in _masters or len(_masters[storage]) != size:
        with torch.inference_mode(False):  # later edits may be outside it
            _masters[storage] = tensor.new_zeros(size, dtype=master_dtype(tensor.dtype))
    whole: Tensor = _masters[storage]
    master = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return master.copy_(merge(master, tensor))


class _Copy(GivesPlainParameters, metaclass=Comparable):
    __torch_function__: Any = classmethod(_call)

    @not_compiled_alone
    def detach(self) -> Tensor:
        if torch.compiler.is_compiling():  # the tracer would resolve `Tensor.detach` to this method
            return torch.ops.aten.detach(self)  # type: ignore[no-any-return]
        return as_new_parameter(self) if called_by_parameter_constructor() else as_copy(plain(self))


class RoundedCopy(_Copy):  # type: ignore[metaclass]
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return as_copy(copy.deepcopy(plain(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


class CopiedParameter(_Copy, nn.Parameter):  # type: ignore[metaclass]
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copied_parameter(self)


_ORDINARY: dict[type, type] = {RoundedCopy: Tensor, CopiedParameter: nn.Parameter}


def as_copy(tensor: Tensor) -> Tensor:
    is_rounded = type(tensor) is Tensor and master_dtype(tensor.dtype) != tensor.dtype
    if is_rounded and not compiler_at_work():
        trace_as_ordinary(_Copy)
        set_class(tensor, RoundedCopy)
    return tensor


def copied_parameter(param: Tensor) -> nn.Parameter:
    twin = nn.Parameter(plain(param).clone(), param.requires_grad)
    if type(twin) is nn.Parameter and master_dtype(twin.dtype) != twin.dtype:
        trace_as_ordinary(_Copy)
        set_class(twin, CopiedParameter)
    return twin
