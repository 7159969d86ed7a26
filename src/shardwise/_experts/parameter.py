"""An expert weight, and what happens when a forward pass uses it away from its layer's dispatch.

Tensor parallelism's rules assume that all ranks have the same batch, so they serve only outside
of forward. In Note [Rounds], `weight[expert]` is a stand-in, and a product with it runs on
the rank that holds the expert. Any other operator fetches the weight from there.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._experts.local import own_share
from shardwise._experts.rounds import Rounds, this_thread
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
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        if torch.compiler.is_compiling() or name in operators.METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        is_alone = sum(isinstance(each, Tensor) for each in leaves((args, kwargs))) == 1
        if not in_module_call() and this_thread.rounds is None:
            return super().__torch_function__(func, types, args, kwargs)
        if name in _TRIALS and isinstance(args[0], cls) and _is_parametrizing():
            return unreadable(args[0].shape, args[0].dtype, args[0].device).data
        if (rounds := this_thread.rounds) and not operators.writes_first_argument(name, kwargs):
            return _in_round(rounds, name, func, args, kwargs)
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
        "and edit them between passes."
    )


class _Place(NamedTuple):
    """Some experts of one weight that one rank holds. It is pickled."""

    owner: int
    param: int  # among those of the loop
    experts: int | slice  # in the local tensor
    transposed: bool = False

    def __call__(self, rounds: Rounds) -> Tensor:
        values = own_share(rounds.params[self.param], rounds.group.size)[self.experts]
        return values.mT if self.transposed else values


class _Operator(NamedTuple):
    name: str
    places: dict[int, _Place]  # of the arguments that the owner holds

    def __call__(self, rounds: Rounds, *args: Any, **kwargs: Any) -> Tensor:
        filled = [self.places[i](rounds) if i in self.places else a for i, a in enumerate(args)]
        return _AT_THE_OWNER[self.name](*filled, **kwargs)


@compiled_only_inline
class _Elsewhere(Tensor):
    """Stands in for one expert's weight."""

    place: _Place
    rounds: Rounds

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
        if writes or first.rounds is not this_thread.rounds:
            raise _refusal(name)
        return _in_round(first.rounds, name, func, args, kwargs)


def _stand_in(rounds: Rounds, place: _Place, shape: tuple[int, ...], like: Tensor) -> Tensor:
    tensor = unreadable(shape, like.dtype, like.device).data
    vars(tensor).update(place=place, rounds=rounds)
    set_class(tensor, _Elsewhere)
    return tensor


def _places(rounds: Rounds, weight: ExpertParameter) -> list[tuple[slice, _Place]]:
    """For each rank that holds some of it, which experts those are."""
    number = next((i for i, each in enumerate(rounds.params) if each is weight), None)
    if number is None:
        raise _refusal("an operator")
    return [
        (slice(start, start + length), _Place(rank, number, slice(None)))
        for rank, start, _, length in weight.sharding.ownership.placed()
    ]


def _from_each(rounds: Rounds, asks: list[tuple[int, Callable[[], Tensor]]]) -> Tensor:
    """Each rank begins with another owner, so that these work at the same time."""
    order = sorted(asks, key=lambda ask: (ask[0] - rounds.group.rank) % rounds.group.size)
    results = {owner: ask() for owner, ask in order}
    return torch.cat([results[owner] for owner, _ in asks])


def _in_round(rounds: Rounds, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if name == "__getitem__" and isinstance(first, ExpertParameter) and _is_one(args[1]):
        expert = range(len(first))[int(args[1])]
        span, place = next(each for each in _places(rounds, first) if expert < each[0].stop)
        return _stand_in(
            rounds, place._replace(experts=expert - span.start), first.shape[1:], first
        )
    if name in _TRANSPOSES and isinstance(first, _Elsewhere) and first.dim() == 2 and not kwargs:
        if len({dim % 2 for dim in args[1:]}) == 1:
            return first
        place = first.place._replace(transposed=not first.place.transposed)
        return _stand_in(rounds, place, first.shape[::-1], first)
    ours = [each for each in leaves((args, kwargs)) if isinstance(each, _OURS)]
    places = {i: each.place for i, each in enumerate(args) if isinstance(each, _Elsewhere)}
    owners = {place.owner for place in places.values()}
    has_tokens = any(isinstance(each, Tensor) and not isinstance(each, _OURS) for each in args)
    if name in _AT_THE_OWNER and has_tokens and len(places) == len(ours) and len(owners) == 1:
        rest = [None if i in places else each for i, each in enumerate(args)]
        return rounds.ask(owners.pop(), _Operator(name, places), *rest, **kwargs)
    if name == "bmm" and has_tokens and isinstance(args[-1], ExpertParameter) and not kwargs:
        jobs = [(p.owner, _Operator(name, {1: p}), first[s]) for s, p in _places(rounds, args[1])]  # type: ignore[index]
        return _from_each(rounds, [(j[0], lambda j=j: rounds.ask(*j, None)) for j in jobs])  # type: ignore[misc]
    warn_once(
        f"`{name}` in {rounds.loop.name} cannot run on the rank that holds an expert, so weights "
        "travel and not tokens. Compute with `weight[expert]` through `linear`, `@`, `*` and `+`."
    )

    def fetch(weight: Tensor) -> Tensor:
        if isinstance(weight, _Elsewhere):
            return rounds.ask(weight.place.owner, weight.place)  # type: ignore[no-any-return]
        assert isinstance(weight, ExpertParameter)
        parts = [place for _, place in _places(rounds, weight)]
        return _from_each(rounds, [(p.owner, lambda p=p: rounds.ask(p.owner, p)) for p in parts])  # type: ignore[misc]

    args, kwargs = map_only(_OURS, fetch, (args, kwargs))
    return func(*args, **kwargs)


_OURS = (ExpertParameter, _Elsewhere)


def _is_one(index: object) -> bool:
    if isinstance(index, Tensor):
        return not index.dim() and index.dtype in (torch.int64, torch.int32)
    return hasattr(index, "__index__") and not isinstance(index, bool)
