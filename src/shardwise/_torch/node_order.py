"""Autograd numbers its nodes in the order in which a thread makes them."""

from typing import Any, NamedTuple

import torch

from shardwise._torch.autograd import running_node


class RunningNode(NamedTuple):
    number: int
    is_checkpoint: bool  # a reentrant one, whether torch's or another library's


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def node_of(tensor: torch.Tensor) -> Any:
    with torch._C.DisableTorchFunction():  # a mode would take it for the model's own read
        return tensor.grad_fn


def edge_of(tensor: torch.Tensor) -> tuple[Any, int]:
    """Its node, and which of that node's outputs it is."""
    with torch._C.DisableTorchFunction():
        return tensor.grad_fn, tensor.output_nr


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def function_of(node: object) -> type | None:
    """The `torch.autograd.Function` that made the node, if one did."""
    return getattr(node, "_forward_cls", None)


def calls_module_hooks(node: object) -> bool:
    """Whether it is there for a module's full backward hooks."""
    return function_of(node) is torch.nn.modules._functions.BackwardHookFunction


def running_node_number() -> RunningNode | None:
    if (node := running_node()) is None:
        return None
    return RunningNode(node._sequence_nr(), "checkpoint" in node.name().lower())
