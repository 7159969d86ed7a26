"""The tensors that have the memory, inside split tensors and other wrappers."""

import torch
from torch import Tensor, nn

from shardwise._tensor.tensor import in_context, innermost
from shardwise._torch.fake import is_fake
from shardwise._torch.tensors import flatten_subclass


def is_plain(value: object) -> bool:
    """A fake tensor stands for a plain one."""
    is_fake_plain = isinstance(value, Tensor) and is_fake(value)
    return type(value) is Tensor or (is_fake_plain and not isinstance(value, nn.Parameter))


def has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """A split tensor's is its local tensor. A weight has none that count as activations."""
    if in_context(tensor):
        return plain_tensors(innermost(tensor))
    if is_plain(tensor):
        return [tensor] if tensor.layout is torch.strided and not tensor.is_nested else []
    if isinstance(tensor, nn.Parameter):
        return []
    inner = flat[0] if (flat := flatten_subclass(tensor)) else vars(tensor)
    return [each for value in inner.values() if is_plain(value) for each in plain_tensors(value)]
