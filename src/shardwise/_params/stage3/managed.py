"""Which units a module's forward needs, and which submodules that spares from asking.

Note [Opening at the edge]
Any submodule may be called on its own, so each has hooks that open its units. But a module opens
the units of all its submodules, down to those that head a unit of their own, and swaps their hooks
for idle ones while it runs. Inside a block there is then little to slow a call down and nothing to
break a compiled graph. If the model has changed since it was surveyed, a weight is at worst
gathered by the operator that uses it.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from shardwise._params.stage3.unit import Unit, unit_of
from shardwise._tensor.parameter import local_param
from shardwise._torch.compiler import wrapped_by
from shardwise._torch.tensors import own_parameters


@dataclass
class Reach:
    """Its references are weak, since a submodule may refer to the module."""

    params: dict[int, weakref.ref[Tensor]] = field(default_factory=dict)  # one for each unit
    submodules: list[weakref.ref[nn.Module]] = field(default_factory=list)


class _Needs(dict[int, weakref.ref[Tensor]]):
    """What the head of a unit needs besides its own parameters. A sharded copy takes it along."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Needs | None":
        twins = [memo[key] for key, ref in self.items() if ref() is not None and key in memo]
        return _Needs({id(p): weakref.ref(p) for p in twins if unit_of(local_param(p))}) or None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


_NEEDS = "_shardwise_needs"
_surveyed: weakref.WeakKeyDictionary[nn.Module, Reach] = weakref.WeakKeyDictionary()


def declare(module: nn.Module, params: Iterable[nn.Parameter]) -> None:
    needs = vars(module)[_NEEDS] = _Needs(vars(module).get(_NEEDS) or {})
    needs.update({id(param): weakref.ref(param) for param in params})
    forget()


def forget() -> None:
    """Modules or units have changed."""
    _surveyed.clear()


def reach_of(module: nn.Module) -> Reach:
    if (reach := _surveyed.get(module)) is None:
        reach = _surveyed[module] = Reach()
        _survey(module, reach, {module})
    return reach


def units_of(module: nn.Module) -> list[Unit]:
    below = (ref() for ref in reach_of(module).params.values())
    return list(_units([*_declared(module), *own_parameters(module), *below]))


def _declared(module: nn.Module) -> list[Tensor | None]:
    return [ref() for ref in (vars(module).get(_NEEDS) or {}).values()]


def _units(params: Iterable[Tensor | None]) -> dict[Unit, Tensor]:
    present = (param for param in params if param is not None)
    return {unit: param for param in present if (unit := unit_of(local_param(param)))}


def _survey(module: nn.Module, reach: Reach, seen: set[nn.Module]) -> None:
    for child in module.children():
        # The compiler may trace the hooks of the module that it wraps, but not the wrapper's.
        if child in seen or (_heads_unit(child) and child is not wrapped_by(module)):
            continue
        units = _units([*_declared(child), *own_parameters(child)])
        if any(unit.loose for unit in units):
            continue  # before `shard` there are no blocks, and this would open the whole model
        seen.add(child)
        reach.params.update({id(unit): weakref.ref(param) for unit, param in units.items()})
        reach.submodules.append(weakref.ref(child))
        _survey(child, reach, seen)


def _heads_unit(module: nn.Module) -> bool:
    wrapped = wrapped_by(module)
    return bool(vars(module).get(_NEEDS)) or (wrapped is not None and _heads_unit(wrapped))
