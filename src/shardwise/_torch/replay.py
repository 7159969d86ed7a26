"""The state outside a module that decides what its forward pass computes and saves."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import attention
from torch.overrides import _get_current_function_mode_stack
from torch.utils import checkpoint
from torch.utils._device import DeviceContext

from shardwise._torch.compiler import not_compiled_alone
from shardwise._torch.fake import faking
from shardwise._torch.random_state import random_states, seeded, set_random_states

_frames: Any = torch._C._dynamo.eval_frame
_HOST = torch.device("cpu")

# Only a function that the compiler still watches gets the true answer, so it has no wrapper.
running_compiler = _frames.get_eval_frame_callback


def graph_is_retained() -> bool:
    """Whether the running backward pass leaves saved tensors in place. True outside of one."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_checkpoint_hook(pack: object) -> bool:
    return getattr(pack, "__module__", None) == checkpoint.__name__


class Ambient:
    """Random generators, autocast, the default device, attention kernels and the compiler."""

    def __init__(self, device: torch.device, compiler: object) -> None:
        self._compiler = compiler
        self._device = _HOST if device.type == "meta" or faking() else device
        self._random = random_states(self._device)
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}
            if torch.amp.is_autocast_available(kind)
        }
        modes = _get_current_function_mode_stack()
        self._defaults = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
        self._kernels = attention._cur_sdpa_kernel_backends()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(self._device, None))
            set_random_states(self._random, self._device)
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
            for device in self._defaults[-1:]:
                stack.enter_context(device)
            if self._kernels != attention._cur_sdpa_kernel_backends():
                stack.enter_context(attention.sdpa_kernel(self._kernels))
            stack.enter_context(torch.enable_grad())
            yield

    def call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """A compiled graph saves other tensors than eager code, so it must run again as well."""
        _call_under(self._compiler, module, args, kwargs)


@not_compiled_alone
def _call_under(compiler: object, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    before = _frames.set_eval_frame(compiler)
    try:
        module(*args, **kwargs)
    finally:
        _frames.set_eval_frame(before)
