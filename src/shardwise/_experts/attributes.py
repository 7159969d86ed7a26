"""What a module of experts reads besides its weights and arguments: attributes and buffers.

Ranks may differ in them, so they go with the tokens to the rank that holds an expert. A tensor that
requires a gradient stays behind, since it may belong to a graph that backward has already freed.
"""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._activations.snapshot import tensors_in
from shardwise._errors import ShardwiseError
from shardwise._memory.elements import checksum
from shardwise._torch.fake import is_fake
from shardwise._torch.hooks import parameter_and_buffer_tables
from shardwise._torch.tensors import leaves, map_only

Table = dict[tuple[str, str], Any]  # by the submodule's name and the attribute's

# A device, even as a string, is rightly the owner's.
_LEFT_OUT = frozenset({*vars(nn.Module()), "forward", "device", "_device"}) - {"training"}
_CONTAINERS = (list, tuple, dict)


def is_plain(value: object) -> bool:
    """Whether ranks can compare it by its `repr`."""
    return isinstance(value, numbers.Number | str | torch.dtype | None)


def _travels(value: Any) -> bool:
    is_tensor = (type(value) is Tensor or is_fake(value)) and not isinstance(value, nn.Parameter)
    return is_tensor and value.layout == torch.strided and not value.requires_grad


class _Withheld(Tensor):
    """Stands for an attribute that holds a tensor and cannot travel."""

    attribute: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = next(each.attribute for each in leaves((args, kwargs)) if isinstance(each, cls))
        raise ShardwiseError(
            f"Its attribute `{name}` requires a gradient or is no dense tensor, so it cannot "
            "travel to the rank that holds the expert. Pass it as an argument."
        )


class Attributes(NamedTuple):
    """Copies of a module's and its submodules'. Other objects, such as functions, are left out."""

    plain: Table
    tensors: Table  # also containers with some

    @classmethod
    def of(cls, module: nn.Module, skipped: str | None = None) -> "Attributes":
        """`skipped` names a child."""
        found = cls({}, {})
        for path, each in module.named_modules(remove_duplicate=False):
            if path.partition(".")[0] != skipped:
                for name, value in (vars(each) | parameter_and_buffer_tables(each)[1]).items():
                    if name not in _LEFT_OUT and not name.startswith("_shardwise"):
                        found._add((path, name), value)
        return found

    def _add(self, key: tuple[str, str], value: object) -> None:
        parts = leaves(value) if type(value) in _CONTAINERS else [value]
        if all(is_plain(each) or _travels(each) for each in parts):
            (self.plain if all(map(is_plain, parts)) else self.tensors)[key] = _copied(value)
        elif not all(isinstance(each, nn.Parameter) for each in tensors_in(value)):
            self.plain[key] = _Withheld

    @property
    def is_complete(self) -> bool:
        return _Withheld not in self.plain.values()

    def put_on(self, twin: nn.Module) -> None:
        """In place of the owner's, on a result of `with_values`."""
        own, given = Attributes.of(twin), self.plain | self.tensors
        modules = dict(twin.named_modules(remove_duplicate=False))
        for path, name in (own.plain | own.tensors).keys() - given.keys():
            if (path, "training") in given:
                del _table_with(modules[path], name)[name]
        for (path, name), value in given.items():
            if value is _Withheld:
                copy = torch.empty(0).as_subclass(_Withheld)
                copy.attribute = name
            else:
                copy = _copied(value)
            if (module := modules.get(path)) is not None:
                _table_with(module, name)[name] = copy

    def changes_on(self, twin: nn.Module) -> Table:
        """The plain attributes that its forward pass has set since `put_on`."""
        now = Attributes.of(twin)
        before, after = (a.plain | map_only(Tensor, _contents, a.tensors) for a in (self, now))
        changes: Table = {}
        for key, value in after.items():
            if key in before and before[key] in (value, _Withheld):
                continue
            if key in now.tensors or value is _Withheld:
                raise ShardwiseError(
                    f"It writes a tensor to its `{key[1]}`, which the rank that calls it would "
                    "not see. Return the value instead, or leave out expert_parallel()."
                )
            changes[key] = value
        return changes


def apply_changes(module: nn.Module, changes: Table) -> None:
    for (path, name), value in changes.items():
        holder = module.get_submodule(path)
        old: Any = getattr(holder, name, None)
        if type(old) is type(value) and isinstance(old, list | dict):  # others may share it
            old.clear()
            (old.extend if isinstance(old, list) else old.update)(value)
        else:
            setattr(holder, name, value)


def _table_with(module: nn.Module, name: str) -> dict[str, Any]:
    buffers = parameter_and_buffer_tables(module)[1]
    return buffers if name in buffers else vars(module)


def _copied(value: object) -> Any:
    return value if is_plain(value) else map_only(Tensor, Tensor.clone, value)


def _contents(tensor: Tensor) -> object:
    return tensor.shape if tensor.is_meta else checksum(tensor)
