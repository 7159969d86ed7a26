"""Element-wise operators, their `_foreach_` and fused forms, and those that read no values."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise import _operators as operators
from shardwise._tensor.dispatch import ELEMENTWISE, FOR_EACH, NOTHING, on_gathered, rule
from shardwise._tensor.randomness import own_random_numbers
from shardwise._tensor.rules.operands import blank_like, broadcast_shapes, local_operand
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, in_context, wrap
from shardwise._torch.stand_ins import shapes_only
from shardwise._torch.tensors import ignoring_subclasses, leaves, map_only, write_data

# Of a split sequence. Beyond this, a rank draws only its own random numbers and not one process's.
_MOST_DRAWS = 1 << 20


def on_local_tensors(
    func: Function, writes: bool, args: Any, kwargs: dict[str, Any]
) -> Tensor | None:
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    with ignoring_subclasses():
        shapes = [operand.shape for operand in operands]
    shape = broadcast_shapes(*shapes)
    pairs = list(zip(operands[: 1 if writes else None], shapes, strict=False))
    # A tensor-parallel split is the outer one.
    for lead, own_shape in sorted(pairs, key=lambda pair: isinstance(pair[0], ContextTensor)):
        if isinstance(lead, SplitTensor):
            split = lead.sharding.at(lead.sharding.dim + len(shape) - len(own_shape))
            if shape[split.dim] == split.ownership.size:
                break
    else:
        return None

    def local(value: Any) -> Any:
        if value is lead:
            return lead.local
        return local_operand(value, split, len(shape)) if isinstance(value, Tensor) else value

    result = func(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
    if not writes:
        return wrap(result, split)
    return lead.become(result, split) if result.grad_fn and torch.is_grad_enabled() else lead


@rule(ELEMENTWISE, "_threshold", "threshold_", "abs_", "__mod__", "__floordiv__")
def elementwise(func: Function, *args: Any, **kwargs: Any) -> Tensor | None:
    name = operators.name_of(func)
    if name == "where" and len(args) + len(kwargs) == 1:
        return None
    return on_local_tensors(func, operators.writes_first_argument(name, kwargs), args, kwargs)


@rule(*operators.CONVERSIONS, "bool", "int", "long", "clone", "detach")
def convert(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, SplitTensor) for each in (*args, *kwargs.values())):
        args, kwargs = map_only(SplitTensor, blank_like, (args, kwargs))
    if not isinstance(tensor, SplitTensor):
        return func(tensor, *args, **kwargs)
    local = tensor.local
    result = func(local, *args, **kwargs)
    if not isinstance(result, Tensor):
        return result
    return tensor if result is local else wrap(result, tensor.sharding)


@rule("zeros_like", "ones_like", "full_like", "empty_like")
def filled_like(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor:
    requires_grad = kwargs.pop("requires_grad", False)
    result = wrap(func(input.local_tensor, *args, **kwargs), input.sharding)
    if isinstance(result, ContextTensor):
        result.follow_views()
    return result.requires_grad_(requires_grad)


@rule("new_zeros", "new_ones", "new_full", "new_empty", in_context=True)
def for_each_token(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """A new tensor that differs from the input only after the split dimension."""
    split, is_listed = input.sharding, bool(args) and isinstance(args[0], list | tuple)
    shape, rest = (args[0], args[1:]) if is_listed else (args, ())
    if len(shape) != input.dim() or tuple(shape[: split.dim + 1]) != input.shape[: split.dim + 1]:
        return None
    if kwargs.get("requires_grad") or any(isinstance(each, Tensor) for each in leaves(args)):
        return None
    result: Any = wrap(func(input.local_tensor, split.local_shape(shape), *rest, **kwargs), split)
    return result.follow_views()  # type: ignore[no-any-return]


@rule("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "rand_like", "randn_like")
def without_values(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(leaf, SplitTensor) for leaf in leaves((args, kwargs))):
        return None
    return func(blank_like(input), *args, **kwargs)


@rule("stride", "storage_offset", "dim_order")
def geometry(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    """Answers as a gathered copy would."""
    with shapes_only():
        return func(torch.empty(input.shape, device="meta"), *args, **kwargs)


@rule("is_contiguous")
def is_contiguous(func: Function, tensor: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    return func(tensor.local_tensor, *args, **kwargs)


@rule("detach_")
def detach_in_place(func: Function, tensor: SplitTensor) -> Tensor:
    func(tensor.local_tensor)
    with ignoring_subclasses():
        write_data(tensor, blank_like(tensor))  # the placeholder refuses this operator too
        func(tensor)
    tensor.follow_local()
    return tensor


@rule("dropout")
def dropout(
    func: Function,
    input: SplitTensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    train: bool = True,
) -> Tensor:
    """Every rank draws the whole mask, so the result is the same however the input is split."""
    if p == 0 or not (training and train):
        return input
    if in_context(input) and input.numel() > _MOST_DRAWS:
        with own_random_numbers(input.sharding.group):
            local = F.dropout(input.local, p, inplace=inplace)
        return input.become(local, input.sharding) if inplace else wrap(local, input.sharding)
    ones = torch.ones(input.shape, dtype=input.dtype, device=input.device)
    mask = wrap(input.sharding.scatter(F.dropout(ones, p, inplace=True)).clone(), input.sharding)
    return input.mul_(mask) if inplace else input * mask


@rule(*operators.RANDOM_FILLS, in_context=True)
def fill_randomly(func: Function, tensor: SplitTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if any(isinstance(each, Tensor | torch.Generator) for each in (*args, *kwargs.values())):
        return None
    if tensor.numel() <= _MOST_DRAWS:
        return tensor.copy_(func(blank_like(tensor).new_empty(tensor.shape), *args, **kwargs))
    with own_random_numbers(tensor.sharding.group):
        return on_local_tensors(func, True, (tensor, *args), kwargs)


@rule(FOR_EACH)
def for_each(func: Function, *args: Any, **kwargs: Any) -> Any:
    """One position of the lists at a time, since each is split in its own way."""
    name = operators.name_of(func).removeprefix("_foreach_")
    writes, listed = name.endswith("_"), [isinstance(arg, list | tuple) for arg in args]
    if not any(listed) or any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in args):
        return None

    def single(*items: Any, **named: Any) -> Any:
        lists = [[item] if is_list else item for item, is_list in zip(items, listed, strict=True)]
        result = func(*lists, **named)
        return items[0] if writes else result[0]

    def apply(items: list[Any]) -> Any:
        if name == "norm":
            return torch.linalg.vector_norm(*items, **kwargs)
        if not any(isinstance(item, SplitTensor) for item in items):
            return single(*items, **kwargs)
        if operators.acts_elementwise(name.removesuffix("_")) or operators.acts_elementwise(name):
            result = on_local_tensors(single, writes, items, kwargs)
            if result is not None:
                return result
        return on_gathered(single, tuple(items), kwargs)

    single.__name__ = name
    results = [
        apply([arg[index] if is_list else arg for arg, is_list in zip(args, listed, strict=True)])
        for index in range(len(args[listed.index(True)]))
    ]
    return NOTHING if writes else results


@rule("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
def fused_step(func: Function, *args: Any, **kwargs: Any) -> object:
    for position in zip(*(tensors for tensors in args if tensors), strict=True):
        if len({getattr(each, "sharding", None) for each in position if each.dim()}) > 1:
            return None
    func(*map_only(SplitTensor, lambda tensor: tensor.local_tensor, args), **kwargs)
    return NOTHING
