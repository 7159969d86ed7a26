"""Which update rule stands for which optimizer."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from shardwise._errors import ArgumentError
from shardwise.functional._rules import BUILT_IN

Key = Hashable | type[Any]  # a class is hashable, but type checkers doubt it
RULES: dict[Key, type[Any]] = {rule._torch_class: rule for rule in BUILT_IN}


def register(key: Key, cls: type[Any]) -> None:
    """Make `cls` the rule for `key`, in place of any earlier one.

    The class is only stored: it needs no base class, and is neither built nor inspected here.
    """
    RULES[_hashable(key)] = cls


def lookup(key: Key) -> type[Any]:
    """The class registered for `key`, which is usually a `torch.optim` class or a string."""
    if _hashable(key) not in RULES:
        raise ArgumentError(
            f"No update rule is registered for {_label(key)}. Add one with "
            f"shardwise.functional.register(key, cls), or use {', '.join(map(_label, RULES))}."
        )
    return RULES[key]


def create(key: Key, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
    """Build the rule registered for `key`, as `cls(params, *args, **kwargs)`."""
    cls = lookup(key)
    if not callable(getattr(cls, "step_param", None)):
        raise ArgumentError(
            f"{_label(cls)}, the rule for {_label(key)}, cannot update one parameter at a time. "
            "Give it a step_param(param, grad) method."
        )
    try:
        # Rules in PyTorch's style call len() on their parameters.
        return cls(params if isinstance(params, Tensor | set) else list(params), *args, **kwargs)
    except TypeError as error:
        raise ArgumentError(
            f"{_label(cls)}, the rule for {_label(key)}, cannot be built: {error}. "
            "Make its constructor take the parameters and then every option that it is given."
        ) from error


def _hashable(key: Key) -> Key:
    try:
        hash(key)
    except TypeError as error:
        raise ArgumentError(f"The key {key!r} is not hashable. Use a class or a string.") from error
    return key


def _label(key: object) -> str:
    return f"{key.__module__}.{key.__qualname__}" if isinstance(key, type) else repr(key)
