"""Tensors that refuse or report every read and write, also by native code.

`torch.tensor(t)` and C++ extensions never consult `__torch_function__`. Every operator does pass
through the dispatcher, and a dispatch key survives `param.data = t` and the taking of views.
The kernels for our two keys are never removed, since such tensors may outlive the world.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise._errors import ShardwiseError
from shardwise._torch.fake import faking

_KEY = "TESTING_ONLY_GenericWrapper"  # torch reserves it and registers nothing for it
_REPORTING_KEY = "TESTING_ONLY_GenericMode"  # likewise
_NEED_NO_VALUES = """
    _has_compatible_shallow_copy_type detach alias expand view view_as as_strided empty_like
    set_.source_Storage_storage_offset
"""


class _KeyCarrier(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@functools.cache  # the registrations last as long as these objects
def _register() -> list[torch.library.Library]:
    def refuse(operator: object, *args: object, **kwargs: object) -> NoReturn:
        raise ShardwiseError(
            f"`{operator}` needs the values of a tensor that is divided among the ranks. Use it, "
            "and run backward through that use, inside `with shardwise.gathered(param):`."
        )

    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(refuse, _KEY)
    for name in _NEED_NO_VALUES.split():
        aten.impl(name, torch.library.fallthrough_kernel, _KEY)
    return [everything, aten]


def unreadable(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One element in this shape. Operators on it raise; code that takes its address finds a NaN.

    Callers share the result, so they may only take its `.data` or assign it as one.
    """
    if faking() or device.type == "meta":  # there is nothing to read in any case
        with torch.inference_mode(False):
            return torch.empty((), dtype=dtype, device=device).expand(shape)
    return _expanded(shape, dtype, device)


@functools.lru_cache(maxsize=1024)
def _expanded(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _scalar(dtype, device).expand(shape)


@functools.cache
def _scalar(dtype: torch.dtype, device: torch.device) -> Tensor:
    _register()
    filler = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    with torch.inference_mode(False):
        return _with_key(torch.full((), filler, dtype=dtype, device=device), _KEY)


def reporting(tensor: Tensor, listener: Callable[[], None]) -> Tensor:
    """An alias that calls the process's one `listener` before any operator on it."""
    _register_listener(listener)
    with torch.inference_mode(False), not_reporting():
        return _with_key(tensor, _REPORTING_KEY)


def not_reporting() -> AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(_key_set(_REPORTING_KEY))


@functools.cache
def _register_listener(listener: Callable[[], None]) -> torch.library.Library:
    def report(operator: Callable[..., object], *args: object, **kwargs: object) -> object:
        with not_reporting():
            listener()
            return operator(*args, **kwargs)

    everything = torch.library.Library("_", "IMPL")
    everything.fallback(report, _REPORTING_KEY)
    return everything


@functools.cache
def _key_set(key: str) -> torch.DispatchKeySet:
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key))


def _with_key(tensor: Tensor, key: str) -> Tensor:
    alias = tensor.new_empty(())
    alias.data = Tensor._make_wrapper_subclass(
        _KeyCarrier, (), dtype=alias.dtype, device=alias.device, _extra_dispatch_keys=_key_set(key)
    )
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return alias.set_(tensor.untyped_storage(), *place)
