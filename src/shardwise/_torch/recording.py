"""Finding out which operators and autograd nodes a piece of code has made."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise._torch.tensors import Operator, leaves

DispatchMode: Any = TorchDispatchMode


def is_repeatable(operator: Operator) -> bool:
    return (
        not operator._schema.is_mutable and torch.Tag.nondeterministic_seeded not in operator.tags
    )


def written_by(operator: Operator, args: Any, kwargs: Any) -> list[Any]:
    if not operator._schema.is_mutable:
        return []
    formal = operator._schema.arguments
    given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    return leaves([given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write])


def next_node_number() -> int:
    """Of this thread's autograd nodes."""
    return int(torch._C._autograd._get_sequence_nr())


def nodes_since(number: int, outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> Iterator[Node]:
    """Those between the inputs and the outputs. An input's number may be another thread's."""
    waiting, seen = [each.grad_fn for each in outputs], {None, *(each.grad_fn for each in inputs)}
    while waiting:
        if (node := waiting.pop()) not in seen and node and node._sequence_nr() >= number:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node
