"""Private parts of `torch.optim.Optimizer` and `torch.amp.GradScaler`."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._torch.tensors import leaves
from shardwise._torch.tracing import DispatchMode

_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_STATE_HOOKS = [
    f"_optimizer_{action}_{when}_hooks"
    for action in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def _ensure_hooks(optimizer: Optimizer) -> None:
    """A class that wraps another optimizer often never calls `Optimizer.__init__`."""
    for name in (*_STEP_HOOKS, *_STATE_HOOKS):
        vars(optimizer).setdefault(name, OrderedDict())


def adopt_hooks(wrapper: Optimizer, wrapped: list[Optimizer]) -> None:
    """Set up an optimizer whose `__init__` never ran, with the hooks of those it stands for."""
    for each in wrapped:
        _ensure_hooks(each)
    for name in _STEP_HOOKS:
        hooks = getattr(wrapped[0], name)
        for other in wrapped[1:]:
            hooks.update(getattr(other, name))
            setattr(other, name, hooks)
    vars(wrapper).update({key: value for key, value in vars(wrapped[0]).items() if _is_hooks(key)})
    wrapper._patch_step_function()


def _is_hooks(name: str) -> bool:
    return name.startswith("_optimizer_") and name.endswith("_hooks")


def is_torchs_attribute(name: str) -> bool:
    """One that torch sets on an optimizer of any class, besides `state`."""
    notes = ("_opt_called", "_warned_capturable_if_run_uncaptured", "_step_supports_amp_scaling")
    return _is_hooks(name) or name in ("defaults", "param_groups", *notes)


def plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's attributes without hooks and without a scheduler's wrapper around `step`."""
    attributes = vars(optimizer).items()
    return {
        key: OrderedDict() if _is_hooks(key) else value
        for key, value in attributes
        if key != "step"
    }


@contextlib.contextmanager
def with_attributes(optimizer: Optimizer, values: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(optimizer)[name] for name in values if name in vars(optimizer)}
    vars(optimizer).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del vars(optimizer)[name]
        vars(optimizer).update(before)


def without_step_hooks(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    _ensure_hooks(optimizer)
    return with_attributes(optimizer, {name: OrderedDict() for name in _STEP_HOOKS})


@contextlib.contextmanager
def keeping_step(optimizers: list[Optimizer]) -> Iterator[None]:
    """Torch's loading wraps a class's `step`, which then fails in instances that have no hooks."""
    steps: dict[Any, Any] = {type(each): vars(type(each)).get("step") for each in optimizers}
    try:
        yield
    finally:
        for kind, step in steps.items():
            if step is not None:
                kind.step = step
            elif "step" in vars(kind):
                del kind.step


def unhooked_step(optimizer: Optimizer, *args: object, **kwargs: object) -> None:
    """The step of the optimizer's class, without the global hooks that torch wraps around it."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, *args, **kwargs)


def collectives_in(work: Callable[[], object]) -> list[str]:
    """The operators of `torch.distributed` that it calls, with their tensors' sizes."""
    seen = []

    class Listener(DispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if "c10d" in func.namespace:
                sizes = [each.numel() for each in leaves(args) if isinstance(each, Tensor)]
                seen.append(f"{func}{sizes}")
            return func(*args, **kwargs or {})

    with torch.compiler.set_stance("force_eager"), Listener():  # type: ignore[no-untyped-call]
        work()
    return seen


def known_to_schedulers(step: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a scheduler from warning that `step` was replaced."""
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def tell_schedulers_of_step(optimizer: Optimizer) -> None:
    vars(optimizer)["_opt_called"] = True


def leave_scaling_to_the_scaler(optimizer: Optimizer) -> None:
    """A fused optimizer otherwise promises to unscale and skip inside its own step."""
    vars(optimizer)["_step_supports_amp_scaling"] = False


class ExtensibleScaler(torch.amp.GradScaler):
    """Torch's scaler with two places to extend under names of our own."""

    def _unscale(self, optimizer: Optimizer, factor: Tensor) -> Tensor | None:
        """Unscale and say whether a gradient overflowed, or return None to leave it to torch."""
        return None

    def _skipped(self) -> None:
        """Called for each step that an overflow cancels."""

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        overflowed = self._unscale(optimizer, inv_scale)
        if overflowed is None:
            return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        return {overflowed.device: overflowed.float()}

    def _maybe_opt_step(
        self, optimizer: Optimizer, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any
    ) -> float | None:
        if any(flag.item() for flag in optimizer_state["found_inf_per_device"].values()):
            self._skipped()
            return None
        return optimizer.step(*args, **kwargs)  # type: ignore[no-any-return]
