"""How long an operator takes: its arithmetic or its memory traffic, whichever is slower."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise._tools.plan.hardware import Rates
from shardwise._torch import tracing

Arguments = dict[str, Any]  # by their names in the operator's schema

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "_grouped_mm"}
_NO_KERNEL = {"_unsafe_view", "_local_scalar_dense", "is_set_to", "record_stream"}
# These write their first argument without reading it, or want only its shape.
_IGNORE_SELF = {
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_", "_foreach_zero_"),
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
    "nll_loss_backward",
}
# These read only the elements that they return.
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
# These touch only as much of their first argument as they are given values for.
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def nbytes(*values: Any) -> int:
    """A broadcast dimension is read once."""
    total = 0
    for tensor in tensors_in(values):
        count, strides = tensor.numel(), tensor.stride()
        if count and 0 in strides:
            for size, stride in zip(tensor.shape, strides, strict=True):
                count //= 1 if stride else size
        total += count * tensor.element_size()
    return total


@functools.cache
def _launches_kernel(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    only_shapes = operator.is_view or torch.Tag.inplace_view in operator.tags or "empty" in name
    return not (only_shapes or name in _NO_KERNEL or operator.namespace in ("prim", "profiler"))


def seconds(
    rates: Rates, operator: Any, args: tuple[Any, ...], kwargs: Arguments, result: Any
) -> float:
    if not _launches_kernel(operator):
        return 0.0
    name = operator.overloadpacket.__name__
    named = dict(zip(tracing.argument_names(operator), args, strict=False)) | kwargs
    arithmetic = 0.0
    if name in _PRODUCTS:
        left, right = tensors_in(args[:2] if name == "_grouped_mm" else args)[-2:]
        arithmetic = 2 * left.numel() * right.shape[-1] / (1e12 * rates.matmul_tflops)
    elif name.startswith("_scaled_dot_product"):
        operands = named["query"], named["key"], named["value"]
        call = tracing.Attention(*operands, bool(named.get("is_causal")), name.endswith("backward"))
        arithmetic = attention_seconds(rates, call)
    elif name in ("convolution", "convolution_backward"):
        arithmetic = _convolution_flops(named, result) / (1e12 * rates.matmul_tflops)
    return max(arithmetic, rates.streaming(_traffic(operator, name, named, result)))


def update_seconds(rates: Rates, updated_bytes: int, other_bytes: int) -> float:
    """One fused pass. It reads and writes masters and moments, and gradients and copies once."""
    return rates.streaming(2 * updated_bytes + other_bytes)


def attention_seconds(rates: Rates, call: tracing.Attention) -> float:
    """Two products forward and five backward; a causal kernel skips half of each."""
    query, key, value, is_causal, backward = call
    scores = query.shape[:-1].numel() * key.shape[-2] / (2 if is_causal else 1)
    by_key, by_value = (3, 2) if backward else (1, 1)
    flops = 2 * scores * (by_key * key.shape[-1] + by_value * value.shape[-1])
    return flops / (1e12 * rates.attention_tflops)


def _convolution_flops(named: Arguments, result: Any) -> int:
    """Backward takes as many again for the input's gradient, and for the weight's."""
    positions = named["input"] if named["transposed"] else named.get("grad_output", result)
    products = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    return int(2 * products * positions.numel() * named["weight"].shape[1:].numel())


def _traffic(operator: Any, name: str, named: Arguments, result: Any) -> int:
    """The bytes read and written."""
    if name in ("_fused_adam_", "_fused_adamw_"):  # by its schema it also writes the gradients
        updated = nbytes(named["self"], named["exp_avgs"], named["exp_avg_sqs"])
        return 2 * updated + nbytes(named["grads"])
    if name == "all_gather_copy_in":  # FSDP2's; it writes only this rank's part of the output
        return 2 * nbytes(named["all_gather_inputs"])
    if name in _LOOKUPS:
        return 2 * nbytes(result)
    if name in _SCATTERS:
        return 3 * nbytes(tensors_in(named.values())[-1])
    written = tracing.written_arguments(operator)
    unread = {each for each in written if each != "self"}
    if name in _IGNORE_SELF or (name in _PRODUCTS and named.get("beta") == 0):
        unread.add("self")
    read = nbytes(*(value for key, value in named.items() if key not in unread))
    return read + (nbytes(*(named.get(each) for each in written)) if written else nbytes(result))
