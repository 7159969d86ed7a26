"""Steps one parameter at a time with the functional rule that is registered for an optimizer."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise import functional
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._log import warn_once
from shardwise._optim.swap import Groups, Options, Tensors
from shardwise._params.param import ShardedParam

Place = tuple[str, object]  # a rule's attribute, and a key if that is a dict
_SPEED_ONLY = frozenset({"foreach", "fused", "capturable"})


class Tuning(NamedTuple):
    """A rule's arguments, and the plain values that a new rule built from them holds.

    When a scheduler changes the arguments, the values that differ are written into the running
    rules. That finds them under any name, as `betas` in `defaults["beta1"]`.
    """

    options: Options
    values: dict[Place, object]


class FunctionalStep:
    """Each tensor has a rule object of its own, so that a rule need know nothing of groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._key = weakref.proxy(optimizer), type(optimizer)
        try:
            self._class = functional.lookup(self._key)
        except ArgumentError as error:
            raise ArgumentError(f"{error} Or shard with step_in_backward=False.") from None
        self.is_built_in = self._class.__module__.startswith(functional.__name__ + ".")
        self._rules: dict[ShardedParam, tuple[Any, Tuning]] = {}
        self._tunings: dict[int, Tuning] = {}  # the latest of each group
        self._with_state: set[ShardedParam] = set()
        self._usual, _ = _arguments(self._key)
        named, takes_any = _arguments(self._class)
        self._accepted = set(named) | (set(self._usual) if takes_any else set())

    def check(self, group: Options) -> None:
        """Fail at set-up, not in the first backward pass."""
        self._tuning(group)

    def step_for(self, groups: Groups) -> Callable[[Tensors], None]:
        """A step with the groups' present options. Every rank calls it, so all raise together."""
        distinct = {id(group): group for group in groups.values()}
        tunings = {key: self._tuning(group) for key, group in distinct.items()}

        def step(tensors: Tensors) -> None:
            for sparam, tensor in tensors.items():
                self._step(sparam, tunings[id(groups[sparam])], tensor)

        return step

    def _step(self, sparam: ShardedParam, tuning: Tuning, tensor: Tensor) -> None:
        # The state lives in the optimizer, where it is saved, loaded and cleared.
        own = self._optimizer.state
        if sparam not in self._rules or (sparam in self._with_state and not own.get(sparam.key)):
            self._rules[sparam] = functional.create(self._key, [tensor], **tuning.options), tuning
        rule, in_force = self._rules[sparam]
        if in_force is not tuning:
            _retune(rule, in_force, tuning)
            self._rules[sparam] = rule, tuning
        states = getattr(rule, "state", None)
        if isinstance(states, dict) and own.get(sparam.key):
            states[tensor] = own[sparam.key]
        rule.step_param(tensor, tensor.grad)
        state = getattr(rule, "state", None)
        state = state.get(tensor, {}) if isinstance(state, dict) else None
        if not isinstance(state, dict):
            warn_once(
                f"{self._class.__name__} keeps no dict in `state[param]`, so whatever state it has "
                "is missing from state_dict()."
            )
        elif state:
            own[sparam.key] = state
            self._with_state.add(sparam)
        if self.is_built_in:
            rule.state.clear()  # it may be given another range of the local shard next

    def _tuning(self, group: Options) -> Tuning:
        options, latest = self._options(group), self._tunings.get(id(group))
        changed = [n for n in options if latest and _differs(options[n], latest.options.get(n))]
        if latest and not changed:
            return latest
        tuning = Tuning(options, self._values(options))
        for name in changed if latest and not self.is_built_in else ():
            assert latest
            if self._values(options | {name: latest.options.get(name)}) == tuning.values:
                raise ShardwiseError(
                    f"`{name}` has changed, and {self._class.__name__} offers no place to tell it. "
                    "Keep it in an attribute or in a dict such as `defaults`, and read it there."
                )
        self._tunings[id(group)] = tuning
        return tuning

    def _values(self, options: Options) -> dict[Place, object]:
        rule = functional.create(self._key, [torch.zeros(1, 1)], **options)
        values: dict[Place, object] = {}
        for name, value in getattr(rule, "__dict__", {}).items():
            for key, each in value.items() if isinstance(value, dict) else [(None, value)]:
                if _is_plain(each) or (self.is_built_in and name == "defaults"):
                    values[name, key] = each
        return values

    def _options(self, group: Options) -> Options:
        options, held = {}, vars(self._optimizer) | group
        significant = (self._usual.keys() & held.keys()) - _SPEED_ONLY
        for name in dict.fromkeys([*self._usual, *group]):
            if name in self._accepted and name in held:
                value = held[name]
                # A scheduler writes into a tensor, which only our own rules are sure to read again.
                copies = isinstance(value, Tensor) and value.numel() == 1 and not self.is_built_in
                options[name] = value.item() if copies else value
            elif name in self._accepted:
                raise ShardwiseError(
                    f"{self._class.__name__} takes `{name}`, but this {self._key.__name__} does "
                    "not keep it under that name. Put it in the optimizer's `defaults`."
                )
            elif name in significant and _differs(held[name], self._usual[name]):
                raise ShardwiseError(
                    f"{self._class.__name__} takes no `{name}`, which this {self._key.__name__} "
                    f"sets to {held[name]!r}. Add that argument to the rule, or leave it at its "
                    "default."
                )
        return options


def _arguments(cls: type) -> tuple[Options, bool]:
    """The options of a constructor with their defaults, and whether it takes any others."""
    found: Options = {}
    for kind in cls.__mro__[:-1]:
        if kind is Optimizer:
            return found, False
        _params, *arguments = inspect.signature(kind).parameters.values() or [None]
        named = [a for a in arguments if a and a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]
        found = {each.name: each.default for each in named} | found
        if not any(each and each.kind is each.VAR_KEYWORD for each in arguments):
            return found, False
    return found, True


def _retune(rule: Any, old: Tuning, new: Tuning) -> None:
    for (name, key), value in new.values.items():
        if _differs(value, old.values.get((name, key))):
            if key is None:
                setattr(rule, name, value)
            else:
                getattr(rule, name)[key] = value


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _differs(first: object, second: object) -> bool:
    return first is not second and not (_is_plain(first) and _is_plain(second) and first == second)
