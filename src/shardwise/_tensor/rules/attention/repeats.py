"""Remembers which key heads are copies, so that only one of each travels.

Transformers repeats the heads of grouped-query attention whenever there is a mask, and so does
most eager attention. The copies' gradients are summed in the end, so it is exact to give the first
copy all of it.
"""

import math

from torch import Tensor

from shardwise._tensor.tensor import ContextTensor, SplitTensor
from shardwise._torch.tensors import version, view_base

_NOTE = "_shardwise_repeats"


def note_repeats(local: Tensor, repeats: int) -> None:
    """Of a new local tensor, whose second of four dimensions has each entry so many times."""
    if local.dim() == 4 and local.is_contiguous() and not local.is_inference():
        vars(view_base(local))[_NOTE] = repeats, _heads(local)


def note_reshape(source: SplitTensor, local: Tensor) -> None:
    """`expand` and then `reshape` is the usual way to repeat heads."""
    before = source.local_tensor
    if (
        isinstance(source, ContextTensor)
        and before.dim() == 5
        and before.stride(2) == 0
        and local.shape == (before.shape[0], math.prod(before.shape[1:3]), *before.shape[3:])
    ):
        note_repeats(local, before.shape[2])


def repeats_of(tensor: Tensor) -> int:
    """How often each head is there in a row. All ranks get the same answer."""
    if not isinstance(tensor, ContextTensor) or tensor.dim() != 4:
        return 1
    (group, dim, ownership), local = tensor.sharding, tensor.local_tensor
    if dim < 2 or min(map(ownership.count, range(group.size))) < 2:
        return 1  # the strides of such short tensors may differ between the ranks
    if local.stride(1) == 0:
        return local.shape[1]
    repeats, seen = vars(view_base(local)).get(_NOTE, (1, None))
    return int(repeats) if repeats > 1 and seen == _heads(local) else 1


def _heads(local: Tensor) -> tuple[object, ...]:
    """The same for a view that has the same heads, such as a transpose, until they are written."""
    return local.shape[:2], local.stride()[:2], version(local)
