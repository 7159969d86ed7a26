"""The schema of a class of torch's, from its signature."""

import inspect
from collections.abc import Callable

from shardwise.compat.deepspeed._kinds import FLAG, TEXT, Value, either, integer, number, several

_NUMBER = either(integer(-(2**53), 2**53), number())
_NUMBERS = either(_NUMBER, several(_NUMBER))
_ANY = Value(
    "a number, a list of numbers, true or false",
    lambda value: value if isinstance(value, bool) else _NUMBERS.convert(value),
)


def parameters_of(constructor: Callable[..., object]) -> dict[str, Value]:
    """All but the first, which takes the parameters or the optimizer."""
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
