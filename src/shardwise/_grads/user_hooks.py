"""Finds gradient hooks that are not linear.

A hook sees this rank's gradient. The mean of its results is its result on the mean only if it is
linear, as scaling and masking are. A second call could disturb a hook that has state, so the
operators of its first real call are watched instead. After that it runs as it is.

A Python number may have been worked out from the gradient. So if a hook reads values, the numbers
that it scales by are sent with the next host exchange, and must be the same on all ranks.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise import _operators as operators
from shardwise._comm.replies import Replies
from shardwise._comm.watchdog import activity
from shardwise._log import warn_at_user_line
from shardwise._params.param import ShardedParam
from shardwise._source_line import user_line
from shardwise._torch.autograd import HookTable, users_gradient_hooks
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import ignoring_subclasses, leaves, storage_id

_MOST_CALLS = 100  # of a hook that reads values, and so may change a gradient only now and then
_NOT_LINEAR = frozenset(
    """
    rdiv rtruediv floordiv ifloordiv floor_divide mod imod absolute greater less softmax softshrink
    hardshrink hardtanh threshold quantize_per_tensor fake_quantize_per_tensor_affine
    norm linalg_norm linalg_vector_norm linalg_matrix_norm normalize renorm layer_norm std var
    std_mean var_mean max min amax amin median quantile kthvalue topk sort argsort svd linalg_svd
    """.split()  # noqa: SIM905
)
# The other element-wise operators are not. A guard against NaN changes no finite gradient.
_LINEAR_OR_GUARD = frozenset(
    """
    add radd sub rsub neg positive where masked_fill copy clone zero fill lerp addcmul addcdiv conj
    conj_physical nan_to_num isnan isinf isposinf isneginf isfinite eq ne invert and or bitwise_not
    bitwise_and bitwise_or logical_not logical_and logical_or
    """.split()  # noqa: SIM905
)
_PRODUCTS = frozenset({"mul", "rmul", "multiply", "matmul", "mm", "bmm", "dot", "einsum"})
_QUOTIENTS = frozenset({"div", "idiv", "truediv", "divide", "true_divide"})
_REMEDY = "Edit param.grad between backward() and step() instead."


class _Cause(NamedTuple):
    operator: str
    line: str
    factors: tuple[float, ...] = ()  # Python numbers; with those alone it may yet be linear


@compiled_only_inline
class _Tracker(TorchFunctionMode):
    """Follows what is computed from a gradient, by its memory, so that views count too."""

    def __init__(self, gradient: Tensor) -> None:
        self.has_read_values = False
        # The tensor is kept so that its memory is not reused.
        self._derived: dict[int, tuple[Tensor, _Cause | None]] = {_key(gradient): (gradient, None)}

    def cause_for(self, value: object) -> _Cause | None:
        return self._derived[_key(value)][1] if self._is_derived(value) else None

    def _is_derived(self, value: object) -> bool:
        return isinstance(value, Tensor) and _key(value) in self._derived

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operators.name_of(func)
        result = func(*args, **kwargs)
        operands = args[:1] if name in operators.TEMPLATED else (args, kwargs)
        derived = list(filter(self._is_derived, leaves(operands)))
        if not derived or operators.is_factory(name):
            return result
        if name == "all_reduce":  # the hook averages the gradient itself
            self._derived = {}
            return result
        self.has_read_values |= name in operators.READS
        cause = min(filter(None, map(self.cause_for, derived)), key=_is_open, default=None)
        plain = _plain(name)
        if _is_open(cause) and self._bends(name, args, derived, result):
            cause = _Cause(name.strip("_"), user_line())
        elif _is_open(cause) and (factors := _factors(plain, args)):
            cause = _Cause(plain, user_line(), (*(cause.factors if cause else ()), *factors))
        written = args[0] if operators.writes_first_argument(name, kwargs) else None
        for tensor in leaves((result, written)):
            if isinstance(tensor, Tensor) and _is_open(self.cause_for(tensor)):
                self._derived[_key(tensor)] = tensor, cause
        return result

    def _bends(self, name: str, args: Any, derived: list[Tensor], result: object) -> bool:
        plain = _plain(name)
        if plain in _QUOTIENTS:
            return any(map(self._is_derived, args[1:2]))
        if plain in _PRODUCTS:
            return sum(each.dtype != torch.bool for each in derived) > 1
        if plain in _LINEAR_OR_GUARD:
            return False
        is_number = isinstance(result, Tensor) and result.dtype != torch.bool
        if is_number and derived[0].is_floating_point() and not _is_continuous(result):
            return True
        return plain in _NOT_LINEAR or operators.acts_elementwise(name.removeprefix("_foreach_"))


def _plain(name: str) -> str:
    return name.removeprefix("_foreach_").strip("_")


def _is_continuous(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _is_open(cause: _Cause | None) -> bool:
    return cause is None or bool(cause.factors)


def _factors(operator: str, args: Any) -> list[float]:
    scales = operator in _PRODUCTS or operator in _QUOTIENTS
    return [each for each in args if isinstance(each, int | float) and each != 1] if scales else []


def _key(tensor: Any) -> int:
    with ignoring_subclasses():
        return storage_id(tensor) or id(tensor)


class GradientHooks:
    """It is also the `Check` that compares the factors."""

    def __init__(self) -> None:
        self._calls_left: dict[tuple[ShardedParam, object], int] = {}
        self._factors: dict[str, set[_Cause]] = {}  # since the last host exchange
        self._scaling_sums: dict[ShardedParam, str] = {}  # after accumulation, with the line
        self._step = -1  # of the latest pass

    def look_at(self, params: dict[ShardedParam, Any]) -> None:
        """Hooks are told apart by their code, since some programs register them for each pass."""
        for sparam, table, key, after_accumulation in users_gradient_hooks(params):
            hook = table[key]
            if type(hook) is not _Watched:
                function = getattr(hook, "func", hook)
                name = sparam, getattr(function, "__code__", type(function))
                if self._calls_left.setdefault(name, _MOST_CALLS):
                    report = functools.partial(self._report, name, after_accumulation)
                    table[key] = _Watched(table, key, after_accumulation, report)

    def before_adding_to(self, has_gradient: Callable[[ShardedParam], bool]) -> None:
        """A pass begins. Earlier gradients are sharded, so no hook sees them."""
        accumulates, self._step = self._step == activity.step(), activity.step()
        for sparam, line in self._scaling_sums.items() if accumulates else ():
            if has_gradient(sparam):
                warn_at_user_line(
                    ("post-accumulate hook", line),
                    f"A post-accumulate hook scales the gradient of {sparam.name}. At stages 2 "
                    "and 3 it sees each micro-batch's gradient, and not their sum as in one "
                    f"process. {_REMEDY}",
                    line=line,
                )

    def payload(self) -> dict[str, list[_Cause]]:
        return {name: sorted(causes) for name, causes in self._factors.items()}

    def compare(self, replies: Replies) -> None:
        self._factors = {}
        first: dict[str, list[_Cause]] = {}
        for reply in replies.distinct:
            for name, causes in reply.items():
                if repr(first.setdefault(name, causes)) != repr(causes):  # NaN is equal to NaN
                    cause = (first[name] or causes)[0]
                    _warn(name, f"`{cause.operator}` with a number of its own", cause.line)

    def _report(
        self,
        name: tuple[ShardedParam, object],
        after_accumulation: bool,
        tracker: _Tracker,
        outcome: Any,
    ) -> None:
        sparam, cause = name[0], tracker.cause_for(outcome)
        undecided = tracker.has_read_values and _is_open(cause)
        self._calls_left[name] = max(self._calls_left[name] - 1, 0) if undecided else 0
        if undecided:
            self._factors.setdefault(sparam.name, set()).update([cause] if cause else [])
        if cause and not cause.factors:
            _warn(sparam.name, f"`{cause.operator}`", cause.line, any_rank=tracker.has_read_values)
        elif cause and after_accumulation:
            self._scaling_sums[sparam] = cause.line


def _warn(name: str, what: str, line: str, any_rank: bool = False) -> None:
    warn_at_user_line(
        ("gradient hook", what, line),
        f"A hook on {name} applies {what} to each rank's gradient before they are averaged, which "
        f"gives another result than in one process. {_REMEDY}",
        any_rank=any_rank,
        line=line,
    )


@compiled_only_inline
class _Watched:
    """Stands in for a hook during one call."""

    def __init__(
        self,
        table: HookTable,
        key: int,
        after_accumulation: bool,
        report: Callable[[_Tracker, object], None],
    ) -> None:
        self._hook, self._table, self._key = table[key], weakref.ref(table), key
        self._after_accumulation, self._report = after_accumulation, report
        self.__name__ = getattr(self._hook, "__name__", "hook")  # for torch's error messages

    def __call__(self, tensor: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._hook(tensor)
        if (table := self._table()) and table.get(self._key) is self:
            table[self._key] = self._hook
        if (gradient := tensor.grad if self._after_accumulation else tensor) is None:
            return self._hook(tensor)
        tracker = _Tracker(gradient)
        with tracker:
            result = self._hook(tensor)
        in_place = tensor.grad if self._after_accumulation else tensor
        self._report(tracker, in_place if result is None else result)
        return result
