"""Stages 1 and 2: a weight with a separate master, and which repeats its edits there.

Note [Editing whole weights]
An edit never communicates, since one rank may make it alone, to evaluate or to export. It runs on
the whole 16-bit weight as usual, and again on the master's local shard. The two may then
differ by a rounding, until the next step rounds the masters and all-gathers them.

A parameter sees edits through its methods and its `.data`, which costs forward nothing. Functions
such as `torch._foreach_lerp_` get past those. If a step finds such an edit, the weight gets
a class with `__torch_function__`, which sees every operator.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _operators as operators
from shardwise._log import warn_at_user_line
from shardwise._params import masters
from shardwise._params.fallback import ShardedValues, cut_operand
from shardwise._params.masters import merge
from shardwise._params.param import (
    ParamClasses,
    ParamState,
    ShardedParam,
    edited_among,
    stored_param,
)
from shardwise._params.replicated.deferred_gather import AwaitedParameter
from shardwise._params.rounded_copies import (
    as_copy,
    casting_operands,
    copied_parameter,
    is_same_view,
    plain,
)
from shardwise._torch.autograd import never_compiled
from shardwise._torch.compiler import (
    compiled_only_inline,
    compiler_at_work,
    not_compiled_alone,
    run_while_tracing,
    trace_as_ordinary,
    under_compiler,
)
from shardwise._torch.subclasses import (
    Comparable,
    CopiedAsPlain,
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
    read_data,
    share_storage,
    version,
    write_data,
)

Function = Callable[..., Any]

_METHODS = """
    add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_ clamp_ copy_ fill_ zero_ masked_fill_ normal_
    uniform_
