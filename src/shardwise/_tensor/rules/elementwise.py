"""Operators that treat each element by itself, and those that read no elements."""

from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._tensor.dispatch import ELEMENTWISE, rule
from shardwise._tensor.randomness import own_random_numbers
from shardwise._tensor.tensor import Function, SplitTensor, broadcast_part, wrap
from shardwise._torch.tensors import leaves, map_only


def _result(first: SplitTensor, local: Tensor, result: Any) -> Any:
    """An operator that had nothing to do returns its operand itself."""
    if not isinstance(result, Tensor):
        return result
    return first if result is local else wrap(result, first.sharding)


@rule(ELEMENTWISE)
def elementwise(func: Function, *args: Any, **kwargs: Any) -> Tensor | None:
    operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    name = operators.name_of(func)
    writes = operators.writes_first_argument(name, kwargs)
    if (writes and not isinstance(operands[0], SplitTensor)) or (
        name == "where" and len(args) + len(kwargs) == 1
    ):
        return None
    shapes = [operand.shape for operand in operands]
    shape = shapes[0] if len(set(shapes)) == 1 else torch.broadcast_shapes(*shapes)
    for lead in operands:
        if isinstance(lead, SplitTensor):
            split = lead.sharding.at(lead.sharding.dim + len(shape) - lead.dim())
            if shape[split.dim] == split.ownership.size:
                break
    else:
        return None
    if writes and lead is not operands[0]:
        return None

    def local(operand: Tensor) -> Tensor:
        # A write must reach the part itself, and not a copy that is made for a hook.
        return (
            lead.part if writes and operand is lead else broadcast_part(operand, split, len(shape))
        )

    args, kwargs = map_only(Tensor, local, (args, kwargs))
    result = func(*args, **kwargs)
    return (
        lead
        if writes and not (result.requires_grad and torch.is_grad_enabled())
        else wrap(result, split)
    )


@rule(*operators.CONVERSIONS, "bool", "int", "long", "clone", "detach")
def convert(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_only(SplitTensor, lambda other: other.part.new_empty(0), (args, kwargs))
    if not isinstance(tensor, SplitTensor):
        return func(tensor, *args, **kwargs)
    local = tensor.local
    return _result(tensor, local, func(local, *args, **kwargs))


@rule("zeros_like", "ones_like", "full_like", "empty_like")
def filled_like(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor:
    requires_grad = kwargs.pop("requires_grad", False)
    return wrap(func(input.part, *args, **kwargs), input.sharding).requires_grad_(requires_grad)


@rule(
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
    "new_tensor",
    "new",
    "rand_like",
    "randn_like",
    "stride",
    "storage_offset",
    "dim_order",
)
def without_values(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(leaf, SplitTensor) for leaf in leaves((args, kwargs))):
        return None
    device = "meta" if operators.name_of(func) in operators.GEOMETRY else input.device
    return func(torch.empty(input.shape, dtype=input.dtype, device=device), *args, **kwargs)


@rule("is_contiguous")
def is_contiguous(func: Function, tensor: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    return func(tensor.part, *args, **kwargs)


@rule("detach_")
def detach_in_place(func: Function, tensor: SplitTensor) -> Tensor:
    return wrap(func(tensor.part), tensor.sharding)


@rule("dropout")
def dropout(
    func: Function, input: SplitTensor, p: float = 0.5, training: bool = True, **kwargs: Any
) -> Tensor:
    if p == 0 or not kwargs.get("train", training):
        return input
    with own_random_numbers(input.sharding.group):
        local = input.part if kwargs.get("inplace") else input.local
        return wrap(
            torch.nn.functional.dropout(local, p, inplace=kwargs.get("inplace", False)),
            input.sharding,
        )
