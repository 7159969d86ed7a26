"""Watching operators, and making meta tensors take the kernels that a real device would."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as module_hooks
from torch.utils import _python_dispatch

aten = torch.ops.aten

DispatchMode = _python_dispatch.TorchDispatchMode
READ_SCALAR = aten._local_scalar_dense.default
GROUPED_PRODUCT = aten._grouped_mm.default


def writes_arguments(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


@functools.cache
def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


@functools.cache
def written_arguments(operator: Any) -> list[str]:
    arguments = operator._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def returns_new_tensors(operator: Any) -> bool:
    """Neither views nor arguments."""
    schema = operator._schema
    aliases = schema.is_mutable or any(result.alias_info for result in schema.returns)
    return not aliases and operator is not aten._unsafe_view.default


class Attention(NamedTuple):
    """A call of a fused kernel."""

    query: Tensor
    key: Tensor
    value: Tensor
    is_causal: bool
    backward: bool


class _FusedAttention(torch.autograd.Function):
    """Keeps what every fused kernel keeps: operands, result and one number for each row."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *options: Any
    ) -> Tensor:
        ctx.is_causal, ctx.listener = options
        ctx.listener(Attention(query, key, value, ctx.is_causal, backward=False))
        rows, width = query.shape[:-1], value.shape[-1]
        same = width == query.shape[-1]
        result = torch.empty_like(query) if same else query.new_empty(*rows, width)
        sums = query.new_empty(rows, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, result, sums)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        ctx.listener(Attention(saved[0], saved[1], saved[2], ctx.is_causal, backward=True))
        operands = zip(saved, ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(each) if needed else None for each, needed in operands)


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    """Without the forward hooks that torch calls for every module."""
    tables = module_hooks._global_forward_pre_hooks, module_hooks._global_forward_hooks
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.callback(table.update, dict(table))
            table.clear()
        yield


@contextlib.contextmanager
def kernels_of(accelerator: bool, on_attention: Callable[[Attention], None]) -> Iterator[None]:
    """On meta tensors torch would take the plain formulas, which keep far more for backward."""

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        mask = attn_mask
        if mask is not None and mask.dtype == torch.bool:
            mask = query.new_empty(mask.shape)
        if accelerator or not (dropout_p or (mask is not None and mask.requires_grad)):
            return _FusedAttention.apply(query, key, value, mask, is_causal, on_attention)  # type: ignore[no-untyped-call]
        plain = aten._scaled_dot_product_attention_math
        return plain(query, key, value, mask, dropout_p, is_causal, **options)[0]

    def dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
        return torch.native_dropout(tensor, p, train)[0] if train and p else tensor

    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("scaled_dot_product_attention", attention, "AutogradMeta")
        if accelerator:
            library.impl("dropout", dropout, "AutogradMeta")
        yield
    finally:
        library._destroy()