"""
_SPECIAL_METHODS = {f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul")}
_SPECIAL_METHODS["__itruediv__"] = "div_"
_DRAWS = ("normal_", "uniform_", "kaiming_uniform_")
_MOST_AVERAGED = 32  # edits between two steps
_data_is_compiled = False  # some compiled code has taken a weight's `.data`


@run_while_tracing
def _note_compiled_data() -> bool:
    global _data_is_compiled
    _data_is_compiled |= under_compiler()
    return True


class RoundedParameter(CopiedAsPlain, GivesPlainParameters):
    """A parameter that notices the writes which its separate master would otherwise miss."""

    @property
    @not_compiled_alone
    def data(self) -> Tensor:
        if compiler_at_work():
            _note_compiled_data()
            return self.detach()  # traceable, and writes to it show in the version
        if sparam := stored_param(self):
            sparam.data_escaped = True
        return _alias(read_data(self), sparam)

    @data.setter
    @never_compiled
    def data(self, value: Tensor) -> None:
        if sparam := stored_param(self):
            sparam.data_escaped = True
        if sparam and isinstance(value, ShardedValues):
            value = torch.empty(value.shape, dtype=value.dtype, device=value.device).copy_(value)
        if sparam and _fits(value, sparam) and not value.is_set_to(self):
            _edit(lambda _, new: write_data(self, new.to(self.dtype)), "copy_", (self, value), {})
        else:
            write_data(self, value)

    @not_compiled_alone
    def detach(self) -> Tensor:
        if torch.compiler.is_compiling():  # the tracer would resolve `Tensor.detach` to this method
            return torch.ops.aten.detach(self)  # type: ignore[no-any-return]
        if called_by_parameter_constructor():
            return as_new_parameter(self)
        return plain(self) if compiler_at_work() else _alias(plain(self), stored_param(self))

    @not_compiled_alone
    def clone(self, **options: Any) -> Tensor:
        return (
            torch.clone(self, **options)
            if compiler_at_work()
            else as_copy(torch.clone(self, **options))
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return copied_parameter(self)


def _editing_method(name: str) -> Function:
    @never_compiled
    def method(*args: Any, **kwargs: Any) -> Any:
        return _edit(getattr(Tensor, name), name, args, kwargs)

    return method


for _method, _name in ({name: name for name in _METHODS.split()} | _SPECIAL_METHODS).items():
    setattr(RoundedParameter, _method, _editing_method(_name))


@compiled_only_inline
def _watch(cls: type, func: Function, types: object, args: Any = (), kwargs: Any = None) -> Any:
    if operators.name_of(func) in operators.METADATA:
        with ignoring_subclasses():
            return func(*args, **(kwargs or {}))
    return _call(func, args, dict(kwargs or {}))


class WatchedParameter(RoundedParameter):
    __torch_function__: Any = classmethod(_watch)


class _AwaitedRounded(AwaitedParameter, RoundedParameter):
    pass


ROUNDED = ParamClasses(
    replicated=RoundedParameter, in_flight=_AwaitedRounded, gathered=RoundedParameter
)
_WATCHED = replace(ROUNDED, replicated=WatchedParameter, gathered=WatchedParameter)


class RoundedData(GivesPlainParameters, metaclass=Comparable):
    """`param.data` or `param.detach()`. What is computed from it is an ordinary tensor."""

    sparam: weakref.ref[ShardedParam]
    __torch_function__: Any = classmethod(_watch)

    @not_compiled_alone
    def detach(self) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.aten.detach(self)  # type: ignore[no-any-return]
        if called_by_parameter_constructor():
            return as_new_parameter(self)
        return _alias(plain(self), _sparam(self))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        write_data(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return as_copy(copy.deepcopy(plain(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


_UNWATCHED: dict[type, type] = {WatchedParameter: RoundedParameter, RoundedData: Tensor}


def _alias(tensor: Tensor, sparam: ShardedParam | None) -> Tensor:
    if sparam and type(tensor) is Tensor and masters.is_rounded(sparam.bucket):
        trace_as_ordinary(RoundedData)
        set_class(tensor, RoundedData)
        vars(tensor)["sparam"] = weakref.ref(sparam)
    return tensor


def _sparam(tensor: object) -> ShardedParam | None:
    """The sharded parameter whose current values the tensor holds."""
    if isinstance(tensor, RoundedParameter):
        return stored_param(tensor)
    if type(tensor) is not RoundedData or (sparam := tensor.sparam()) is None:
        return None
    return sparam if sparam.active and plain(sparam.param).is_set_to(plain(tensor)) else None


def _fits(value: Tensor, sparam: ShardedParam) -> bool:
    names = "shape", "device", "layout"
    alike = all(getattr(value, name, None) == getattr(sparam.param, name) for name in names)
    return (
        alike
        and sparam.param.dtype == sparam.bucket.dtype
        and masters.can_assign(sparam, value.dtype)
    )


def _tensors(*operands: object) -> list[Tensor]:
    """The tensors among them, once any all-gather that writes to them has ended."""
    tensors = [leaf for leaf in leaves(operands) if isinstance(leaf, Tensor)]
    for sparam in map(stored_param, tensors):
        if sparam:
            sparam.bucket.wait_for_weights()
    return tensors


@never_compiled
def _call(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = operators.name_of(func)
    if not args and "tensor" in kwargs:  # as `nn.init` passes it
        args = (kwargs.pop("tensor"),)
    tensors = _tensors(args, kwargs)
    if not any(type(each) in _UNWATCHED for each in tensors):  # in a container of the user's own
        with ignoring_subclasses():
            return func(*args, **kwargs)
    if call := operators.in_place_form(name, args, kwargs, is_same_view):
        (func, args, kwargs), name = call, f"{name}_"
    if args and operators.writes_first_argument(name, kwargs):
        return _edit(func, name, args, kwargs)
    is_clone = name == "clone" and _sparam(args[0] if args else None)
    with in_classes(tensors, _UNWATCHED):
        result = func(*args, **kwargs)
    masters.note_read(filter(None, map(_sparam, tensors)), name, tensors, result)
    return as_copy(result) if is_clone else result


def _edit(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator that writes its first argument, and repeat it on the masters."""
    first, rest, tensors = args[0], args[1:], _tensors(args, kwargs)
    if name in _DRAWS and (sparam := _sparam(first)) and masters.is_rounded(sparam.bucket):
        return first.copy_(
            func(torch.empty_like(plain(first), dtype=torch.float32), *rest, **kwargs)
        )
    calls = (
        _one_by_one(func, first, rest) if name.startswith("_foreach_") else [(first, func, rest)]
    )
    name = name.removeprefix("_foreach_")
    found = [
        (sparam, single, operands) for each, single, operands in calls if (sparam := _sparam(each))
    ]
    repeats = [
        _prepare(sparam, single, name, operands, kwargs) for sparam, single, operands in found
    ]
    with in_classes(tensors, _UNWATCHED):
        result = (casting_operands(func) if name == "lerp_" else func)(*args, **kwargs)
    for (sparam, _, _), repeat in zip(found, repeats, strict=True):
        if repeat:
            repeat()
            if sparam.bucket.is_stale:
                sparam.rounded = sparam.cut(plain(sparam.param)).clone()
        sparam.known_version = version(plain(sparam.param))
    return result


