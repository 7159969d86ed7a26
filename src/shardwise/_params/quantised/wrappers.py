"""A wrapper subclass around sharded parts, away from its module's forward pass.

Inside `__torch_dispatch__` torch lets no placeholder intercept, so the subclass would compute with
its filler. Torch and `deepcopy` look their methods up on the object, so ours go there, and the
weight keeps its class. None of them refers to the wrapper, which is still freed by reference count.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._errors import ShardwiseError
from shardwise._params.packed import places
from shardwise._params.param import ParamState, ShardedParam, stored_param
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import unit_of
from shardwise._torch.calls import written_by_schema
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import (
    flag_as_parameter,
    flatten_subclass,
    ignoring_subclasses,
    leaves,
    unflatten_subclass,
)


def _sparams(value: object) -> list[ShardedParam]:
    is_wrapper = isinstance(value, Tensor) and flatten_subclass(value)
    return [s for each in places(value) if (s := stored_param(each.get()))] if is_wrapper else []


def _sharded(tree: object) -> list[ShardedParam]:
    return [s for each in leaves(tree) for s in _sparams(each) if s.state is ParamState.SHARDED]


def guard(wrapper: Any) -> Any:
    """It does nothing to other values."""
    if _sparams(wrapper) and (flat := flatten_subclass(wrapper)):
        for inner in flat[0].values():
            guard(inner)
        with ignoring_subclasses():
            layout = type(wrapper), *flat, wrapper.shape, wrapper.stride()
        vars(wrapper).update(
            __torch_dispatch__=functools.partial(_dispatch, type(wrapper)),
            __deepcopy__=functools.partial(_copied, layout, isinstance(wrapper, nn.Parameter)),
        )
    return wrapper


def _copied(layout: tuple[Any, ...], is_parameter: bool, memo: dict[int, Any]) -> Any:
    kind, inner, *rest = layout
    twin = unflatten_subclass(kind, {n: copy.deepcopy(t, memo) for n, t in inner.items()}, *rest)
    return guard(flag_as_parameter(twin) if is_parameter else twin)


@compiled_only_inline
def _dispatch(kind: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    call: Callable[[], Any] = functools.partial(kind.__torch_dispatch__, func, types, args, kwargs)
    if not (sparams := _sharded((args, kwargs))):
        return call()
    if func is torch.ops.aten.detach.default and (flat := flatten_subclass(args[0])):
        return guard(unflatten_subclass(kind, *flat, args[0].shape, args[0].stride()))
    if func is torch.ops.aten.copy_.default and args[0] is args[1]:
        return args[0]
    if written := _sharded(written_by_schema(func, args, kwargs)):
        raise ShardwiseError(
            f"`{func}` would write to {written[0].name}, which is quantised and sharded. Do it "
            "inside `with shardwise.gathered(param, modifier_rank=0):` on every rank."
        )
    with runtime.using([unit for sparam in sparams if (unit := unit_of(sparam.param))]):
        result = call()
    for each in leaves(result):
        guard(each)  # it may have been given one of the parts as it is
    return result


@torch.no_grad()
def load_parts(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A pre-hook of `load_state_dict`. What does not fit is left for torch to report."""
    for name, weight in module.named_parameters(recurse=False):
        if _sharded(weight) and type(value := state.get(prefix + name)) is type(weight):
            ours, theirs = ({p.name: p.get() for p in places(each)} for each in (weight, value))
            if _formats(ours) == _formats(theirs):
                for key, part in ours.items():
                    part.copy_(theirs[key])
                state[prefix + name] = weight


def _formats(parts: dict[str, Tensor]) -> dict[str, object]:
    return {name: (part.shape, part.dtype) for name, part in parts.items()}
