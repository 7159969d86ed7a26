"""Finding out which operators and autograd nodes a piece of code has made."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardwise._torch.tensors import Operator


def is_repeatable(operator: Operator) -> bool:
    return (
        not operator._schema.is_mutable and torch.Tag.nondeterministic_seeded not in operator.tags
    )


def nodes_since(number: int, outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> Iterator[Node]:
    """Those between the inputs and the outputs. An input's number may be another thread's."""
    waiting, seen = [each.grad_fn for each in outputs], {None, *(each.grad_fn for each in inputs)}
    while waiting:
        if (node := waiting.pop()) not in seen and node and node._sequence_nr() >= number:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node
