"""Modules that treat each token by itself run on a rank's own tokens, as ordinary tensors.

Experts sort their tokens, and some layers call a custom autograd function. No rule for an operator
could tell that the tokens stay apart.
"""

import contextlib
import inspect
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._log import warn_at_user_line
from shardwise._tensor.randomness import own_random_numbers
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import ContextTensor, local_of, wrap_inside
from shardwise._tensor.whole_graph import author_of, gets_unseen_term
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.hooks import Hooks
from shardwise._torch.node_order import edge_of, function_of, next_node_number, node_of, number_of
from shardwise._torch.tensors import leaves, map_only

_WITH_CUSTOM_FUNCTIONS = "Linear4bit", "BloomGelu"
_WITH_LINEAR_BACKWARD = "shardwise", "torch", "transformers", "bitsandbytes"


class _Call(NamedTuple):
    split: Split
    inputs: set[Any]  # their autograd nodes
    first_node: int  # the number of the first that the call makes
    undo: contextlib.ExitStack


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: dict[nn.Module, _Call] = {}


_running = _Running()


def is_known(module: nn.Module) -> bool:
    """The experts of transformers, whatever their implementation, and the classes above."""
    if any(kind.__name__ in _WITH_CUSTOM_FUNCTIONS for kind in type(module).__mro__):
        return True
    if not type(module).__name__.endswith("Experts") or isinstance(module, torch.jit.ScriptModule):
        return False
    names = list(inspect.signature(type(module).forward).parameters)
    return hasattr(module, "_apply_gate") or names[2:4] == ["top_k_index", "top_k_weights"]


def mark(module: nn.Module) -> None:
    """All tensors among its arguments and results must have the tokens in the same dimension."""
    _HOOKS.add_to(module)


@compiled_only_inline
def _before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if torch.compiler.is_compiling() or not tensors or not isinstance(tensors[0], ContextTensor):
        return None
    split = tensors[0].sharding
    leading = tensors[0].shape[: split.dim + 1]
    if len(leading) == tensors[0].dim() or any(t.shape[: len(leading)] != leading for t in tensors):
        return None

    def own_tokens(tensor: Tensor) -> Tensor:
        local = local_of(tensor, split)
        if local.shape[split.dim]:
            return local
        # Some kernels refuse no tokens, and the weights must take part in backward on every rank.
        shape = [1 if dim == split.dim else size for dim, size in enumerate(local.shape)]
        return torch.cat([local, local.new_zeros(shape)], split.dim)

    call = map_only(Tensor, own_tokens, (args, kwargs))
    inputs = {node_of(each) for each in leaves(call) if isinstance(each, Tensor)}
    undo = contextlib.ExitStack()
    _running.calls[module] = _Call(split, inputs, next_node_number(), undo)
    if module.training and any(
        isinstance(each, nn.Dropout) and each.p for each in module.modules()
    ):
        undo.enter_context(own_random_numbers(split.group))
    return call


@compiled_only_inline
def _after(module: nn.Module, _args: object, output: object) -> object:
    if torch.compiler.is_compiling() or module not in _running.calls:
        return None
    split, inputs, first_node, undo = _running.calls.pop(module)
    undo.close()
    _warn_of_functions(module, output, inputs, first_node)

    def as_split(local: Tensor) -> Tensor:
        has_tokens = split.ownership.count(split.group.rank)
        return wrap_inside(local if has_tokens else local.narrow(split.dim, 0, 0), split)

    return map_only(Tensor, as_split, output)


def _warn_of_functions(module: nn.Module, output: object, seen: set[Any], first_node: int) -> None:
    """Of the user's own. Nothing tells whether one is on tokens or on weights, to average it."""
    pending = [edge_of(each) for each in leaves(output) if isinstance(each, Tensor)]
    while pending:
        node, place = pending.pop()
        if node in seen or not gets_unseen_term(node, place):
            continue
        # An older node made a tensor that the module has kept. Ours may lead on to earlier layers.
        if number_of(node) < first_node and author_of(node) == "shardwise":
            continue
        seen.add(node)
        pending += node.next_functions
        if (kind := function_of(node)) and author_of(node) not in _WITH_LINEAR_BACKWARD:
            warn_at_user_line(
                ("function on own tokens", kind),
                f"With context parallelism, {type(module).__name__} runs on one rank's tokens, so "
                f"the backward of {kind.__name__}, whose result it uses, sees only this rank's "
                "term of a gradient. Scaling and masking are right, and clamping is not. If it is "
                "not linear in the gradient, use it only outside of that module.",
                any_rank=True,
            )


_HOOKS = Hooks("shardwise.tokens", _before, _after, with_kwargs=True)
