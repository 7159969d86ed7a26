"""Indexing a split sequence with masks and tensors. A chosen token stays on its rank.

That keeps split what a loss picks out of the logits, and the tokens that a hand-written mixture of
experts sends to each expert. The host reads the index, as it has done for `nonzero`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._layout.ownership import Ownership
from shardwise._tensor.collectives import reduce_from, tracked
from shardwise._tensor.dispatch import NOTHING, rule
from shardwise._tensor.rules.operands import local_operand, replicated
from shardwise._tensor.rules.scans import at_position
from shardwise._tensor.rules.shapes import sliced
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import Function, SplitTensor, local_of, whole_of, wrap
from shardwise._torch.fake import is_fake
from shardwise._torch.stand_ins import has_own_kernels, shapes_only
from shardwise._torch.tensors import share_storage

_MOST_RUNS = 4096  # beyond this, walking the runs in Python costs more than gathering


class _Choice(NamedTuple):
    """What an index selects: this rank's form of it, and the split of the result."""

    items: tuple[Any, ...]
    split: Split


def _is_index(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.int64, torch.int32)


def _spelled_out(tensor: SplitTensor, where: Any) -> tuple[list[Any], int] | None:
    """An item for each dimension and new axis, without masks; and the split dimension's place."""
    given: Sequence[Any] = where if isinstance(where, tuple) else (where,)
    given = [torch.tensor(each, device="cpu") if type(each) is list else each for each in given]
    masks = [each for each in given if isinstance(each, Tensor) and each.dtype == torch.bool]
    taken = sum(each is not None and each is not ... for each in given)
    taken += sum(mask.dim() - 1 for mask in masks)
    if taken > tensor.dim() or sum(each is ... for each in given) > 1:
        return None
    items: list[Any] = []
    for item in given if any(each is ... for each in given) else [*given, ...]:
        if item is ...:
            items += [slice(None)] * (tensor.dim() - taken)
        elif any(item is mask for mask in masks):
            first = sum(each is not None for each in items)
            if not item.dim() or item.shape != tensor.shape[first : first + item.dim()]:
                return None
            items += whole_of(item).nonzero().unbind(1)
        elif _is_index(item):
            items.append(whole_of(item) if item.dim() else int(item))
        elif item is None or type(item) in (int, slice):
            items.append(item)
        else:
            return None
    places = [at for at, item in enumerate(items) if item is not None]
    return items, places[tensor.sharding.dim]


def _result_dim(items: Sequence[Any], place: int) -> int:
    """Where the dimension that `items[place]` indexes lies in the result."""
    kept = [(at, item) for at, item in enumerate(items) if type(item) is not int]
    advanced = [number for number, (_, item) in enumerate(kept) if isinstance(item, Tensor)]
    own = [at for at, _ in kept].index(place)
    if not advanced:
        return own
    first = advanced[0] if advanced[-1] - advanced[0] == len(advanced) - 1 else 0
    if own in advanced:
        return first
    added = max(kept[number][1].dim() for number in advanced) if first <= own else 0
    return int(own - sum(number < own for number in advanced) + added)


def _choose(tensor: SplitTensor, items: list[Any], place: int) -> _Choice | None:
    (group, _, ownership), item = tensor.sharding, items[place]
    if isinstance(item, slice):
        if not (found := sliced(tensor.sharding, item)):
            return None
        own, split = found[0], found[1].at(_result_dim(items, place))
        return _Choice((*items[:place], own, *items[place + 1 :]), split)
    indices = [each for each in items if isinstance(each, Tensor)]
    if not isinstance(item, Tensor) or any(each.shape != (item.numel(),) for each in indices):
        return None
    if is_fake(item) or item.is_meta:
        return None
    runs = torch.tensor(ownership.runs, dtype=torch.int64, device="cpu").view(-1, 2)
    ranks, lengths = (
        runs[:, 0].repeat_interleave(runs[:, 1])[item.cpu()].unique_consecutive(return_counts=True)
    )
    if len(ranks) > _MOST_RUNS:
        return None
    chosen = Split(group, 0, Ownership.of(zip(ranks.tolist(), lengths.tolist(), strict=True)))
    local = [chosen.scatter(each) if isinstance(each, Tensor) else each for each in items]
    local[place] = tensor.sharding.local_indices(local[place] % max(ownership.size, 1))
    return _Choice(tuple(local), chosen.at(_result_dim(items, place)))


