"""Tells an adapter that the program is about to need sharded weights, and so the other ranks."""

import contextlib
from collections.abc import Callable, Iterator

# It is told whether a forward pass begins, and returns whether it has made the weights whole.
Observer = Callable[[bool], bool]

_observers: list[Observer] = []
_called: list[Observer] = []  # those that are running


def observe_weight_use(observer: Observer) -> Callable[[], None]:
    """Returns what removes it."""
    _observers.append(observer)
    return lambda: _observers.remove(observer)


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """For a part of a forward pass that gets its weights by itself."""
    hidden, _observers[:] = list(_observers), []
    try:
        yield
    finally:
        _observers.extend(hidden)


def is_observed() -> bool:
    return bool(_observers)


def in_observer() -> bool:
    """What it does is no part of a forward pass, even if a module's hook has called it."""
    return bool(_called)


def announce(in_forward: bool) -> bool:
    for observer in _observers:
        _called.append(observer)
        try:
            if observer(in_forward):
                return True
        finally:
            _called.pop()
    return False
