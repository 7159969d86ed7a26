"""Turns values into what `torch.load(weights_only=True)` reads, and back.

Note [Classes are named, never imported]
A value that torch would refuse becomes a dict with the key `TAG`. If it has a class of the user's,
the dict names the class, which is looked for among those that the loading program has already
defined. An instance is made without its constructor or any hook of pickle's, so a checkpoint cannot
choose a function to call. The exception is a tensor subclass in an optimizer's state, which only
its own `__tensor_unflatten__` can put together.
"""

import argparse
import collections
import dataclasses
import enum
import inspect
import io
import pathlib
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._errors import CheckpointError, ShardwiseError
from shardwise._log import warn_once
from shardwise._torch.tensors import flatten_subclass, unflatten_subclass

TAG = "__shardwise__"
_ATOMS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_PATHS = {each.__name__: each for each in (pathlib.PurePosixPath, pathlib.PureWindowsPath)}
_NAMESPACES = {each.__name__: each for each in (argparse.Namespace, types.SimpleNamespace)}
_COLLECTIONS = {each.__name__: each for each in (set, frozenset)}
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float)}


def packages_of(objects: Collection[object]) -> frozenset[str]:
    """The top-level packages that define these objects' classes, besides torch."""
    classes = (cls for each in objects for cls in type(each).__mro__)
    return frozenset(map(_package, classes)) - {"torch", *sys.stdlib_module_names}


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


