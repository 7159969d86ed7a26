"""`optimizer.state`, so that the same line of a program works on every rank.

A rank keeps state only for the elements that it updates. For a parameter of which it has none, an
entry looks empty, and answers each name with a tensor of no elements.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._errors import ShardwiseError
from shardwise._memory.elements import master_dtype
from shardwise._params.param import ShardedParam, sharded_param
from shardwise._torch.tensors import flatten_as_defaultdict

# State of element-wise optimizers that is one number even for a parameter that is one number.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# What torch's optimizers keep for each element. Under other names a user may keep anything.
PER_ELEMENT = frozenset({
    "acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq",
    "momentum_buffer", "prev", "square_avg", "step_size", "sum",
})  # fmt: skip
_REQUIRED: Any = object()


def has_elements(name: str, value: object) -> bool:
    """Whether this state of an element-wise optimizer has a number for each weight."""
    return isinstance(value, Tensor) and name not in COUNTERS


class _Mode(threading.local):
    plain = False


_mode = _Mode()


@contextlib.contextmanager
def plain_tables() -> Iterator[None]:
    """Turns the empty entries off: our code and the optimizer's see only the real state."""
    before, _mode.plain = _mode.plain, True
    try:
        yield
    finally:
        _mode.plain = before


class Absent:
    """The parameters of one optimizer for which this rank has no state, and their step counts."""

    def __init__(self) -> None:
        self.sparams: set[ShardedParam] = set()
        self._counts_from_zero = True
        self._steps: dict[ShardedParam, Tensor] = {}  # those handed out, which the user may edit
        self._new_steps: Counter[ShardedParam] = Counter()

    def find(self, key: object) -> ShardedParam | None:
        sparam = sharded_param(key) if isinstance(key, Tensor) and not _mode.plain else None
        return sparam if sparam in self.sparams else None

    def note_update(self, sparams: Iterable[ShardedParam]) -> None:
        self._new_steps.update(self.sparams.intersection(sparams))

    def restart(self, from_zero: bool) -> None:
        self._counts_from_zero, self._steps, self._new_steps = from_zero, {}, Counter()

    def set_step(self, sparam: ShardedParam, count: Any) -> None:
        self._new_steps.pop(sparam, None)
        self._steps[sparam] = torch.tensor(float(count), device="cpu")

    def step(self, sparam: ShardedParam, table: dict[Any, Any]) -> Tensor:
        if sparam not in self._steps and not self._counts_from_zero:
            self.set_step(sparam, _common(table, "step", sparam))
        step = self._steps.setdefault(sparam, torch.zeros((), device="cpu"))
        return step.add_(self._new_steps.pop(sparam, 0))


def _common(table: dict[Any, Any], name: str, sparam: ShardedParam) -> Tensor:
    """A counter that all of this rank's parameters agree on."""
    entries = (entry for entry in table.values() if isinstance(entry, dict) and name in entry)
    if len(values := {float(entry[name]) for entry in entries}) != 1:
        raise ShardwiseError(
            f"This rank holds none of {sparam.name}, and cannot tell its `{name}`. Read it under "
            f"`if {name!r} in optimizer.state[param]:`."
        )
    return torch.tensor(values.pop(), device="cpu")


class RankState(defaultdict[Any, Any]):
    """Takes the place of an optimizer's own `state`."""

    absent = Absent()

    def __missing__(self, key: object) -> Any:
        sparam = self.absent.find(key)
        return self.setdefault(key, {} if sparam is None else _AbsentEntry(self, sparam))

    def __setitem__(self, key: object, entry: Any) -> None:
        if type(entry) is dict and (sparam := self.absent.find(key)):
            self.absent.set_step(sparam, 0)
            given, entry = entry, _AbsentEntry(self, sparam)
            entry.update(given)
        super().__setitem__(key, entry)

    def __delitem__(self, key: object) -> None:
        self.pop(key)

    def pop(self, key: object, default: Any = _REQUIRED, /) -> Any:
        if sparam := self.absent.find(key):
            self.absent.set_step(sparam, 0)
            default = {} if default is _REQUIRED else default
        return super().pop(key) if default is _REQUIRED else super().pop(key, default)

    def clear(self) -> None:
        self.absent.restart(from_zero=True)
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


@functools.cache
def _register_with_pytree() -> None:
    """At first use, so that importing the package changes nothing in torch."""
    flatten_as_defaultdict(RankState)


class _AbsentEntry(dict[Any, Any]):
    def __init__(self, table: RankState, sparam: ShardedParam) -> None:
        self._table, self._absent, self._sparam = weakref.ref(table), table.absent, sparam

    def __missing__(self, name: object) -> Tensor:
        sparam = self._sparam
        table: dict[Any, Any] = self._table() or {}
        if _mode.plain:
            raise KeyError(name)
        if name == "step":
            return self._absent.step(sparam, table)
        if name in COUNTERS:
            return _common(table, str(name), sparam)
        bucket = sparam.bucket
        return torch.empty(0, dtype=master_dtype(bucket.dtype), device=bucket.update_device)

    def __setitem__(self, name: object, value: Any) -> None:
        """Drops what was computed from the empty tensors above, and other ranks' elements."""
        if _mode.plain:
            super().__setitem__(name, value)
        elif name == "step":
            self._absent.set_step(self._sparam, value)
        elif name not in COUNTERS | PER_ELEMENT and (not torch.is_tensor(value) or value.numel()):
            super().__setitem__(name, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def clear(self) -> None:
        self._absent.set_step(self._sparam, 0)
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def replace_state(members: list[Optimizer], absent: Absent) -> None:
    """`members` are an optimizer and those that it wraps, which may share one table."""
    old = members[0].state
    if type(old) not in (defaultdict, RankState) or old.default_factory is not dict:
        return
    _register_with_pytree()
    new = RankState(dict, old)
    new.absent = absent
    for attributes in map(vars, members):
        attributes.update({name: new for name, value in attributes.items() if value is old})


class JointState(MutableMapping[Any, Any]):
    """The `state` of several optimizers as one table. Reads and writes go to theirs."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._holders: dict[int, Optimizer] = {}

    def _table(self, key: object) -> dict[Any, Any]:
        for optimizer in self._optimizers:
            if key in optimizer.state:
                return optimizer.state
        if id(key) not in self._holders:
            self._holders = {
                id(param): optimizer
                for optimizer in self._optimizers
                for group in optimizer.param_groups
                for param in group["params"]
            }
        return self._holders.get(id(key), self._optimizers[0]).state

    def __getitem__(self, key: object) -> Any:
        return self._table(key)[key]

    def __setitem__(self, key: object, entry: object) -> None:
        self._table(key)[key] = entry

    def __delitem__(self, key: object) -> None:
        del self._table(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter([key for optimizer in self._optimizers for key in optimizer.state])

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)

    # The inherited forms of these would make an entry by looking.

    def __contains__(self, key: object) -> bool:
        return any(key in optimizer.state for optimizer in self._optimizers)

    def get(self, key: object, default: Any = None) -> Any:
        return self._table(key).get(key, default)

    def setdefault(self, key: object, default: Any = None) -> Any:
        return self._table(key).setdefault(key, default)

    def pop(self, key: object, default: Any = _REQUIRED) -> Any:
        table = self._table(key)
        return table.pop(key) if default is _REQUIRED else table.pop(key, default)

    def clear(self) -> None:
        for optimizer in self._optimizers:
            optimizer.state.clear()

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __repr__(self) -> str:
        return repr(dict(self))
