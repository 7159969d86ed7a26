"""Keeps the graph of a quantised layer from holding its whole weight until backward.

Note [Weights that the saved-tensor hooks miss]
bitsandbytes keeps the packed weight and its scales in attributes of `ctx`. After the layer's
forward pass those go through the hooks like any saved tensor, and come back only while their node
runs. torchao multiplies with a dequantised copy, which autograd saves as if it were an activation.
So the operators that depend on nothing but the parts are recorded, and backward repeats them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardwise._torch.autograd import SavedTensorHooks
from shardwise._torch.calls import written_by_schema
from shardwise._torch.recording import is_repeatable
from shardwise._torch.tensors import ignoring_subclasses, leaves, map_only, storage_id
from shardwise._torch.tracing import DispatchMode

Storages = set[int | None]  # in which the parts lie


@dataclass(slots=True)
class _Packed:
    value: object


def _replaced(value: Any, leaf: Callable[[Any], Any], depth: int = 3) -> Any:
    """`value` itself, or a copy if `leaf` replaces a tensor in it."""
    if isinstance(value, Tensor | _Packed):
        return leaf(value)
    is_sequence = type(value) in (tuple, list)
    if not depth or callable(value) or not (is_sequence or hasattr(value, "__dict__")):
        return value
    old = dict(enumerate(value)) if is_sequence else vars(value)
    new = {key: _replaced(each, leaf, depth - 1) for key, each in old.items()}
    if all(new[key] is each for key, each in old.items()):
        return value
    if is_sequence:
        return type(value)(new.values())
    twin = copy.copy(value)
    vars(twin).update(new)
    return twin


def save_attributes(node: Node, storages: Storages, hooks: SavedTensorHooks) -> None:
    """Save the parts that a custom function has left on its `ctx` through the hooks."""
    attributes: dict[str, Any] = getattr(node, "__dict__", {})

    def pack(tensor: Tensor) -> object:
        return _Packed(hooks[0](tensor)) if _storage(tensor) in storages else tensor

    def unpack(value: object) -> object:
        return hooks[1](value.value) if isinstance(value, _Packed) else value

    packed = {name: _replaced(value, pack) for name, value in attributes.items()}
    packed = {name: value for name, value in packed.items() if value is not attributes[name]}

    def before(*_: object) -> None:
        attributes.update({name: _replaced(value, unpack) for name, value in packed.items()})

    if packed:
        attributes.update(packed)
        node.register_prehook(before)
        node.register_hook(lambda *_: attributes.update(packed))


def _storage(tensor: object) -> int | None:
    with ignoring_subclasses():
        return storage_id(tensor) if isinstance(tensor, Tensor) else None


@dataclass(slots=True)
class _Result:
    """A view of what an operator returns."""

    operator: Callable[..., Tensor]
    arguments: Any  # in which tensors are parts, or other results
    dtype: torch.dtype
    geometry: tuple[Any, Any, Any]


class Dequantising(DispatchMode):
    """Records, for one call of a layer, how tensors follow from the parts of its weights."""

    def __init__(self, storages: Storages, outer: SavedTensorHooks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = storages
        # Each holds its result, so that no other tensor gets that storage's id.
        self._calls: dict[int | None, tuple[Callable[..., Tensor], Any, Tensor]] = {}
        self.outer = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        inputs = [_storage(each) for each in leaves(call) if isinstance(each, Tensor)]
        follows = bool(inputs) and all(n in self._storages or n in self._calls for n in inputs)
        result = func(*args, **call[1])
        for tensor in written_by_schema(func, *call):
            self._calls.pop(_storage(tensor), None)
        is_new = type(result) is Tensor and _storage(result) not in (None, *inputs)
        if follows and is_new and is_repeatable(func):
            self._calls[_storage(result)] = func, map_only(Tensor, self._described, call), result
        return result

    def _described(self, tensor: Tensor) -> object:
        if (call := self._calls.get(_storage(tensor))) is None:
            return tensor
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return _Result(*call[:2], tensor.dtype, geometry)

    def hooks(self) -> SavedTensorHooks:
        """Autograd keeps them, so they must hold none of the results once `forget` is called."""
        return _Saver(self), _Unpacker(self.outer)

    def pack(self, value: Any) -> object:
        value = self._described(value) if isinstance(value, Tensor) else value
        if isinstance(value, Tensor):
            return _Packed(self.outer[0](value))
        arguments = map_only((Tensor, _Result), self.pack, value.arguments)
        return _Result(value.operator, arguments, value.dtype, value.geometry)

    def forget(self) -> None:
        self._calls.clear()


@dataclass(slots=True)
class _Saver:
    mode: Dequantising

    @property
    def outer(self) -> SavedTensorHooks:
        return self.mode.outer

    def __call__(self, tensor: Tensor) -> object:
        return self.mode.pack(tensor)


@dataclass(slots=True)
class _Unpacker:
    outer: SavedTensorHooks

    def __call__(self, saved: Any) -> Tensor:
        if isinstance(saved, _Packed):
            return self.outer[1](saved.value)
        args, kwargs = map_only((_Packed, _Result), self, saved.arguments)
        device = next(each.device for each in leaves((args, kwargs)) if isinstance(each, Tensor))
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            storage = saved.operator(*args, **kwargs).untyped_storage()
            view = torch.empty(0, dtype=saved.dtype, device=storage.device)
            return view.set_(storage, *saved.geometry)