class Packer:
    """For the user's values. With `packages` it is for an optimizer's state, and also takes
    tensor subclasses and plain objects of those packages.

    With `stored`, dense tensors are moved to that list, and the result refers to them by number.
    """

    def __init__(
        self, packages: frozenset[str] | None = None, stored: list[Tensor] | None = None
    ) -> None:
        self._packages, self._stored = packages, stored

    def pack(self, value: object, where: str) -> Any:
        """A refusal names the place, as `where` continued."""
        try:
            return self._pack(value, where)
        except RecursionError:
            raise CheckpointError(
                f"{where} cannot be saved, because it contains itself. Leave that reference out."
            ) from None

    def _pack(self, value: Any, where: str) -> Any:
        cls = type(value)
        if cls in _ATOMS:
            return value
        if cls in (list, tuple):
            return cls(self._items(value, where))
        if cls in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict):
            return self._mapping(value, where)
        if isinstance(value, Tensor):
            return self._tensor(value, where)
        if isinstance(value, enum.Enum):
            return _tagged("enum", _name(cls), self._pack(value.value, where))
        if cls in _COLLECTIONS.values():
            return _tagged(cls.__name__, self._items(value, where))
        if cls is collections.deque:
            return _tagged("deque", self._items(value, where), value.maxlen)
        if cls in _PATHS.values() or isinstance(value, pathlib.Path):
            return _tagged("path", cls.__name__, str(value))
        if cls in _NAMESPACES.values():
            return _tagged("namespace", cls.__name__, self._attributes(value, where))
        if _package(cls) == "numpy" and (packed := self._numpy(value)) is not None:
            return packed
        if _is_plain(cls) and dataclasses.is_dataclass(cls):
            return _tagged("dataclass", _name(cls), self._attributes(value, where))
        if _is_plain(cls) and _package(cls) in (self._packages or ()):
            return _tagged("object", _name(cls), self._attributes(value, where))
        if isinstance(value, str) and _package(cls) == "torch":  # its version
            return str(value)
        return _if_torch_loads_it(value, where)

    def _items(self, values: Any, where: str) -> list[Any]:
        return [self._pack(each, f"{where}[{index}]") for index, each in enumerate(values)]

    def _mapping(self, mapping: Any, where: str) -> Any:
        keys = [self._pack(key, f"A key of {where}") for key in mapping]
        values = [self._pack(value, f"{where}[{key!r}]") for key, value in mapping.items()]
        pairs, factory = list(zip(keys, values, strict=True)), None
        if isinstance(mapping, collections.defaultdict) and mapping.default_factory:
            if mapping.default_factory not in _FACTORIES.values():
                raise _refusal(where, "a defaultdict that calls a function")
            factory = mapping.default_factory.__name__
        if type(mapping) is collections.defaultdict or TAG in mapping or any(map(_has_tag, keys)):
            return _tagged("dict", pairs, factory)
        return type(mapping)(dict(pairs))

    def _attributes(self, value: object, where: str) -> dict[str, Any]:
        found = {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
        found |= getattr(value, "__dict__", {})
        return {name: self._pack(each, f"{where}.{name}") for name, each in found.items()}

    def _tensor(self, value: Tensor, where: str) -> Any:
        if self._packages is not None and (flat := flatten_subclass(value)):
            inner, context = flat
            inner = {name: self._pack(each, f"{where}.{name}") for name, each in inner.items()}
            form = _name(type(value)), tuple(value.shape), value.stride()
            return _tagged("subclass", *form, inner, self._pack(context, where))
        if type(value) is not Tensor:
            return _if_torch_loads_it(value, where)
        if self._stored is None or value.layout != torch.strided:
            return value
        self._stored.append(value)
        # A product's bits depend on how its operands are laid out.
        order = sorted(range(value.dim()), key=lambda dim: -value.stride()[dim])
        return _tagged("stored", len(self._stored) - 1, order)

    def _numpy(self, value: Any) -> Any:
        import numpy

        is_array = type(value) in (numpy.ndarray, numpy.memmap)
        if not (is_array or isinstance(value, numpy.generic)) or value.dtype.hasobject:
            return None
        is_number = value.ndim == 0 and value.dtype.kind in "biufcU"
        if self._packages is None and is_number and type(value.item()) in _ATOMS:
            return value.item()
        stream = io.BytesIO()
        numpy.save(stream, value, allow_pickle=False)
        data = torch.frombuffer(bytearray(stream.getbuffer()), dtype=torch.uint8)
        return _tagged("numpy", data, is_array)


class Unpacker:
    """The inverse of `Packer`. `stored` gives the tensor of a number."""

    def __init__(
        self, packages: frozenset[str] | None = None, stored: Callable[[int], Tensor] | None = None
    ) -> None:
        self._packages, self._stored = packages, stored

    def unpack(self, value: Any) -> Any:
        cls = type(value)
        if cls in (list, tuple):
            return cls(map(self.unpack, value))
        if cls not in (dict, collections.OrderedDict, collections.Counter):
            return value
        if TAG not in value:
            return cls({key: self.unpack(each) for key, each in value.items()})
        match value[TAG]:
            case "dict", pairs, factory:
                mapping = dict(self.unpack(pairs))
                return collections.defaultdict(_FACTORIES[factory], mapping) if factory else mapping
            case kind, items if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](self.unpack(items))
            case "deque", items, most:
                return collections.deque(self.unpack(items), most)
            case "path", name, text:
                return _PATHS.get(name, pathlib.Path)(text)
            case "namespace", name, attributes:
                return _filled(_NAMESPACES[name](), self._values(attributes))
            case "numpy", data, is_array:
                import numpy

                array = numpy.load(io.BytesIO(data.numpy().tobytes()), allow_pickle=False)
                return array if is_array else array[()]
            case "enum", name, saved:
                return _member(name, self.unpack(saved))
            case "dataclass", name, attributes:
                return _dataclass(name, self._values(attributes))
            case "object", name, attributes if self._packages is not None:
                kind = _find(name, object)
                if kind is None or not _is_plain(kind) or _package(kind) not in self._packages:
                    raise _unknown(name, "a plain class of this optimizer's package")
                return _filled(object.__new__(kind), self._values(attributes))
            case "subclass", name, shape, strides, inner, context if self._packages is not None:
                if (kind := _find(name, Tensor)) is None:
                    raise _unknown(name, "a tensor subclass that this program has imported")
                parts = self._values(inner), self.unpack(context)
                return unflatten_subclass(kind, *parts, torch.Size(shape), strides)
            case "stored", number, order if self._stored is not None:
                tensor = self._stored(number)
                if order != sorted(order):
                    laid_out = torch.empty_permuted(
                        tensor.shape, order, dtype=tensor.dtype, device=tensor.device
                    )
                    tensor = laid_out.copy_(tensor)
                return tensor
        raise CheckpointError(
            "A saved value is of a kind that cannot be read in its place. Upgrade Shardwise, or "
            "use another checkpoint."
        )

    def _values(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.unpack(each) for name, each in attributes.items()}