def _one_by_one(func: Function, targets: Any, rest: Any) -> list[tuple[Tensor, Function, Any]]:
    """A foreach call as one call for each target. Empty if its operands cannot be divided."""
    lists = {index for index, arg in enumerate(rest) if isinstance(arg, list | tuple)}
    if any(len(rest[index]) != len(targets) for index in lists):
        return []
    if any(isinstance(arg, Tensor) and arg.dim() for arg in rest):
        return []

    def single(target: Tensor, *operands: Any, **kwargs: Any) -> None:
        func([target], *operands, **kwargs)

    return [
        (target, single, [[arg[number]] if i in lists else arg for i, arg in enumerate(rest)])
        for number, target in enumerate(targets)
    ]


def _prepare(
    sparam: ShardedParam, func: Function, name: str, args: Any, kwargs: dict[str, Any]
) -> Callable[[], None] | None:
    """Returns what repeats the edit on the master, if that is needed and can be done."""
    bucket, tensors = sparam.bucket, _tensors(args, kwargs)
    if not masters.is_rounded(bucket) or not operators.is_elementwise(name):
        return None
    if name == "copy_":
        return _prepare_overwrite(sparam, tensors[0]) if tensors else None
    if sparam.state is ParamState.GATHERED:  # the other ranks get the result, and not the edit
        return None
    absorb(sparam)
    masters.before_change(sparam, name, args, kwargs)
    if not bucket.has_master:
        return None
    is_average = any(map(_sparam, tensors)) and masters.edits_of(sparam).changes > _MOST_AVERAGED
    is_update = operators.can_nudge(name, [sparam.param, *tensors])
    if is_average or (is_update and masters.is_updated_by_hand(sparam, name)):
        warn_at_user_line(
            "many edits",
            f"{sparam.name} has been edited many times since the last optimizer step. Its fp32 "
            "master has every edit, but at stages 1 and 2 the 16-bit weight that the model sees "
            "catches up only at a step. Before you run the model, call optimizer.step() or "
            "model.load_state_dict(shardwise.full_state_dict(model)), or use stage 3.",
        )
    args, kwargs = map_only(Tensor, functools.partial(_master_shard, sparam), (args, kwargs))

    def repeat() -> None:
        masters.change(sparam, func, args, kwargs)
        masters.mark_stale(bucket)

    return repeat


def _prepare_overwrite(sparam: ShardedParam, source: Tensor) -> Callable[[], None] | None:
    if type(source) in (Tensor, RoundedData) and share_storage(plain(source), plain(sparam.param)):
        return None
    if masters.edits_of(sparam).is_swapped and (
        type(source) is Tensor or not sparam.param.requires_grad
    ):
        _start_watching(sparam)  # to learn whether the new values come from the old ones
    is_weight = _sparam(source) is not None
    if not sparam.bucket.has_master:
        return functools.partial(masters.note_overwrite, sparam, source.dtype, is_weight)
    absorb(sparam)
    exact = _master_shard(sparam, source) if is_weight else None
    return functools.partial(masters.overwrite, sparam, cut_operand(sparam, source.detach()), exact)


def _master_shard(sparam: ShardedParam, operand: Tensor) -> Tensor:
    """Another weight's master serves only if this rank holds the same elements of it."""
    other = _sparam(operand)
    if other and other.bucket.has_master and other.has_same_layout(sparam):
        return other.bucket.master_shard(other)
    return cut_operand(sparam, plain(operand) if other else operand.detach())


@torch.no_grad()
def absorb(sparam: ShardedParam) -> None:
    """Copy into the master those edits of the 16-bit weight that were not repeated on it."""
    if (
        sparam.active
        and sparam.bucket.has_master
        and (sparam.data_escaped or edited_among([sparam]))
    ):
        master, rounded = sparam.in_shard(sparam.bucket.master), sparam.cut(plain(sparam.param))
        sparam.bucket.write_master(sparam, merge(master, rounded, sparam.rounded))
        if sparam.rounded is not None:
            sparam.rounded = rounded.clone()


def notice_unseen(edited: list[ShardedParam]) -> None:
    """At a step, start watching weights whose edits we missed. Initialisers do not count."""
    for sparam in edited:
        now = version(plain(sparam.param))
        if now != sparam.known_version and masters.is_rounded(sparam.bucket):
            sparam.known_version = now
            masters.edits_of(sparam).unseen = True
            if sparam.generation or not sparam.param.requires_grad:
                _start_watching(sparam)


def _start_watching(sparam: ShardedParam) -> None:
    if _data_is_compiled and sparam.param.requires_grad:
        return  # edits in compiled code cannot be watched, and a new class would compile it again
    if type(sparam.param) is RoundedParameter:
        trace_as_ordinary(WatchedParameter)
        sparam.set_classes(_WATCHED)
