"""Torch's own result, and its own errors, for an operator on a whole shape."""

from typing import Any

import torch

from shardwise._tensor.tensor import Function
from shardwise._torch.stand_ins import shapes_only

_PLAIN = frozenset({int, str, type(None), type(...), torch.dtype})  # not bool, which equals an int
_MOST_RESULTS = 4096
_results: dict[object, Any] = {}


def on_meta(
    func: Function, shape: tuple[int, ...], dtype: torch.dtype, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Only to be read: every layer and step asks the same, so the result is kept."""
    try:
        key = func, shape, dtype, _frozen(args), _frozen(tuple(kwargs.items()))
    except TypeError:
        key = None
    if (result := _results.get(key)) is None:
        with shapes_only():
            result = func(torch.empty(shape, dtype=dtype, device="meta"), *args, **kwargs)
        if len(_results) >= _MOST_RESULTS:
            _results.clear()
        if key:
            _results[key] = result
    return result


def _frozen(values: Any) -> tuple[object, ...]:
    if (kind := type(values)) is slice:
        values = values.start, values.stop, values.step
    elif kind not in (tuple, list, torch.Size):
        raise TypeError
    return kind, *[each if type(each) in _PLAIN else _frozen(each) for each in values]
