"""Another library's optimizer around a sharded one, such as Accelerate's or a Lookahead.

Its `state_dict()` has one rank's slices inside. So the sharded optimizer is saved as if it had been
passed itself, and the wrapper is asked only for what it adds, which is whole on every rank.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from shardwise._engine.engine import engines_of
from shardwise._engine.optimizer import ShardedOptimizer, sharded_form
from shardwise._optim.captured_state import detached_from_tables, keeping_containers
from shardwise._optim.state_tables import hidden
from shardwise._optim.swap import family, parameters
from shardwise._optim.updater import OptimizerAdapter


def rules_behind(optimizer: Optimizer) -> list[OptimizerAdapter]:
    """However a wrapper holds a sharded optimizer, it has that one's groups."""
    members = family(optimizer)
    engines = [sharded._engine for each in members if (sharded := sharded_form(each))]
    groups = {id(group): group for each in members for group in each.param_groups}
    params = (param for group in groups.values() for param in group["params"])
    engines += engines_of(params)
    adapters = []
    for engine in dict.fromkeys(engines):
        engine.require_current()
        for adapter in engine.adapters:
            if any(id(group) in groups for group in adapter.optimizer.param_groups):
                adapters.append(adapter)
    return adapters


class Wrapper:
    def __init__(self, optimizer: Optimizer, adapters: list[OptimizerAdapter]) -> None:
        self.optimizer = optimizer
        self._originals = originals = [adapter.optimizer for adapter in adapters]
        self._wrapped = {*originals, *filter(None, map(sharded_form, originals))}

    @staticmethod
    def is_one(optimizer: Optimizer, adapters: list[OptimizerAdapter]) -> bool:
        is_original = any(optimizer in family(adapter.optimizer) for adapter in adapters)
        return bool(adapters) and not is_original and not isinstance(optimizer, ShardedOptimizer)

    def additions(self) -> Any:
        """None if it only passes the sharded optimizer's state on."""
        with self._alone():
            saved = detached_from_tables(self.optimizer.state_dict())
        return None if saved.keys() == _nothing().keys() and not saved["state"] else saved

    def load(self, additions: Any) -> None:
        with self._alone(), keeping_containers(self.optimizer):
            self.optimizer.load_state_dict(additions)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        inert = {"state_dict": _nothing, "load_state_dict": lambda *_, **__: None}
        before = {
            each: {name: vars(each)[name] for name in inert if name in vars(each)}
            for each in self._wrapped
        }
        for each in before:
            vars(each).update(inert)
        try:
            with contextlib.ExitStack() as stack:
                for each in self._originals:  # the wrapper may share their tables
                    stack.enter_context(hidden(each, parameters(each)))
                yield
        finally:
            for each, methods in before.items():
                for name in inert:
                    del vars(each)[name]
                vars(each).update(methods)


def _nothing() -> dict[str, Any]:
    return {"state": {}, "param_groups": []}
