"""Private names for tensors that stand in for values which are computed later."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.utils import _python_dispatch


def shapes_only() -> AbstractContextManager[object]:
    """For operators on meta tensors, which no tracer or memory tracker should count."""
    modes: AbstractContextManager[object] = _python_dispatch._disable_current_modes()
    return modes


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails when the device gets there; the host does not wait."""
    torch._assert_async(condition, message)


def refuse_pointer(wrapper: Tensor) -> None:
    """Native code that asks for its memory raises, instead of reading from a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(wrapper)


def has_own_kernels(tensor: Tensor) -> bool:
    """Whether its class defines `__torch_dispatch__`, as quantised and distributed tensors do."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def with_autograd() -> AbstractContextManager[object]:
    """Inside `__torch_dispatch__`, operators otherwise record no history and no views."""
    key, excluded = torch.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for each in key.AutogradFunctionality, key.AutogradOther, key.ADInplaceOrView:
        excluded = excluded.remove(each)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, which must not depend on what the host sees now."""
    capturing = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return bool(capturing and capturing())
