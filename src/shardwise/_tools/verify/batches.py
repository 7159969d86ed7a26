"""Cuts a batch into the ranks' parts, and joins parts into a batch."""

import copy
import dataclasses
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._errors import ArgumentError

Batches = Iterable[Any] | Callable[[int, int], Any]


class _UnjoinableError(Exception):
    pass


def take(batches: Batches, steps: int, size: int) -> tuple[list[list[Any]], list[Any] | None]:
    """Each step's parts, and each step's whole batch if there is one."""
    if isinstance(batches, Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or callable(batches)
    ):
        raise ArgumentError(
            "batches must be a list or loader with one batch for each step, or a function of "
            f"(rank, step), not a {type(batches).__name__}. For one batch, pass [batch] * 3."
        )
    if isinstance(batches, Iterable):
        wholes = [_map(_on_cpu, batch) for batch in itertools.islice(batches, steps)]
        if not wholes:
            raise ArgumentError("batches is empty. Pass one batch for each step.")
        return [_cut(batch, size) for batch in wholes], wholes
    parts = [[_map(_on_cpu, batches(rank, i)) for rank in range(size)] for i in range(steps)]
    try:
        return parts, [_map(_join, *each) for each in parts]
    except _UnjoinableError:
        return parts, None


def values_in(batch: object) -> list[Any]:
    found: list[Any] = []
    _map(lambda value: found.append(value) or value, batch)  # type: ignore[func-returns-value]
    return found


def rows_of(batch: object) -> int | None:
    """The commonest first dimension; a tensor with another one belongs to no sample."""
    lengths = [len(value) for value in values_in(batch) if _has_rows(value)]
    return statistics.mode([n for n in lengths if n != 1] or lengths) if lengths else None


def _cut(batch: object, size: int) -> list[Any]:
    rows = rows_of(batch)
    if size == 1:
        return [batch]
    if rows is None or rows < size:
        raise ArgumentError(
            f"A batch with {rows or 'no'} rows cannot be divided among {size} ranks. Pass larger "
            "batches of tensors, or a function of (rank, step) that returns one rank's batch."
        )

    def part(rank: int, value: Any) -> Any:
        if not _has_rows(value) or len(value) != rows:
            return value
        cut = value[rank * rows // size : (rank + 1) * rows // size]
        if isinstance(cut, Tensor):
            return cut.detach().clone().requires_grad_(cut.requires_grad)
        return cut

    return [_map(functools.partial(part, rank), batch) for rank in range(size)]


def _join(*values: Any) -> Any:
    first = values[0]
    if _is_texts(first):
        return type(first)(itertools.chain(*values))
    if not _has_rows(first):
        if any(value is not first and value != first for value in values):
            raise _UnjoinableError
        return first
    if any(not _has_rows(value) or value.shape[1:] != first.shape[1:] for value in values):
        raise _UnjoinableError
    if isinstance(first, Tensor):
        return torch.cat(values).detach().requires_grad_(first.requires_grad)
    return sys.modules["numpy"].concatenate(values)


def _on_cpu(value: object) -> object:
    return value.cpu() if isinstance(value, Tensor) else value


def _is_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and {type(each) for each in value} == {str}


def _has_rows(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    is_array = isinstance(value, Tensor) or (numpy and isinstance(value, numpy.ndarray))
    return value.ndim > 0 if is_array else _is_texts(value)


def _map(function: Callable[..., Any], *batches: Any) -> Any:
    """Torch's own tree functions do not enter dataclasses or a tokenizer's output."""
    first = batches[0]
    if any(type(batch) is not type(first) for batch in batches):
        raise _UnjoinableError
    if isinstance(first, Mapping):
        if any(batch.keys() != first.keys() for batch in batches):
            raise _UnjoinableError
        mapping = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key in first:
            mapping[key] = _map(function, *(batch[key] for batch in batches))
        return mapping
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        record = copy.copy(first)
        for name in (field.name for field in dataclasses.fields(first)):
            value = _map(function, *(getattr(batch, name) for batch in batches))
            object.__setattr__(record, name, value)  # it may be frozen
        return record
    if isinstance(first, list | tuple) and not _is_texts(first):
        if any(len(batch) != len(first) for batch in batches):
            raise _UnjoinableError
        items: Sequence[Any] = [_map(function, *each) for each in zip(*batches, strict=True)]
        return getattr(type(first), "_make", type(first))(items)
    return function(*batches)
