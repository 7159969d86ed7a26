"""The owner's side of Note [Asking the owner]: its weights as plain tensors, and their gradients.

It may be anywhere in its own program when it is asked, so nothing here runs a hook of stage 3's,
changes a module or goes through autograd's accumulation.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shardwise._errors import ShardwiseError
from shardwise._experts.layer import Forward
from shardwise._grads.ordered import OrderedReducer
from shardwise._params.param import Bucket, ShardedParam, by_bucket, sharded_params, stored_param
from shardwise._params.rounded_copies import plain
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._tensor.parameter import local_param
from shardwise._torch.autograd import accumulator, has_gradient_hooks, will_run
from shardwise._torch.modules import all_children, rebuilt

Values = Callable[[Tensor], Tensor]  # of a parameter, what this rank computes with

_HOOKS_THAT_GATHER = ("shardwise.scope", "shardwise.await", "shardwise.direct")
_HOOKS_THAT_SAVE = ("shardwise.recompute", "shardwise.memory")


class Gathered:
    """One layer's weights, where stage 3 shards them further. All ranks renew them together."""

    def __init__(self) -> None:
        self._key: object = None
        self._values: dict[ShardedParam, Tensor] = {}

    def clear(self) -> None:
        self._key, self._values = None, {}

    def values_of(self, params: list[nn.Parameter]) -> Values:
        sparams = [each for each in sharded_params(params) if _communicates(each.bucket)]
        if (key := [(each, each.generation) for each in sparams]) != self._key:
            self.clear()
            for bucket, members in by_bucket(sparams).items():
                self._values.update(zip(members, bucket.read(members, exact=False), strict=True))
            self._key = key
        return self._value

    def _value(self, param: Tensor) -> Tensor:
        sparam = stored_param(local := local_param(param))
        if sparam in self._values:
            return self._values[sparam].detach()
        if sparam and isinstance(sparam.bucket, ShardedBucket):
            return sparam.in_bucket(sparam.bucket.whole())
        if sparam:
            sparam.bucket.wait_for_weights()
        return plain(local)


def _communicates(bucket: Bucket) -> bool:
    return isinstance(bucket, ShardedBucket) and bucket.communicates


def with_values(module: nn.Module, values: Values) -> nn.Module:
    """A shallow copy that computes with plain tensors."""
    children = {name: with_values(each, values) for name, each in all_children(module).items()}
    params = {name: values(p) for name, p in module.named_parameters("", False, False)}
    twin = rebuilt(module, params, children, (*_HOOKS_THAT_GATHER, *_HOOKS_THAT_SAVE))
    if isinstance(vars(twin).get("forward"), Forward):
        del vars(twin)["forward"]
    return twin


def parametrizations_of(module: nn.Module) -> tuple[dict[str, list[nn.Module]], list[Tensor]]:
    """Without their tensors, which come apart. PEFT registers them only while its wrapper runs."""
    empty: dict[str, list[nn.Module]] = {}
    tensors: list[Tensor] = []
    for name, steps in getattr(module, "parametrizations", {}).items():
        empty[name] = list(map(copy.copy, steps))
        for state in map(vars, empty[name]):
            for key in [key for key, value in state.items() if isinstance(value, Tensor)]:
                tensors.append(state[key])
                state[key] = Tensor
    return empty, tensors


def parametrized(twin: nn.Module, steps: dict[str, list[nn.Module]], tensors: Any) -> nn.Module:
    """The result of `with_values`, with another rank's parametrizations in place of its own."""
    weights, given = dict(twin.named_parameters(recurse=False)), iter(tensors)
    children = all_children(twin)
    weights |= {name: each.original for name, each in children.pop("parametrizations", {}).items()}  # type: ignore[operator]
    for name, functions in steps.items():
        for function in map(copy.copy, functions):
            state = vars(function)
            state.update({key: next(given) for key, value in state.items() if value is Tensor})
            weights[name] = function(weights[name])
    bare = rebuilt(twin, weights, children, ())
    bare.__class__ = parametrize.type_before_parametrizations(twin)
    return bare


def _reducer_of(param: Tensor) -> tuple[OrderedReducer, ShardedParam] | None:
    sparam = stored_param(param)
    listener = sparam.bucket.listener() if sparam else None
    return (listener, sparam) if sparam and isinstance(listener, OrderedReducer) else None


def wants_gradients(name: str, params: list[nn.Parameter]) -> bool:
    """Whether the running backward pass accumulates those of these trainable local tensors."""
    answers = {will_run(accumulator(param)) for param in params}
    if None in answers or any(map(has_gradient_hooks, params)) or {True, False} <= answers:
        raise ShardwiseError(
            f"The gradients of {name} are computed by the ranks that hold its experts, so they "
            "reach neither hooks nor torch.autograd.grad, and `inputs=` must name all or none. "
            "Call backward(), and read param.grad afterwards."
        )
    for reducer, _ in filter(None, map(_reducer_of, params if True in answers else ())):
        reducer.open_pass()
    return True in answers


@torch.no_grad()
def add_gradient(param: nn.Parameter, gradient: Tensor) -> None:
    if found := _reducer_of(param):
        found[0].add_gradient(found[1], gradient)
    else:
        param.grad = gradient if param.grad is None else param.grad + gradient
