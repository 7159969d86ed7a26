"""Who watches a tensor's gradient, and whether the tensor has been written."""

from collections.abc import Callable

import torch
from torch import Tensor

read_grad = torch._C.TensorBase.grad.__get__  # type: ignore[attr-defined]
write_grad = torch._C.TensorBase.grad.__set__  # type: ignore[attr-defined]


def is_observed(tensor: Tensor) -> bool:
    """Whether a hook or `retain_grad` waits for the gradient of this very tensor."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def write_counter(tensor: Tensor) -> Callable[[], int]:
    """Says how often the tensor has been written since. Inference tensors keep no count."""
    if tensor.is_inference():
        return lambda: 0
    start = tensor._version
    return lambda: tensor._version - start
