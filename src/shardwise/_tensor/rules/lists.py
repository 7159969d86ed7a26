"""Operators on lists of tensors, which optimizers and gradient clipping call."""

from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._tensor.dispatch import FOR_EACH, NOTHING, on_gathered, rule
from shardwise._tensor.rules.elementwise import on_parts
from shardwise._tensor.tensor import Function, SplitTensor
from shardwise._torch.tensors import map_only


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
            result = on_parts(single, writes, items, kwargs)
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
    func(*map_only(SplitTensor, lambda tensor: tensor.part, args), **kwargs)
    return NOTHING
