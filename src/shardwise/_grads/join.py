"""`optimizer.join()`: a rank that has run out of data goes on serving the others.

Note [Following the ranks that go on]
A finished rank still owns a shard of the gradients and of the optimizer state, so it must clip,
scale and step when the others do. Inside the block, a host exchange, the roll call, precedes
each such operation. The first unfinished rank sends finished ones the call, which they repeat.
"""

import contextlib
import copy
import enum
import functools
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

from torch import Tensor

from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._torch.autograd import in_backward

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Intent(enum.IntEnum):
    """What a rank is about to do. The highest goes first, and the others wait or take part."""

    FINISH = enum.auto()
    CALL = enum.auto()
    REDUCING_BACKWARD = enum.auto()
    LOCAL_BACKWARD = enum.auto()


class Names(Protocol):
    """Pickles by name the objects in a call of which each rank has its own."""

    def name(self, value: object) -> object: ...
    def resolve(self, name: Any) -> object: ...
    def note(self, result: object) -> None: ...


class Joinable(Protocol):
    """The `Reducer`."""

    group: Group

    def tidy(self) -> None: ...
    def unreduced(self) -> tuple[int, ...]: ...
    def run_empty_pass(self) -> None: ...
    def finish_pass(self) -> None: ...
    def progress(self) -> Any: ...
    def follow(self, progress: Any, leader: int, behind: bool) -> None: ...


class Join:
    current: "Join | None" = None

    def __init__(self, reducer: Joinable, groups: list[dict[str, Any]], names: Names) -> None:
        self._reducer, self._groups, self._names = reducer, groups, names
        self._turns = 0  # roll calls at which this rank had not finished
        self._results: list[object] = []  # of repeated calls, which later ones may use

    @contextlib.contextmanager
    def block(self, followers: Sequence[Any]) -> Iterator[None]:
        if Join.current:
            raise ShardwiseError(
                "Only one optimizer can be joined at a time. Give all of them to one call, "
                "shard(model, [first, second]), and join the optimizer that it returns."
            )
        if server := self._reducer.group.with_replicas.server:
            server.forget()  # a script of backward from outside would reduce before the roll call
        Join.current = self
        try:
            yield
        finally:
            Join.current = None
        while call := self._roll_call(_Intent.FINISH):
            self._results.append(call())
            self._names.note(self._results[-1])
        self._follow_the_last(followers)

    def _follow_the_last(self, followers: Sequence[Any]) -> None:
        turns = self._reducer.group.all_gather_object("end of join", self._turns)
        states = self._catch_up(
            turns.index(max(turns)),
            self._turns < max(turns),
            lambda: [each.state_dict() for each in followers],
        )
        for follower, state in zip(followers, states, strict=True) if states else ():
            follower.load_state_dict(state)

    def before_backward(self, reducer: Joinable, reduces: bool) -> None:
        if reducer is self._reducer:
            with self._unobserved():
                self._roll_call(_Intent.REDUCING_BACKWARD if reduces else _Intent.LOCAL_BACKWARD)

    def run(self, call: "functools.partial[Result]") -> Result:
        with self._unobserved():
            self._reducer.tidy()
            if self._reducer.unreduced():
                self._roll_call(_Intent.REDUCING_BACKWARD)
                self._reducer.run_empty_pass()
            self._roll_call(_Intent.CALL, call)
            result = call()
        self._names.note(result)
        return result

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        Join.current = None
        try:
            yield
        finally:
            Join.current = self

    def _roll_call(self, intent: _Intent, call: object = None) -> Any:
        """Returns when it is this rank's turn; for a finished rank, with the call to repeat."""
        finished = intent is _Intent.FINISH
        self._turns += not finished
        while True:
            self._reducer.finish_pass()
            intents = self._reducer.group.all_gather_object("join", intent)
            first, theirs = max(intents.distinct), None
            if min(intents.distinct) is _Intent.FINISH < first:
                theirs = self._catch_up(intents.index(first), finished, lambda: call)
            if first is intent or first is _Intent.CALL:
                return theirs
            if first is _Intent.REDUCING_BACKWARD:
                self._results.clear()
                self._reducer.run_empty_pass()

    def _catch_up(self, leader: int, behind: bool, extra: Callable[[], object]) -> Any:
        """A rank that is behind takes over what the leader did without the others."""
        group, message = self._reducer.group, io.BytesIO()
        leads = group.with_replicas.rank == leader
        if leads:
            pickler = pickle.Pickler(message)
            pickler.persistent_id = self._names.name  # type: ignore[method-assign]
            pickler.dump(([_hyperparameters(each) for each in self._groups], extra()))
        own = (self._reducer.progress(), message.getvalue()) if leads else None
        progress, theirs = group.all_gather_object("follow in join", own)[leader]
        self._reducer.follow(progress, leader, behind)
        if not behind:
            return None
        unpickler = pickle.Unpickler(io.BytesIO(theirs))
        unpickler.persistent_load = self._names.resolve  # type: ignore[method-assign]
        hyperparameters, result = unpickler.load()
        for mine, leaders in zip(self._groups, hyperparameters, strict=True):
            mine.update(leaders)
        return result


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(plain, value))
        return isinstance(value, int | float) or (isinstance(value, Tensor) and not value.dim())

    return {key: copy.copy(value) for key, value in group.items() if plain(value)}


def followed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks an operation on gradients or weights that finished ranks must repeat."""

    @functools.wraps(function)
    def announced(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if Join.current is None or in_backward():
            return function(*args, **kwargs)
        return Join.current.run(functools.partial(announced, *args, **kwargs))

    return announced