def _pooled(tensor: SplitTensor, items: list[Any], place: int) -> Tensor | None:
    """One position of each sequence, as a whole tensor. The host does not wait for the index."""
    split, item = tensor.sharding, items[place]
    if not isinstance(item, Tensor) or item.dim() != 1 or not 0 < split.dim < tensor.dim():
        return None
    if len(item) > math.prod(tensor.shape[: split.dim]) or not _is_index(items[0]):
        return None
    if any(isinstance(each, Tensor) and each.dim() != 1 for each in items):
        return None
    if not all(map(split.ownership.count, range(split.group.size))) or tensor.dtype == torch.bool:
        return None
    item = item.to(tensor.device)
    places = split.local_indices(item.where(item >= 0, item + split.ownership.size))
    local = tensor.local[(*items[:place], places.clamp(min=0), *items[place + 1 :])]
    is_mine = (places >= 0).view(-1, *[1] * (local.dim() - 1))
    return reduce_from(local.where(is_mine, 0), split.group)


@rule("__getitem__", in_context=True)
def get(func: Function, tensor: Tensor, where: Any) -> Tensor | None:
    if not isinstance(tensor, SplitTensor):  # a table, such as that of rotary angles
        if not (_is_index(where) and isinstance(where, SplitTensor)):
            return None
        return wrap(replicated(tensor, where.sharding)[where.local], where.sharding)
    if (found := _spelled_out(tensor, where)) is None:
        return None
    if type(found[0][found[1]]) is int:
        is_basic = not any(isinstance(each, Tensor) for each in found[0])
        return at_position(tensor, *found) if is_basic else None
    if (pooled := _pooled(tensor, *found)) is not None:
        return pooled
    choice = _choose(tensor, *found)
    if choice is None:
        return None
    result = wrap(tensor.local[choice.items], choice.split)
    is_view = not any(isinstance(each, Tensor) for each in found[0])
    if is_view and choice.split.ownership.size < tensor.sharding.ownership.size:
        with shapes_only():
            vars(result)["whole_slice"] = torch.empty(tensor.shape, device="meta")[tuple(found[0])]
    return result


@rule("contiguous", "reshape", "flatten", in_context=True)
def copy_of_slice(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    """A shifted sequence is copied. So must be the local tensor of a rank that lost no token."""
    if (whole := vars(input).get("whole_slice")) is None:
        return None
    with shapes_only():
        if share_storage(func(whole, *args, **kwargs), whole):
            return None
    local = input.local
    if has_own_kernels(local):  # logits that are not built stay so
        local = local.index_select(0, torch.arange(len(local), device=local.device))
    else:
        local = local.clone(memory_format=torch.contiguous_format)
    return func(wrap(local, input.sharding), *args, **kwargs)


@rule("__setitem__", in_context=True)
def put(func: Function, tensor: SplitTensor, where: Any, value: Any) -> object:
    if not isinstance(value, Tensor | int | float) or not (found := _spelled_out(tensor, where)):
        return None
    items, place = found
    if type(items[place]) is int and not any(isinstance(each, Tensor) for each in items):
        position = range(tensor.sharding.ownership.size)[items[place]]
        items[place] = slice(position, position + 1)
        after = sum(type(each) is not int for each in items[place + 1 :])
        if isinstance(value, Tensor) and value.dim() > after:
            value = value.unsqueeze(value.dim() - after)
    if (choice := _choose(tensor, items, place)) is None:
        return None
    if isinstance(value, Tensor):
        indices = [each.dim() for each in items if isinstance(each, Tensor)]
        ndim = sum(type(each) is not int for each in items) - len(indices) + max(indices, default=0)
        if value.dim() > ndim:
            return None
        value = local_operand(value, choice.split, ndim)
    (local := tensor.local)[choice.items] = value
    _written(tensor, local)
    return NOTHING


def _written(tensor: SplitTensor, local: Tensor) -> Tensor:
    return tensor.become(local, tensor.sharding) if tracked(local) else tensor


def _along(tensor: SplitTensor, dim: int, index: Tensor) -> _Choice | None:
    if index.dim() != 1 or not _is_index(index):
        return None
    found = _spelled_out(tensor, (*[slice(None)] * dim, index))
    return found and _choose(tensor, *found)


@rule("index_select", in_context=True)
def index_select(func: Function, input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    dim = range(input.dim())[dim]
    if isinstance(input, SplitTensor):
        choice = _along(input, dim, index)
        return choice and wrap(func(input.local, dim, choice.items[dim]), choice.split)
    if not isinstance(index, SplitTensor) or index.dim() != 1:
        return None
    return wrap(func(replicated(input, index.sharding), dim, index.local), index.sharding.at(dim))


@rule("index_add", "index_add_", in_context=True)
def index_add(
    func: Function, input: SplitTensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor | None:
    dim = range(input.dim())[dim]
    if source.dim() != input.dim() or not (choice := _along(input, dim, index)):
        return None
    if source.shape[choice.split.dim] != choice.split.ownership.size:
        return None
    local = input.local
    result = func(local, dim, choice.items[dim], local_of(source, choice.split), alpha=alpha)
    return _written(input, local) if result is local else wrap(result, input.sharding)
