"""Sends an operator on stand-ins to its rule, or builds the logits."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._activations.logits.tensor import Function, Logits
from shardwise._errors import ShardwiseError
from shardwise._params.stage3.views import targets_of
from shardwise._tensor.dispatch import is_torch_function, try_rule
from shardwise._tensor.rules.operands import blank_like
from shardwise._torch.autograd import never_compiled
from shardwise._torch.calls import is_collective
from shardwise._torch.tensors import ignoring_subclasses, leaves, map_only, plain_views_in

Rule = TypeVar("Rule", bound=Function)
_rules: dict[str, Function] = {}
ELEMENTWISE = "any element-wise operator"
_ON_GRADIENT = frozenset({"register_hook", "retain_grad"})
_ANSWERED = operators.METADATA | operators.GEOMETRY | {"detach_"}
_NEED_THE_STORAGE = operators.MEMORY | operators.EXPORTS | _ON_GRADIENT | {"data", "grad"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register the rule for these operators. It is called with the operator and its arguments.

    It returns None to have the logits built, which a call that does not fit its signature does too.
    """

    def register(function: Rule) -> Rule:
        _rules.update(dict.fromkeys(names, function))
        return function

    return register


@functools.lru_cache(maxsize=4096)
def _look_up(func: Function) -> tuple[str, Function | None]:
    name = operators.name_of(func)
    if not is_torch_function(func) or func.__name__ == "__set__":
        return name, None
    is_elementwise = operators.acts_elementwise(name) and name not in ("clone", "copy_")
    return name, _rules.get(name) or (_rules[ELEMENTWISE] if is_elementwise else None)


@never_compiled
def _dispatch(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, found = _look_up(func)
    ours = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Logits)]
    if func in (torch.autograd.grad, torch.autograd.backward) or name == "backward":
        asked = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
        _require_gradient([each for each in leaves(asked) if isinstance(each, Logits)])
    elif name in _ON_GRADIENT and not ours[0].has_foreign_history:
        _require_gradient(ours)
    elif name in ("grad", "retains_grad") and not (ours[0].is_lazy or ours[0].has_foreign_history):
        return func(ours[0].real_values(name), *args[1:])
    elif name in _ANSWERED or _needs_only_shape(name, args, ours):
        return _on_shape(func, name, args, kwargs)
    is_lazy = kwargs.get("out") is None and all(each.is_lazy for each in ours)
    if found and is_lazy and (result := try_rule(found, func, args, kwargs)) is not None:
        _note_use(result, ours)
        return result
    return _on_values(func, name, args, kwargs, ours)


Logits.dispatch = staticmethod(_dispatch)


def _needs_only_shape(name: str, args: tuple[Any, ...], ours: list[Logits]) -> bool:
    if len(ours) != 1 or not args:
        return False
    return operators.is_factory(name) if args[0] is ours[0] else name in operators.TEMPLATED


def _on_shape(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in _ANSWERED:
        with ignoring_subclasses():
            return func(*args, **kwargs)
    args, kwargs = map_only(Logits, blank_like, (args, kwargs))
    return func(*args, **kwargs)


def _note_use(result: object, ours: list[Logits]) -> None:
    results = [each for each in leaves(result) if isinstance(each, Tensor)]
    if any(each.requires_grad and each is not ours[0] for each in results):
        for each in ours:
            each.store.is_bypassed = True


def _require_gradient(ours: list[Logits]) -> None:
    if any(each.store.is_bypassed and not each.has_foreign_history for each in ours):
        raise ShardwiseError(
            "The gradient of the logits was asked for after they had been used, and the chunked "
            "loss never forms it. Call `logits.retain_grad()` or `logits.register_hook(...)` "
            "before computing the loss from them, or shard without chunked_loss."
        )


def _on_values(
    func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], ours: list[Logits]
) -> Any:
    cause = f"`{name}`"
    targets = ours if is_collective(func) else targets_of(func, args, kwargs)
    if name == "data" and func.__name__ == "__set__":
        targets = [args[0]]
    written = [each for each in targets if isinstance(each, Logits)]
    if not written and name not in _NEED_THE_STORAGE:
        copies = {id(each): each.copy_of_values(cause) for each in ours}
        new_args, new_kwargs = map_only(Logits, lambda each: copies[id(each)], (args, kwargs))
        result = func(*new_args, **new_kwargs)
        # A view of a copy would not pass a write on to the other stand-ins.
        if not any(each.is_lazy and plain_views_in(result, copies[id(each)]) for each in ours):
            return result
    reals = {id(each): each.real_values(cause) for each in ours}
    args, kwargs = map_only(Logits, lambda each: reals[id(each)], (args, kwargs))
    result = func(*args, **kwargs)
    for each in written:
        each.follow(reals[id(each)])
        each.store.was_written()
    return result
