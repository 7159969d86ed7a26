"""Watching operators, and making meta tensors take the kernels that a real device would."""

import contextlib
from collections.abc import Iterator
from typing import Any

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


def returns_new_tensors(operator: Any) -> bool:
    """Neither views nor arguments."""
    schema = operator._schema
    aliases = schema.is_mutable or any(result.alias_info for result in schema.returns)
    return not aliases and operator is not aten._unsafe_view.default


class _FusedAttention(torch.autograd.Function):
    """Keeps what every fused kernel keeps: operands, result and one number for each row."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        rows, width = query.shape[:-1], value.shape[-1]
        same = width == query.shape[-1]
        result = torch.empty_like(query) if same else query.new_empty(*rows, width)
        sums = query.new_empty(rows, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, result, sums)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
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
def kernels_of(accelerator: bool) -> Iterator[None]:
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
            return _FusedAttention.apply(query, key, value, mask)  # type: ignore[no-untyped-call]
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
