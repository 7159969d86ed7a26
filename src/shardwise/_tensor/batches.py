"""Checks that the ranks of a tensor- or context-parallel group compute on the same values."""

import dataclasses
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.agreement import digest, explain_difference, require_same
from shardwise._comm.group import Group
from shardwise._comm.mesh import ContextGroup
from shardwise._errors import DivergenceError
from shardwise._memory.elements import HostCopy, checksum, chunk_sums
from shardwise._tensor.randomness import random_states, set_random_states
from shardwise._tensor.tensor import SplitTensor
from shardwise._torch.fake import faking
from shardwise._torch.tensors import leaves, no_torch_function


def kind_of(group: Group) -> str:
    return f"{'context' if isinstance(group, ContextGroup) else 'tensor'}-parallel group"


def _remedy(group: Group) -> str:
    return (
        f"The ranks of a {kind_of(group)} must be fed the same batch: divide the data by "
        "world.data_rank and world.data_size, not by world.rank."
    )


def members(value: object) -> dict[str, Any]:
    if isinstance(value, Tensor | nn.Module | type):
        return {}
    if isinstance(value, dict):  # of a subclass that torch does not look into
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _batch(inputs: object, outer: bool = True) -> Iterator[object]:
    """The tensors and plain values among the inputs, and the tensors of a batch object."""
    for leaf in leaves(inputs):
        if isinstance(leaf, SplitTensor):
            continue
        if isinstance(leaf, Tensor):
            yield from leaf.unbind() if leaf.is_nested else [leaf.to_dense()]
        elif isinstance(leaf, Mapping):
            yield from _batch(list(leaf.values()), outer)
        elif outer and isinstance(leaf, int | float | str):
            yield leaf
        elif outer and getattr(getattr(leaf, "dtype", None), "hasobject", None) is False:
            yield zlib.crc32(leaf.__array__().tobytes())  # NumPy
        elif outer or dataclasses.is_dataclass(leaf):
            yield from _batch(list(members(leaf).values()), outer=False)


def _summary(value: object) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}, checksum {checksum(value)}"
    return repr(value)


def require_equal_weights(group: Group, module: nn.Module) -> None:
    """Compares the unsplit parameters: `split` is given one, and cannot broadcast the others."""
    facts = [
        (f"the unsplit parameter {name}", _summary(param))
        for name, param in module.named_parameters()
        if type(param).__torch_function__ is no_torch_function
        and param.layout == torch.strided
        and not param.is_meta
    ]
    remedy = "Build the model from the same seed or checkpoint on every rank."
    require_same(group, "compare unsplit weights", facts, remedy)


class BatchCheck:
    """Checks that a group's ranks have one batch, and gives them one stream of random numbers."""

    def __init__(self) -> None:
        self._pending: deque[list[HostCopy]] = deque()  # checksums of earlier batches

    def run(
        self, group: Group, inputs: object, may_wait: bool, what: str = "the model's inputs"
    ) -> None:
        """Unless the host may wait, a later call compares the values that are on an accelerator."""
        facts, late = [], []
        for each in _batch(inputs):
            if isinstance(each, Tensor) and not (may_wait or each.is_cpu or faking()):
                late.append(each)
                each = each.shape
            facts.append((what, _summary(each)))
        done = takewhile(lambda copies: all(each.has_arrived() for each in copies), self._pending)
        arrived = [[each.values.tolist() for each in copies] for copies in done]
        states = random_states()
        mine = digest(facts), list(map(checksum, states)), arrived
        replies = group.all_gather_object("forward pass of a split model", mine)
        batches, generators, sums = zip(*replies, strict=True)
        earlier = list(zip(*sums, strict=False))  # those that have arrived on every rank
        for _ in earlier:
            self._pending.popleft()
        if any(each != row[0] for row in earlier for each in row):
            raise DivergenceError(
                "Ranks differed in the model's inputs or targets in an earlier forward pass, and "
                f"any step since then is wrong. {_remedy(group)}"
            )
        if len(set(batches)) > 1:
            explain_difference(group, "compare batches", facts, _remedy(group))
        if late:
            self._pending.append([HostCopy(chunk_sums(each)) for each in late])
        if any(theirs != generators[0] for theirs in generators):
            for state in states:
                group.broadcast("share the random state", state, 0).wait()
            set_random_states(states)
