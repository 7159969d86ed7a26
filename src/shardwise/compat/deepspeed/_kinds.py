"""The kinds of entry in a configuration, and the values that each takes."""

import difflib
import inspect
import math
import numbers
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise._adapter_api import ArgumentError

AUTO = "auto"


@dataclass(frozen=True)
class Value:
    """An entry that is honoured. `convert` returns None for a value that does not fit."""

    expected: str
    convert: Callable[[Any], Any]

    def checked(self, key: str, value: object) -> Any:
        if is_auto(value):
            return AUTO
        if (converted := self.convert(value)) is None:
            raise ArgumentError(f"{key} is {reprlib.repr(value)}. Set it to {self.expected}.")
        return converted


@dataclass(frozen=True)
class Ignored:
    """An entry that changes only speed, memory or logging. A section lists its `keys`."""

    keys: str = ""
    takes_text: bool = False
    takes_anything: bool = False


@dataclass(frozen=True)
class Refused:
    """A feature that changes results. It may only be switched off, by its `switch` if a section."""

    remedy: str = "Remove it."
    off: tuple[object, ...] = (False,)
    switch: str = "enabled"
    off_by_default: bool = False  # a section without its switch

    def is_off(self, value: object) -> bool:
        if isinstance(value, Mapping):
            switch = value.get(self.switch, value.get("enabled"))
            return not value or (self.off_by_default if switch is None else self.is_off(switch))
        return (value.lower() if isinstance(value, str) else value) in self.off


@dataclass(frozen=True)
class Alias:
    """Another name for a key of the same section."""

    name: str


@dataclass(frozen=True)
class Built:
    """A section of `type` and `params`. `schema_of` gives the parameters that a type has."""

    schema_of: Callable[[str], "Schema"]


Schema = Mapping[str, "Value | Ignored | Refused | Alias | Built | Schema"]


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO


def nearest(name: object, names: Iterable[str]) -> str:
    lowered = {each.lower(): each for each in names}
    return lowered[difflib.get_close_matches(str(name)[:100].lower(), lowered, 1, cutoff=0)[0]]


def _finite(value: Any) -> float | None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return float(value) if is_number and abs(value) <= sys.float_info.max else None


def integer(least: int, most: float = math.inf) -> Value:
    def convert(value: object) -> int | None:
        found = _finite(value)
        fits = found is not None and found.is_integer() and least <= found <= most
        return int(found) if found is not None and fits else None

    limit = "up" if most == math.inf else f"to {most}"
    return Value(f"a whole number from {least} {limit}", convert)


def number(least: float = -math.inf) -> Value:
    def convert(value: object) -> float | None:
        found = _finite(value)
        return found if found is not None and found >= least else None

    return Value("a number" + (f" from {least:g} up" if least > -math.inf else ""), convert)


def choice(options: Mapping[str, object]) -> Value:
    def convert(value: object) -> object:
        return options.get(str(value).lower().removeprefix("torch."))

    return Value("one of " + ", ".join(f'"{name}"' for name in options), convert)


def several(kind: Value, count: int | None = None) -> Value:
    def convert(value: object) -> tuple[object, ...] | None:
        if not isinstance(value, list | tuple) or count not in (None, len(value)):
            return None
        converted = tuple(map(kind.convert, value))
        return None if None in converted else converted

    return Value(f"a list of {count or 'several'} values, each {kind.expected}", convert)


def either(*kinds: Value) -> Value:
    def convert(value: object) -> object:
        return next((each for kind in kinds if (each := kind.convert(value)) is not None), None)

    return Value(", or ".join(kind.expected for kind in kinds), convert)


FLAG = Value(
    "true or false",
    lambda value: bool(value) if isinstance(value, int) and value in (0, 1) else None,
)
TEXT = Value(
    "a string",
    lambda value: os.fspath(value) or None if isinstance(value, str | os.PathLike) else None,
)


_NUMBER = either(integer(-(2**53), 2**53), number())
_NUMBERS = either(_NUMBER, several(_NUMBER))
_ANY = Value(
    "a number, a list of numbers, true or false",
    lambda value: value if isinstance(value, bool) else _NUMBERS.convert(value),
)


def parameters_of(constructor: Callable[..., object]) -> dict[str, Value]:
    """A torch class's schema: all arguments but the first, the parameters or the optimizer."""
    _, *parameters = inspect.signature(constructor).parameters.values()
    return {each.name: _kind_of(each) for each in parameters}


def _kind_of(parameter: inspect.Parameter) -> Value:
    match parameter.default:
        case bool():
            return FLAG
        case str():
            return TEXT
        case tuple() as default:
            return several(number(), len(default))
    return _ANY
