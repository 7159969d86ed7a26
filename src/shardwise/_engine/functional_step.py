"""Steps one parameter at a time with the functional rule that is registered for an optimizer."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise import functional
from shardwise._errors import ShardwiseError
from shardwise._params.slot import Slot

Options = dict[str, Any]
_SPEED_ONLY = frozenset({"foreach", "fused", "capturable"})


class FunctionalStep:
    """Each tensor has a rule object of its own, so that a rule need know nothing of groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._key = optimizer, type(optimizer)
        self._class = functional.lookup(self._key)
        self.is_built_in = self._class.__module__.startswith(functional.__name__ + ".")
        self._rules: dict[Slot, tuple[Any, Options]] = {}
        arguments = inspect.signature(self._class).parameters.values()
        takes_any = (
            any(each.kind is each.VAR_KEYWORD for each in arguments) and not self.is_built_in
        )
        self._accepted = set(optimizer.defaults) if takes_any else {each.name for each in arguments}
        self._usual = {
            n: each.default for n, each in inspect.signature(self._key).parameters.items()
        }

    def check(self, group: Options) -> None:
        """Fail at set-up, not in the first backward pass."""
        functional.create(self._key, [torch.zeros(1, 1)], **self._options(group))

    def __call__(self, slot: Slot, group: Options, tensor: Tensor) -> None:
        options = self._options(group)
        if slot not in self._rules:
            self._rules[slot] = functional.create(self._key, [tensor], **options), options
        rule, in_force = self._rules[slot]
        for name, value in options.items():
            if value is not in_force[name] and value != in_force[name]:
                self._change(rule, name, value)
                in_force[name] = value
        # The state stays in the optimizer too, where `state_dict` finds it.
        states, own = getattr(rule, "state", None), self._optimizer.state
        if isinstance(states, dict) and own.get(slot.param):
            states[tensor] = own[slot.param]
        rule.step_param(tensor, tensor.grad)
        if isinstance(states, dict) and tensor in states:
            own[slot.param] = states[tensor]

    def _options(self, group: Options) -> Options:
        options = {}
        for name in self._optimizer.defaults:
            if name not in self._usual and name not in self._accepted:
                continue  # bookkeeping of the optimizer's class
            if name in self._accepted and name in self._usual:
                options[name] = group[name]
            elif (
                name in self._usual and name not in _SPEED_ONLY and group[name] != self._usual[name]
            ):
                raise ShardwiseError(
                    f"{self._class.__name__} takes no `{name}`, which this {self._key.__name__} sets "
                    f"to {group[name]!r}. Add that argument to the rule, or leave it at its default."
                )
        return options

    def _change(self, rule: Any, name: str, value: object) -> None:
        defaults = getattr(rule, "defaults", None)
        if isinstance(defaults, dict) and name in defaults:
            defaults[name] = value
        elif name in getattr(rule, "__dict__", ()):
            setattr(rule, name, value)
        else:
            raise ShardwiseError(
                f"`{name}` has changed, and {self._class.__name__} offers no place to tell it. Keep "
                f"it in the rule's `defaults` dict or in an attribute `{name}`, and read it there."
            )
