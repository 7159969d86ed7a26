"""Tells the host how many labels count, in time for the loss and without making it wait.

Note [Counting labels early]
The host runs ahead of an accelerator, so a count that starts at the loss arrives after every chunk
has been launched. Labels that are an argument of the model are copied to the host before its
blocks run. Shifts and views repeat no label, so the copy bounds how many of their results count.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise import _operators as operators
from shardwise._memory.elements import HostCopy
from shardwise._torch.compiler import compiled_only_inline, not_compiled_alone, under_compiler
from shardwise._torch.observation import write_counter
from shardwise._torch.stand_ins import is_capturing
from shardwise._torch.subclasses import set_class
from shardwise._torch.tensors import map_only

_REPEAT_NOTHING = frozenset(
    {"view", "reshape", "flatten", "contiguous", "clone", "to", "long", "squeeze", "unsqueeze"}
)


@compiled_only_inline
class Labels(Tensor):
    """An alias of labels. Any operator but a shift or a view gives a plain tensor."""

    plain: Tensor
    source: HostCopy  # of the model's argument
    padding: frozenset[object]  # values that have been added since
    writes: Callable[[], int]

    @staticmethod
    def of(plain: Tensor, source: HostCopy, padding: frozenset[object]) -> "Labels":
        alias: Any = plain.detach()
        alias.plain, alias.source, alias.padding = plain, source, padding
        alias.writes = write_counter(plain)
        set_class(alias, Labels)
        return alias  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        args, kwargs = map_only(Labels, lambda each: each.plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if not isinstance(first, Labels) or not _are_labels(result) or first.writes():
            return result
        added = _added_by(func, args, kwargs)
        return result if added is None else Labels.of(result, first.source, first.padding | added)


def _are_labels(value: object) -> bool:
    if type(value) is not Tensor or value.dtype != torch.int64 or value.is_nested:
        return False
    return not (value.is_cpu or value.is_meta or value.is_inference())


def _added_by(func: Callable[..., Any], args: Any, kwargs: Any) -> set[object] | None:
    """The values that an operator puts beside the labels. None if it may repeat or change some."""
    if func is F.pad:
        options = dict(zip(("mode", "value"), args[2:], strict=False)) | kwargs
        return {options.get("value") or 0} if options.get("mode") in (None, "constant") else None
    if func is Tensor.__getitem__:
        parts = args[1] if type(args[1]) is tuple else (args[1],)
        is_slice = all(each is None or each is ... or type(each) in (slice, int) for each in parts)
        return set() if is_slice else None
    return set() if operators.name_of(func) in _REPEAT_NOTHING else None


def most_counted(target: Tensor, ignore_index: int) -> Tensor | None:
    """On the host: at most how many of them are not ignored, if that is known by now."""
    if not isinstance(target, Labels) or target.writes() or target.padding - {ignore_index}:
        return None
    return (target.source.values != ignore_index).sum() if target.source.has_arrived() else None


def label_arguments(model: nn.Module) -> tuple[int | str, ...]:
    """Positions and keywords. A wrong guess costs a small copy."""
    parameters = inspect.signature(model.forward).parameters.values()
    places: list[int | str] = ["labels", "shift_labels"]  # transformers also takes them unnamed
    for position, each in enumerate(parameters):
        if "label" in each.name or "target" in each.name:
            places += [each.name] if each.kind is each.KEYWORD_ONLY else [each.name, position]
    return tuple(places)


@not_compiled_alone
def follow_labels(places: tuple[int | str, ...], _model: nn.Module, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook."""
    return None if under_compiler() else _followed(places, args, kwargs)


@compiled_only_inline
def _followed(places: tuple[int | str, ...], args: Any, kwargs: Any) -> Any:
    def follow(place: int | str, value: Any) -> Any:
        if place not in places or not _are_labels(value) or is_capturing(value.device):
            return value
        return Labels.of(value, HostCopy(value), frozenset())

    args = tuple(follow(*each) for each in enumerate(args))
    return args, {name: follow(name, value) for name, value in kwargs.items()}
