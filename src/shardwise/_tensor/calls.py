"""What happens around the outermost module of a forward pass that uses split parameters.

`split` is given no module, so the hooks are torch's global ones, installed at the first split.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from shardwise._comm.agreement import digest, explain_difference
from shardwise._comm.group import Group
from shardwise._memory import checksum
from shardwise._tensor import collectives
from shardwise._tensor.copies import GatheredCopy
from shardwise._tensor.parameter import split_of
from shardwise._tensor.randomness import random_states, set_random_states
from shardwise._tensor.tensor import SplitTensor
from shardwise._torch.autograd import in_backward, never_compiled
from shardwise._torch.modules import keywords_of_running_call
from shardwise._torch.tensors import leaves, map_only

_stack: list[nn.Module] = []
# Backward may recompute any module on its own, and must treat it as forward did.
_ran_outermost: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def running() -> list[nn.Module]:
    """The modules whose forward has begun and not ended, outermost first."""
    return _stack


@functools.cache
def install() -> None:
    module_hooks.register_module_forward_pre_hook(_before_forward)
    module_hooks.register_module_forward_hook(_after_forward, always_call=True)


@never_compiled
def _before_forward(module: nn.Module, args: tuple[Any, ...]) -> None:
    if not in_backward():
        (_ran_outermost.discard if _stack else _ran_outermost.add)(module)
    _stack.append(module)
    if len(_stack) == 1 and module in _ran_outermost:
        splits = (
            split_of(param) for param in module.parameters() if isinstance(param, SplitTensor)
        )
        if (split := next(splits, None)) and split.group.size > 1:
            _start_together(
                split.group, (args, dict(sorted(keywords_of_running_call(module).items())))
            )


@never_compiled
def _after_forward(module: nn.Module, _args: object, output: object) -> object:
    if not _stack or _stack[-1] is not module:
        return None  # an earlier hook raised
    try:
        return _made_whole(output) if len(_stack) == 1 and module in _ran_outermost else None
    finally:
        _stack.pop()
        if not _stack:
            collectives.forget_shared()


def _made_whole(output: object) -> object:
    """Also in the attributes of a result object. Deeper down, as in a cache, tensors stay split."""

    @functools.cache
    def whole(key: int) -> Tensor:
        tensor = found[key]
        return tensor.whole() if isinstance(tensor, SplitTensor) else tensor.clone()

    def convert(value: Any) -> Any:
        ours = (SplitTensor, GatheredCopy)
        new = {id(leaf): leaf for leaf in leaves(value) if isinstance(leaf, ours)}
        found.update(new)
        return map_only(ours, lambda tensor: whole(id(tensor)), value) if new else value

    found: dict[int, Tensor] = {}
    output = convert(output)
    for leaf in leaves(output):
        if not isinstance(leaf, Tensor | nn.Module | type) and hasattr(leaf, "__dict__"):
            vars(leaf).update({name: convert(value) for name, value in vars(leaf).items()})
    found.clear()
    return output


def _start_together(group: Group, inputs: object) -> None:
    """Check that the ranks have one batch, and give them one stream of random numbers."""
    batch = [
        leaf
        for leaf in leaves(inputs)
        if isinstance(leaf, Tensor) and not isinstance(leaf, SplitTensor)
    ]
    facts = [
        (
            f"input tensor {index} of the model",
            f"shape {tuple(each.shape)}, checksum {checksum(each.to_dense())}",
        )
        for index, each in enumerate(batch)
    ]
    states = random_states()
    mine = digest(facts), list(map(checksum, states))
    replies = group.meet("forward pass of a split model", mine)
    if any(theirs != replies[0][0] for theirs, _ in replies):
        remedy = (
            "The ranks of a tensor-parallel group must be fed the same batch: divide the data by "
            "world.data_rank and world.data_size, not by world.rank."
        )
        explain_difference(group, "compare batches", facts, remedy)
    if any(theirs != replies[0][1] for _, theirs in replies):
        for state in states:
            group.broadcast("share the random state", state, 0).wait()
        set_random_states(states)
