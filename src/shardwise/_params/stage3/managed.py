"""The parameters that a module manages: those that are unsharded for its forward.

Note [Unsharding at the edge]
Any submodule may be called on its own, so each has hooks that unshard its units. But a module also
unshards those of its submodules, down to the ones that head a unit of their own, and swaps their
hooks for idle ones while it runs. Inside a block there is then little to slow a call down and
nothing to break a compiled graph. If the model has changed since it was last walked, a weight is at
worst gathered by the operator that uses it.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from shardwise._params.param import sharded_params
from shardwise._params.stage3.unit import ShardedBucket, Unit
from shardwise._torch.compiler import wrapped_by
from shardwise._torch.tensors import own_parameters

_NEEDS = "_shardwise_needs"


class _Needs(dict[int, weakref.ref[Tensor]]):
    """What the head of a unit needs besides its own parameters. A sharded copy takes it along."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Needs | None":
        twins = [memo[key] for key, ref in self.items() if ref() is not None and key in memo]
        return _Needs({id(p): weakref.ref(p) for p in twins if _units([p])}) or None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


@dataclass
class _Below:
    """Its references are weak, since a submodule may refer to the module."""

    params: dict[int, weakref.ref[Tensor]] = field(default_factory=dict)  # one for each unit
    submodules: list[weakref.ref[nn.Module]] = field(default_factory=list)


class ManagedParams:
    def __init__(self) -> None:
        self._walked: weakref.WeakKeyDictionary[nn.Module, _Below] = weakref.WeakKeyDictionary()

    def declare(self, module: nn.Module, params: Iterable[nn.Parameter]) -> None:
        needs = vars(module)[_NEEDS] = _Needs(vars(module).get(_NEEDS) or {})
        needs.update({id(param): weakref.ref(param) for param in params})
        self.forget()

    def forget(self) -> None:
        """Modules or units have changed."""
        self._walked.clear()

    def units_of(self, module: nn.Module) -> list[Unit]:
        below = (ref() for ref in self._below(module).params.values())
        return list(_units([*_own(module), *below]))

    def submodules_of(self, module: nn.Module) -> list[nn.Module]:
        """Those whose hooks can be skipped while the module runs."""
        return [each for ref in self._below(module).submodules if (each := ref()) is not None]

    def _below(self, module: nn.Module) -> _Below:
        if (below := self._walked.get(module)) is None:
            below = self._walked[module] = _Below()
            _walk(module, below, {module})
        return below


def _own(module: nn.Module) -> list[Tensor | None]:
    return [*(ref() for ref in (vars(module).get(_NEEDS) or {}).values()), *own_parameters(module)]


def _units(params: Iterable[Tensor | None]) -> dict[Unit, Tensor]:
    sparams = sharded_params(param for param in params if param is not None)
    return {s.bucket.unit: s.param for s in sparams if isinstance(s.bucket, ShardedBucket)}


def _walk(module: nn.Module, below: _Below, seen: set[nn.Module]) -> None:
    for child in module.children():
        # The compiler may trace the hooks of the module that it wraps, but not the wrapper's.
        if child in seen or (_heads_unit(child) and child is not wrapped_by(module)):
            continue
        units = _units(_own(child))
        if any(unit.from_construction for unit in units):
            continue  # before `shard` there are no blocks, and this would unshard the whole model
        seen.add(child)
        below.params.update({id(unit): weakref.ref(param) for unit, param in units.items()})
        below.submodules.append(weakref.ref(child))
        _walk(child, below, seen)


def _heads_unit(module: nn.Module) -> bool:
    wrapped = wrapped_by(module)
    return bool(vars(module).get(_NEEDS)) or (wrapped is not None and _heads_unit(wrapped))
