"""Tells an adapter that the program is about to need sharded weights, and so the other ranks."""

from collections.abc import Callable

# It is told whether a forward pass begins, and returns whether it has made the weights whole.
Observer = Callable[[bool], bool]

_observers: list[Observer] = []


def observe_weight_use(observer: Observer) -> Callable[[], None]:
    """Returns what removes it."""
    _observers.append(observer)
    return lambda: _observers.remove(observer)


def announce(in_forward: bool) -> bool:
    return bool(_observers) and any(observer(in_forward) for observer in _observers)
