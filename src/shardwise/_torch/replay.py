"""The state outside a module that decides what its forward pass computes and saves."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import attention
from torch.overrides import _get_current_function_mode_stack
from torch.utils import checkpoint
from torch.utils._device import DeviceContext

from shardwise._torch.compiler import not_compiled_alone
from shardwise._torch.fake import faking
from shardwise._torch.random_state import random_states, seeded, set_random_states
from shardwise._torch.tensors import ignoring_subclasses

_frames: Any = torch._C._dynamo.eval_frame
AutocastStates = dict[str, tuple[torch.dtype, bool]]  # by device type
_HOST = torch.device("cpu")
_TABLES = ["_parameters", "_modules", "_forward_pre_hooks", "_forward_hooks"]
_TABLES += ["_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"]

# Only a function that the compiler still watches gets the true answer, so it has no wrapper.
running_compiler = _frames.get_eval_frame_callback


def graph_is_retained() -> bool:
    """Whether the running backward pass leaves saved tensors in place. True outside of one."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_checkpoint_hook(pack: object) -> bool:
    return getattr(pack, "__module__", None) == checkpoint.__name__


def autocast_states(device: torch.device) -> AutocastStates:
    return {
        kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        for kind in {"cpu", device.type}
        if torch.amp.is_autocast_available(kind)
    }


@contextlib.contextmanager
def autocasting(states: AutocastStates) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, (dtype, enabled) in states.items():
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled))
        yield


def eagerly() -> contextlib.AbstractContextManager[object]:
    """Compiled functions run as they are written. It does not import the compiler."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


def has_own_call(module: torch.nn.Module) -> bool:
    """Whether calling it runs anything but the `forward` of its class, in Python."""
    is_replaced = "forward" in vars(module) or module._compiled_call_impl is not None
    return is_replaced or isinstance(module, torch.jit.ScriptModule)


class Ambient:
    """Random generators, autocast, the default device, attention kernels and the compiler."""

    def __init__(self, device: torch.device, compiler: object) -> None:
        self._compiler = compiler
        self._device = _HOST if device.type == "meta" or faking() else device
        self._random = random_states(self._device)
        self._autocast = autocast_states(device)
        modes = _get_current_function_mode_stack()
        self._defaults = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
        self._kernels = attention._cur_sdpa_kernel_backends()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(self._device, None))
            set_random_states(self._random, self._device)
            stack.enter_context(autocasting(self._autocast))
            for device in self._defaults[-1:]:
                stack.enter_context(device)
            if self._kernels != attention._cur_sdpa_kernel_backends():
                stack.enter_context(attention.sdpa_kernel(self._kernels))
            stack.enter_context(torch.enable_grad())
            yield

    def call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """A compiled graph saves other tensors than eager code, so it must run again as well."""
        _call_under(self._compiler, module, args, kwargs)


class Wiring:
    """Modules' parameters, children and hooks, which a loop may change for one forward pass."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        states = [vars(module) for module in modules]
        self._tables = [(name, s[name], dict(s[name])) for s in states for name in _TABLES]
        params = (each for s in states for each in s["_parameters"].values() if each is not None)
        with ignoring_subclasses():
            self._flags = [(each, each.requires_grad) for each in params if each.is_leaf]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, table, then in self._tables:
                if "hooks" in name:  # ours have names, and stay as they are now
                    ours = {key: hook for key, hook in table.items() if isinstance(key, str)}
                    then = {k: v for k, v in then.items() if k in ours or isinstance(k, int)} | ours
                if table.keys() != then.keys() or any(table[k] is not then[k] for k in then):
                    stack.callback(_refill, table, dict(table))
                    _refill(table, then)
            with ignoring_subclasses():
                toggled = [(each, flag) for each, flag in self._flags if each.requires_grad != flag]
            for param, flag in toggled:
                stack.callback(_set_requires_grad, param, not flag)
                _set_requires_grad(param, flag)
            yield


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    table.clear()
    table.update(contents)


def _set_requires_grad(param: torch.Tensor, flag: bool) -> None:
    with ignoring_subclasses():
        torch.Tensor.requires_grad_(param, flag)


@not_compiled_alone
def _call_under(compiler: object, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    before = _frames.set_eval_frame(compiler)
    try:
        module(*args, **kwargs)
    finally:
        _frames.set_eval_frame(before)
