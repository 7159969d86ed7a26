"""Sends an operator on split tensors to its rule, or gathers the operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._log import warn_once
from shardwise._tensor import calls
from shardwise._tensor.copies import guard_copies
from shardwise._tensor.parameter import SplitParameter
from shardwise._tensor.tensor import Function, SplitTensor, refusal, wrap
from shardwise._torch.autograd import in_backward, never_compiled
from shardwise._torch.observation import write_counter
from shardwise._torch.tensors import leaves, map_only

Rule = Callable[..., Any]
_rules: dict[str, Rule] = {}
ELEMENTWISE = "any element-wise operator"

# Told the name of each operator that falls back to a gather. A plan's report listens.
observers: list[Callable[[str], None]] = []


def rule(*names: str) -> Callable[[Rule], Rule]:
    """The function gets the operator and then its arguments."""

    def register(function: Rule) -> Rule:
        _rules.update(dict.fromkeys(names, function))
        return function

    return register


@never_compiled
def _dispatch(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in (torch.autograd.grad, torch.autograd.backward) or name == "backward":
        return _differentiate(func, args, kwargs)
    if name in operators.MEMORY or (
        name in operators.READS and isinstance(args[0], SplitParameter)
    ):
        raise refusal(f"`{name}`")
    if name.startswith("_foreach_"):
        return operators.for_each(name, args, kwargs)
    # A custom autograd function's backward must return ordinary tensors.
    needs_plain = in_backward() and not torch.is_grad_enabled() and not calls.running()
    found = _rules.get(name) or (_rules[ELEMENTWISE] if operators.acts_elementwise(name) else None)
    if (
        found
        and "out" not in kwargs
        and not (needs_plain and not operators.writes_first_argument(name, kwargs))
    ):
        result = found(func, *args, **kwargs)
        if result is not None:
            return result
    return _on_gathered(func, name, args, kwargs)


SplitTensor.dispatch = staticmethod(_dispatch)


def _on_gathered(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for observer in observers:
        observer(name)
    if calls.running() and not observers:
        warn_once(f"`{name}` gathers split tensors, which is slower than keeping them split.")
    operands = {id(leaf): leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, SplitTensor)}
    wholes = {key: tensor.whole() for key, tensor in operands.items()}
    written = {key: write_counter(whole) for key, whole in wholes.items()}
    args, kwargs = map_only(SplitTensor, lambda tensor: wholes[id(tensor)], (args, kwargs))
    result = func(*args, **kwargs)
    writes = operators.writes_first_argument(name, kwargs)
    for key, tensor in operands.items():
        whole = wholes[key]
        # Fused optimizers write to lists of tensors and count none of it.
        if written[key]() or (writes and (args[0] is whole or isinstance(args[0], list))):
            with torch.set_grad_enabled(torch.is_grad_enabled() and (writes or "out" in kwargs)):
                edited = tensor.copy_(whole)
            result = edited if result is whole else result
    guard_copies(result, list(wholes.values()))
    return result


def _differentiate(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Outputs are gathered. Gradients with respect to split tensors are split like them."""
    is_grad = func is torch.autograd.grad
    inputs = args[1] if is_grad else kwargs.get("inputs")
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs and list(inputs)
    parts = inputs and [each.part if isinstance(each, SplitTensor) else each for each in inputs]
    args, kwargs = ((args[0], parts), kwargs) if is_grad else (args, kwargs | {"inputs": parts})
    args, kwargs = map_only(SplitTensor, SplitTensor.whole, (args, kwargs))
    grads = func(*args, **kwargs)
    if not is_grad:
        return None
    return tuple(
        wrap(grad, each.sharding) if isinstance(each, SplitTensor) and grad is not None else grad
        for each, grad in zip(inputs, grads, strict=True)
    )
