"""Large linear and embedding layers write their weight gradients straight into the bucket.

On a CPU, a temporary of that size costs much memory traffic, and page faults if it is not cached.
On an accelerator the copy is cheap, so there autograd's own path is used.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise._grads.arrivals import EmptyBatch
from shardwise._grads.reducer import Reducer
from shardwise._params.param import ShardedParam, stored_param
from shardwise._params.replicated.rounded import RoundedParameter
from shardwise._params.stage3.unsharded import UnshardedParameter
from shardwise._tensor.parameter import local_param
from shardwise._tensor.tensor import SplitTensor
from shardwise._torch.autograd import has_gradient_hooks, in_function_transform, will_run
from shardwise._torch.compiler import compiled_only_inline, not_compiled_alone, under_compiler
from shardwise._torch.hooks import Hooks, ModeStack
from shardwise._torch.tensors import own_parameters

SMALLEST_WEIGHT = 1 << 18  # elements; below this a copy is cheaper than a Python autograd node


def install(model: nn.Module) -> None:
    for module in model.modules():
        sparams = map(stored_param, filter(_is_large, map(local_param, own_parameters(module))))
        large = any(sparam and not sparam.bucket.on_accelerator for sparam in sparams)
        if large and not any(module.children()):
            _HOOKS.add_to(module)


def _is_large(weight: Tensor) -> bool:
    return weight.dim() == 2 and weight.numel() >= SMALLEST_WEIGHT and weight.is_cpu


@compiled_only_inline
class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: Any = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # the layer's own forward is compiled
            return func(*args, **kwargs)
        if func in _REPLACEMENTS and (split := [k for k in types if issubclass(k, SplitTensor)]):
            with self:  # the rule for split tensors calls the function again, on local tensors
                return split[0].__torch_function__(func, types, args, kwargs)
        result = _REPLACEMENTS[func](*args, **kwargs) if func in _REPLACEMENTS else None
        return func(*args, **kwargs) if result is None else result


_modes = ModeStack()


@not_compiled_alone
def _enter(module: nn.Module, _args: object) -> None:
    if not under_compiler() and torch.is_grad_enabled() and not in_function_transform():
        _modes.enter(module, _Redirect())


@compiled_only_inline
def _leave(module: nn.Module, _args: object, _output: object) -> None:
    if not torch.compiler.is_compiling():
        _modes.leave(module)


_HOOKS = Hooks("shardwise.direct", _enter, _leave)


def _reducer_of(sparam: ShardedParam) -> Reducer | None:
    listener = sparam.bucket.listener() if sparam.active else None
    return listener if isinstance(listener, Reducer) else None


def _eligible(weight: Tensor, inputs: Tensor) -> ShardedParam | None:
    kinds = nn.Parameter, RoundedParameter
    ordinary = isinstance(weight, UnshardedParameter) or type(weight) in kinds
    sparam = ordinary and weight.requires_grad and _is_large(weight) and stored_param(weight)
    plain_input = type(inputs) is Tensor and inputs.layout == torch.strided and not inputs.is_nested
    if sparam and plain_input and inputs.numel() and weight.is_floating_point():
        return sparam if _reducer_of(sparam) and not in_function_transform() else None
    return None


def _is_unwanted(sparam: ShardedParam) -> bool:
    """Only other gradients were asked for, or it was frozen since forward."""
    reducer = _reducer_of(sparam)
    if reducer is None:
        return False
    return will_run(reducer.arrivals.node(sparam)) is False or not sparam.param.requires_grad


def destination(
    sparam: ShardedParam, dtype: torch.dtype | None = None
) -> tuple[Tensor, bool] | None:
    """In backward: the gradient's place in its bucket, and whether that holds nothing yet.

    None if the gradient must go to autograd, because someone waits for it there, or if the bucket
    is not of `dtype`.
    """
    reducer = _reducer_of(sparam)
    if reducer is None or dtype not in (None, reducer.grad_buckets[sparam.bucket].dtype):
        return None
    if not will_run(reducer.arrivals.node(sparam)) or not sparam.param.requires_grad:
        return None
    if torch.is_grad_enabled() or has_gradient_hooks(sparam.param) or EmptyBatch.is_running():
        return None
    return reducer.destination(sparam)


def _deliver(
    sparam: ShardedParam, write: Callable[[Tensor, bool], object], compute: Callable[[], Tensor]
) -> Tensor | None:
    if place := destination(sparam):
        write(*place)
        return None
    return None if _is_unwanted(sparam) else compute()


@compiled_only_inline
class _Product(torch.autograd.Function):
    """rows @ weight + bias, with the weight transposed for a linear layer."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sparam: ShardedParam,
        transpose: bool,
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.sparam, ctx.transpose = sparam, transpose
        matrix = weight.t() if transpose else weight
        return rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        wants_rows, _, wants_bias, _, _ = ctx.needs_input_grad
        left, right = (grad.t(), rows) if ctx.transpose else (rows.t(), grad)
        with torch.autocast("cpu", enabled=False):
            return (
                grad @ (weight if ctx.transpose else weight.t()) if wants_rows else None,
                _deliver(
                    ctx.sparam,
                    lambda out, fresh: out.addmm_(left, right, beta=0 if fresh else 1),
                    lambda: left @ right,
                ),
                grad.sum(0) if wants_bias else None,
                None,
                None,
            )


@compiled_only_inline
class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, sparam: ShardedParam, padding: int | None
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.sparam, ctx.padding = sparam, padding
        return weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        if ctx.padding is not None:
            grad = grad.masked_fill((ids == ctx.padding)[:, None], 0)

        def write(out: Tensor, fresh: bool) -> None:
            (out.zero_() if fresh else out).index_add_(0, ids, grad.to(out.dtype))

        def compute() -> Tensor:
            return grad.new_zeros(ctx.sparam.shape).index_add_(0, ids, grad)

        return None, _deliver(ctx.sparam, write, compute), None, None


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, transpose: bool) -> Tensor | None:
    sparam = _eligible(weight, inputs)
    if sparam is None or inputs.dim() == 0 or torch.is_autocast_enabled("cpu"):
        return None
    reducer, width = _reducer_of(sparam), weight.shape[0 if transpose else 1]
    if not reducer or reducer.grad_buckets[sparam.bucket].dtype != weight.dtype:
        return None  # a product cannot be written in another dtype than its factors'
    if bias is not None and bias.shape != (width,):
        return None
    # Reshaped outside the function, whose output could otherwise not be edited in place.
    rows = inputs.reshape(-1, inputs.shape[-1])
    rows = _Product.apply(rows, weight, bias, sparam, transpose)  # type: ignore[no-untyped-call]
    return rows.view(*inputs.shape[:-1], width)  # type: ignore[no-any-return]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(input, weight, bias, transpose=True)


def _addmm(*args: Any, **options: object) -> Tensor | None:
    if options or len(args) != 3 or args[1].dim() != 2:
        return None
    return _product(args[1], args[2], args[0], transpose=False)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    norm_type: float = 2,
    **options: object,
) -> Tensor | None:
    sparam = _eligible(weight, input)
    if sparam is None or any(value not in (None, False) for value in options.values()):
        return None
    padding = None if padding_idx is None else padding_idx % len(weight)
    rows = _Lookup.apply(input.reshape(-1), weight, sparam, padding)  # type: ignore[no-untyped-call]
    return rows.view(*input.shape, weight.shape[1])  # type: ignore[no-any-return]


_REPLACEMENTS: dict[object, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.embedding: _embedding,
}
