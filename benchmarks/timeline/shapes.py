"""Runs operators on fake tensors, several times as fast as their own mode where calls repeat."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
    unset_fake_temporarily,
)

from shardwise._tools.plan.costs import tensors_in

_MOST_REAL_ELEMENTS = 1 << 25
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Shapes:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._repeats: dict[object, Callable[..., Any]] = {}

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((*args, *kwargs.values()))
        if all(map(_is_index, operands)) and (operands or "arange" in operator.__name__):
            return _keeping_values(operator, args, kwargs)
        if not all(isinstance(each, FakeTensor) and each.constant is None for each in operands):
            return operator(*args, **kwargs)
        if (
            operator.overloadpacket is torch.ops.aten.set_
        ):  # the mode's cache would keep the storage
            with in_kernel_invocation_manager(self._mode):
                return operator(*args, **kwargs)
        if operator.is_view:
            with in_kernel_invocation_manager(self._mode):
                views = operator(*args, **kwargs)
                return _each(lambda view: FakeTensor(self._mode, view, args[0].fake_device), views)
        call = operator, _signature(args), _signature(kwargs.items())
        if repeat := self._repeats.get(call):
            return repeat(*args)
        result = operator(*args, **kwargs)
        if repeat := self._repetition(operator, operands, result):
            self._repeats[call] = repeat
        return result

    def _repetition(self, operator: Any, operands: list[Tensor], result: Any) -> Any:
        """What gives the same result for operands of the same shapes, if that is simple."""
        if torch.Tag.inplace_view in operator.tags or operator.namespace not in ("aten", "fsdp"):
            return None
        if result is None:
            return lambda *_: None
        if operator._schema.is_mutable:
            return (lambda first, *_: first) if result is operands[0] else None
        results = tensors_in([result])
        storages = {id(operand.untyped_storage()) for operand in operands}
        if not results or any(id(each.untyped_storage()) in storages for each in results):
            return None
        layouts = _each(_Layout, result)

        def repeat(*_: Any) -> Any:
            with in_kernel_invocation_manager(self._mode):
                return _each(lambda layout: layout.new(self._mode), layouts)

        return repeat


class _Layout:
    def __init__(self, tensor: Tensor) -> None:
        self._geometry = tensor.shape, tensor.stride()
        self._dtype, self._device = tensor.dtype, tensor.device

    def new(self, mode: FakeTensorMode) -> FakeTensor:
        shape = torch.empty_strided(*self._geometry, dtype=self._dtype, device="meta")
        return FakeTensor(mode, shape, self._device)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_each(function, each) for each in value)
    return function(value) if isinstance(value, Tensor | _Layout) else value


def _signature(values: Any) -> tuple[Any, ...]:
    return tuple(
        (each.shape, each.stride(), each.dtype, each.fake_device)
        if isinstance(each, Tensor)
        else _signature(each)
        if isinstance(each, list | tuple)
        else (type(each), each)
        for each in values
    )


def _keeping_values(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Positions stay real. If transformers cannot read them it builds a mask, as on no GPU."""
    if not _NEEDS_VALUES.intersection(operator.tags):
        result = operator(*args, **kwargs)
        if not all(map(_could_be_index, tensors_in([result]))):
            return result
    with unset_fake_temporarily():
        return operator(*args, **kwargs)


def _could_be_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.bool) and tensor.numel() <= _MOST_REAL_ELEMENTS


def _is_index(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and _could_be_index(tensor)
