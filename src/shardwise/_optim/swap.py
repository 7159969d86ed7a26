"""Runs the user's own optimizer object on other tensors than the parameters it was given.

Keeping that object keeps its schedulers, its state and whatever else its class has set up.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._memory.elements import master_dtype
from shardwise._optim.state_view import plain_tables
from shardwise._params.access import is_sharded
from shardwise._params.param import ShardedParam, sharded_param
from shardwise._torch.identity import exchange
from shardwise._torch.optim import without_step_hooks
from shardwise._torch.subclasses import in_classes
from shardwise._torch.tensors import ignoring_subclasses, leaves

Options = dict[str, Any]  # a param group
Groups = dict[ShardedParam, Options]
State = dict[str, Any]  # of one parameter
Tensors = dict[ShardedParam, Tensor]

REWRITING = ("train", "eval")  # methods of schedule-free optimizers, which change the weights
# Methods that Shardwise replaces on the instance.
REDIRECTED = ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict", *REWRITING)


def with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer and those that it wraps, as Lookahead does."""
    members = [optimizer]
    for member in members:
        for name, value in vars(member).items():
            if name not in ("state", "param_groups", "_sharded", "_originals"):
                wrapped = (each for each in leaves(value) if isinstance(each, Optimizer))
                members += [each for each in dict.fromkeys(wrapped) if each not in members]
    return members


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def sparams_of(optimizer: Optimizer) -> list[ShardedParam]:
    return list(filter(None, map(sharded_param, dict.fromkeys(parameters(optimizer)))))


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def call_on(optimizer: Optimizer, method: Callable[[Optimizer], object], tensors: Tensors) -> None:
    """Call a method such as `step` while the optimizer holds these in place of its parameters."""
    with swap_params(optimizer, {sparam.key: tensor for sparam, tensor in tensors.items()}):
        method(optimizer)


@contextlib.contextmanager
def swap_params(optimizer: Optimizer, kept: Collection[Tensor]) -> Iterator[None]:
    """The optimizer holds only these parameters. A dict also maps each to its stand-in."""
    stand_ins = kept if isinstance(kept, dict) else {param: param for param in kept}
    members = with_wrapped(optimizer)
    # Read before any is changed, since a wrapper usually shares its groups.
    originals: list[list[dict[str, Any]]] = [
        [{key: group[key] for key in ("params", "param_names") if key in group} for group in groups]
        for groups in (member.param_groups for member in members)
    ]
    attributes = vars(optimizer)
    redirected = {n: attributes.pop(n) for n in REDIRECTED if callable(attributes.get(n))}
    for member, lists in zip(members, originals, strict=True):
        for group, own in zip(member.param_groups, lists, strict=True):
            places = [index for index, param in enumerate(own["params"]) if param in stand_ins]
            group.update({key: [each[index] for index in places] for key, each in own.items()})
            group["params"] = [stand_ins[param] for param in group["params"]]
        _rekey(member, stand_ins)
    try:
        with without_step_hooks(optimizer), plain_tables():
            yield
    finally:
        for member, lists in zip(members, originals, strict=True):
            _rekey(member, {stand_in: param for param, stand_in in stand_ins.items()})
            for group, own in zip(member.param_groups, lists, strict=True):
                group.update(own)
        vars(optimizer).update(redirected)


@contextlib.contextmanager
def swap_in_masters(
    optimizer: Optimizer, on: torch.device | None = None, only: Collection[Tensor] | None = None
) -> Iterator[None]:
    """For loading: torch gives state each parameter's dtype and device; we want the master's.

    A class may also look at a parameter's shape or know it by identity, so those stay.
    """
    params = parameters(optimizer)
    with contextlib.ExitStack() as stack:
        for param in params if only is None else filter(only.__contains__, params):
            if (sparam := sharded_param(param)) is None:
                continue
            with contextlib.nullcontext() if sparam.split else ignoring_subclasses():
                shape, present = param.shape, (param.dtype, param.device.type)
            dtype, device = master_dtype(present[0]), on or sparam.bucket.update_device
            if (dtype, device.type) != present or is_sharded(param):
                blank = torch.zeros((), dtype=dtype, device=device).expand(shape)
                stack.enter_context(swap_data(param, blank, None))
        yield stack.enter_context(swap_params(optimizer, params))


def _rekey(optimizer: Optimizer, keys: Mapping[Tensor, Tensor]) -> None:
    state: defaultdict[Tensor, object] = optimizer.state
    for old, new in keys.items():
        if old is not new and old in state:
            state[new] = state.pop(old)


@contextlib.contextmanager
def swap_data(param: Tensor, data: Tensor, grad: Tensor | None) -> Iterator[None]:
    """Make the parameter object an ordinary one over other data for a while."""
    is_parameter = isinstance(param, nn.Parameter)
    with ignoring_subclasses():
        other = nn.Parameter(data, param.requires_grad)
    other.grad = grad
    exchange(param, other)
    try:
        with in_classes([param], {type(param): nn.Parameter} if is_parameter else {}):
            yield
    finally:
        exchange(param, other)
