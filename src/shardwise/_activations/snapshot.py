"""A block's arguments and state as they were before a call, so that the call can be repeated.

Note [Repeating a call without its effects]
The repeat gets copies of the containers and objects among the arguments, and of the block's
buffers and attributes. What it writes to a key-value cache or a running mean is thrown away with
them. Tensors are shared and not copied, except small buffers and those that an earlier call of
such a block wrote in place. Torch does not count a write through `.data`, so the first call also
copies the large floating buffers, and compares them afterwards. Weights are never copied, so a
block that writes its own is not repeated.
"""

import contextlib
import copy
import enum
import functools
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._activations.plain import has_values, is_plain
from shardwise._params.param import ParamState, stored_param, stored_tensors
from shardwise._tensor.tensor import innermost, splits_of, wrap
from shardwise._torch.autograd import SavedTensorHooks
from shardwise._torch.fake import faking
from shardwise._torch.replay import Wiring
from shardwise._torch.tensors import (
    ignoring_subclasses,
    is_norm_with_statistics,
    leaves,
    read_data,
    version,
)

_SMALL = 1 << 14  # elements
_DEEPEST = 8
_ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_OPAQUE = (nn.Module, enum.Enum, type, types.ModuleType, types.FunctionType, types.MethodType)
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}

_Memo = dict[int, Any]
Written = dict[object, bool]  # whether blocks of one class write the tensor in each known place


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


class _Held:
    """A tensor in a snapshot. Of a split one it holds the local tensor, which may be offloaded."""

    def __init__(self, tensor: Tensor, copies: bool, hooks: SavedTensorHooks | None) -> None:
        self.copies, self._requires_grad = copies, tensor.requires_grad
        self._splits, tensor = splits_of(tensor), innermost(tensor)
        self._is_plain = is_plain(tensor) or copies
        if self._is_plain:
            tensor = tensor.detach().clone() if copies else tensor.detach()
        self._unpack = hooks[1] if hooks and self._is_plain else None
        self._value = hooks[0](tensor) if hooks and self._unpack else tensor
        self._version = _version(tensor)

    def get(self) -> Tensor:
        tensor: Tensor = self._unpack(self._value) if self._unpack else self._value
        if not self._unpack and _version(tensor) != self._version:
            # Such as another layer's part of a cache. It does no harm unless the block reads it.
            return torch.empty_like(tensor, device="meta")
        if self._is_plain:
            tensor = tensor.detach().requires_grad_(self._requires_grad)
        tensor = tensor.clone() if self.copies else tensor
        return functools.reduce(wrap, self._splits, tensor)


def _rebuilt(value: Any, leaf: Callable[[Any], Any], memo: _Memo, depth: int = _DEEPEST) -> Any:
    """A copy of containers and plain objects, with `leaf` applied to the tensors in them."""
    kind: Any = type(value)
    new: Any
    if kind in _ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, Tensor | _Held | torch.Generator):
        new = value.clone_state() if isinstance(value, torch.Generator) else leaf(value)
        return memo.setdefault(id(value), new)
    if not depth or isinstance(value, _OPAQUE):
        return value
    if _is_generator(kind):
        return memo.setdefault(id(value), copy.deepcopy(value))
    if (callable(value) or hasattr(kind, "to_dict")) and not _holds_tensor(value):
        return value  # code, or a configuration
    if isinstance(value, tuple):
        items = [_rebuilt(each, leaf, memo, depth - 1) for each in value]
        if all(map(operator.is_, items, value)):
            return value
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    slots = _slots(kind)
    if isinstance(value, list | dict | set | deque | types.SimpleNamespace):
        new = copy.copy(value)
    elif slots is not None and (slots or hasattr(value, "__dict__")):
        new = object.__new__(kind)
    else:
        return value
    memo[id(value)] = new
    if isinstance(value, list | dict | deque):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if (twin := _rebuilt(each, leaf, memo, depth - 1)) is not each:
                new[key] = twin
    for name, each in getattr(value, "__dict__", {}).items():
        vars(new)[name] = _rebuilt(each, leaf, memo, depth - 1)
    for name in filter(functools.partial(hasattr, value), slots or ()):
        object.__setattr__(new, name, _rebuilt(getattr(value, name), leaf, memo, depth - 1))
    return new


