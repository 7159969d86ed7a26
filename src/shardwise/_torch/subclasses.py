"""Changing a tensor's class, and where torch treats one differently only for being a subclass."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import _ParameterMeta  # type: ignore[attr-defined]

from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import ignoring_subclasses, plain_views_in, write_data


def set_class(tensor: Tensor, cls: type, data: Tensor | None = None) -> None:
    """Change an object's class, and with `data` its memory. It keeps its identity and hooks."""
    if data is not None:
        tensor.__class__ = nn.Parameter  # or the present class would take the assignment
        write_data(tensor, data)
    tensor.__class__ = cls


@contextlib.contextmanager
def in_classes(tensors: Iterable[Tensor], classes: Mapping[type, type]) -> Iterator[None]:
    """Swaps these classes. Unlike `ignoring_subclasses`, it lets other subclasses intercept."""
    swapped = [(each, type(each)) for each in tensors if type(each) in classes]
    for each, kind in swapped:
        set_class(each, classes[kind])
    try:
        yield
    finally:
        for each, kind in swapped:
            set_class(each, kind)


@compiled_only_inline
class GuardedView(Tensor):
    """A view of a gathered tensor. Subclasses pass writes on to the shards."""

    @classmethod
    def guard(cls, result: object, source: Tensor, span: range | None = None, **notes: Any) -> None:
        """Give this class to the views of `source` in a result, if they begin in `span` (bytes)."""
        for view in plain_views_in(result, source):
            if span is None or view.storage_offset() * view.itemsize in span:
                vars(view).update(notes)
                set_class(view, cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class Unpacked(Tensor):
    """What an unpack hook returns so that backward gets a tensor of a subclass.

    If the saved tensor required a gradient, autograd makes a shallow copy of the hook's result,
    without its Python attributes. Only for a wrapper like this one does it ask `detach` for that.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    make: Callable[[], Tensor]

    @staticmethod
    def of(make: Callable[[], Tensor], like: Tensor) -> Tensor:
        carrier = Tensor._make_wrapper_subclass(
            Unpacked, like.shape, dtype=like.dtype, device=like.device
        )
        carrier.make = make
        return carrier

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return args[0].make() if func is torch.ops.aten.detach.default else NotImplemented


class CopiedAsPlain(nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)


class Comparable(_ParameterMeta):  # type: ignore[misc]
    """A metaclass. `assert_close` refuses two tensors unless one is of the other's class."""

    def __instancecheck__(cls, instance: object) -> bool:
        if sys._getframe(1).f_globals.get("__name__") == "torch.testing._comparison":
            return isinstance(instance, Tensor)
        return super().__instancecheck__(instance)  # type: ignore[no-any-return]


class GivesPlainParameters(Tensor):
    """`nn.Parameter(t)` demands that `t.detach()` is of the class of `t`, and then flags that."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        if value:
            set_class(self, nn.Parameter)


def as_new_parameter(tensor: GivesPlainParameters) -> Tensor:
    """What `detach` returns to `nn.Parameter(tensor)`."""
    with ignoring_subclasses():
        alias = Tensor.detach(tensor)
    set_class(alias, type(tensor))
    return alias
