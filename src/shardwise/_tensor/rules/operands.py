"""Operands, split or whole, in the form in which one rank computes with them."""

import functools

import torch
from torch import Tensor

from shardwise._errors import ShardwiseError
from shardwise._tensor import collectives
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import part_of, whole_of

broadcast_shapes = functools.lru_cache(maxsize=1024)(torch.broadcast_shapes)  # slow Python


def shared(tensor: Tensor, split: Split) -> Tensor:
    """All of a tensor, as an operand of this rank's part of the work."""
    return collectives.share(whole_of(tensor), split.group)


def broadcast_part(tensor: Tensor, split: Split, ndim: int) -> Tensor:
    """An operand's part, where it broadcasts to a result of `ndim` dimensions that is split so."""
    shape, size = tensor.shape, split.ownership.size
    dim = split.dim - (ndim - len(shape))
    if dim < 0 or (shape[dim] == 1 and size != 1):
        return shared(tensor, split)
    if shape[dim] != size:
        raise ShardwiseError(
            f"The size of a tensor of shape {tuple(shape)} must match {size} at dimension {dim}. "
            "Split tensors combine with whole tensors, not with one rank's part."
        )
    return part_of(tensor, split.at(dim))


def idle(*operands: Tensor) -> Tensor:
    """The scalar that a rank without a part computes in place of a kernel that refuses it.

    Its graph must lead to the same collectives as the other ranks'. It saves a tensor as the kernel
    would, since checkpointing starts and stops recomputing where tensors are saved.
    """
    return torch.stack([each.sum().to(operands[0].dtype) for each in operands]).sum().tanh()
