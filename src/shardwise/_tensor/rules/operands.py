"""Operands, split or whole, in the form in which one rank computes with them."""

import functools

import torch
from torch import Tensor

from shardwise._errors import ShardwiseError
from shardwise._tensor import collectives, recent
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import local_of, whole_on

broadcast_shapes = functools.lru_cache(maxsize=1024)(torch.broadcast_shapes)  # slow Python


def wide(dtype: torch.dtype) -> torch.dtype:
    """For sums, which in 16 bits may overflow where the mean does not."""
    return torch.promote_types(dtype, torch.float32)


def blank_like(tensor: Tensor) -> Tensor:
    """For an operator that reads no values. It holds one element."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def replicated(tensor: Tensor, split: Split) -> Tensor:
    """The whole tensor, to combine with local tensors. Its gradient is all-reduced."""
    return collectives.copy_to(whole_on(tensor, split), split.group)


def local_operand(tensor: Tensor, split: Split, ndim: int) -> Tensor:
    """This rank's operand for a result that has `ndim` dimensions and is split as `split`."""
    shape, size = tensor.shape, split.ownership.size
    dim = split.dim - (ndim - len(shape))
    if dim < 0 or (shape[dim] == 1 and size != 1):
        return replicated(tensor, split)
    if shape[dim] != size:
        raise ShardwiseError(
            f"The size of a tensor of shape {tuple(shape)} must match {size} at dimension {dim}. "
            "Split tensors combine with whole tensors, not with one rank's local tensor."
        )
    if split.in_context and type(tensor) is Tensor and not tensor.requires_grad:
        return recent.cut(tensor, split.at(dim))
    return local_of(tensor, split.at(dim))


def dummy_result(*operands: Tensor) -> Tensor:
    """A scalar that stands in for the result of a kernel that refuses empty local tensors.

    Its graph must lead to the same collectives as the other ranks'. It saves a tensor as the kernel
    would, since checkpointing starts and stops recomputing where tensors are saved.
    """
    return torch.stack([each.sum().to(operands[0].dtype) for each in operands]).sum().tanh()