def _is_generator(kind: type) -> bool:
    return kind in (random.Random, torch.Generator) or kind.__module__.startswith("numpy.random")


def _holds_tensor(value: object, depth: int = 3) -> bool:
    if isinstance(value, Tensor | _Held):
        return True
    if not depth or type(value) in _ATOMS or isinstance(value, _OPAQUE):
        return False
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return any(_holds_tensor(each, depth - 1) for each in value)


@functools.lru_cache(maxsize=256)
def _slots(kind: Any) -> list[str] | None:
    """None for a class whose objects are shared, since they own resources."""
    is_ours = kind.__module__.startswith(("shardwise.", "torch.distributed", "logging"))
    if is_ours or hasattr(kind, "__del__") or kind.__new__ is not object.__new__:
        return None
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType)]


def tensors_in(value: object) -> list[Tensor]:
    """Also inside objects, such as caches and dataclasses."""
    found: list[Tensor] = []
    _rebuilt(value, lambda tensor: found.append(tensor) or tensor, {})  # type: ignore[func-returns-value]
    return found


def _state_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    state = vars(module)
    return {name: state[name] for name in state if name not in _TORCHS_OWN}, dict(state["_buffers"])


def _set_state(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
    state = vars(module)
    for name in state.keys() - _TORCHS_OWN - attributes.keys():
        del state[name]
    state.update(attributes)
    state["_buffers"].clear()
    state["_buffers"].update(buffers)


def _rebuilt_state(state: dict[str, Any], leaf: Callable[[Any], Any], memo: _Memo) -> Any:
    """Shardwise's own notes on a module are not part of its state."""
    return {
        name: value if name.startswith("_shardwise") else _rebuilt(value, leaf, memo, depth=3)
        for name, value in state.items()
    }


def _contents(value: Any) -> list[object]:
    is_container = isinstance(value, list | set | deque)
    items = value.values() if isinstance(value, dict) else value if is_container else ()
    kind: Any = type(value)
    slots = (getattr(value, name, None) for name in _slots(kind) or ())
    return [*items, *getattr(value, "__dict__", {}).values(), *slots]


class Trial:
    """Inside it a module has copies of its containers and objects, and its own tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._own = {each: _state_of(each) for each in module.modules()}
        self.tensors: list[Tensor] = []  # in its buffers and attributes

    def __enter__(self) -> "Trial":
        def note(tensor: Tensor) -> Tensor:
            self.tensors.append(tensor)
            return tensor

        memo: _Memo = {}
        for module, state in self._own.items():
            _set_state(module, *(_rebuilt_state(each, note, memo) for each in state))
        self._copies = [each for each in memo.values() if not isinstance(each, Tensor)]
        self._before = self._state()
        return self

    def __exit__(self, *_: object) -> None:
        for module, state in self._own.items():
            _set_state(module, *state)
        self._copies = self._before = []

    def _state(self) -> list[object]:
        holders = [*self._copies, *(part for each in self._own for part in _state_of(each))]
        return [each for holder in holders for each in (*_contents(holder), None)]

    def may_have_effects(self) -> bool:
        """Whether leaving it now can throw away a change to the module."""
        now = self._state()
        is_same = len(now) == len(self._before) and all(map(operator.is_, now, self._before))
        return not is_same or any(_is_generator(type(each)) for each in self._copies)


def _may_be_statistics(tensor: Tensor, owner: nn.Module) -> bool:
    """Such as the moving averages of a codebook."""
    is_buffer = any(each is tensor for each in owner.buffers(recurse=False))
    return has_values(tensor) and is_buffer and owner.training and tensor.is_floating_point()


class Weights:
    """Tells whether a call has written its block's weights."""

    def __init__(self, block: nn.Module, compares: bool) -> None:
        """Comparing also finds writes through `.data`, but the host waits. Stage 3 counts those."""
        self._params = [each for param in block.parameters() for each in stored_tensors(param)]
        self._compared = list(filter(_is_whole, self._params)) if compares and not faking() else []
        self._before = self._versions(), self._sums()

    def _versions(self) -> list[int]:
        with ignoring_subclasses():
            return list(map(_version, self._params))

    def _sums(self) -> list[int]:
        """Of their bits. They wrap around, which needs no wider copy."""
        with ignoring_subclasses():
            bits = [
                read_data(p).view(getattr(torch, f"int{8 * p.itemsize}")) for p in self._compared
            ]
        return torch.stack([each.sum(dtype=each.dtype) for each in bits]).tolist() if bits else []

    def were_written(self) -> bool:
        return (self._versions(), self._sums()) != self._before


def _is_whole(param: nn.Parameter) -> bool:
    sparam = stored_param(param)
    is_readable = sparam is not None and sparam.state is ParamState.REPLICATED
    return is_readable and param.is_floating_point() and not param.is_meta


class Snapshot:
    def __init__(
        self, block: nn.Module, call: tuple[Any, Any], hooks: SavedTensorHooks, written: Written
    ) -> None:
        """The call's own tensors are saved through `hooks`, like any that backward needs."""
        self._written = written
        self._shared: list[tuple[object, Tensor, int]] = []
        self._compared: list[tuple[object, Tensor, Tensor]] = []
        self._wiring: Wiring | None = None
        self.params: list[Tensor] = []  # that are arguments, or in the attributes
        direct, count = set(map(id, leaves(call))), 0
        owner: nn.Module | None = None

        def hold(tensor: Tensor) -> object:
            nonlocal count
            if isinstance(tensor, nn.Parameter):
                self.params.append(tensor)
                return tensor
            count += 1
            # A cache grows from block to block, so a position in it would say little.
            place = type(owner), count if id(tensor) in direct else (tensor.dtype, tensor.dim())
            # Batch norm's kernels do not count their writes.
            is_cheap = owner is not None and is_plain(tensor)
            is_cheap = is_cheap and (tensor.numel() <= _SMALL or is_norm_with_statistics(owner))  # type: ignore[arg-type]
            if not (copies := is_cheap or written.get(place, False)):
                if place not in written and owner and _may_be_statistics(tensor, owner):
                    self._compared.append((place, tensor, tensor.detach().clone()))
                self._shared.append((place, innermost(tensor), _version(innermost(tensor))))
            return _Held(tensor, copies, hooks if copies or id(tensor) in direct else None)

        memo: _Memo = {}
        self._call = _rebuilt(call, hold, memo)
        self._states = {}
        modules = [block, *(each for each in leaves(call) if isinstance(each, nn.Module))]
        for owner in dict.fromkeys(each for module in modules for each in module.modules()):
            if isinstance(owner, torch.jit.ScriptModule):
                continue  # its state is not in Python
            self._states[owner] = [_rebuilt_state(each, hold, memo) for each in _state_of(owner)]

    def finish(self) -> list[Tensor] | None:
        """After the call: the tensors that the snapshot shares, or None if the call wrote one."""
        shared, self._shared = self._shared, []
        compared, self._compared = self._compared, []
        written = {place for place, tensor, before in shared if _version(tensor) != before}
        written |= {place for place, tensor, before in compared if not tensor.equal(before)}
        self._written |= {place: False for place, _, _ in compared} | dict.fromkeys(written, True)
        self._wiring = Wiring(self._states)
        return None if written else [tensor for _, tensor, _ in shared]

    @contextlib.contextmanager
    def restored(self) -> Iterator[tuple[Any, Any]]:
        """Yields the arguments."""

        def get(held: _Held | Tensor) -> Tensor:
            return held.get() if isinstance(held, _Held) else held

        assert self._wiring is not None
        memo: _Memo = {}
        current = {module: _state_of(module) for module in self._states}
        try:
            for module, state in self._states.items():
                _set_state(module, *(_rebuilt_state(each, get, memo) for each in state))
            with self._wiring.restored():
                yield _rebuilt(self._call, get, memo)
        finally:
            for module, (attributes, buffers) in current.items():
                _set_state(module, attributes, buffers)
