"""`Module.to` and `to_empty`, which reach each submodule only through a private method."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.calls import frames

Listener = Callable[[nn.Module, torch.device], bool]
Converter = Callable[[nn.Module, Callable[[Tensor], Tensor]], list[str]]

_EMPTYING = [each for each in nn.Module.to_empty.__code__.co_consts if hasattr(each, "co_code")]


def intercept_to_empty(module: nn.Module, listener: Listener) -> None:
    """If `listener(module, device)` returns True, the module's own tensors stay as they are."""
    vars(module)["_apply"] = functools.partial(_apply, module, listener)


def stop_intercepting(module: nn.Module) -> None:
    if getattr(vars(module).get("_apply"), "func", None) is _apply:
        del vars(module)["_apply"]


def _apply(
    module: nn.Module, listener: Listener, fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> Any:
    emptying = getattr(fn, "__code__", None) in _EMPTYING
    if not (emptying and listener(module, fn(torch.empty(0)).device)):
        return type(module)._apply(module, fn, *(() if recurse else (False,)))
    for child in module.children() if recurse else ():
        child._apply(fn)
    return module


def called_by_to_empty() -> bool:
    return any(frame.f_code is nn.Module.to_empty.__code__ for frame in frames())


def intercept_conversion(module: nn.Module, converter: Converter) -> None:
    """Torch leaves alone the module's own parameters that `converter(module, convert)` names."""
    vars(module)["_apply"] = _Converting(module, converter)


class _Converting:
    def __init__(self, module: nn.Module, converter: Converter) -> None:
        self._module, self._converter = weakref.ref(module), converter

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        module = self._module()
        assert module is not None
        with with_parameters(module, dict.fromkeys(self._converter(module, fn))):
            return type(module)._apply(module, fn, *(() if recurse else (False,)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Converting, (self._module(), self._converter)


@contextlib.contextmanager
def with_parameters(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Put other tensors in the places of parameters, which no registration hook sees."""
    own = module._parameters
    before = {name: own[name] for name in values}
    own.update(values)
    try:
        yield
    finally:
        own.update(before)


def with_other_members(
    module: nn.Module, params: Mapping[str, nn.Parameter], children: Mapping[str, nn.Module | None]
) -> nn.Module:
    """A shallow copy, which no registration hook sees."""
    twin = object.__new__(type(module))
    members = {"_parameters": {**module._parameters, **params}}
    vars(twin).update(vars(module), **members, _modules={**module._modules, **children})
    return twin
