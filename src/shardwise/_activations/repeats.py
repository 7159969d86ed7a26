"""Finds blocks that compute something else when they are repeated.

Note [Comparing a repeat]
A snapshot cannot hold all that a block may read, such as globals. So a few elements of what it
saves are compared with the recomputed ones. They go to the host once a step, and the verdict goes
with the exchange before the update. After the first step an accelerator is not waited for, so
its verdict can come a step late.

An accelerator's kernels may add in any order. So values may differ by the rounding of the block's
narrowest dtype. That can tip a router's choice, and a kernel may also deal rows to experts in any
order and leave padding unwritten. So there the comparison ends at the block's first own indices.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._activations.plain import has_values, plain_tensors
from shardwise._comm.replies import Replies
from shardwise._errors import ShardwiseError
from shardwise._memory.elements import HostCopy

_ELEMENTS = 16  # of each tensor
_MOST_UNSENT = 1024  # repeats
_INDEX_DTYPES = torch.int32, torch.int64


def may_be_sampled(tensor: Tensor) -> bool:
    is_number = has_values(tensor) and tensor.is_floating_point() and tensor.itemsize > 1
    return is_number and not tensor.is_nested and tensor.numel() > 0 and _is_dense(tensor)


def may_come_in_any_order(tensor: Tensor) -> bool:
    """Whether it may hold indices that an accelerator has chosen. Attention saves two as a seed."""
    return any(
        each.dtype in _INDEX_DTYPES and each.numel() > 2 and not each.is_cpu
        for each in plain_tensors(tensor)
    )


def _is_dense(tensor: Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) == tensor.numel()


def _spread(tensor: Tensor) -> Tensor:
    return tensor.as_strided([_ELEMENTS], [(tensor.numel() - 1) // (_ELEMENTS - 1)])


class Sample:
    """Of some saved tensors, by their place in the block. Taking it costs one kernel."""

    def __init__(self, saved: dict[int, Tensor], dtypes: set[torch.dtype]) -> None:
        """`dtypes` are all that the block computes in."""
        self.precision = max(1e-4, *(4 * torch.finfo(each).eps for each in dtypes))
        # Kernels leave parts of their small statistics unwritten.
        largest = max(saved.values(), key=Tensor.numel)
        saved = {at: each for at, each in saved.items() if 16 * each.numel() >= largest.numel()}
        last = saved[max(saved)]
        kind = last.dtype, last.device
        saved = {at: each for at, each in saved.items() if (each.dtype, each.device) == kind}
        self._strides = {at: each.stride() for at, each in saved.items()}
        self._values = torch.stack([*map(_spread, saved.values())])

    def beside(self, recomputed: dict[int, Tensor]) -> Tensor:
        """Both runs' elements. A tensor that has not been recomputed stands beside itself."""
        rows = list(self._values)
        for row, (at, strides) in enumerate(self._strides.items()):
            if (each := recomputed.get(at)) is not None and each.stride() == strides:
                rows[row] = _spread(each)
        return torch.stack([*self._values, *rows]).view(2, -1, _ELEMENTS)


class _Sent(NamedTuple):
    blocks: list[tuple[str, float]]  # for each row, with the precision
    values: HostCopy
    is_late: bool = False


class Repeats:
    """A `Check`. Without `rank` nobody exchanges it, and it raises in backward."""

    is_excused = False  # the running repeat saves stand-ins, which backward will not read

    def __init__(self, rank: int | None = None) -> None:
        self._rank, self._has_compared = rank, False
        self._unsent: list[tuple[tuple[str, float], Tensor]] = []
        self._sent: deque[_Sent] = deque()
        self._failure: str | None = None

    def add(self, block: str, sample: Sample, recomputed: dict[int, Tensor]) -> None:
        if Repeats.is_excused:
            Repeats.is_excused = False
            return
        self._unsent.append(((block, sample.precision), sample.beside(recomputed)))
        if self._rank is None or len(self._unsent) >= _MOST_UNSENT:
            self._collect()
        if self._rank is None and self._failure:
            failure, self._failure = self._failure, None
            raise ShardwiseError(failure)

    def payload(self) -> object:
        self._collect()
        return self._failure and f"On rank {self._rank}: {self._failure}"

    def compare(self, replies: Replies) -> None:
        self._failure = None
        for failure in filter(None, replies.distinct):
            self._sent.clear()
            raise ShardwiseError(failure)

    def _collect(self) -> None:
        unsent, self._unsent = self._unsent, []
        for kind in {(runs.dtype, runs.device) for _, runs in unsent}:
            alike = [each for each in unsent if (each[1].dtype, each[1].device) == kind]
            values = torch.cat([runs for _, runs in alike], 1)
            blocks = [block for block, runs in alike for _ in range(runs.size(1))]
            self._sent.append(
                _Sent(blocks, HostCopy(values if self._has_compared else values.cpu()))
            )
        self._has_compared |= bool(unsent)
        while self._sent and self._sent[0].values.has_arrived():
            self._failure = _verdict(self._sent.popleft()) or self._failure
        self._sent = deque(each._replace(is_late=True) for each in self._sent)


def _verdict(sent: _Sent) -> str | None:
    names, precisions = zip(*sent.blocks, strict=True)
    first, second = sent.values.values.double()
    limit = first.new_tensor(precisions)[:, None] * first.abs().nan_to_num(0, 0).amax(
        1, keepdim=True
    )
    differs = 4 * ((first - second).abs() > limit).sum(1) >= _ELEMENTS
    if not differs.any():
        return None
    when = "an earlier step were wrong" if sent.is_late else "this step are wrong"
    return (
        f"{names[int(differs.byte().argmax())]} computed other values when it was recomputed "
        f"in backward, so the gradients of {when}. It reads something that changed after its "
        "forward pass, such as a global, a class attribute, a configuration or a weight. Pass that "
        "as an argument or keep it in an attribute of the block, change it after backward, or "
        "leave out recompute= and memory=."
    )
