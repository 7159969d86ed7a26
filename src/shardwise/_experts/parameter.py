"""An expert weight, and what happens when a forward pass uses it away from its layer's dispatch.

Tensor parallelism's rules assume that all ranks have the same batch, so they serve only outside
of forward. Inside a `Loop`, `weight[expert]` is a stand-in, and a product with it runs on
the rank that holds the expert. Any other operator fetches the weight from there.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise import _operators as operators
from shardwise._comm.weight_use import in_observer
from shardwise._errors import ShardwiseError
from shardwise._experts.asking import Ask
from shardwise._experts.owner import Values
from shardwise._experts.rounds import Loop, names_in, this_thread
from shardwise._log import warn_once
from shardwise._tensor.parameter import SplitParameter
from shardwise._tensor.tensor import Function
from shardwise._torch.calls import in_module_call
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.subclasses import set_class
from shardwise._torch.tensors import ignoring_subclasses, leaves, map_only
from shardwise._torch.unreadable import unreadable

_AT_THE_OWNER: dict[str, Callable[..., Tensor]] = {
    "linear": F.linear, "matmul": torch.matmul, "__matmul__": torch.matmul, "mm": torch.mm,
    "bmm": torch.bmm, "addmm": torch.addmm, "einsum": torch.einsum, "add": torch.add,
    "__add__": torch.add, "__radd__": operator.add, "mul": torch.mul, "__mul__": torch.mul,
    "__rmul__": operator.mul,
}  # fmt: skip
_TRANSPOSES = frozenset({"T", "mT", "t", "transpose"})
_PENALTIES = frozenset({"norm", "linalg_vector_norm", "sum", "mean", "pow", "__pow__", "square"})
# What registering a parametrization, such as a LoRA adapter, calls only to learn the shape.
_TRIALS = frozenset({"add", "__add__", "baddbmm"})


@compiled_only_inline
class ExpertParameter(SplitParameter):
    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        if torch.compiler.is_compiling() or name in operators.METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        is_alone = sum(isinstance(each, Tensor) for each in leaves((args, kwargs))) == 1
        if in_observer() or (not in_module_call() and this_thread.loop is None):
            return super().__torch_function__(func, types, args, kwargs)
        if name in _TRIALS and isinstance(args[0], cls) and _is_parametrizing():
            return unreadable(args[0].shape, args[0].dtype, args[0].device).data
        if (loop := this_thread.loop) and not operators.writes_first_argument(name, kwargs):
            return _in_loop(loop, name, func, args, kwargs)
        if name in _PENALTIES and is_alone:
            return super().__torch_function__(func, types, args, kwargs)
        raise _refusal(name)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """A parametrization sets its original to itself."""
        return self if args and args[0] is self else super().set_(*args, **kwargs)


def _is_parametrizing() -> bool:
    return in_module_call(torch.nn.utils.parametrize.ParametrizationList)


def _refusal(name: str) -> ShardwiseError:
    return ShardwiseError(
        f"A forward pass applies `{name}` to experts that are divided among the ranks, outside of "
        "their layer or in place. Name the module that uses them in expert_parallel(experts=...), "
        "and edit them between passes; or leave out expert_parallel(), and stage 3 shards them."
    )


class _Place(NamedTuple):
    """Some experts of one weight that one rank holds. As a job it fetches them."""

    owner: int
    name: str
    experts: int | slice  # in the local tensor
    transposed: bool = False

    def params(self, module: nn.Module) -> list[nn.Parameter]:
        return [param for param, name in names_in(module).items() if name == self.name]

    def __call__(self, module: nn.Module, values: Values, *_: Any, **__: Any) -> Tensor:
        weight = values(*self.params(module))[self.experts]
        return weight.mT if self.transposed else weight


class _Operator(NamedTuple):
    name: str
    places: dict[int, _Place]  # of the arguments that the owner holds

    def params(self, module: nn.Module) -> list[nn.Parameter]:
        return [param for place in self.places.values() for param in place.params(module)]

    def __call__(self, module: nn.Module, values: Values, *args: Any, **kwargs: Any) -> Tensor:
        held = {index: place(module, values) for index, place in self.places.items()}
        return _AT_THE_OWNER[self.name](*(held.get(i, a) for i, a in enumerate(args)), **kwargs)


@compiled_only_inline
class _Elsewhere(Tensor):
    """Stands in for one expert's weight."""

    place: _Place
    loop: Loop

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        if name in operators.METADATA:
            with ignoring_subclasses():
                return func(*args, **kwargs)
        first = next(each for each in leaves((args, kwargs)) if isinstance(each, cls))
        writes = operators.writes_first_argument(name, kwargs) and args[0] is first
        if writes or first.loop is not this_thread.loop:
            raise _refusal(name)
        return _in_loop(first.loop, name, func, args, kwargs)


