"""The built-in update rules. Each takes the arguments of its `torch.optim` class.

Note [Borrowed step]
A rule has no arithmetic, defaults or state layout of its own. It makes an alias of each parameter,
gives the alias the gradient, and runs the `torch.optim` class's step on the aliases. So it equals
that class in every version of torch, and the real `param.grad` is neither read nor written.
"""

import copy
import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._errors import ArgumentError, CheckpointError
from shardwise._torch.kernels import bare_step

State = dict[str, Any]


class Rule:
    """An optimizer that is handed its gradients.

    Args:
        params: The tensors that `step` updates, in order.
        *args, **kwargs: The hyperparameters of the `torch.optim` class of the same name.
        _allow_empty_param_list: Accept no parameters, for use through `step_param` alone.

    Attributes:
        defaults: The hyperparameters, read afresh at every step.
        state: Each parameter's state, as that class lays it out. A missing or empty entry is
            filled at the parameter's next step.
    """

    _torch_class: ClassVar[type[Optimizer]]
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls) -> None:
        if cls.__init__ is Rule.__init__:
            own = inspect.signature(Rule.__init__).parameters["_allow_empty_param_list"]
            borrowed = inspect.signature(cls._torch_class).parameters.values()
            cls.__signature__ = inspect.Signature([*borrowed, own])
        else:
            cls.__signature__ = None  # type: ignore[assignment]

    def __init__(
        self,
        params: Iterable[Tensor],
        *args: Any,
        _allow_empty_param_list: bool = False,
        **kwargs: Any,
    ) -> None:
        self.params = _tensor_list(params)
        if not self.params and not _allow_empty_param_list:
            raise ArgumentError(
                f"{self._name} got an empty parameter list. Pass parameters, or "
                "_allow_empty_param_list=True to use step_param alone."
            )
        self._template = self._torch_optimizer(*args, **kwargs)
        self.defaults: dict[str, Any] = dict(self._template.defaults)
        self.state: dict[Tensor, State] = {}

    def step(self, gradients: Iterable[Tensor | None]) -> None:
        """Update the constructor's parameters, each from its gradient; `None` skips one."""
        gradients = list(gradients)
        if len(gradients) != len(self.params):
            raise ArgumentError(
                f"{self._name}.step got {len(gradients)} gradients for {len(self.params)} "
                "parameters. Pass one for each, with None for a parameter that has no gradient."
            )
        self._update(zip(self.params, gradients, strict=True))

    def step_param(self, param: Tensor, grad: Tensor | None) -> None:
        """Update one parameter, which the constructor need not have seen; `None` skips it."""
        self._update([(param, grad)])

    def state_dict(self, params: Iterable[Tensor] | None = None) -> dict[str, Any]:
        """Hyperparameters and state in `torch.optim`'s format, sharing the live tensors.

        State is numbered by position in `params`: by default the constructor's parameters, then
        any others in the order of their first step.
        """
        ordered = self._ordered(params)
        return {
            "state": {i: dict(self.state[p]) for i, p in enumerate(ordered) if self.state.get(p)},
            "param_groups": [{**self.defaults, "params": list(range(len(ordered)))}],
        }

    def load_state_dict(
        self, state_dict: dict[str, Any], params: Iterable[Tensor] | None = None
    ) -> None:
        """Copy in what `state_dict`, or a `torch.optim` optimizer with one group, returned."""
        ordered = self._ordered(params)
        self._check_fits(state_dict, ordered)
        # Torch's loader knows which state follows the parameter's dtype and device.
        loader = self._torch_optimizer()
        loader.param_groups[0]["params"] = ordered
        loader.load_state_dict(copy.deepcopy(state_dict))
        self.defaults.update({key: loader.param_groups[0][key] for key in self._template.defaults})
        for param in ordered:
            state = self.state.setdefault(param, {})
            state.clear()
            state.update(loader.state.get(param, {}))

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _torch_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        """A `_torch_class` with no parameters, whose constructor has checked the arguments."""
        try:
            optimizer = self._torch_class([{"params": []}], *args, **kwargs)
            for key, value in optimizer.defaults.items():
                if isinstance(value, float) and math.isnan(value):
                    raise ValueError(f"{key} is NaN")
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise ArgumentError(
                f"Bad hyperparameter for {self._name}: {error}. "
                f"Pass what torch.optim.{self._torch_class.__name__} accepts."
            ) from error
        self._refuse_differentiable(optimizer.defaults)
        return optimizer

    def _refuse_differentiable(self, options: dict[str, Any]) -> None:
        if options.get("differentiable"):
            raise ArgumentError(
                f"{self._name} steps outside autograd and cannot honour differentiable=True. "
                f"Use torch.optim.{self._torch_class.__name__} to differentiate through a step."
            )

    def _update(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        self._refuse_differentiable(self.defaults)
        # Every gradient is checked before anything changes.
        aliases = [(param, self._alias(param, grad)) for param, grad in pairs if grad is not None]
        # Fused SGD fails on a list in which only some tensors are at their first step.
        starting: dict[Tensor, State] = {}
        running: dict[Tensor, State] = {}
        for param, alias in aliases:
            state = self.state.setdefault(param, {})
            if state:
                running[alias] = state
            else:
                state.update(self._initial_state(alias))
                starting[alias] = state
        for batch in (starting, running):
            if batch:
                bare_step(self._template, self.defaults, batch)

    def _alias(self, param: Tensor, grad: Tensor) -> Tensor:
        """See Note [Borrowed step]."""
        if _describe(grad) != _describe(param):
            raise ArgumentError(
                f"{self._name} got a gradient that is {_describe(grad)} for a parameter that is "
                f"{_describe(param)}. Pass a gradient of its parameter's shape, dtype and device."
            )
        alias = param.detach()
        if grad.is_sparse:
            self._check_sparse()
        elif self.defaults.get("fused"):
            grad = _in_layout_of(alias, grad.detach())
        alias.grad = grad.detach().clone() if self._overwrites(grad) else grad.detach()
        return alias

    def _initial_state(self, param: Tensor) -> State:
        """State that `_torch_class` makes in its constructor instead of at the first step."""
        return {}

    def _overwrites(self, grad: Tensor) -> bool:
        """Whether the step of `_torch_class` would use this gradient as scratch space."""
        return False

    def _takes_sparse(self) -> bool:
        return False

    def _check_sparse(self) -> None:
        if not self._takes_sparse() or self.defaults["weight_decay"] or self.defaults["fused"]:
            raise ArgumentError(
                f"{self._name} got a sparse gradient, which only SGD and Adagrad take, without "
                "weight_decay or fused. Pass grad.to_dense()."
            )

    def _ordered(self, params: Iterable[Tensor] | None) -> list[Tensor]:
        if params is not None:
            return _tensor_list(params)
        return list(dict.fromkeys([*self.params, *self.state]))

    def _check_fits(self, state_dict: dict[str, Any], params: Sequence[Tensor]) -> None:
        groups = state_dict.get("param_groups", ())
        expected = self._template.defaults.keys() | {"params"}
        if "state" not in state_dict or len(groups) != 1 or not expected <= groups[0].keys():
            raise CheckpointError(
                f"This is not the state of one {self._name} with one parameter group. "
                "Load what state_dict() of the same kind of optimizer returned."
            )
        indices = groups[0]["params"]
        if len(indices) != len(params):
            raise CheckpointError(
                f"The saved state is for {len(indices)} parameters, not {len(params)}. "
                "Pass params= with the tensors it belongs to, in the order they were saved."
            )
        for index, param in zip(indices, params, strict=True):
            for key, value in state_dict["state"].get(index, {}).items():
                if key != "step" and isinstance(value, Tensor) and value.shape != param.shape:
                    raise CheckpointError(
                        f"Saved {key} of parameter {index} has shape {tuple(value.shape)}, not "
                        f"{tuple(param.shape)}. Pass the parameters in the order they were saved."
                    )


def _tensor_list(params: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(params, Iterable) and not isinstance(params, Tensor | set | frozenset):
        listed = list(params)
        if all(isinstance(p, Tensor) for p in listed) and len(set(listed)) == len(listed):
            return listed
    raise ArgumentError(
        "params must be an ordered collection of distinct tensors, such as model.parameters(). "
        "For parameter groups, make one rule for each."
    )


def _describe(value: object) -> tuple[object, ...]:
    if not isinstance(value, Tensor):
        raise ArgumentError(f"Parameters and gradients must be tensors, not {type(value)}.")
    return tuple(value.shape), value.dtype, value.device


def _in_layout_of(param: Tensor, grad: Tensor) -> Tensor:
    """Fused kernels walk raw memory, and are silently wrong on gaps or on differing strides."""
    if param.is_contiguous():
        return grad.contiguous()
    dense = torch.empty_like(param)
    if dense.stride() != param.stride():
        raise ArgumentError(
            "fused=True cannot update a parameter with gaps or overlaps in memory. "
            "Make the parameter contiguous, or pass fused=False."
        )
    return grad if grad.stride() == param.stride() else dense.copy_(grad)


class SGD(Rule):
    """`torch.optim.SGD`, with gradients as arguments."""

    _torch_class = torch.optim.SGD

    def _takes_sparse(self) -> bool:
        return True

    def _overwrites(self, grad: Tensor) -> bool:
        # The foreach path, the default off the CPU, adds Nesterov momentum into the gradient.
        foreach = self.defaults["foreach"]
        if foreach is None:
            foreach = not grad.is_cpu and self.defaults["fused"] is None
        return bool(foreach and self.defaults["nesterov"])


class Adam(Rule):
    """`torch.optim.Adam`, with gradients as arguments."""

    _torch_class = torch.optim.Adam


class AdamW(Rule):
    """`torch.optim.AdamW`, with gradients as arguments."""

    _torch_class = torch.optim.AdamW


class Adagrad(Rule):
    """`torch.optim.Adagrad`, with gradients as arguments."""

    _torch_class = torch.optim.Adagrad

    def _takes_sparse(self) -> bool:
        return True

    def _initial_state(self, param: Tensor) -> State:
        options = {key: self.defaults[key] for key in ("initial_accumulator_value", "fused")}
        state: State = torch.optim.Adagrad([param], **options).state[param]
        return state


class Adadelta(Rule):
    """`torch.optim.Adadelta`, with gradients as arguments."""

    _torch_class = torch.optim.Adadelta


class Adamax(Rule):
    """`torch.optim.Adamax`, with gradients as arguments."""

    _torch_class = torch.optim.Adamax


class RMSprop(Rule):
    """`torch.optim.RMSprop`, with gradients as arguments."""

    _torch_class = torch.optim.RMSprop


class Rprop(Rule):
    """`torch.optim.Rprop`, with gradients as arguments."""

    _torch_class = torch.optim.Rprop


BUILT_IN = (SGD, Adam, AdamW, Adagrad, Adadelta, Adamax, RMSprop, Rprop)
