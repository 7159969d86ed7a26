"""The classes that a partitioned parameter takes in turn."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._params.param import stored_param
from shardwise._torch.compiler import (
    compiled_only_inline,
    compiler_at_work,
    hide_from_compiler,
    not_compiled_alone,
)
from shardwise._torch.tensors import no_torch_function, share_storage, write_data

_taken: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by `.data`


@compiled_only_inline
class _CountingWrites(Tensor):
    """Writes through the real `.data` leave the version as it is, and would reach no slice."""

    __torch_function__ = no_torch_function

    @property
    def data(self) -> Tensor:
        alias = self.detach()
        if type(alias) is _OpenView:
            _taken[id(alias)] = alias
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise ShardwiseError(
                f"A partitioned parameter of shape {tuple(self.shape)} and {self.dtype} cannot "
                "change either during forward. Resize and cast the model before `shard`."
            )
        if value.is_set_to(self):
            return
        sparam, values = stored_param(self), self.detach()
        too_late = sparam is not None and sparam.saved and not values.equal(value)
        for alias in list(_taken.values()):
            if alias is not self and alias.device == self.device and alias.is_set_to(self):
                write_data(alias, values.clone())  # it keeps the old values, as in torch
        values.copy_(value)
        if sparam and too_late:
            raise ShardwiseError(
                f"Forward assigned {sparam.name}.data after using it, so backward would see other "
                "values than forward did. Compute with a new tensor, such as "
                "`weight + (other - weight).detach()`, or shard at stage 2."
            )


class _OpenView(_CountingWrites):
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def _passing_on(name: str) -> object:
    member = getattr(Tensor, name)
    is_method = callable(member)
    take_view = member if is_method else member.__get__

    @not_compiled_alone
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the tracer would resolve `take_view` to this method
            found = getattr(torch.ops.aten.alias(self), name)
            return found(*args, **kwargs) if is_method else found
        result = take_view(self, *args, **kwargs)
        if not compiler_at_work():
            for view in result if isinstance(result, tuple) else (result,):
                if type(view) is Tensor and share_storage(view, self):
                    view.__class__ = _OpenView
        return result

    return method if is_method else property(method)


for _name in (*operators.VIEWS, "detach"):
    setattr(_CountingWrites, _name, _passing_on(_name))


class CopiedAsPlain(nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)


class UnshardedParameter(_CountingWrites, CopiedAsPlain):
    """A partitioned parameter while its module runs: whole, and as fast as a plain one."""


@dataclass(frozen=True)
class Guises:
    partitioned: type[nn.Parameter]
    open: type[nn.Parameter] = UnshardedParameter
    gathered: type[nn.Parameter] = nn.Parameter
    waiting: type[nn.Parameter] = nn.Parameter  # whole for now, while a model is being built
    enroll: Callable[[nn.Parameter], object] = lambda _: None  # told of each new parameter

    def tell_compiler(self) -> None:
        """It may trace open parameters. It would take a placeholder for the values."""
        hide_from_compiler(self.partitioned, _OpenView)
