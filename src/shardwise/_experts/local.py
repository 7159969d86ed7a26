"""Shows a module only this rank's experts for the length of a call.

Note [The missing factor]
An expert's gradient is the sum over the batches of its group's k ranks, where the mean is wanted.
So gradients are divided by k as they enter the experts and multiplied by k as they leave, which
touches tokens and no weight. A term of the loss that reads the weights directly, the same on every
rank, passes neither place and is right as it is.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from shardwise._comm.group import Group
from shardwise._layout.ownership import Ownership
from shardwise._params.param import sharded_params
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._tensor.collectives import TypedFunction, tracked
from shardwise._tensor.parameter import SplitParameter, local_param, split_of
from shardwise._tensor.split import Split
from shardwise._torch.hooks import parameter_and_buffer_tables
from shardwise._torch.tensors import view_base

Change = Callable[[Tensor, bool], Tensor]  # also told whether it may have an entry for each expert
Numbers = dict[str, int]  # integer attributes


class _ScaleGradient(TypedFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        ctx.set_materialize_grads(False)  # an unused weight gets none
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad if grad is None or ctx.factor == 1 else grad * ctx.factor, None


def divided(group: Group, experts: int) -> Split:
    return Split(group, 0, Ownership.balanced(experts, group.size))


def part_of(split: Split, tensor: Tensor, rank: int | None = None) -> Tensor:
    """A rank's part of a tensor that has an entry for each expert. Any other stays whole."""
    return split.scatter(tensor, rank) if tensor.shape[:1] == (split.ownership.size,) else tensor


def is_expert(param: Tensor) -> bool:
    return (split := split_of(param)) is not None and split.of_experts


def expert_params(module: nn.Module) -> list[nn.Parameter]:
    return list(filter(is_expert, module.parameters()))


def is_whole(params: list[nn.Parameter]) -> bool:
    """As inside `gathered`."""
    return not any(isinstance(param, SplitParameter) for param in params)


def own_share(tensor: Tensor, ranks: int, stacked: Split | None = None) -> Tensor:
    """What an expert on this rank computes with. `stacked` divides a tensor that all ranks hold."""
    if (split := split_of(tensor)) and split.of_experts:
        if not isinstance(tensor, SplitParameter):
            return split.scatter(tensor)
        # Through a node that runs after the layer's last collective, since the gradient's arrival
        # may ask for a turn.
        local = local_param(tensor)
        return _ScaleGradient.apply(local, 1) if tracked(local) else local
    is_weight = isinstance(view_base(tensor), nn.Parameter)
    tensor = part_of(stacked, tensor) if stacked else tensor
    if is_weight:  # or backward would gather it between two of the layer's collectives
        tensor = tensor.clone()
    return _ScaleGradient.apply(tensor, ranks) if tracked(tensor) else tensor


@contextlib.contextmanager
def unsharded(params: list[nn.Parameter]) -> Iterator[None]:
    """At stage 3 the module's hooks have usually done this, but not if `forward` was called."""
    buckets = (sparam.bucket for sparam in sharded_params(params))
    units = dict.fromkeys(each.unit for each in buckets if isinstance(each, ShardedBucket))
    with runtime.using(units) if units else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def swapped(
    module: nn.Module, change: Change, numbers: Callable[[nn.Module], Numbers] = lambda _: {}
) -> Iterator[None]:
    """Replaces the tensors of the module and its submodules, and some of their numbers."""
    # A parametrization, such as a LoRA adapter on stacked weights, has factors for each expert.
    lists = (each for each in module.modules() if isinstance(each, ParametrizationList))
    parametrizations = {child for each in lists for child in each.children()}
    edits: list[tuple[dict[str, Any], dict[str, Any]]] = []
    for each in module.modules():
        params, buffers = parameter_and_buffer_tables(each)
        for table in params, buffers, vars(each):
            tensors = {name: t for name, t in table.items() if isinstance(t, Tensor)}
            is_stacked = table is not params or each in parametrizations
            edits.append((table, {name: change(t, is_stacked) for name, t in tensors.items()}))
        edits.append((vars(each), numbers(each)))
    before = [(table, name, table[name], new[name]) for table, new in edits for name in new]
    try:
        for table, name, _, new in before:
            table[name] = new
        yield
    finally:
        for table, name, old, new in before:
            if table.get(name) is new:  # otherwise forward has assigned it
                table[name] = old
