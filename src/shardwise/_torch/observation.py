"""A tensor's own gradient, and whether the tensor has been written."""

from collections.abc import Callable

import torch
from torch import Tensor

read_grad = torch._C.TensorBase.grad.__get__  # type: ignore[union-attr]
write_grad = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]
keeping_version = torch.autograd.grad_mode._unsafe_preserve_version_counter


def write_counter(tensor: Tensor) -> Callable[[], int]:
    """Says how often the tensor has been written since. Inference tensors keep no count."""
    if tensor.is_inference():
        return lambda: 0
    start = tensor._version
    return lambda: tensor._version - start
