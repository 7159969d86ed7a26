"""Private names for tensors that stand in for values which are computed later."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.utils import _python_dispatch


def shapes_only() -> AbstractContextManager[object]:
    """For operators on meta tensors, which no tracer or memory tracker should count."""
    modes: AbstractContextManager[object] = _python_dispatch._disable_current_modes()  # type: ignore[no-untyped-call]
    return modes


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())  # type: ignore[attr-defined]


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails when the device gets there; the host does not wait."""
    torch._assert_async(condition, message)


def has_own_kernels(tensor: Tensor) -> bool:
    """Whether its class defines `__torch_dispatch__`, as quantised and distributed tensors do."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[comparison-overlap]


def with_autograd() -> AbstractContextManager[object]:
    """Inside `__torch_dispatch__`, operators otherwise record no history and no views."""
    key, excluded = torch.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for each in key.AutogradFunctionality, key.AutogradOther, key.ADInplaceOrView:
        excluded = excluded.remove(each)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
