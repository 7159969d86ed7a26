"""Fabric hands over modules and optimizers one by one, but `shard` needs to see them together.

Those that share parameters form a team, which is sharded anew whenever one joins.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._engine.optimizer import sharded_form
from shardwise._optim.swap import parameters
from shardwise.integrations.lightning._options import Options


@dataclass
class _Unused:
    """An optimizer that has not stepped since it was sharded, and how it was before."""

    optimizer: Optimizer
    attributes: dict[str, Any]
    state: dict[Tensor, Any]

    def restore(self) -> None:
        vars(self.optimizer).clear()
        vars(self.optimizer).update(self.attributes)
        self.optimizer.state.clear()
        self.optimizer.state.update(self.state)


class Teams:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._modules: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._unused: list[_Unused] = []

    def add(self, module: nn.Module | None, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """Returns the optimizers for Fabric to wrap."""
        if module is not None:
            self._modules[module] = None
        taken = _ids([param for each in optimizers for param in parameters(each)])
        # An earlier optimizer of the same parameters is replaced, and says so if it is stepped.
        self._unused = [each for each in self._unused if taken.isdisjoint(_held(each.optimizer))]
        modules, earlier = self._team_of(taken | (_held(module) if module is not None else set()))
        for each in earlier:
            each.restore()
        joining = [_Unused(each, dict(vars(each)), dict(each.state)) for each in optimizers]
        team = [each.optimizer for each in (*earlier, *joining)]
        self._options.shard(modules[0] if len(modules) == 1 else nn.ModuleList(modules), team)

        trainable = [
            param for each in modules for param in each.parameters() if param.requires_grad
        ]
        self._unused += joining
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(lambda stepped, *_: self.note_use(stepped))
        # Fabric's wrapper bypasses all but the methods of a class, so it is best given ours. That
        # stands for its whole team, which must therefore be complete.
        if len(team) == len(optimizers) == 1 and taken >= _ids(trainable):
            return [sharded_form(optimizers[0]) or optimizers[0]]
        return list(optimizers)

    def _team_of(self, params: set[int]) -> tuple[list[nn.Module], list[_Unused]]:
        while True:
            modules = [each for each in self._modules if params & _held(each)]
            earlier = [each for each in self._unused if params & _held(each.optimizer)]
            members: list[nn.Module | Optimizer] = [*modules, *(each.optimizer for each in earlier)]
            if (reached := params.union(*map(_held, members))) == params:
                return modules, earlier
            params = reached

    def note_use(self, optimizer: Optimizer) -> None:
        """Its state is now spread over the ranks, so it cannot be taken into a new team."""
        if self._unused:
            used = sharded_form(optimizer)
            self._unused = [e for e in self._unused if sharded_form(e.optimizer) is not used]


def _ids(params: Sequence[Tensor]) -> set[int]:
    return set(map(id, params))


def _held(holder: nn.Module | Optimizer) -> set[int]:
    return _ids(list(holder.parameters()) if isinstance(holder, nn.Module) else parameters(holder))
