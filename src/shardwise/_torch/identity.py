"""Separates a tensor's Python object from the tensor that it stands for."""

import torch
from torch import Tensor


def exchange(first: Tensor, second: Tensor) -> None:
    """Swap two objects' tensors, with their gradients, versions and autograd hooks.

    Assigning `.data` of another dtype would make autograd forget hooks such as DDP's.
    """
    torch.clear_autocast_cache()  # it holds weak references, which torch cannot swap
    torch._C._swap_tensor_impl(first, second)
