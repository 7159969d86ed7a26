"""What is to be verified, how its batches are divided among the ranks, and what a run records."""

import copy
import functools
import inspect
import itertools
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._errors import ArgumentError

DROPOUT, BATCH_NORM, RANDOM = "dropout", "batch norm", "random numbers"  # vary with the ranks
Batches = Iterable[Any] | Callable[[int, int], Any]


@dataclass(frozen=True)
class Job:
    make_model: Callable[[], nn.Module]
    make_optimizer: Callable[[Any], Any]
    step: Callable[..., object]
    local_batches: list[list[Any]]  # for each step, each data rank's batch
    global_batches: list[Any] | None  # for each step, all of them as one batch, if possible
    ranks: int
    world_options: dict[str, int]  # the sizes of the groups, as `init` takes them
    timeout: float
    split_options: dict[str, Any]  # `plan`, `example_inputs` and `experts`
    shard_options: dict[str, Any]
    default_dtype: torch.dtype
    without: frozenset[str] = frozenset()  # `DROPOUT` and `BATCH_NORM`, if they are switched off
    first_seed: int = 2  # that of the first step

    @property
    def data_size(self) -> int:
        return self.ranks // ranks_to_a_batch(self.world_options)

    @property
    def optimizer_takes_params(self) -> bool:
        """As an optimizer's class does, or a function that stands for one."""
        names = inspect.signature(self.make_optimizer).parameters
        return next(iter(names), None) in ("params", "parameters")


def ranks_to_a_batch(world_options: dict[str, int]) -> int:
    return world_options["tensor_parallel"] * world_options["context_parallel"]


@dataclass
class Step:
    norms: list[float] = field(default_factory=list)  # of the gradient, before each clipping
    gradients: dict[str, Tensor] = field(default_factory=dict)  # as the optimizer got them
    weights: dict[str, Tensor] = field(default_factory=dict)  # afterwards


@dataclass
class Trace:
    start: dict[str, Tensor] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    coarsest: float = 0.0  # the largest relative spacing among the weights' dtypes
    used: set[str] = field(default_factory=set)  # which of `DROPOUT`, `BATCH_NORM` and `RANDOM`
    edits_gradients: bool = False  # the optimizer works in the gradients' memory
    optimizer_draws: bool = False  # random numbers
    shared_memory: bool = False


class RunFailed(Exception):
    """A process raised, died or hung. The message says which, where and why."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class _MismatchError(Exception):
    """The local batches cannot be concatenated."""


def take(batches: Batches, steps: int, size: int) -> tuple[list[list[Any]], list[Any] | None]:
    """Each step's local batches, and its global batch if there is one."""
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
    local = [[_map(_on_cpu, batches(rank, i)) for rank in range(size)] for i in range(steps)]
    try:
        return local, [_map(_concatenate, *each) for each in local]
    except _MismatchError:
        return local, None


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

    def rows_for(rank: int, value: Any) -> Any:
        if not _has_rows(value) or len(value) != rows:
            return value
        cut = value[rank * rows // size : (rank + 1) * rows // size]
        if isinstance(cut, Tensor):
            return cut.detach().clone().requires_grad_(cut.requires_grad)
        return cut

    return [_map(functools.partial(rows_for, rank), batch) for rank in range(size)]


def _concatenate(*values: Any) -> Any:
    first = values[0]
    if _is_texts(first):
        return type(first)(itertools.chain(*values))
    if not _has_rows(first):
        if any(value is not first and value != first for value in values):
            raise _MismatchError
        return first
    if any(not _has_rows(value) or value.shape[1:] != first.shape[1:] for value in values):
        raise _MismatchError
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
        raise _MismatchError
    if isinstance(first, Mapping):
        if any(batch.keys() != first.keys() for batch in batches):
            raise _MismatchError
        mapping = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key in first:
            mapping[key] = _map(function, *(batch[key] for batch in batches))
        return mapping
    if is_dataclass(first) and not isinstance(first, type):
        record = copy.copy(first)
        for name in (each.name for each in fields(first)):
            value = _map(function, *(getattr(batch, name) for batch in batches))
            object.__setattr__(record, name, value)  # it may be frozen
        return record
    if isinstance(first, list | tuple) and not _is_texts(first):
        if any(len(batch) != len(first) for batch in batches):
            raise _MismatchError
        items: Sequence[Any] = [_map(function, *each) for each in zip(*batches, strict=True)]
        return getattr(type(first), "_make", type(first))(items)
    return function(*batches)