def through_a_file(value: object) -> Any:
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, map_location="cpu", weights_only=True)


def _if_torch_loads_it(value: object, where: str) -> object:
    try:
        through_a_file(value)
    except ShardwiseError as error:
        raise CheckpointError(
            f"{where} is a sharded tensor. Save several models as one nn.ModuleDict of them."
        ) from error
    except Exception:  # torch's own advice would give a file that no other program can load
        raise _refusal(where, f"a {type(value).__qualname__}") from None
    return value


def _refusal(where: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{where} cannot be saved: it is {what}, and loading that would have to run code. Use "
        "numbers, strings, paths, tensors, arrays, containers and dataclasses of those, or an "
        "object with state_dict()."
    )


def _unknown(name: str, wanted: str) -> CheckpointError:
    return CheckpointError(
        f"The saved optimizer state holds a {name}, which is not {wanted}. Nothing was run. Load "
        "it with the optimizer and the version of its library that saved it."
    )


def _tagged(*fields: object) -> dict[str, object]:
    return {TAG: fields}


def _has_tag(packed: object) -> bool:
    return isinstance(packed, dict) or (type(packed) is tuple and any(map(_has_tag, packed)))


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _is_plain(cls: Any) -> bool:
    """Its instances are their attributes and nothing more."""
    return cls.__new__ is object.__new__ and not hasattr(cls, "__del__")


def _slots(cls: type) -> list[str]:
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return [
        name for name, each in members if inspect.ismemberdescriptor(each) and name != "__dict__"
    ]


def _filled(instance: Any, attributes: dict[str, Any]) -> Any:
    """Past `__setattr__` and properties."""
    slots = _slots(type(instance))
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value
    return instance


def _find(name: str, base: type) -> Any:
    """See Note [Classes are named, never imported]."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = inspect.getattr_static(found, step, None)
    if "<locals>" in path:  # of those with its name, the one defined last
        found = [None, *(cls for cls in _descendants(base) if _name(cls) == name)][-1]
    return found if isinstance(found, type) and issubclass(found, base) else None


def _descendants(base: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for cls in subclasses:
        yield cls
        yield from _descendants(cls)


def _member(name: str, value: object) -> object:
    if cls := _find(name, enum.Enum):
        return next((member for member in cls.__members__.values() if member.value == value), value)
    warn_once(f"This program does not define {name}, so its saved members load as their values.")
    return value


def _dataclass(name: str, attributes: dict[str, Any]) -> object:
    cls = _find(name, object)
    if cls and _is_plain(cls) and isinstance(cls, type) and dataclasses.is_dataclass(cls):
        needed = {field.name for field in dataclasses.fields(cls)}
        needed -= set(dir(cls)) - set(_slots(cls))  # those have a default in the class
        has_room = cls.__dictoffset__ or attributes.keys() <= set(_slots(cls))
        if has_room and needed <= attributes.keys():
            return _filled(object.__new__(cls), attributes)
    warn_once(
        f"This program does not define the dataclass {name} with the fields that were saved, so "
        "it loads as a SimpleNamespace."
    )
    return _filled(types.SimpleNamespace(), attributes)