def _stand_in(loop: Loop, place: _Place, shape: tuple[int, ...], like: Tensor) -> Tensor:
    tensor = unreadable(shape, like.dtype, like.device).data
    vars(tensor).update(place=place, loop=loop)
    set_class(tensor, _Elsewhere)
    return tensor


def _places(loop: Loop, weight: ExpertParameter) -> list[tuple[slice, _Place]]:
    """For each rank that holds some of it, which experts those are."""
    if (name := names_in(loop.module).get(weight)) is None:
        raise _refusal("an operator")
    return [
        (slice(start, start + length), _Place(rank, name, slice(None)))
        for rank, start, _, length in weight.sharding.ownership.placed()
    ]


def _in_loop(loop: Loop, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if name == "__getitem__" and isinstance(first, ExpertParameter) and _is_one(args[1]):
        expert = range(len(first))[int(args[1])]
        span, place = next(each for each in _places(loop, first) if expert < each[0].stop)
        return _stand_in(loop, place._replace(experts=expert - span.start), first.shape[1:], first)
    if name in _TRANSPOSES and isinstance(first, _Elsewhere) and first.dim() == 2 and not kwargs:
        if len({dim % 2 for dim in args[1:]}) == 1:
            return first
        place = first.place._replace(transposed=not first.place.transposed)
        return _stand_in(loop, place, first.shape[::-1], first)
    ours = [each for each in leaves((args, kwargs)) if isinstance(each, _OURS)]
    places = {i: each.place for i, each in enumerate(args) if isinstance(each, _Elsewhere)}
    owners = {place.owner for place in places.values()}
    has_tokens = any(isinstance(each, Tensor) and not isinstance(each, _OURS) for each in args)
    if name in _AT_THE_OWNER and has_tokens and len(places) == len(ours) and len(owners) == 1:
        rest = [None if i in places else each for i, each in enumerate(args)]
        owner = owners.pop()
        return loop.ask({owner: Ask(_Operator(name, places), tuple(rest), kwargs)})[owner]
    if name == "bmm" and has_tokens and isinstance(args[-1], ExpertParameter) and not kwargs:
        parts = _places(loop, args[1])
        asks = {p.owner: Ask(_Operator(name, {1: p}), (args[0][span], None)) for span, p in parts}
        return torch.cat(list(loop.ask(asks).values()))
    warn_once(
        f"`{name}` in {type(loop.module).__name__} cannot run on the rank that holds an expert, so "
        "weights travel and not tokens. Compute with `weight[expert]` through `linear`, `@`, `*` "
        "and `+`."
    )

    def fetch(weight: Tensor) -> Tensor:
        if isinstance(weight, _Elsewhere):
            parts = [weight.place]
        else:
            parts = [place for _, place in _places(loop, weight)]  # type: ignore[arg-type]
        found: list[Tensor] = list(loop.ask({each.owner: Ask(each) for each in parts}).values())
        return torch.cat(found) if len(found) > 1 else found[0]

    args, kwargs = map_only(_OURS, fetch, (args, kwargs))
    return func(*args, **kwargs)


_OURS = (ExpertParameter, _Elsewhere)


def _is_one(index: object) -> bool:
    if isinstance(index, Tensor):
        return not index.dim() and index.dtype in (torch.int64, torch.int32)
    return hasattr(index, "__index__") and not isinstance(index, bool)
