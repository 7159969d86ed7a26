"""Divides an opaque function of independent rows, such as a fused loss, among a batch's ranks.

Given split tensors, a custom autograd function would gather them for each of its operators, and
every rank would compute all rows.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from shardwise._comm.mesh import Mesh
from shardwise._layout.ownership import Ownership
from shardwise._tensor.collectives import copy_to, gather_from, scatter_to
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import whole_of


def call_row_wise(
    mesh: Mesh, function: Callable[..., Any], args: Sequence[Any], by_row: Collection[int]
) -> tuple[Tensor | None, ...]:
    """`function(*args)`, whose results have a row for each row of the arguments at `by_row`."""
    args, splits = [whole_of(each) for each in args], []
    for group in mesh.context(), mesh.tensor():
        rows = len(args[min(by_row)])
        if not 1 < group.size <= rows:
            continue
        splits.append(split := Split(group, 0, Ownership.balanced(rows, group.size)))
        for index, each in enumerate(args):
            if isinstance(each, Tensor):
                args[index] = scatter_to(each, split) if index in by_row else copy_to(each, group)
    results = tuple(function(*args))
    for split in reversed(splits):
        results = tuple(None if each is None else gather_from(each, split) for each in results)
    return results
