"""The dense values that a quantised weight stands for, as its own library computes them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._params.packed import EIGHT_BIT, FOUR_BIT, format_of
from shardwise._torch.tensors import map_inside


def dequantised(weight: Any, whole: Callable[[Tensor], Tensor]) -> Tensor:
    """`whole` returns a whole copy of a part."""
    if format_of(weight) == EIGHT_BIT:
        return whole(weight) * (whole(weight.SCB) / 127).unsqueeze(1)
    if format_of(weight) == FOUR_BIT:
        from bitsandbytes.functional import dequantize_4bit

        state = copy.copy(weight.quant_state)
        state.absmax = whole(state.absmax)
        if state.nested:
            state.state2 = copy.copy(state.state2)
            state.state2.absmax = whole(state.state2.absmax)
        dense: Tensor = dequantize_4bit(whole(weight), state)
        return dense
    wrapper: Any = map_inside(whole, weight)
    for method in "get_original_weight", "dequantize":  # the first is that of torchao's NF4
        if getattr(type(wrapper), method, Tensor.dequantize) is not Tensor.dequantize:
            dense = getattr(wrapper, method)()
            return dense if type(dense) is Tensor else dequantised(dense, lambda part: part)
    # Any subclass that a layer can compute with can be multiplied with the identity.
    identity = torch.eye(wrapper.shape[-1], dtype=wrapper.dtype, device=wrapper.device)
    return torch.nn.functional.linear(identity, wrapper).mT.contiguous()
